"""Signals: receive the next of a name, and send one to another run."""

from __future__ import annotations

import logging
from collections.abc import Callable

from aion_actors.history.run_history import UPDATES, Queued, queue_name
from aion_actors.model import events
from aion_actors.model.errors import InvalidValue
from aion_actors.nif import timer
from aion_actors.nif.context import ProcessContext, SignalQueue
from aion_actors.nif.outcomes import Outcome, TimedOut
from aion_actors.nif.sources import Source, Step, Watcher
from aion_actors.nif.waiting import wait

logger = logging.getLogger("aion_actors")


class SendStep(Step):
    __slots__ = ()


class Receive(Source):
    """A wish for the next signal of a name. It does nothing until it is waited for.

    `read` turns a payload into the value, or raises `InvalidValue` if it does not fit.
    """

    __slots__ = ("_deadline", "_outcome", "name", "read", "since", "timeout_seconds")

    def __init__(
        self,
        ctx: ProcessContext,
        name: str,
        read: Callable[[bytes], object],
        timeout_seconds: float | None = None,
    ) -> None:
        super().__init__(ctx)
        self.name = name
        self.read = read
        self.timeout_seconds = timeout_seconds
        self._deadline: timer.TimerStep | None = None
        self._outcome: Outcome = ("error", TimedOut())

    def poll(self, ctx: ProcessContext) -> int | None:
        while (tick := self.peek(ctx)) is not None and not self.confirm(ctx):
            pass
        return tick

    def peek(self, ctx: ProcessContext) -> int | None:
        if self.tick is not None:
            return self.tick
        if self._deadline is not None and self._deadline.tick is not None:
            return self._deadline.tick
        queue = ctx.signals.get(self.name)
        if queue is None or not queue.signals or ctx.gone:
            return None
        # In a backlog, where all is revealed at once, an older update still has to go first.
        tick, updates = (
            queue.signals[0][0],
            ctx.signals.get(UPDATES) if ctx.begins_updates else None,
        )
        return None if updates and updates.signals and updates.signals[0][0] < tick else tick

    def confirm(self, ctx: ProcessContext) -> bool:
        deadline = self._deadline
        if self.tick is not None or (deadline is not None and deadline.tick is not None):
            return True
        queue = ctx.signals[self.name]
        if self._fits(ctx, queue.signals[0][1]):
            return True
        ctx.consume(queue)
        return False

    def take(self, ctx: ProcessContext) -> Outcome:
        if self.tick is None:
            if self._deadline is not None and self._deadline.tick is not None:
                self.tick, self._outcome = self._deadline.tick, ("error", TimedOut())
            else:
                self.tick = ctx.consume(ctx.signals[self.name])[0]
            self._leave_line(ctx)
            if len(self.watchers) > 1:
                self.announce(ctx)
        return self._outcome

    def watch(self, ctx: ProcessContext, watcher: Watcher) -> None:
        if not self.watchers:
            self.since = ctx.now_microseconds
            _queue(ctx, self.name).receivers[self] = None
            if self.timeout_seconds is not None:
                due = timer.due_after(ctx, self.timeout_seconds)
                self._deadline = timer.begin(ctx, due, None, is_timeout=True)
                self._deadline.watch(ctx, self)
        super().watch(ctx, watcher)

    def unwatch(self, ctx: ProcessContext, watcher: Watcher) -> None:
        super().unwatch(ctx, watcher)
        if not self.watchers and self.tick is None:
            self._leave_line(ctx)

    def notify(self, ctx: ProcessContext, *, first: bool) -> None:
        self.announce(ctx)

    def _leave_line(self, ctx: ProcessContext) -> None:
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

    def _fits(self, ctx: ProcessContext, signal: Queued) -> bool:
        if isinstance(signal, events.UpdateRequested):
            self._outcome = ("ok", signal)
            return True
        # A skip stands on replay even if the type has since changed and the payload now fits.
        recorded = None if ctx.live else ctx.expected()
        if isinstance(recorded, events.SignalSkipped) and recorded.signal_seq == signal.seq:
            problem = recorded.problem
        else:
            try:
                self._outcome = ("ok", self.read(signal.payload_data))
                return True
            except InvalidValue as error:
                problem = str(error)
        ctx.issue(events.SignalSkipped(ctx.turn, ctx.next_ordinal, self.name, signal.seq, problem))
        if ctx.live:
            logger.warning(
                "Workflow %r skipped a signal %r whose payload does not fit: %r",
                ctx.workflow_id,
                self.name,
                problem,
            )
        return False


def receive(ctx: ProcessContext, wish: Receive) -> Outcome:
    """Gives the payload, or the error `TimedOut`."""
    return wait(ctx, wish, Receive)


def send(ctx: ProcessContext, workflow_id: str, name: str, payload_data: bytes) -> Outcome:
    """Send a signal with this turn's commit. Gives its step."""
    if refusal := ctx.refusal():
        return refusal
    sent = events.SignalSent(ctx.turn, ctx.next_ordinal, workflow_id, name, payload_data)
    command = ctx.issue(sent)
    step = ctx.steps[command.ordinal] = SendStep(ctx, command)
    return ("ok", step)


def await_delivery(ctx: ProcessContext, step: Step) -> Outcome:
    """Gives `SignalDelivered` or `SignalRefused`."""
    return wait(ctx, step, SendStep)


def arrive(ctx: ProcessContext, signal: Queued) -> None:
    """Reveal a signal, or an update."""
    queue = _queue(ctx, queue_name(signal))
    queue.signals.append((ctx.tick, signal))
    _offer(ctx, queue)


def offer_all(ctx: ProcessContext) -> None:
    """Have receives look again at signals that an update was holding back."""
    for queue in ctx.signals.values():
        if queue.signals:
            _offer(ctx, queue)


def _offer(ctx: ProcessContext, queue: SignalQueue) -> None:
    # Only the first in line is woken. When it leaves, it offers what is left to the next.
    if queue.receivers:
        next(iter(queue.receivers)).announce(ctx)


def _queue(ctx: ProcessContext, name: str) -> SignalQueue:
    queue = ctx.signals.get(name)
    if queue is None:
        queue = ctx.signals[name] = SignalQueue()
    return queue
