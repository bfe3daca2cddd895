"""What every supervisor remembers of its children, and the order in which it acts on a decision.

A supervisor process and a durable supervisor are both made of this. They differ only in how they
start a child, stop one, and wait.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Collection
from typing import Any

import attrs

from aion_actors.model.errors import ChildStartError, Exit, InvalidValue
from aion_actors.runtime.exits import brief
from aion_actors.runtime.state import Pid
from aion_actors.supervision import policy
from aion_actors.supervision.policy import Action
from aion_actors.supervision.specs import Child, Supervisor

logger = logging.getLogger("aion_actors")


@attrs.define(eq=False)
class Slot:
    """A child's place in its supervisor."""

    child: Child
    id: str
    args: tuple[Any, ...]
    pid: Pid | None = None
    pending: Restart | None = None
    """The restart that will start it, while it waits for one."""
    started_at: float = 0.0
    crashes_in_a_row: int = 0
    times_restarted: int = 0
    restarts: deque[float] | None = None
    """When it was restarted, if it has a budget of its own."""
    why_down: str | None = None
    """From the end of its process until the start of the next."""

    def start_over(self) -> None:
        """Forget its crashes."""
        self.crashes_in_a_row, self.restarts = 0, None


@attrs.define(eq=False)
class Restart:
    """A group that is to be started again. `failed` is a member that did not start, and why."""

    slots: list[Slot]
    failed: tuple[Slot, object] | None = None


class SupervisorRules:
    """Its coroutines raise `Exit` when the supervisor is to stop its children and end."""

    def _set_spec(self, spec: Supervisor) -> None:
        self.spec = spec
        self._within = spec.within_seconds()
        self._wait = spec.wait_strategy()
        self._slots: dict[str, Slot] = {}
        self._restarts: deque[float] = deque()
        # Every significant child that is up or due a restart, and some that no longer are.
        self._significant: dict[Slot, None] = {}

    @property
    def slots(self) -> Collection[Slot]:
        return self._slots.values()

    # What each kind of supervisor supplies.

    def _now(self) -> float:
        raise NotImplementedError

    def _is_up(self, slot: Slot) -> bool:
        raise NotImplementedError

    async def _start(self, slot: Slot) -> object:
        """Return once the child is up, or raise `ChildStartError`."""
        raise NotImplementedError

    async def _stop(self, *slots: Slot) -> None:
        """Return once they are down."""
        raise NotImplementedError

    def _restart_later(self, restart: Restart, seconds: float) -> None:
        """Have `_restart` called after that delay, and after whatever has happened by then."""
        raise NotImplementedError

    def _log(self, level: int, message: str, *args: object) -> None:
        """`message` goes on from the supervisor's name."""
        raise NotImplementedError

    def restarting(self, slot: Slot, delay_seconds: float) -> None:
        """For subclasses: a child is down, its group has stopped, and it is to be restarted."""

    def left_down(self, child: Child, reason: object) -> None:
        """For subclasses: a child has ended, and needs no restart."""

    def _exit_for(self, slot: Slot, reason: object) -> Exit:
        """Return what ends a supervisor whose budget that child has spent."""
        return Exit("shutdown")

    # The rules.

    async def _stop_all(self) -> None:
        if self.spec.strategy == "dynamic":
            await self._stop(*self._slots.values())
        for slot in reversed(list(self._slots.values())):
            slot.pending = None
            await self._stop(slot)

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
            when = f" in {delay:g} s" if delay else ""
            message = "restarts child %r%s, which exited: %s"
            self._log(logging.WARNING, message, ended.id, when, brief(reason))
        restart = Restart([slot for slot in group if slot.child.restart != "temporary"])
        for slot in reversed(group):
            await self._stop(slot)
            slot.pending = restart
            if slot.child.restart == "temporary":
                self._drop(slot)
            elif slot.child.significant:
                self._significant[slot] = None
        self.restarting(ended, delay)
        if delay:
            self._restart_later(restart, delay)
        else:
            await self._restart(restart)

    async def _restart(self, restart: Restart) -> None:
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
                    # Not at once, so that a shutdown gets in between tries.
                    slot.pending, restart.failed = restart, (slot, error.reason)
                    self._restart_later(restart, 0)
                    return

    def _give_up(self, slot: Slot, reason: object) -> None:
        spec = self.spec
        if spec.on_give_up is None:
            message = "gives up: more than %d restart(s) within %g s. Child %r exited: %s"
            self._log(
                logging.ERROR, message, spec.max_restarts, self._within, slot.id, brief(reason)
            )
            raise self._exit_for(slot, reason)
        if not policy.keeps_spec(spec, slot.child):
            self._drop(slot)
        try:
            spec.on_give_up(slot.id, reason)
        except Exception:
            logger.exception("on_give_up failed for child %r", slot.id)
        if policy.finishes(spec, slot.child, other_significant=self._has_significant()):
            raise Exit("shutdown")

    def _has_significant(self) -> bool:
        while self._significant:
            slot, _ = self._significant.popitem()
            if self._is_up(slot) or slot.pending:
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


def start_error(child: Child, reason: object) -> ChildStartError:
    cause = str(reason) if isinstance(reason, ChildStartError) else brief(reason)
    error = ChildStartError(f"child {child.id!r} failed to start: {cause}", child.id, reason)
    if isinstance(reason, BaseException):
        error.__cause__ = reason
    return error
