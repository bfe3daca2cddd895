"""The trees of ``ctx.supervise``, wherever they run.

Only a supervisor's own run knows its restarts, so it is asked. The status of each child's run comes
from the store, which is right even when the supervisor is paused or behind.
"""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from aion_actors.client.calls import send_query
from aion_actors.client.gateway import Deadline, Gateway
from aion_actors.history.reading import event_at
from aion_actors.history.stream import Stream, stream_of
from aion_actors.model.errors import AionError, StoreDamaged
from aion_actors.model.events import WorkflowStarted
from aion_actors.model.status import OPEN_STATUSES, Status
from aion_actors.operations.filters import Filters
from aion_actors.operations.forms import DurableChild, DurableTree, TreeNode
from aion_actors.operations.listing import count_runs, find_ids
from aion_actors.stores.contract import Store
from aion_actors.workflow.supervise import SUPERVISOR_TYPE, Plan, plan_in

# In one answer, of all its trees together.
MAX_CHILDREN = 2000
_ANSWER_SECONDS = 1.0
_KEPT_ANSWERS = 1000


class DurableTrees:
    """A supervisor is asked again only after a new event, so looking does not keep it awake."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._answers: dict[str, tuple[object, Plan]] = {}

    async def open_ones(self, most: int) -> tuple[list[DurableTree], int]:
        """Return `most` of them, with `most` children each, and the number of the others."""
        store = self._gateway.store
        streams, more = await self._gateway.offload(lambda: _choose(store, most))
        share = MAX_CHILDREN // max(len(streams), 1)
        trees = await asyncio.gather(*(self.read(each, most, share) for each in streams))
        return trees, more

    async def read(self, stream: Stream, most: int, in_all: int = MAX_CHILDREN) -> DurableTree:
        """Give `most` children of each of its supervisors, and `in_all` together."""
        store, problem = self._gateway.store, None
        answer = await self._ask(stream, min(most, in_all))
        if isinstance(answer, str):
            problem = answer
            answer = await self._gateway.offload(lambda: _as_planned(store, stream, most))
        tree = DurableTree(
            stream.workflow_id,
            None if stream.parent is None else stream.parent[0],
            answer.get("name"),
            answer.get("strategy"),
            stream.status,
            problem,
        )
        children = _fill(tree, answer, in_all)
        await self._gateway.read(lambda: add_run_statuses(store, children))
        return tree

    async def _ask(self, stream: Stream, most: int) -> Plan | str:
        """Return the supervisor's answer, or why there is none."""
        id, standing = stream.workflow_id, (stream.key, stream.last_seq, stream.watermark, most)
        if stream.status is Status.STALLED:
            return "the supervisor has stalled, and restarts nothing"
        if (kept := self._answers.get(id)) is not None and kept[0] == standing:
            return kept[1]
        if not await self._gateway.has_engine():
            return "no engine is running"
        try:
            deadline = Deadline(_ANSWER_SECONDS)
            answer: Plan = await send_query(self._gateway, id, "tree", (most,), deadline)
        except TimeoutError:
            return f"the supervisor gave no answer within {_ANSWER_SECONDS:g} s; it may be waking"
        except AionError as error:
            return str(error)
        if len(self._answers) >= _KEPT_ANSWERS:
            self._answers.clear()
        self._answers[id] = (standing, answer)
        return answer


def add_run_statuses(store: Store, children: Iterable[DurableChild | TreeNode]) -> None:
    """Set the `run_status` of those that are workflows and have a run."""
    by_id = {each.workflow_id: each for each in children if each.workflow_id is not None}
    for stream in _streams(store, list(by_id)):
        by_id[stream.workflow_id].run_status = stream.status


def _streams(store: Store, ids: Sequence[str]) -> list[Stream]:
    heads = zip(ids, store.heads(ids), strict=True)
    return [stream_of(id, head) for id, head in heads if head is not None]


def _choose(store: Store, most: int) -> tuple[list[Stream], int]:
    """Those that are stalled or paused come first, and then the newest."""
    groups = (OPEN_STATUSES - {Status.RUNNING}, {Status.RUNNING})
    found = (find_ids(store, Filters(SUPERVISOR_TYPE, status=list(each)), most) for each in groups)
    ids = list(dict.fromkeys(itertools.chain(*found)))[:most]
    total = len(ids)
    if total == most:
        total = count_runs(store, Filters(SUPERVISOR_TYPE, status=list(OPEN_STATUSES)), None)
    streams = [each for each in _streams(store, ids) if not each.status.ended]
    return streams, max(total - len(ids), 0)


def _as_planned(store: Store, stream: Stream, most: int) -> Plan:
    """Return as much of a supervisor's answer as its arguments tell."""

    def outline(plan: Plan) -> dict[str, Any]:
        children = [
            {**entry, "workflow_type": entry.get("workflow"), **outline(entry["supervisor"])}
            if "supervisor" in entry
            else {**entry, "workflow_type": entry["workflow"]}
            for entry in plan["children"][:most]
        ]
        return {**plan, "children": children, "more": len(plan["children"]) - len(children)}

    try:
        start = event_at(store, stream, stream.run_start)
    except StoreDamaged:
        return {}  # A snapshot may have taken it. One tree must not hide the others.
    return outline(plan_in(start.input_data)) if isinstance(start, WorkflowStarted) else {}


def _fill(tree: DurableTree, answer: Plan, room: int) -> list[DurableChild]:
    """Add children a level at a time, while there is room. Return all that were added."""
    added: list[DurableChild] = []
    pending = deque[tuple[DurableTree | DurableChild, Plan]]([(tree, answer)])
    while pending:
        parent, told = pending.popleft()
        entries = told.get("children", [])
        for entry in entries[: room - len(added)]:
            keys = ("workflow_id", "workflow_type", "strategy", "status", "restarts", "last_exit")
            child = DurableChild(entry["id"], **{key: entry.get(key) for key in keys})
            parent.children.append(child)
            added.append(child)
            pending.append((child, entry))
        parent.more = told.get("more", 0) + len(entries) - len(parent.children)
    return added
