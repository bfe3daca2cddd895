"""The built-in workflow that runs the tree of a ``ctx.supervise``.

One run looks after the whole tree, nested supervisors and all, and handles one exit at a time. Its
restart counts and delays are the state of workflow code, which replay and snapshots restore.
"""

from __future__ import annotations

import contextlib
import logging
from collections import deque
from typing import Any

from aion_actors.model import events
from aion_actors.model.cancellation import Cancelled
from aion_actors.model.errors import (
    ChildStartError,
    Exit,
    IdConflict,
    InvalidValue,
    SupervisorGaveUp,
)
from aion_actors.model.signatures import Signature
from aion_actors.model.value_tree import load
from aion_actors.nif import child as children, collect, run, timer, waiting
from aion_actors.nif.context import Step
from aion_actors.runtime.exits import brief
from aion_actors.supervision import policy
from aion_actors.supervision.rules import Restart, Slot, SupervisorRules, start_error
from aion_actors.workflow import snapshots
from aion_actors.workflow.context import Context
from aion_actors.workflow.definition import Definition, stand_in
from aion_actors.workflow.handles import earliest_of, exception_for, started
from aion_actors.workflow.supervise import SUPERVISOR_TYPE, Plan, plan_in, spec_of

logger = logging.getLogger("aion_actors")

# A snapshot costs a join for each child that is running, so a large tree takes them less often.
_EVENTS_PER_CHILD = 4


class _Tree:
    """What the supervisors of one run share: the steps whose answers they wait for."""

    def __init__(self, ctx: Context) -> None:
        self.ctx, self.process = ctx, ctx._process
        self.running: dict[Step, tuple[_Supervisor, Slot]] = {}
        self.delayed: dict[timer.TimerStep, tuple[_Supervisor, Restart]] = {}
        self._group = collect.Group(self.process)
        self._awaited: dict[int, Step] = {}

    def expect(self, step: Step) -> None:
        self._awaited[step.command.ordinal] = step
        self._group.add(step.command.ordinal, step)

    def completed_step(self, result_data: bytes) -> Step:
        """Return a stand-in for the step of a child that completed before the snapshot."""
        ordinal = -len(self._awaited) - 1
        step = Step(self.process, events.Command(0, ordinal))
        step.tick = self.process.tick
        step.answer = events.ChildWorkflowCompleted(ordinal, "", result_data)
        return step

    def has_work(self) -> bool:
        restarts = (restart for _, restart in self.delayed.values())
        return bool(self.running) or any(
            slot.pending is restart for restart in restarts for slot in restart.slots
        )

    def is_snapshot_due(self) -> bool:
        limit = snapshots.AFTER_EVENTS + _EVENTS_PER_CHILD * (len(self.running) + len(self.delayed))
        return self.process.live and run.is_long(self.process, limit)[1]

    async def handle_next(self) -> None:
        """Raises `Exit` when the root supervisor ends."""
        tag, settled = await waiting.call(self.process, collect.next_settled, self._group)
        if tag == "error":
            raise exception_for(settled)
        step = self._awaited.pop(settled[0])
        if isinstance(step, timer.TimerStep):
            supervisor, restart = self.delayed.pop(step)
            work = supervisor._restart(restart)
        elif step in self.running:
            supervisor, slot = self.running.pop(step)
            work = supervisor.child_ended(slot, step.answer)
        else:
            return  # It is the end of a child that its supervisor has stopped.
        while True:
            try:
                return await work
            except Exit as ending:
                if supervisor.place is None:
                    raise
                await supervisor._stop_all()
                supervisor, slot = supervisor.place
                work = supervisor.supervisor_ended(slot, ending.reason)


