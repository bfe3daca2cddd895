"""OTP's supervisor as plain recursion, with no processes and none of the real one's code."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(eq=False)
class Node:
    id: str
    kind: str
    restart: str = "permanent"
    significant: bool = False
    parent: "Node | None" = None
    up: bool = False
    # The rest is for supervisors.
    strategy: str = "one_for_one"
    max_restarts: int = 0
    within: int = 0
    auto_shutdown: str = "never"
    own_budgets: bool = False
    initial: list = field(default_factory=list)
    children: list = field(default_factory=list)
    restarts: dict = field(default_factory=dict)

    def running(self):
        if self.up:
            yield self
            for child in self.children:
                yield from child.running()

    def keeps(self, child):
        return child.restart != "temporary" and self.strategy != "dynamic"


class Model:
    def __init__(self):
        self.log = []
        self.failures = Counter()
        self.now = 0

    def start(self, node):
        if node.kind == "supervisor":
            node.children, node.restarts = list(node.initial), {}
            if not all(self.start(child) for child in node.children):
                self._stop_children(node)
                return False
        elif node.kind == "server" and self.failures[node.id]:
            self.failures[node.id] -= 1
            self.log.append(f"!{node.id}")
            return False
        else:
            self.log.append(f"+{node.id}")
        node.up = True
        return True

    def stop(self, node, *, killed=False):
        if node.up and node.kind == "supervisor":
            self._stop_children(node)
        elif node.up and not (killed and node.kind == "server"):
            self.log.append(f"-{node.id}")
        node.up = False

    def end(self, node, reason):
        self.stop(node, killed=reason == "killed")
        if node.parent is None:
            return
        orderly = reason in ("normal", "shutdown", ("shutdown", 1))
        if node.restart == "permanent" or (node.restart == "transient" and not orderly):
            self._restart(node.parent, node)
        else:
            self._leave_down(node.parent, node)

    def _stop_children(self, node):
        for child in reversed(node.children):
            self.stop(child)

    def _leave_down(self, parent, node, due=()):
        if not parent.keeps(node):
            parent.children.remove(node)
        others = any(each.significant and (each.up or each in due) for each in parent.children)
        if node.significant and (parent.auto_shutdown == "any_significant" or not others):
            self.end(parent, "shutdown")

    def _restart(self, parent, node):
        due = []
        while node is not None:
            times = parent.restarts.setdefault(node if parent.own_budgets else None, [])
            if sum(self.now - time <= parent.within for time in times) < parent.max_restarts:
                times.append(self.now)
                due = self._stop_group(parent, node)
            elif parent.own_budgets:
                self.log.append(f"?{node.id}")
                times_before = parent.restarts
                self._leave_down(parent, node, due)
                if not parent.up or parent.restarts is not times_before:
                    return  # The supervisor has ended, and perhaps been replaced.
            else:
                self.end(parent, "shutdown")
                return
            node = None
            while due and node is None:
                first = due.pop(0)
                node = None if self.start(first) else first

    def _stop_group(self, parent, node):
        children = parent.children
        groups = {"one_for_all": children[:], "rest_for_one": children[children.index(node) :]}
        group = groups.get(parent.strategy, [node])
        for each in reversed(group):
            self.stop(each)
            if each.restart == "temporary":
                children.remove(each)
        return [each for each in group if each.restart != "temporary"]
