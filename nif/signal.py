"""Signals: receive the next of a name, and send one to another run."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator

from aion_actors.history.run_history import UPDATES, Queued, queue_name
from aion_actors.model import events
from aion_actors.model.calls import NO_LIMITS
from aion_actors.model.differences import NO_ORIGIN, Origin
from aion_actors.model.errors import InvalidValue
from aion_actors.model.intake import Intake
from aion_actors.nif import timer
from aion_actors.nif.context import RunContext, SignalQueue, Source, Step, Watcher
from aion_actors.nif.outcomes import Outcome, TimedOut
from aion_actors.nif.set_aside import Misfit, SetAside
from aion_actors.nif.waiting import wait

logger = logging.getLogger("aion_actors")

_TIMED_OUT: Outcome = ("error", TimedOut())
_MISFITS = (events.SignalSetAside, events.SignalSkipped)


class SendStep(Step):
    __slots__ = ()


class Receive(Source):
    """A wish for the oldest signal of a name that fits. It does nothing until it is waited for.

    `intake` says which payloads fit, and turns them into values.
    """

    __slots__ = (
        "_deadline",
        "_number",
        "_outcome",
        "claims",
        "intake",
        "name",
        "since",
        "timeout_seconds",
    )

    def __init__(
        self,
        ctx: RunContext,
        name: str,
        intake: Intake,
        timeout_seconds: float | None = None,
    ) -> None:
        super().__init__(ctx)
        self.name = name
        self.intake = intake
        self.timeout_seconds = timeout_seconds
        self._number = ctx.receives = ctx.receives + 1
        # How many `gather` and `race` calls may yet give its payload to the code.
        self.claims = 0
        self._deadline: timer.TimerStep | None = None
        self._outcome = _TIMED_OUT

    def poll(self, ctx: RunContext) -> int | None:
        while (tick := self.peek(ctx)) is not None and not self.confirm(ctx):
            pass
        return tick

    def peek(self, ctx: RunContext) -> int | None:
        if self.tick is not None:
            return self.tick
        if self._deadline is not None and self._deadline.tick is not None:
            return self._deadline.tick
        if ctx.set_aside and (misfit := self._restorable(ctx)) is not None:
            return misfit.tick
        queue = ctx.signals.get(self.name)
        if queue is None or not queue.signals or ctx.gone:
            return None
        # In a backlog, where all is revealed at once, an older update still has to go first.
        tick, updates = (
            queue.signals[0][0],
            ctx.signals.get(UPDATES) if ctx.begins_updates else None,
        )
        return None if updates and updates.signals and updates.signals[0][0] < tick else tick

    def confirm(self, ctx: RunContext) -> bool:
        deadline = self._deadline
        if self.tick is not None or (deadline is not None and deadline.tick is not None):
            return True
        if ctx.set_aside and (misfit := self._restorable(ctx)) is not None:
            position = (ctx.turn, ctx.next_ordinal)
            ctx.issue(events.SignalRestored(*position, self.name, misfit.signal.seq, self._number))
            restore(ctx, misfit)
        return self._read_first(ctx, ctx.signals[self.name])

    def rank(self) -> int:
        return self._number

    def first(self, ctx: RunContext) -> Queued:
        """Return the signal that `take` would consume."""
        return ctx.signals[self.name].signals[0][1]

    def take(self, ctx: RunContext) -> Outcome:
        if self.tick is None:
            if self._deadline is not None and self._deadline.tick is not None:
                self.tick, self._outcome = self._deadline.tick, _TIMED_OUT
            elif self.claims:
                self.tick, signal = ctx.unseen[self] = ctx.signals[self.name].signals.popleft()
                ctx.last_taken = signal.seq
            else:
                self.tick = ctx.consume(ctx.signals[self.name])[0]
            self._leave_line(ctx)
            if len(self.watchers) > 1:
                self.announce(ctx)
        return self._outcome

    def watch(self, ctx: RunContext, watcher: Watcher) -> None:
        if not self.watchers:
            self.since = ctx.now_microseconds
            _queue(ctx, self.name).receivers[self] = None
            if self.timeout_seconds is not None:
                due = timer.due_after(ctx, self.timeout_seconds)
                self._deadline = timer.begin(ctx, due, None, is_timeout=True)
                self._deadline.watch(ctx, self)
        super().watch(ctx, watcher)

    def unwatch(self, ctx: RunContext, watcher: Watcher) -> None:
        super().unwatch(ctx, watcher)
        if not self.watchers and self.tick is None:
            self._leave_line(ctx)

    def notify(self, ctx: RunContext, *, first: bool) -> None:
        self.announce(ctx)

    def _leave_line(self, ctx: RunContext) -> None:
        deadline, self._deadline = self._deadline, None
        if deadline is not None:
            deadline.unwatch(ctx, self)
            deadline.abandon(ctx)
        queue = ctx.signals.get(self.name)
        if queue is not None:
            queue.receivers.pop(self, None)
            if queue.signals:
                _offer(ctx, queue)
            elif not queue.receivers:
                del ctx.signals[self.name]

    def _restorable(self, ctx: RunContext) -> Misfit | None:
        """The signal that was set aside and that this is to take, if there is one."""
        aside = ctx.set_aside.get(self.name)
        if aside is None or ctx.gone:
            return None
        # What fits depends on the code that is loaded, so a replay goes by the record alone.
        recorded = ctx.expected()
        if ctx.live:
            misfit = aside.oldest_for(self.intake)
        elif isinstance(recorded, events.SignalRestored) and recorded.receive == self._number:
            misfit = aside.numbered(recorded.signal_seq)
        else:
            return None
        # A signal that has been put back in the queue can be older, and then it goes first.
        queue = ctx.signals.get(self.name)
        if misfit and queue and queue.signals and queue.signals[0][0] < misfit.tick:
            return None
        return misfit

    def _read_first(self, ctx: RunContext, queue: SignalQueue) -> bool:
        """Read the first of the queue, and say whether it fits. If not, it has left the queue."""
        signal = queue.signals[0][1]
        if isinstance(signal, events.UpdateRequested):
            self._outcome = ("ok", signal)
            return True
        # A misfit stands on replay even if the type has since changed and the payload now fits.
        recorded = None if ctx.live else ctx.expected()
        if isinstance(recorded, _MISFITS) and recorded.signal_seq == signal.seq:
            kind, problem = type(recorded), recorded.problem
        else:
            try:
                self._outcome = ("ok", self._read(ctx, signal))
                return True
            except InvalidValue as error:
                kind, problem = events.SignalSetAside, str(error)
        ctx.issue(kind(ctx.turn, ctx.next_ordinal, self.name, signal.seq, problem))
        if kind is events.SignalSkipped:
            ctx.consume(queue)
        else:
            self._set_aside(ctx, queue, Misfit(queue.signals.popleft()[0], signal, problem))
        return False

    def _read(self, ctx: RunContext, signal: events.SignalReceived) -> object:
        """Validate a payload once, and on replay read what that has built."""
        data, intake = signal.payload_data, self.intake
        if not ctx.live:
            recorded = ctx.expected()
            if isinstance(recorded, events.SignalValidated) and recorded.signal_seq == signal.seq:
                data = recorded.payload_data
        elif intake.builds:
            data = intake.settle(data, "value", NO_LIMITS)
        value = intake.read(data)
        if data is not signal.payload_data:
            position = (ctx.turn, ctx.next_ordinal)
            ctx.issue(events.SignalValidated(*position, self.name, signal.seq, data))
        return value

    def _set_aside(self, ctx: RunContext, queue: SignalQueue, misfit: Misfit) -> None:
        ctx.set_aside.setdefault(self.name, SetAside()).add(misfit)
        ctx.history.has_set_aside = True
        for other in queue.receivers:
            if other is not self:
                other.announce(ctx)
        if ctx.live:
            logger.warning(
                "Workflow %r set aside a signal %r, to keep until code can read it: %r",
                ctx.workflow_id,
                self.name,
                misfit.problem,
            )


def receive(ctx: RunContext, wish: Receive) -> Outcome:
    """Gives the payload, or the error `TimedOut`."""
    outcome = wait(ctx, wish, Receive)
    if ctx.unseen and outcome[0] == "ok":
        hand_over(ctx, wish)
    return outcome


def hand_over(ctx: RunContext, wish: Receive) -> None:
    """The code is given what `wish` has taken, which consumes the signal."""
    if wish in ctx.unseen:
        ctx.count_consumed(ctx.unseen.pop(wish)[1])


def give_up(ctx: RunContext, wish: Receive) -> None:
    """A `gather` or `race` ends without giving the code what `wish` may have taken."""
    wish.claims -= 1
    if not wish.claims and not wish.watchers and wish in ctx.unseen:
        _return(ctx, wish)


def return_all(ctx: RunContext) -> None:
    """The run is ending, so no wait will give the code what it has taken."""
    for wish in list(ctx.unseen):
        _return(ctx, wish)


def _return(ctx: RunContext, wish: Source) -> None:
    tick, signal = ctx.unseen.pop(wish)
    returned = events.SignalReturned(ctx.turn, ctx.next_ordinal, signal.name, signal.seq)
    # A history without the record went on without the signal, and has to replay that way.
    recorded = ctx.expected()
    if ctx.live or (
        isinstance(recorded, events.SignalReturned) and recorded.signal_seq == signal.seq
    ):
        ctx.issue(returned)
        wish.tick = None
        _offer(ctx, _put_back(ctx, tick, signal))
    else:
        ctx.count_consumed(signal)


def restore(ctx: RunContext, misfit: Misfit) -> None:
    """Move a signal that was set aside back into its queue."""
    aside = ctx.set_aside[misfit.signal.name]
    aside.remove(misfit)
    if not aside.misfits:
        del ctx.set_aside[misfit.signal.name]
    _put_back(ctx, misfit.tick, misfit.signal)


def _put_back(ctx: RunContext, tick: int, signal: Queued) -> SignalQueue:
    queue = _queue(ctx, signal.name)
    older = itertools.takewhile(lambda each: each[0] < tick, queue.signals)
    queue.signals.insert(sum(1 for _ in older), (tick, signal))
    return queue


def waiting_for_set_aside(ctx: RunContext) -> Iterator[Receive]:
    """The receives that wait for a name of which signals have been set aside."""
    for name in ctx.set_aside:
        for wish in ctx.signals[name].receivers if name in ctx.signals else ():
            if isinstance(wish, Receive):
                yield wish


def can_restore(ctx: RunContext) -> bool:
    """After a replay: whether the code that is loaded now can read a signal that it waits for."""
    wishes = waiting_for_set_aside(ctx)
    return any(ctx.set_aside[wish.name].oldest_for(wish.intake) for wish in wishes)


def send(
    ctx: RunContext,
    workflow_id: str,
    name: str,
    payload_data: bytes,
    origin: Origin = NO_ORIGIN,
) -> Outcome:
    """Send a signal with this turn's commit. Gives its step."""
    if refusal := ctx.refusal():
        return refusal
    sent = events.SignalSent(ctx.turn, ctx.next_ordinal, workflow_id, name, payload_data)
    command = ctx.issue(sent, origin)
    step = ctx.steps[command.ordinal] = SendStep(ctx, command)
    return ("ok", step)


def await_delivery(ctx: RunContext, step: Step) -> Outcome:
    """Gives `SignalDelivered` or `SignalRefused`."""
    return wait(ctx, step, SendStep)


def arrive(ctx: RunContext, signal: Queued) -> None:
    """Reveal a signal, or an update."""
    queue = _queue(ctx, queue_name(signal))
    queue.signals.append((ctx.tick, signal))
    _offer(ctx, queue)


def offer_all(ctx: RunContext) -> None:
    """Have receives look again at signals that an update was holding back."""
    for queue in ctx.signals.values():
        if queue.signals:
            _offer(ctx, queue)


def _offer(ctx: RunContext, queue: SignalQueue) -> None:
    # Only the first in line is woken. When it leaves, it offers what is left to the next.
    if queue.receivers:
        next(iter(queue.receivers)).announce(ctx)
    if ctx.on_queued is not None:
        tick, first = queue.signals[0]
        ctx.on_queued(queue_name(first), tick)


def _queue(ctx: RunContext, name: str) -> SignalQueue:
    queue = ctx.signals.get(name)
    if queue is None:
        queue = ctx.signals[name] = SignalQueue()
    return queue
