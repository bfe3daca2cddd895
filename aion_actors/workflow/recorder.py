"""What the methods of `Context` have in common: turning calls into steps that can be recorded."""

from __future__ import annotations

from collections.abc import Callable
from typing import (
    Any,
    NoReturn,
)

from aion_actors.model.calls import digest_of, pack_call, pack_unvalidated
from aion_actors.model.differences import NO_ORIGIN, Origin, same_call
from aion_actors.model.errors import CannotRun, InvalidValue
from aion_actors.model.events import WorkflowStarted
from aion_actors.model.queues import (
    Placement,
    QueueOptions,
    holds_no_runs,
    placement_of_run,
    unknown_queue,
)
from aion_actors.model.signatures import Signature
from aion_actors.model.value_tree import load
from aion_actors.nif import (
    activity as activities,
    output,
    run as run_steps,
)
from aion_actors.nif.context import RunContext
from aion_actors.runtime.coroutines import Dropped
from aion_actors.workflow import current, handles, unhandled
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.definition import (
    ContextBase,
    Definition,
    definition_of,
)
from aion_actors.workflow.handles import Handle, started
from aion_actors.workflow.host import Host


class Recorder(ContextBase):
    """The state of a `Context`, and its methods that are not for workflow code."""

    def __init__(
        self, process: RunContext, definition: Definition, start: WorkflowStarted, host: Host
    ) -> None:
        self.workflow_id = process.workflow_id
        self.run_id = start.run_id
        self.parent_id = None if start.parent is None else start.parent[0]
        self._continue_after_events = start.continue_after_events
        self._definition = definition
        self._process = process
        self._host = host
        self._queries: dict[str, tuple[Callable[..., Any], Signature]] = {}

    def _may_wait(self) -> RunContext:
        # A query handler cannot await, so it is told here rather than handed something useless.
        process = self._process
        if process.read_only is not None and (refusal := process.refusal()):
            raise handles.exception_for(refusal[1])
        return process

    def _pack(self, signature: Signature, name: str, args: Any, kwargs: Any) -> bytes:
        try:
            return signature.pack(args, kwargs, self._host.limits)
        except InvalidValue:
            # A recorded call stands even if a constraint refuses it now, as "in the future" will.
            data = None if self._process.live else self._recorded_call(name, args, kwargs)
            if data is None:
                raise
            signature.unpack(data)
            return data

    def _recorded_call(self, name: str, args: Any, kwargs: Any) -> bytes | None:
        """Return what is stored for this call, if it is the next step or an undo of this turn."""
        process, step = self._process, self._process.expected()
        try:
            given = pack_call(args, kwargs, self._host.limits)
        except InvalidValue:
            return None
        data: bytes | None = getattr(step, "input_data", None)
        names = (getattr(step, "name", None), getattr(step, "workflow_type", None))
        if data is not None and name in names and same_call(data, given):
            return data
        return process.history.undos.get((process.turn, name, digest_of(load(given))))

    def _schedule(
        self, activity: Activity[..., Any], input_data: bytes, given: object
    ) -> Handle[Any]:
        process, origin = self._process, (activity.signature, given)
        tag, step = outcome = activities.schedule(
            process, activity.name, input_data, activity, origin
        )
        if tag != "ok":
            step = started(process, outcome)
        return handles.ActivityHandle(process, step, activity.signature.read_result)

    def _write(self, name: str, data: bytes) -> None:
        attempt = current.running.get(None)
        if attempt is not None and attempt.workflow_id == self.workflow_id:
            attempt.stream(name)._append(name, data)
        else:
            started(self._process, output.write(self._process, name, data, self._host.limits))

    def _routed(
        self,
        definition: Definition,
        input_data: bytes | None,
        what: str,
        args: tuple[Any, ...] = (),
        *,
        checked: bool = True,
    ) -> tuple[int, bytes]:
        """The version that a new run takes, and its input. If none fits, this run stalls.

        The code is not told, since what is loaded can differ on replay.
        """
        process, limits = self._process, self._host.limits
        if process.live and process.refusal() is None:
            try:
                routed = self._host.routed_for(definition)
                if input_data and (routed is not definition or not checked):
                    try:
                        input_data = routed.signature.admit(input_data, limits)
                    except InvalidValue:  # A dict may stand for another class in that version.
                        input_data = routed.signature.admit(pack_unvalidated(args, limits), limits)
                return routed.version, input_data or b""
            except InvalidValue as error:
                process.halt(CannotRun(f"it cannot {what}: {error}. Put that right, and retry it"))
        return definition.version, input_data or b""

    def _placed(self, options: QueueOptions) -> Placement:
        """Where a child goes. If the engine lacks the queue, this run stalls, as in `_routed`."""
        if unknown := sorted(options.keys() - QueueOptions.__annotations__.keys()):
            raise InvalidValue(
                f"spawn has no option {unknown[0]!r}, and a workflow's arguments are positional"
            )
        process, placement, known = self._process, placement_of_run(options), self._host.queues
        name = placement.queue
        is_unfit = name is not None and (name not in known or known[name].workers)
        if name is not None and is_unfit and process.live and process.refusal() is None:
            problem = holds_no_runs(name) if name in known else unknown_queue(name, known)
            process.halt(CannotRun(f"it cannot start its child: {problem}"))
        return placement

    def _named(self, name: str) -> Definition:
        """The code for a child of that name. A replay takes the version that was recorded."""
        version = getattr(self._process.expected(), "version", 0)
        definition = self._host.best_match(name, version)
        return definition_of(definition.owner) if definition.is_entity else definition

    def _continue(
        self, input_data: bytes, snapshot_data: bytes = b"", origin: Origin = NO_ORIGIN
    ) -> NoReturn:
        process = self._process
        if process.live and process.refusal() is None and (left := list(unhandled.work(process))):
            process.note(unhandled.note(process.turn, left))
        started(process, run_steps.continue_as_new(process, input_data, origin, snapshot_data))
        raise Dropped
