"""The engine as a whole: its health, its trees, its measures, and how many runs it has."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from aion_actors.client.gateway import Deadline
from aion_actors.client.verbs import AsyncVerbs
from aion_actors.history import rows
from aion_actors.history.stream import read_stream
from aion_actors.host.frozen_owner import why_no_work
from aion_actors.model.choices import whole_number
from aion_actors.model.errors import AionError, NoEngine
from aion_actors.model.status import Status
from aion_actors.operations.durable_trees import MAX_CHILDREN, DurableTrees, add_run_statuses
from aion_actors.operations.forms import Health, Nodes, RunCount, Tree, TreeNode
from aion_actors.operations.nodes import choose_node, list_nodes, read_nodes
from aion_actors.protocol.databases import count_refused
from aion_actors.protocol.measures import Reading
from aion_actors.protocol.requests import Check, Measure, Survey

_ANSWER_SECONDS = 5.0
_SURVEY_TRIES = 3
# Counting reads a row for each run, so it is given at most this share of the time.
_COUNTING_SHARE = 0.05
_ALWAYS_RECOUNTED_SECONDS = 0.01


class Overview:
    def __init__(self, verbs: AsyncVerbs) -> None:
        self._gateway = verbs._gateway
        self._durable = DurableTrees(self._gateway)
        self._counting = threading.Lock()
        self._counts: list[RunCount] = []
        self._counts_stand_until = 0.0
        self._counting_took = float("inf")

    async def health(self) -> Health:
        """Never raises. It asks the engine only if that is in this process, and writes nothing."""
        gateway, running, unowned, refused = self._gateway, False, None, None
        is_owner, deadline = gateway.endpoint.is_owner, Deadline(_ANSWER_SECONDS)
        try:
            found = await self.ownership(deadline)
            running, unowned = bool(found.nodes), len(found.unowned_shards)
            refused = await self.refused_messages(deadline)
            is_owner = any(each.is_self and each.shards for each in found.nodes)
            problem = None if running else "no engine is running"
            if (stuck := gateway.endpoint.stuck_for()) is not None:
                problem = stuck
            elif gateway.endpoint.is_node and not any(each.is_self for each in found.nodes):
                problem = "this node's lease has run out"
            elif gateway.endpoint.is_node:
                problem = await gateway.ask(Check(), deadline)
            elif running and not gateway.store.is_cluster:
                clock = gateway.endpoint.scheduler.clock
                problem = await gateway.offload(lambda: why_no_work(gateway.store, clock))
            problem = gateway.store.known_damage() or problem
        except (AionError, TimeoutError) as error:
            problem = str(error)
        return Health(problem is None, running, is_owner, problem, unowned, refused)

    async def refused_messages(self, deadline: Deadline | None = None) -> int:
        """How many the outboxes keep, as far as the engine has said."""
        gateway = self._gateway
        now = gateway.endpoint.scheduler.clock.wall_microseconds()
        deadline = deadline or Deadline(_ANSWER_SECONDS)
        return await gateway.read(lambda: count_refused(gateway.store, now), deadline)

    async def ownership(self, deadline: Deadline | None = None) -> Nodes:
        """`nodes`, as far as the store alone can tell. Raises if that cannot be read."""

        def read() -> Nodes:
            rows.read_row(self._gateway.store, rows.PROBE)
            return read_nodes(self._gateway)

        return await self._gateway.read(read, deadline or Deadline(_ANSWER_SECONDS))

    async def nodes(self, id: str | None = None) -> Nodes:
        """Who owns which shards, and with an `id` who owns that run."""
        return await list_nodes(self._gateway, id)

    async def tree(self, max_children: int = 20, node: str | None = None) -> Tree:
        """Raises `NoEngine`. Of a type's runs, it shows `max_children` that have a process.

        It shows as many durable trees, and as many children of each durable supervisor.
        `node` is a label or an id. By default it is this process, or else who runs the schedules.
        """
        request = Survey(whole_number(max_children, "max_children", least=0, most=1000))
        if node is None:
            answer = await self._gateway.ask(request, _ANSWER_SECONDS)
        else:
            answer = await self._survey_of(node, request)
        if answer is None:
            raise NoEngine("no engine is running, so there are no processes to show")
        host, os_pid, count, roots = answer
        users, own = _set_apart(list(map(_node, roots)))
        store, children = self._gateway.store, itertools.islice(_each_node(users), MAX_CHILDREN)
        await self._gateway.read(lambda: add_run_statuses(store, children))
        durable = await self._durable.open_ones(max_children)
        return Tree(host, os_pid, count, users + own, *durable)

    async def _survey_of(self, node: str, request: Survey) -> Any:
        """A node is asked through one of its shards, which may pass to another meanwhile."""
        for _ in range(_SURVEY_TRIES):
            chosen = choose_node(await self.nodes(), node)
            try:
                answer = await self._gateway.ask(request, _ANSWER_SECONDS, shard=chosen.shards[0])
            except TimeoutError:
                raise TimeoutError(
                    f"node {chosen.label or node} gave no answer within {_ANSWER_SECONDS:g} s"
                ) from None
            if answer is None or chosen.label == f"{answer[0]}:{answer[1]}":
                return answer
        raise NoEngine(f"the shards of node {node} keep moving; ask again")

    async def measures(self) -> Reading | None:
        """Those of a folder's owner, since it took over; None if none answers.

        In a cluster they are this process's own or none, so that those of all nodes add up.
        """
        gateway = self._gateway
        if gateway.store.is_cluster and not gateway.endpoint.is_node:
            return None
        with contextlib.suppress(TimeoutError):
            answer = await gateway.ask(Measure(), _ANSWER_SECONDS)
            return None if answer is None else Reading(*answer)
        return None

    async def counts(self) -> list[RunCount]:
        """By type and status. Where counting is slow, the last count stands for a while."""
        return await self._gateway.offload(self._count)

    def _count(self) -> list[RunCount]:
        with self._counting:
            began = time.monotonic()
            if began >= self._counts_stand_until:
                self._counts = self._count_now()
                took = time.monotonic() - began
                # One slow count after a quick one may only mean that the process was stopped.
                seconds, self._counting_took = min(took, self._counting_took), took
                if seconds > _ALWAYS_RECOUNTED_SECONDS:
                    self._counts_stand_until = began + seconds / _COUNTING_SHARE
            return self._counts

    def _count_now(self) -> list[RunCount]:
        store = self._gateway.store
        totals: Counter[tuple[str, Status]] = Counter()
        for prefix, _ in rows.partitions(store, rows.INDEX):
            name, count = None, 0
            for _, workflow_id in rows.each_with_prefix(store, prefix):
                count += 1
                if name is None and (stream := read_stream(store, workflow_id.decode())):
                    is_its = prefix[1:].startswith(rows.name_hash(stream.workflow_type))
                    name = stream.workflow_type if is_its else None
            if name is not None:
                totals[name, rows.read_index_prefix(prefix)[1]] += count
        return [RunCount(*key, count) for key, count in sorted(totals.items())]


def _set_apart(roots: list[TreeNode]) -> tuple[list[TreeNode], list[TreeNode]]:
    """Return the user's trees, with the configured ones taken out of the engine's, and that one."""
    users, own = list[TreeNode](), list[TreeNode]()
    for root in roots:
        (own if root.name == "aion.engine" else users).append(root)
    for holder in (child for root in own for child in root.children if child.name == "aion.trees"):
        users, holder.children = holder.children + users, []
    return users, own


def _each_node(nodes: list[TreeNode]) -> Iterator[TreeNode]:
    for node in nodes:
        yield node
        yield from _each_node(node.children)


def _node(fields: Any) -> TreeNode:
    *own, children, more = fields
    return TreeNode(*own, list(map(_node, children)), more)  # type: ignore[call-arg]
