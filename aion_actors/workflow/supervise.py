"""``await ctx.supervise(...)``, as the calling workflow sees it.

The tree is run by a child workflow of the built-in type ``aion.supervisor``, so the caller's own
history holds one step, however many restarts there are. That child's argument is the *plan*: the
tree as a stored value. A replay goes by the recorded plan, and never by the code or the config.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tenacity

from aion_actors.model import events
from aion_actors.model.calls import NO_LIMITS, pack_call, split_call
from aion_actors.model.cancellation import Cancelled
from aion_actors.model.choices import nearest
from aion_actors.model.codec import encode
from aion_actors.model.errors import CannotRun, EarlierRunOpen, InvalidValue
from aion_actors.model.limits import check_name
from aion_actors.model.value_tree import load
from aion_actors.nif import child as children, waiting
from aion_actors.nif.context import RunContext
from aion_actors.runtime.coroutines import Dropped
from aion_actors.runtime.exits import brief
from aion_actors.supervision import policy
from aion_actors.supervision.specs import Child, Supervisor, check_durable
from aion_actors.workflow.definition import WorkflowFunction, definition_of, stand_in
from aion_actors.workflow.handles import ChildHandle, started
from aion_actors.workflow.host import Host

SUPERVISOR_TYPE = "aion.supervisor"

Plan = dict[str, Any]

# After this many crashes in a row, a child's backoff stays what it is.
_PLANNED_DELAYS = 64


async def supervise(
    process: RunContext, host: Host, tree: Supervisor | str, send: Callable[..., Any]
) -> dict[str, Any]:
    if not isinstance(tree, Supervisor | str):
        raise InvalidValue(f"supervise takes an aion.Supervisor or a name, not {brief(tree)}")
    workflow_id = _free_id(process)
    while True:
        input_data = _input_for(process, host, tree)
        outcome = children.spawn_supervised(process, SUPERVISOR_TYPE, 1, input_data, workflow_id)
        step = started(process, outcome)
        plan = plan_in(getattr(step.command, "input_data", input_data))
        try:
            return await ChildHandle[dict[str, Any]](process, step, _reader(host, plan), send)
        except asyncio.CancelledError:
            await _stop(process, step, "its parent no longer waits for it")
            raise
        except EarlierRunOpen:
            # An earlier run of this workflow id has left another tree, or one that is stopping.
            earlier = started(process, children.join(process, workflow_id))
            if not await _stop(process, earlier, "another tree takes its place"):
                raise Cancelled from None


def plan_in(input_data: bytes) -> Plan:
    plan: Plan = split_call(load(input_data))[0][0]
    return plan


def caller_of(workflow_id: str) -> str:
    """Return the id of the workflow that a supervisor's id belongs to; of any other, itself."""
    return re.sub(r":supervisor(-\d+)?$", "", workflow_id)


def progress_in(pages: Iterable[list[events.Event]]) -> bytes:
    """Return what a supervisor recorded as it ended, for a retry of its caller to go on from."""
    recorded = (each for page in pages for each in page if type(each) is events.ValueRecorded)
    return next((each.result_data for each in recorded), b"")


def spec_of(plan: Plan) -> Supervisor:
    """Return what the restart rules need of a plan. Its children's `args` hold their entries."""
    waits = [tenacity.wait_fixed(each) for each in plan["delays"]]
    return Supervisor(
        [
            Child(
                entry["id"],
                WorkflowFunction(stand_in(entry.get("workflow", SUPERVISOR_TYPE))),
                (entry,),
                entry["restart"],
                significant=entry["significant"],
            )
            for entry in plan["children"]
        ],
        plan["strategy"],
        plan["max_restarts"],
        math.inf if plan["within"] is None else plan["within"],
        tenacity.wait_chain(*waits),
        auto_shutdown=plan["auto_shutdown"],
    )


async def _stop(process: RunContext, step: children.ChildStep, reason: str) -> bool:
    """Wait while a tree stops its children. Return False if a cancel cuts that short."""
    if step.tick is None:
        children.stop(process, step.command.child_id, reason, terminate=False)
    return (await waiting.call(process, children.await_child, step))[0] == "ok"


