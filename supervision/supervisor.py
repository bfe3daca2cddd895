"""The supervisor: an ordinary server that traps exits, and does what the policy decides."""

from __future__ import annotations

import functools
import logging
import math
from typing import Any

import attrs
import pykka

from aion_actors.model.errors import AionError, ChildStartError, Exit, InvalidValue
from aion_actors.runtime import exits, mailbox, requests
from aion_actors.runtime.coroutines import give_way, park
from aion_actors.runtime.exits import brief
from aion_actors.runtime.hosted_actor import HostedActor
from aion_actors.runtime.messages import Exited, Refusal, is_reason
from aion_actors.runtime.process import Process, launch, prepare
from aion_actors.runtime.replies import ProcessReply
from aion_actors.runtime.server import Server
from aion_actors.runtime.state import Pid, ProcessState, Stopping
from aion_actors.supervision import policy
from aion_actors.supervision.rules import Restart, Slot, SupervisorRules, start_error
from aion_actors.supervision.specs import Child, Supervisor
from aion_actors.supervision.stopping import stop_together

logger = logging.getLogger("aion_actors")


class SupervisorServer(SupervisorRules, Server):
    """Its public coroutines are the management calls, which `Tree` has it make."""

    has_runs = False
    """Whether its children are the processes of runs, each under its workflow id."""

    async def init(self, ctx: Process, spec: Supervisor, path: str = "") -> None:
        """`path` stands for its name in the ids of its workflows, if it has no name."""
        ctx.trap_exit = True
        self._set_spec(spec)
        self._ctx = ctx
        self._path = ctx._state.name or path
        self._now = ctx._scheduler.clock.monotonic  # type: ignore[method-assign]
        self._by_pid: dict[Pid, Slot] = {}
        try:
            for child in spec.children:
                await self._start(self._add(self._named(child), child.id, child.args))
        except (ChildStartError, Stopping) as error:
            await self.terminate(ctx, error)
            raise Exit(error.reason if isinstance(error, Stopping) else error) from None

    async def handle_call(self, ctx: Process, message: Any) -> Any:
        return Refusal(InvalidValue("a supervisor takes no calls; use runtime.tree(pid)"))

    async def handle_cast(self, ctx: Process, message: Any) -> None:
        await super().handle_info(ctx, message)

    async def handle_info(self, ctx: Process, message: Any) -> None:
        if type(message) is Exited:
            pid = message.pid
            # A child that is alive has only sent an exit signal, and must not be lost sight of.
            if (
                isinstance(pid, Pid)
                and not pid._state.alive
                and (slot := self._by_pid.pop(pid, None))
            ):
                slot.pid = None
                slot.why_down = slot.why_down or f"it exited: {brief(message.reason)}"
                await self._ended(slot, message.reason)
        elif type(message) is Restart:
            await self._restart(message)
        else:
            await super().handle_info(ctx, message)

    async def terminate(self, ctx: Process, reason: Any) -> None:
        await self._stop_all()

    async def children(self) -> dict[str, Pid | None]:
        return {
            id: slot.pid if slot.pid is not None and slot.pid._state.alive else None
            for id, slot in self._slots.items()
        }

    async def start_child(self, child: Child) -> Pid:
        self.spec.check_child(child)
        slot = self._add(self._named(child), child.id, child.args)
        try:
            return await self._start(slot)
        except ChildStartError:
            self._drop(slot)
            raise

    async def terminate_child(self, id: str) -> None:
        slot = self._slot(id)
        slot.pending = None
        await self._stop(slot)
        slot.why_down = slot.why_down or "terminate_child has stopped it"
        if not policy.keeps_spec(self.spec, slot.child):
            self._drop(slot)

    async def restart_child(self, id: str) -> Pid:
        slot = self._stopped_slot(id)
        slot.start_over()
        return await self._start(slot)

    async def delete_child(self, id: str) -> None:
        self._drop(self._stopped_slot(id))

    def adopt(self, template: Child, id: str, args: tuple[Any, ...]) -> Slot:
        """Start the process of the run `id` without a message, from anywhere on this thread."""
        slot = self._add(template, id, args)
        self._launch(slot, template.start, args, id)
        return slot

    def disown(self, slot: Slot) -> None:
        """Forget a child, likewise. It is for the caller to see that its process ends."""
        self._drop(slot)
        slot.pending, slot.args = None, ()
        if slot.pid is not None:
            exits.unlink(self._ctx._state, slot.pid._state)
            self._by_pid.pop(slot.pid, None)

    @property
    def running(self) -> bool:
        return self._ctx._state.alive and self._ctx._state.stopping is None

    def restarting(self, slot: Slot, delay_seconds: float) -> None:
        self._ctx._scheduler.restarts[self._ctx._state.name or ""] += 1

    def _exit_for(self, slot: Slot, reason: object) -> Exit:
        """The exit's reason is only "shutdown", so the cause is left with the supervisor above."""
        state = self._ctx._state
        parent = state.tied().parent
        above = parent.ties.server if parent is not None and parent.ties is not None else None
        if isinstance(above, SupervisorServer) and (own := above._by_pid.get(state.pid)):
            own.why_down = (
                f"it gave up on child {slot.id!r} after {self.spec.max_restarts} restart(s) "
                f"within {self._within:g} s; {slot.why_down}"
            )
        return super()._exit_for(slot, reason)

    def _is_up(self, slot: Slot) -> bool:
        return slot.pid is not None

    def _log(self, level: int, message: str, *args: object) -> None:
        logger.log(level, f"Supervisor %s {message}", self._ctx._state.describe(), *args)

    def _restart_later(self, restart: Restart, seconds: float) -> None:
        tell_self = functools.partial(mailbox.deliver, self._ctx._state, restart)
        if seconds:
            self._ctx._scheduler.alarms.after(seconds, tell_self)
        else:
            tell_self()

    def _named(self, child: Child) -> Child:
        """A workflow's process has the workflow id as its name, so only one supervisor has it."""
        if not child.is_workflow or child.name is not None:
            return child
        return attrs.evolve(child, name=self._path_of(child))

    def _path_of(self, child: Child) -> str:
        return f"{self._path}.{child.id}" if self._path else child.id

    async def _start(self, slot: Slot) -> Pid:
        """Return once the child is up: a server past `init`, a function at its first wait."""
        slot.pending = None
        try:
            await self._clear_name(slot.child)
            self._heed_stop()
            pid = self._spawn(slot)
        except AionError as error:
            raise _failed_to_start(slot, error) from error
        if not pid._state.graceful:
            await give_way()
            return pid
        state, reply = self._ctx._state, ProcessReply(self._ctx._state)
        requests.begin_init_wait(reply, pid._state)
        # As a call would, so that an `init` that calls its supervisor is refused and not stuck.
        state.tied().calling = (pid._state, reply)
        await self._wait_to_start(reply)
        if reply.error is not None:
            del self._by_pid[pid]
            slot.pid = None
            raise _failed_to_start(slot, pid._state.reason)
        return pid

    async def _wait_to_start(self, reply: ProcessReply) -> None:
        while not reply.done:
            self._heed_stop()
            self._ctx._state.parked = "starting a child"
            await park()

    def _heed_stop(self) -> None:
        if self._ctx._state.stopping is not None:
            raise self._ctx._state.stopping

    def _spawn(self, slot: Slot) -> Pid:
        behaviour, args = slot.child.start, slot.args
        if isinstance(behaviour, Supervisor):
            behaviour, args = SupervisorServer, (behaviour, self._path_of(slot.child))
        elif slot.child.is_workflow:
            if self._ctx._scheduler.runs is None:
                raise InvalidValue("a workflow needs an engine: supervise it on engine.runtime")
            behaviour, args = self._ctx._scheduler.runs.as_process(slot.child)
        elif isinstance(behaviour, type) and issubclass(behaviour, pykka.ThreadingActor):
            behaviour, args = HostedActor, (behaviour, *args)
        return self._launch(slot, behaviour, args, slot.id if self.has_runs else None)

    def _launch(self, slot: Slot, behaviour: Any, args: tuple[Any, ...], run: str | None) -> Pid:
        child, ctx = slot.child, self._ctx
        slot.started_at, slot.why_down = self._now(), None
        state = prepare(ctx._scheduler, behaviour, args, child.capacity)
        state.holds_run = run
        launch(state, child.name)
        exits.link_child(ctx._state, state)
        pid = slot.pid = state.pid
        self._by_pid[pid] = slot
        if child.significant:
            self._significant[slot] = None
        return pid

    async def _clear_name(self, child: Child) -> None:
        """A supervisor that was killed can leave a child behind, still holding its name."""
        names = self._ctx._scheduler.names
        while child.name and (holder := names.get(child.name)) and (orphan := _orphan_of(holder)):
            if is_supervisor(orphan):
                # It is already stopping its children, in their order and within their limits.
                reply = ProcessReply(self._ctx._state)
                requests.begin_join(reply, orphan)
                await self._wait_to_start(reply)
            else:
                await stop_together(self._ctx, [(orphan.pid, child.shutdown_seconds())])

    async def _stop(self, *slots: Slot) -> None:
        if running := [(slot.pid, _patience(slot.child)) for slot in slots if slot.pid]:
            await stop_together(self._ctx, running)
        for slot in slots:
            if slot.pid is not None:
                self._by_pid.pop(slot.pid, None)
                slot.pid = None

    def _slot(self, id: str) -> Slot:
        slot = self._slots.get(id) if isinstance(id, str) else None
        if slot is None:
            raise InvalidValue(f"the supervisor has no child with the id {brief(id)}")
        return slot

    def _stopped_slot(self, id: str) -> Slot:
        slot = self._slot(id)
        if slot.pid is not None or slot.pending is not None:
            doing = "running" if slot.pid is not None else "about to be restarted"
            raise InvalidValue(f"child {id!r} is {doing}; call terminate_child first")
        return slot


def _failed_to_start(slot: Slot, reason: object) -> ChildStartError:
    error = start_error(slot.child, reason)
    slot.why_down = str(error)
    return error


def _patience(child: Child) -> float | None:
    """A workflow's process keeps to the limit itself, and must live to terminate its run."""
    return math.inf if child.is_workflow else child.shutdown_seconds()


def is_supervisor(state: ProcessState) -> bool:
    return state.ties is not None and isinstance(state.ties.server, SupervisorServer)


def _orphan_of(state: ProcessState) -> ProcessState | None:
    """The process, or the supervisor above it, whose own supervisor has been killed."""
    while state.ties is not None and (parent := state.ties.parent) is not None:
        if not parent.alive:
            # The dead keep no server, so this is as much as shows that it was a supervisor.
            supervised = parent.graceful and parent.trap_exit
            return state if supervised and is_reason(parent.reason, "killed") else None
        if not is_supervisor(parent):
            break
        state = parent
    return None
