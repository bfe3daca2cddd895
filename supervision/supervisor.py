"""The supervisor: an ordinary server that traps exits, and does what the policy decides."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Collection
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
from aion_actors.supervision.policy import Action
from aion_actors.supervision.specs import Child, Supervisor
from aion_actors.supervision.stopping import stop_together

logger = logging.getLogger("aion_actors")


@attrs.define(eq=False)
class Slot:
    """A child's place in its supervisor."""

    child: Child
    id: str
    args: tuple[Any, ...]
    pid: Pid | None = None
    pending: _Restart | None = None
    """The restart that will start it, while it waits for one."""
    started_at: float = 0.0
    crashes_in_a_row: int = 0
    times_restarted: int = 0
    restarts: deque[float] | None = None
    """When it was restarted, if it has a budget of its own."""

    def start_over(self) -> None:
        """Forget its crashes."""
        self.crashes_in_a_row, self.restarts = 0, None


@attrs.define(eq=False)
class _Restart:
    """The message by which a supervisor tells itself to start a group again."""

    slots: list[Slot]
    failed: tuple[Slot, object] | None = None


class SupervisorServer(Server):
    """Its public coroutines are the management calls, which `Tree` has it make."""

    async def init(self, ctx: Process, spec: Supervisor) -> None:
        ctx.trap_exit = True
        self.spec = spec
        self._ctx = ctx
        self._now = ctx._scheduler.clock.monotonic
        self._within = spec.within_seconds()
        self._wait = spec.wait_strategy()
        self._slots: dict[str, Slot] = {}
        self._by_pid: dict[Pid, Slot] = {}
        self._restarts: deque[float] = deque()
        # Every significant child that is up or due a restart, and some that no longer are.
        self._significant: dict[Slot, None] = {}
        try:
            for child in spec.children:
                await self._start(self._add(child, child.id, child.args))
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
            if pid is not None and not pid._state.alive and (slot := self._by_pid.pop(pid, None)):
                slot.pid = None
                await self._ended(slot, message.reason)
        elif type(message) is _Restart:
            await self._restart(message)
        else:
            await super().handle_info(ctx, message)

    async def terminate(self, ctx: Process, reason: Any) -> None:
        if self.spec.strategy == "dynamic":
            await self._stop(*self._slots.values())
        for slot in reversed(list(self._slots.values())):
            await self._stop(slot)

    async def children(self) -> dict[str, Pid | None]:
        return {
            id: slot.pid if slot.pid is not None and slot.pid._state.alive else None
            for id, slot in self._slots.items()
        }

    async def start_child(self, child: Child) -> Pid:
        self.spec.check_child(child)
        slot = self._add(child, child.id, child.args)
        try:
            return await self._start(slot)
        except ChildStartError:
            self._drop(slot)
            raise

    async def terminate_child(self, id: str) -> None:
        slot = self._slot(id)
        slot.pending = None
        await self._stop(slot)
        if not policy.keeps_spec(self.spec, slot.child):
            self._drop(slot)

    async def restart_child(self, id: str) -> Pid:
        slot = self._stopped_slot(id)
        slot.start_over()
        return await self._start(slot)

    async def delete_child(self, id: str) -> None:
        self._drop(self._stopped_slot(id))

    def adopt(self, template: Child, id: str, args: tuple[Any, ...]) -> Slot:
        """Start a function child without a message, from anywhere on the scheduler's thread."""
        slot = self._add(template, id, args)
        self._launch(slot, template.start, args)
        return slot

    def disown(self, slot: Slot) -> None:
        """Forget a child, likewise. It is for the caller to see that its process ends."""
        self._drop(slot)
        slot.pending, slot.args = None, ()
        if slot.pid is not None:
            exits.unlink(self._ctx._state, slot.pid._state)
            self._by_pid.pop(slot.pid, None)

    @property
    def slots(self) -> Collection[Slot]:
        return self._slots.values()

    @property
    def running(self) -> bool:
        return self._ctx._state.alive and self._ctx._state.stopping is None

    def left_down(self, child: Child, reason: object) -> None:
        """For subclasses: a child has ended, and needs no restart."""

    def backing_off(self, slot: Slot) -> None:
        """For subclasses: a child is down, and will be restarted after a delay."""

    async def _ended(self, slot: Slot, reason: object, *, failed_to_start: bool = False) -> None:
        spec, child, now = self.spec, slot.child, self._now()
        restarts = self._restarts
        if spec.on_give_up is not None:
            restarts = slot.restarts = slot.restarts or deque()
        while restarts and now - restarts[0] > self._within:
            restarts.popleft()
        action, group = policy.decide(
            spec,
            child,
            reason,
            slot.id,
            self._slots,
            len(restarts),
            other_significant=child.significant and self._has_significant(),
            failed_to_start=failed_to_start,
        )
        if action is Action.RESTART:
            restarts.append(now)
            slot.times_restarted += 1
            self._ctx._scheduler.restarts[self._ctx._state.name or ""] += 1
            await self._plan_restart(slot, reason, [self._slots[id] for id in group])
        elif action is Action.FINISH:
            raise Exit("shutdown")
        elif action is Action.GIVE_UP:
            self._give_up(slot, reason)
        else:
            if action is Action.FORGET:
                self._drop(slot)
            self.left_down(child, reason)

    async def _plan_restart(self, ended: Slot, reason: object, group: list[Slot]) -> None:
        healthy = self._now() - ended.started_at > self._within
        ended.crashes_in_a_row = 1 if healthy else ended.crashes_in_a_row + 1
        delay = policy.delay_seconds(self._wait, ended.crashes_in_a_row)
        if logger.isEnabledFor(logging.WARNING):
            logger.warning(
                "Supervisor %s restarts child %r%s, which exited: %s",
                self._ctx._state.describe(),
                ended.id,
                f" in {delay:g} s" if delay else "",
                brief(reason),
            )
        restart = _Restart([slot for slot in group if slot.child.restart != "temporary"])
        for slot in reversed(group):
            await self._stop(slot)
            slot.pending = restart
            if slot.child.restart == "temporary":
                self._drop(slot)
            elif slot.child.significant:
                self._significant[slot] = None
        if delay:
            self.backing_off(ended)
            self._ctx._scheduler.alarms.after(delay, lambda: self._tell_self(restart))
        else:
            await self._restart(restart)

    async def _restart(self, restart: _Restart) -> None:
        if restart.failed is not None:
            (slot, reason), restart.failed = restart.failed, None
            if slot.pending is restart:
                slot.pending = None
                await self._ended(slot, reason, failed_to_start=True)
        for slot in restart.slots:
            # A later restart may have taken it over, or a management call cancelled it.
            if slot.pending is restart:
                try:
                    await self._start(slot)
                except ChildStartError as error:
                    # Through the mailbox, so that a shutdown gets in between tries.
                    slot.pending, restart.failed = restart, (slot, error.reason)
                    self._tell_self(restart)
                    return

    def _give_up(self, slot: Slot, reason: object) -> None:
        spec = self.spec
        if spec.on_give_up is None:
            logger.error(
                "Supervisor %s gives up: more than %d restart(s) within %g s. Child %r exited: %s",
                self._ctx._state.describe(),
                spec.max_restarts,
                self._within,
                slot.id,
                brief(reason),
            )
            raise Exit("shutdown")
        if not policy.keeps_spec(spec, slot.child):
            self._drop(slot)
        try:
            spec.on_give_up(slot.id, reason)
        except Exception:
            logger.exception("on_give_up failed for child %r", slot.id)
        if policy.finishes(spec, slot.child, other_significant=self._has_significant()):
            raise Exit("shutdown")

    async def _start(self, slot: Slot) -> Pid:
        """Return once the child is up: a server past `init`, a function at its first wait."""
        slot.pending = None
        try:
            await self._clear_name(slot.child)
            self._heed_stop()
            pid = self._spawn(slot)
        except AionError as error:
            raise _start_error(slot.child, error) from error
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
            raise _start_error(slot.child, pid._state.reason)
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
            behaviour, args = SupervisorServer, (behaviour,)
        elif isinstance(behaviour, type) and issubclass(behaviour, pykka.ThreadingActor):
            behaviour, args = HostedActor, (behaviour, *args)
        return self._launch(slot, behaviour, args)

    def _launch(self, slot: Slot, behaviour: Any, args: tuple[Any, ...]) -> Pid:
        child, ctx = slot.child, self._ctx
        slot.started_at = self._now()
        state = prepare(ctx._scheduler, behaviour, args, child.capacity)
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
        if running := [(slot.pid, slot.child.shutdown_seconds()) for slot in slots if slot.pid]:
            await stop_together(self._ctx, running)
        for slot in slots:
            if slot.pid is not None:
                self._by_pid.pop(slot.pid, None)
                slot.pid = None

    def _tell_self(self, restart: _Restart) -> None:
        mailbox.deliver(self._ctx._state, restart)

    def _has_significant(self) -> bool:
        while self._significant:
            slot, _ = self._significant.popitem()
            if slot.pid or slot.pending:
                self._significant[slot] = None
                return True
        return False

    def _add(self, child: Child, id: str, args: tuple[Any, ...]) -> Slot:
        if id in self._slots:
            raise InvalidValue(f"the supervisor already has a child with the id {id!r}")
        slot = self._slots[id] = Slot(child, id, args)
        return slot

    def _drop(self, slot: Slot) -> None:
        if self._slots.get(slot.id) is slot:
            del self._slots[slot.id]
            self._significant.pop(slot, None)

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


def _start_error(child: Child, reason: object) -> ChildStartError:
    cause = str(reason) if isinstance(reason, ChildStartError) else brief(reason)
    error = ChildStartError(f"child {child.id!r} failed to start: {cause}", child.id, reason)
    if isinstance(reason, BaseException):
        error.__cause__ = reason
    return error