def _free_id(process: RunContext) -> str:
    """It is the same in each run of the caller's id, so that one can adopt the tree of another."""
    taken = {getattr(each.command, "child_id", None) for each in process.steps.values()}
    first = f"{process.workflow_id}:supervisor"
    ids = itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))
    return check_name(next(each for each in ids if each not in taken), "a supervisor's workflow id")


def _input_for(process: RunContext, host: Host, tree: Supervisor | str) -> bytes:
    recorded = process.expected()
    if isinstance(recorded, events.ChildWorkflowStarted) and recorded.supervised:
        return recorded.input_data
    if isinstance(tree, Supervisor):
        return _packed(_plan_of(process, host, tree, process.workflow_id), host)
    try:
        if tree not in host.trees:
            raise InvalidValue(
                f"the config file has no [supervisors.{tree}] with autostart = false; "
                f"{nearest(tree, host.trees)}"
            )
        plan = _plan_of(process, host, host.trees[tree], process.workflow_id)
        return _packed({"name": tree, **plan}, host)
    except InvalidValue as error:
        raise _stalled(process, error) from None


def _packed(plan: Plan, host: Host) -> bytes:
    for workflow_id, count in Counter(_workflow_ids(plan)).most_common(1):
        if count > 1:
            raise InvalidValue(f"two children of the tree would have the id {workflow_id!r}")
    return pack_call([plan], {}, host.limits)


def _workflow_ids(plan: Plan) -> Iterator[str]:
    for entry in plan["children"]:
        if "supervisor" in entry:
            yield from _workflow_ids(entry["supervisor"])
        else:
            yield entry["workflow_id"]


def _plan_of(process: RunContext, host: Host, spec: Supervisor, prefix: str) -> Plan:
    check_durable(spec)
    wait, within = spec.wait_strategy(), spec.within_seconds()
    delays = [float(policy.delay_seconds(wait, n)) for n in range(1, _PLANNED_DELAYS + 1)]
    while len(delays) > 1 and delays[-1] == delays[-2]:
        delays.pop()
    return {
        "strategy": spec.strategy,
        "max_restarts": spec.max_restarts,
        "within": None if within == math.inf else within,
        "delays": delays,
        "auto_shutdown": spec.auto_shutdown,
        "children": [_entry_of(process, host, each, prefix) for each in spec.children],
    }


def _entry_of(process: RunContext, host: Host, child: Child, prefix: str) -> dict[str, Any]:
    workflow_id = check_name(child.name or f"{prefix}.{child.id}", "a child's workflow id")
    entry = {"id": child.id, "restart": child.restart, "significant": child.significant}
    if isinstance(child.start, Supervisor):
        return {**entry, "supervisor": _plan_of(process, host, child.start, workflow_id)}
    definition, seconds = definition_of(child.start), child.shutdown_seconds()
    try:
        call = definition.signature.pack(child.args, {}, host.limits)
    except InvalidValue as error:
        raise InvalidValue(f"child {child.id!r}: {error}") from None
    try:
        host.routed_for(definition)
    except InvalidValue as error:
        raise _stalled(process, error) from None
    return {
        **entry,
        "workflow_id": workflow_id,
        "workflow": definition.name,
        "version": definition.version,
        "call": load(call),
        "shutdown": None if seconds == math.inf else seconds or 0.0,
    }


def _stalled(process: RunContext, error: InvalidValue) -> Dropped:
    """The code is not told, since the config and what is loaded can differ on replay."""
    process.halt(CannotRun(f"it cannot start its tree: {error}. Put that right, and retry it"))
    return Dropped()


def _reader(host: Host, plan: Plan) -> Callable[[bytes], dict[str, Any]]:
    def read(plan: Plan, results: dict[str, Any]) -> dict[str, Any]:
        found = {}
        for entry in plan["children"]:
            if (id := entry["id"]) not in results:
                continue
            if "supervisor" in entry:
                found[id] = read(entry["supervisor"], results[id])
            else:
                signature = host.best_match(entry["workflow"], entry["version"]).signature
                found[id] = signature.read_result(encode(results[id], NO_LIMITS))
        return found

    return lambda data: read(plan, load(data))
