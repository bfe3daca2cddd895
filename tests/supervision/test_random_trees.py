import itertools
import random

import pytest

import aion_actors as aion
from tests.supervision.model import Model, Node
from tests.supervision.stage import Worker, function

STEPS = 40


class Trial:
    """Does each thing to a real tree and to the model."""

    def __init__(self, stage, seed):
        self.stage, self.runtime = stage, stage.runtime
        self.random = random.Random(seed)
        self.model = Model()
        self.ids = (f"n{number}" for number in itertools.count())
        self.root = self.grow(None)
        self.ordered = True

    def grow(self, parent, depth=0):
        pick = self.random.choice
        kinds = ["server", "server", "function", *["supervisor"] * (2 if depth < 3 else 0)]
        node = Node(next(self.ids), pick(kinds) if parent else "supervisor", parent=parent)
        node.restart = pick(["permanent", "permanent", "transient", "transient", "temporary"])
        if parent and parent.auto_shutdown != "never" and node.restart != "permanent":
            node.significant = pick([False, True])
        if node.kind == "supervisor":
            node.strategy = pick(["one_for_one", "one_for_all", "rest_for_one"] * 2 + ["dynamic"])
            node.max_restarts, node.within = pick([0, 1, 2, 4]), pick([1, 5])
            node.auto_shutdown = pick(["never", "never", "any_significant", "all_significant"])
            node.own_budgets = pick([False, False, True])
            size = 0 if node.strategy == "dynamic" else pick([1, 2, 3, 4])
            node.initial = [self.grow(node, depth + 1) for _ in range(size)]
        return node

    def spec(self, node):
        return aion.Supervisor(
            [self.child(each) for each in node.initial],
            strategy=node.strategy,
            max_restarts=node.max_restarts,
            within=node.within,
            auto_shutdown=node.auto_shutdown,
            on_give_up=self.gave_up if node.own_budgets else None,
        )

    def gave_up(self, id, reason):
        self.stage.log.append(f"?{id}")

    def child(self, node):
        options = {"restart": node.restart, "significant": node.significant, "name": node.id}
        if node.kind == "supervisor":
            return aion.Child(node.id, self.spec(node), **options)
        return self.stage.child(node.id, Worker if node.kind == "server" else function, **options)

    def start(self, node, call, *args):
        if self.model.start(node):
            call(*args)
            return True
        with pytest.raises(aion.ChildStartError):
            call(*args)
        return False

    def step(self):
        running = list(self.root.running())
        if not running:
            self.start(self.root, self.runtime.supervise, self.spec(self.root), self.root.id)
            return
        node = self.random.choice(running)
        if node.kind == "supervisor":
            actions = [self.kill, self.stop, self.add, self.add, self.manage, self.manage]
        else:
            actions = [self.kill, self.end, self.end, self.end, self.spoil, self.wait]
        self.random.choice(actions)(node)

    def end(self, node):
        reason = self.random.choice(["boom", "boom", "normal", "shutdown", ("shutdown", 1)])
        self.runtime.send(node.id, reason)
        self.model.end(node, reason)

    def kill(self, node):
        # A killed supervisor's children stop all at once, while its parent is already reacting.
        self.ordered &= node.kind != "supervisor"
        self.runtime.exit(node.id, "kill")
        self.model.end(node, "killed")

    def stop(self, node):
        self.runtime.tree(node.id).stop()
        self.model.end(node, "shutdown")

    def spoil(self, node):
        self.stage.failures[node.id] = self.model.failures[node.id] = self.random.randint(1, 3)

    def wait(self, node):
        self.stage.clock.advance(2)
        self.model.now += 2

    def add(self, parent):
        node = self.grow(parent, depth=2)
        if self.random.random() < 0.2:
            self.spoil(node)
        if self.start(node, self.runtime.tree(parent.id).start_child, self.child(node)):
            parent.children.append(node)

    def manage(self, parent):
        if not parent.children:
            return
        tree, node = self.runtime.tree(parent.id), self.random.choice(parent.children)
        if node.up:
            tree.terminate_child(node.id)
            self.model.stop(node)
            if not parent.keeps(node):
                parent.children.remove(node)
        elif self.random.random() < 0.7:
            parent.restarts.pop(node, None)
            self.start(node, tree.restart_child, node.id)
        else:
            tree.delete_child(node.id)
            parent.children.remove(node)

    def compare(self, dynamic_ids):
        real, expected = self.stage.events().split(), self.model.log
        assert sorted(real) == sorted(expected)

        def in_order(events):
            return [
                event
                for event in events
                if event[0] != "-" or (self.ordered and event[1:] not in dynamic_ids)
            ]

        assert in_order(real) == in_order(expected)
        self.model.log, self.ordered = [], True
        pids = {info.name: info.pid for info in self.runtime.processes()}
        assert pids.keys() == {node.id for node in self.root.running()}
        for node in self.root.running():
            if node.kind == "supervisor":
                children = [(each.id, pids.get(each.id)) for each in node.children]
                assert list(self.runtime.tree(node.id).children().items()) == children

    def check(self, action):
        # These stop together, so in no set order.
        dynamic = [node for node in self.root.running() if node.strategy == "dynamic"]
        dynamic_ids = {each.id for node in dynamic for each in node.running()}
        action()
        self.compare(dynamic_ids)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_tree_does_what_the_model_does(stage, runtime, caplog, seed):
    caplog.set_level("CRITICAL", "aion_actors")
    trial = Trial(stage, seed)
    for _ in range(STEPS):
        trial.check(trial.step)
    if trial.root.up:
        trial.check(lambda: trial.stop(trial.root))
    assert runtime.processes() == []