class _Supervisor(SupervisorRules):
    """`place` is its parent and its slot there, unless it is the root."""

    def __init__(
        self, tree: _Tree, plan: Plan, name: str, place: tuple[_Supervisor, Slot] | None = None
    ) -> None:
        self._set_spec(spec_of(plan))
        self._tree, self._process, self._name, self.place = tree, tree.process, name, place
        self._up: dict[Slot, Step | _Supervisor] = {}
        # The latest in each slot, even if it has stopped.
        self._nested: dict[str, _Supervisor] = {}
        self._last_exits: dict[str, str] = {}
        self._results: dict[str, Any] = {}
        for child in self.spec.children:
            self._add(child, child.id, child.args)

    async def start_all(self, progress: dict[str, Any] | None = None) -> None:
        """With the `progress` of an earlier run, a child that had done its work is left down."""
        try:
            for slot in list(self.slots):
                if (
                    progress
                    and slot.id in progress["results"]
                    and slot.child.restart != "permanent"
                ):
                    self._results[slot.id] = progress["results"][slot.id]
                    if not policy.keeps_spec(self.spec, slot.child):
                        self._drop(slot)
                else:
                    await self._start(slot, progress and progress["nested"].get(slot.id))
        except ChildStartError:
            await self._stop_all()
            raise

    def progress(self) -> dict[str, Any]:
        """Return the results so far, and the progress of each unfinished nested supervisor."""
        nested = {id: each.progress() for id, each in self._nested.items()}
        return {"results": self._results, "nested": nested}

    async def child_ended(self, slot: Slot, answer: Any) -> None:
        del self._up[slot]
        if isinstance(answer, events.ChildWorkflowCompleted):
            self._results[slot.id], reason = load(answer.result_data), "normal"
        else:
            reason = answer.failure
        await self._ended(slot, reason)

    async def supervisor_ended(self, slot: Slot, reason: object) -> None:
        nested = self._up.pop(slot)
        if reason == "shutdown" and isinstance(nested, _Supervisor):
            self._results[slot.id] = nested.results()
        await self._ended(slot, reason)

    def results(self) -> dict[str, Any]:
        """Return those of the children whose latest runs have completed."""
        nested = {slot.id: up.results() for slot, up in self._up.items() if type(up) is _Supervisor}
        return {**self._results, **nested}

    def describe(self, most: int | None) -> dict[str, Any]:
        """Of over `most` children, give those that are restarting or have restarted most often."""
        ranked = sorted(self.slots, key=lambda slot: (not slot.pending, -slot.times_restarted))
        chosen = set(ranked[:most])
        return {
            "children": [self._describe(slot, most) for slot in self.slots if slot in chosen],
            "more": len(ranked) - len(chosen),
        }

    def _describe(self, slot: Slot, most: int | None) -> dict[str, Any]:
        entry, up = slot.args[0], self._up.get(slot)
        return {
            "id": slot.id,
            "workflow_id": entry.get("workflow_id"),
            "workflow_type": entry.get("workflow"),
            "strategy": entry.get("supervisor", {}).get("strategy"),
            "status": "running" if up else "restarting" if slot.pending else "down",
            "restarts": slot.times_restarted,
            "last_exit": self._last_exits.get(slot.id),
            **(up.describe(most) if isinstance(up, _Supervisor) else {"children": [], "more": 0}),
        }

    def snapshot(self, dues: dict[Restart, int], results: dict[int, bytes]) -> dict[str, Any]:
        """`results` are those of the children whose ends have yet to be handled, by ordinal."""

        def state_of(up: Step | _Supervisor | None) -> object:
            if isinstance(up, _Supervisor):
                return up.snapshot(dues, results)
            if up is not None and up.command.ordinal in results:
                return [load(results[up.command.ordinal])]
            return up is not None

        pending = {slot.pending: None for slot in self.slots if slot.pending}
        return {
            "restarts": list(self._restarts),
            "results": self._results,
            "last_exits": self._last_exits,
            "children": {
                slot.id: [
                    state_of(self._up.get(slot)),
                    *(slot.started_at, slot.crashes_in_a_row, slot.times_restarted),
                ]
                for slot in self.slots
            },
            "pending": [
                [
                    dues[restart],
                    [slot.id for slot in restart.slots if slot.pending is restart],
                    restart.failed and [restart.failed[0].id, brief(restart.failed[1])],
                ]
                for restart in pending
            ],
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._restarts = deque(snapshot["restarts"])
        self._results, self._last_exits = snapshot["results"], snapshot["last_exits"]
        self._slots = {id: self._slots[id] for id in snapshot["children"]}
        self._significant = {slot: None for slot in self.slots if slot.child.significant}
        for slot, (up, *counts) in zip(self.slots, snapshot["children"].values(), strict=True):
            slot.started_at, slot.crashes_in_a_row, slot.times_restarted = counts
            if up is True:
                join = children.join(self._process, slot.args[0]["workflow_id"])
                self._watch(slot, started(self._process, join))
            elif isinstance(up, list):
                self._watch(slot, self._tree.completed_step(snapshots.stored_form(up[0])))
            elif up:
                self._nest(slot).restore(up)
        for due, ids, failed in snapshot["pending"]:
            restart = Restart([self._slots[id] for id in ids])
            restart.failed = failed and (self._slots[failed[0]], failed[1])
            for slot in restart.slots:
                slot.pending = restart
            self._delay(restart, timer.start_at(self._process, due, "restart"))

    async def _ended(self, slot: Slot, reason: object, *, failed_to_start: bool = False) -> None:
        self._last_exits[slot.id] = _in_words(reason)
        await super()._ended(slot, reason, failed_to_start=failed_to_start)

    def _now(self) -> float:
        return self._process.now_microseconds / 1e6

    def _is_up(self, slot: Slot) -> bool:
        return slot in self._up

    async def _start(self, slot: Slot, progress: dict[str, Any] | None = None) -> None:
        slot.pending, slot.started_at = None, self._now()
        self._results.pop(slot.id, None)
        if slot.child.significant:
            self._significant[slot] = None
        if "supervisor" in slot.args[0]:
            try:
                await self._nest(slot).start_all(progress)
            except ChildStartError as error:
                del self._up[slot]
                raise start_error(slot.child, error) from None
            return
        step = self._spawn(slot.args[0])
        self._watch(slot, step)
        await earliest_of(self._process, [step.running, step])
        if isinstance(step.answer, events.ChildWorkflowRefused):
            await self._stop(slot)
            raise start_error(slot.child, step.answer.failure)

    async def _stop(self, *slots: Slot) -> None:
        for slot in slots:
            up = self._up.get(slot)
            if isinstance(up, _Supervisor):
                await up._stop_all()
            elif up is not None:
                await self._stop_run(up, slot.args[0]["workflow_id"], slot.args[0]["shutdown"])
                del self._tree.running[up]
            self._up.pop(slot, None)

    async def _stop_run(self, step: Step, workflow_id: str, seconds: float | None) -> None:
        process, reason = self._process, "its supervisor is stopping it"
        if step.tick is None and seconds != 0:
            children.stop(process, workflow_id, reason, terminate=False)
            with contextlib.suppress(TimeoutError):
                async with self._tree.ctx.timeout(seconds):
                    await earliest_of(process, [step])
        if step.tick is None:
            children.stop(process, workflow_id, reason, terminate=True)
            await earliest_of(process, [step])
        step.take(process)

    def _restart_later(self, restart: Restart, seconds: float) -> None:
        self._delay(restart, timer.start(self._process, seconds, "restart"))

    def _log(self, level: int, message: str, *args: object) -> None:
        if self._process.live:
            logger.log(level, f"The durable supervisor %r {message}", self._name, *args)

    def _exit_for(self, slot: Slot, reason: object) -> Exit:
        """As in OTP the reason is an orderly one, here with the cause beside it."""
        message = (
            f"more than {self.spec.max_restarts} restart(s) within {self._within:g} s. Child "
            f"{slot.id!r} exited: {_in_words(reason)}"
        )
        return Exit(("shutdown", SupervisorGaveUp(message, slot.id, _cause(reason))))

    def _spawn(self, entry: dict[str, Any]) -> children.SupervisedStep:
        ctx, name = self._tree.ctx, entry["workflow"]
        input_data, version = snapshots.stored_form(entry["call"]), entry["version"]
        if ctx._host.best_match(name, version).version != version or _fits_routed(ctx, entry):
            version, input_data = ctx._routed(stand_in(name), input_data, "start its child")
        outcome = children.spawn_supervised(
            self._process, name, version, input_data, entry["workflow_id"], "terminate"
        )
        step: children.SupervisedStep = started(self._process, outcome)
        return step

    def _nest(self, slot: Slot) -> _Supervisor:
        plan, name = slot.args[0]["supervisor"], f"{self._name}.{slot.id}"
        nested = self._up[slot] = _Supervisor(self._tree, plan, name, (self, slot))
        self._nested[slot.id] = nested
        return nested

    def _watch(self, slot: Slot, step: Step) -> None:
        self._up[slot], self._tree.running[step] = step, (self, slot)
        self._tree.expect(step)

    def _delay(self, restart: Restart, timer_outcome: Any) -> None:
        step = started(self._process, timer_outcome)
        self._tree.delayed[step] = (self, restart)
        self._tree.expect(step)


async def _supervise(ctx: Context, start: events.WorkflowStarted, *plan: object) -> Any:
    tree, own_plan = _Tree(ctx), plan_in(start.input_data)
    root = _Supervisor(tree, own_plan, ctx.workflow_id)

    def describe(max_children: int | None = None) -> dict[str, Any]:
        return {
            "name": own_plan.get("name"),
            "parent_id": start.parent and start.parent[0],
            "strategy": root.spec.strategy,
            **root.describe(max_children),
        }

    ctx.on_query("tree", describe)
    try:
        await _run(tree, root, start)
    except Cancelled:
        # It may have been stopping its children already, for another reason.
        await root._stop_all()
        raise
    finally:
        _record_progress(tree, root)
    return root.results()


async def _run(tree: _Tree, root: _Supervisor, start: events.WorkflowStarted) -> None:
    try:
        snapshot = load(start.snapshot_data) if start.snapshot_data else {}
        if "children" in snapshot:
            root.restore(snapshot)
        else:
            await root.start_all(snapshot)
        while tree.has_work():
            await tree.handle_next()
            if tree.has_work() and tree.is_snapshot_due():
                _take_snapshot(tree, root, start)
    except ChildStartError as error:
        raise IdConflict(str(error)) from None
    except Exit as ending:
        await root._stop_all()
        if isinstance(gave_up := _cause(ending.reason), SupervisorGaveUp):
            raise gave_up from None


def _record_progress(tree: _Tree, root: _Supervisor) -> None:
    """A retry of the caller starts the tree again, and must not repeat the work that is done."""
    process = tree.process
    if not process.gone:
        data = snapshots.stored_form(root.progress())
        process.issue(events.ValueRecorded(process.turn, process.next_ordinal, "progress", data))


def _take_snapshot(tree: _Tree, root: _Supervisor, start: events.WorkflowStarted) -> None:
    dues = {restart: step.command.due_microseconds for step, (_, restart) in tree.delayed.items()}
    # The next run joins each child again, and so hears of the ends that this one has not handled.
    # But retention may be quicker, and a child that has completed must not seem to have crashed.
    answers = [*(step.answer for step in tree.running), *tree.process.history.arrivals]
    results = {
        each.ordinal: each.result_data
        for each in answers
        if isinstance(each, events.ChildWorkflowCompleted)
    }
    tree.process.unheeded.clear()
    snapshots.take(tree.ctx, start.input_data, root.snapshot(dues, results))


def _fits_routed(ctx: Context, entry: dict[str, Any]) -> bool:
    """If the version that new runs take refuses a child's arguments, it keeps its own version."""
    signature = ctx._host.best_match(entry["workflow"], 0).signature
    try:
        signature.unpack(snapshots.stored_form(entry["call"]))
    except InvalidValue:
        return False
    return True


def _cause(reason: object) -> object:
    return reason[1] if isinstance(reason, tuple) else reason


def _in_words(reason: object) -> str:
    cause = _cause(reason)
    return cause if isinstance(cause, str) else f"{type(cause).__name__}: {str(cause)[:500]}"


DEFINITION = Definition(
    SUPERVISOR_TYPE,
    1,
    Signature(_supervise, SUPERVISOR_TYPE, skip=2),
    _supervise,
    takes_snapshots=True,
)
