"""The state that every NIF works on: one run, its branches, and the things that they wait for."""

from __future__ import annotations

import contextvars
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

import attrs

from aion_actors.history import resolver
from aion_actors.history.rewind import EFFECTS
from aion_actors.history.run_history import Queued, RunHistory
from aion_actors.model import events
from aion_actors.model.differences import NO_ORIGIN, Origin
from aion_actors.model.errors import history_full
from aion_actors.model.event_bases import HasFailure
from aion_actors.model.events import Answer, Command, MessageDiscarded, UpdateRequested
from aion_actors.model.written import Written
from aion_actors.nif.exception_origins import ExceptionOrigin, ExceptionOrigins
from aion_actors.nif.outcomes import SUSPENDED, Gone, Outcome, OutsideTurn, ReadOnly, StepCancelled
from aion_actors.nif.set_aside import SetAside
from aion_actors.runtime.coroutines import Dropped, discard, running_frames, user_line

C = TypeVar("C", bound=Command)

REDUCTIONS = 400
"""How many turns and waits a run gets through before it lets other processes go."""


class Watcher(Protocol):
    def notify(self, ctx: RunContext, *, first: bool) -> None:
        """What it watches may have settled. With `first`, it is to run before other branches."""


class Source:
    """Something to wait for.

    `tick` says when it settled, on a count that rises with each arrival revealed and each branch
    ended. It is what makes the earliest of several win.
    """

    __slots__ = ("owner", "tick", "watchers")

    def __init__(self, ctx: RunContext) -> None:
        self.owner = ctx
        self.tick: int | None = None
        self.watchers: dict[Watcher, None] = {}

    def rank(self) -> int:
        """A number that is the same on every replay, and that few other sources of the run have."""
        return 0

    def poll(self, ctx: RunContext) -> int | None:
        """When it settled, if it has. This consumes nothing, but may set signals aside."""
        return self.tick

    def peek(self, ctx: RunContext) -> int | None:
        """The earliest that `poll` could say, found without consuming or recording anything."""
        return self.poll(ctx)

    def confirm(self, ctx: RunContext) -> bool:
        """Whether what `peek` has just seen settles it. If not, that is out of the way now."""
        return True

    def take(self, ctx: RunContext) -> Outcome:
        """Its outcome. `poll` has just said that there is one."""
        raise NotImplementedError

    def abandon(self, ctx: RunContext) -> None:
        """Its waiter timed out, was cancelled, or saw it lose a race."""

    def watch(self, ctx: RunContext, watcher: Watcher) -> None:
        self.watchers[watcher] = None

    def unwatch(self, ctx: RunContext, watcher: Watcher) -> None:
        self.watchers.pop(watcher, None)

    def announce(self, ctx: RunContext, *, first: bool = False) -> None:
        """Tell its watchers that it may have settled."""
        for watcher in reversed(self.watchers) if first else self.watchers:
            watcher.notify(ctx, first=first)


class Step(Source):
    """A command that an arrival will answer. One that settles without an answer was cancelled."""

    __slots__ = ("answer", "command")

    def __init__(self, ctx: RunContext, command: Command) -> None:
        self.owner = ctx
        self.tick = None
        self.watchers = {}
        self.command = command
        self.answer: Answer | None = None

    def rank(self) -> int:
        return self.command.ordinal

    def take(self, ctx: RunContext) -> Outcome:
        ctx.unheeded.pop(self, None)
        return ("error", StepCancelled()) if self.answer is None else ("ok", self.answer)


@attrs.define
class Handling:
    """An update that has begun. Its handler's branch shares this with the tasks that it starts."""

    request: UpdateRequested
    first_turn: int
    done: bool = False
    discarded: MessageDiscarded | None = None


class Branch(Source):
    """One line of control in a run: its main coroutine, or a task."""

    __slots__ = (
        "cancels",
        "context",
        "coroutine",
        "error",
        "handling",
        "interrupts",
        "number",
        "parent",
        "pin",
        "receipts",
        "shields",
        "task",
        "value",
        "woken",
    )

    def __init__(self, ctx: RunContext, coroutine: Coroutine[Any, Any, Any]) -> None:
        super().__init__(ctx)
        self.coroutine = coroutine
        self.number = ctx.branches_begun = ctx.branches_begun + 1
        # Until it ends, the branch that began it.
        self.parent: Branch | None = ctx.branch
        # In a run that has an event loop: its asyncio task, through which it is resumed.
        self.task: Any = None
        # Context variables are the run's own, so they are the same on replay. As in asyncio, a
        # task begins with a copy of its creator's.
        self.context = contextvars.Context() if ctx.branch is None else contextvars.copy_context()
        self.handling: Handling | None = None if ctx.branch is None else ctx.branch.handling
        # Set if it is a `gather` or `race` inside another: the receives whose signals it passes on.
        self.receipts: list[Any] | None = None
        # What it is parked on. A NIF that is entered again must be given the same.
        self.pin: Source | None = None
        # Whether its wake marker is in the run's mailbox.
        self.woken = False
        # Causes yet to be raised in it as `Cancelled`, and how many raised are still unwinding.
        self.interrupts: list[object] = []
        self.cancels = 0
        # While above zero, interrupts are held back.
        self.shields = 0
        self.value: object = None
        self.error: BaseException | None = None

    def rank(self) -> int:
        return self.number

    def take(self, ctx: RunContext) -> Outcome:
        ctx.unheeded.pop(self, None)
        return ("ok", self)

    def abandon(self, ctx: RunContext) -> None:
        self.interrupt(ctx, self)

    def notify(self, ctx: RunContext, *, first: bool) -> None:
        ctx.wake(self, first=first)

    def interrupt(self, ctx: RunContext, cause: object) -> None:
        """Have the await that it is at, or comes to next, raise `Cancelled`."""
        if self.tick is None and cause not in self.interrupts:
            self.interrupts.append(cause)
            if self.pin is not None:
                ctx.wake(self)


class StateWait(Source):
    """A wait on the run's own state. No arrival announces it, so the run polls it in each turn."""

    __slots__ = ("since",)

    since: int
    is_shown = True


class SignalQueue:
    """The revealed, unconsumed signals of one name with their ticks, and the receives in line."""

    __slots__ = ("receivers", "signals")

    def __init__(self, signals: deque[tuple[int, Queued]] | None = None) -> None:
        self.signals = deque() if signals is None else signals
        self.receivers: OrderedDict[Source, None] = OrderedDict()


class RunContext:
    """One run, as far as it has been revealed. It touches neither a thread nor a store."""

    __slots__ = (
        "__weakref__",
        "backlog_taken",
        "begins_updates",
        "branch",
        "branches",
        "branches_begun",
        "budget",
        "check_arguments",
        "clock",
        "commands",
        "conditions",
        "consumed_signals",
        "crashed_in",
        "fault",
        "first_turn",
        "giving_way",
        "gone",
        "headers_data",
        "history",
        "last_taken",
        "live",
        "loop",
        "mailbox",
        "main",
        "max_events",
        "next_ordinal",
        "nif_calls",
        "now_microseconds",
        "offered_loop",
        "on_queued",
        "open_updates",
        "origins",
        "patches",
        "read_only",
        "ready_undos",
        "receives",
        "seed",
        "set_aside",
        "shields",
        "signals",
        "size_bytes",
        "steps",
        "tick",
        "turn",
        "turns",
        "unheeded",
        "unseen",
        "uuids",
        "workflow_id",
        "written",
    )

    def __init__(
        self,
        workflow_id: str,
        seed: bytes,
        history: RunHistory,
        clock: Callable[[], int],
        *,
        check_arguments: bool = True,
        max_events: int = sys.maxsize,
    ) -> None:
        self.workflow_id = workflow_id
        self.seed = seed
        self.headers_data = b""
        self.history = history
        # Read only in a live turn, to fix a due time that is then recorded.
        self.clock = clock
        self.check_arguments = check_arguments
        self.max_events = max_events

        self.turn = 0
        self.live = False
        self.now_microseconds = history.admitted_microseconds
        self.commands: list[Command] = []
        # What this turn has written to streams, until it is recorded.
        self.written: Written | None = None
        self.consumed_signals = 0
        # The number of the last message that this turn has taken from a queue.
        self.last_taken: int | None = None

        self.tick = 0
        self.next_ordinal = 1
        self.uuids = 0
        self.steps: dict[int, Step] = {}
        self.signals: dict[str, SignalQueue] = {}
        if history.backlog:
            self.signals = {name: SignalQueue(queued) for name, queued in history.backlog.items()}
            history.backlog = {}
        # Told a queue's name, and the tick of its first signal, when that may have changed.
        self.on_queued: Callable[[str, int], None] | None = None
        self.receives = 0
        self.set_aside: dict[str, SetAside] = {}
        # What receives have taken for a `gather` or a `race` that has not given it to the code.
        self.unseen: dict[Source, tuple[int, Queued]] = {}
        self.first_turn = history.arrivals[0].seq if history.arrivals else 0
        # The numbers of those that earlier runs left and this one has consumed.
        self.backlog_taken: list[int] = []
        # The numbers of the updates begun and not done. Most runs never need the set.
        # For each, whether it has asked to wait for the others.
        self.open_updates: dict[int, bool] | None = None
        self.patches: dict[str, bool] = {}
        # How much history has been revealed.
        self.turns = self.size_bytes = 0
        self.origins: ExceptionOrigins | None = None
        self.conditions: dict[StateWait, None] = {}
        # The name and the start of each call of a user's NIF that is open, for `describe`.
        self.nif_calls: dict[object, tuple[str, int]] | None = None

        # Whether each update becomes a branch. An entity's own loop takes them instead.
        self.begins_updates = False
        self.main: Branch | None = None
        self.branch: Branch | None = None
        # The branch that goes on first when the turn does.
        self.giving_way: Branch | None = None
        # How many branches are undoing a saga. The run does not end before they have.
        self.shields = 0
        # The ordinals of undo steps whose saga's last open activity has closed in this turn.
        self.ready_undos: tuple[int, ...] = ()
        self.branches: dict[Branch, None] = {}
        self.branches_begun = 0
        # Its `RunLoop`, if its code may use asyncio; and the same once its code has.
        self.offered_loop: Any = None
        self.loop: Any = None
        # The activities that have ended, and all else that has failed, until it is awaited.
        self.unheeded: dict[Source, None] = {}
        # Wake markers, in order. Each stands for the branch that is to run.
        self.mailbox: deque[Branch] = deque()
        self.budget = REDUCTIONS

        self.read_only: str | None = None
        self.gone = False
        self.fault: BaseException | None = None
        # The update whose code has crashed, if one's has.
        self.crashed_in: Handling | None = None

    def refusal(self) -> Outcome | None:
        """Why a call that records, waits or draws a value cannot be made now, if it cannot."""
        if self.read_only is not None:
            return ("error", ReadOnly(self.read_only))
        if self.gone:
            return ("error", Gone())
        if self.branch is None:
            return ("error", OutsideTurn())
        return None

    def request_suspend(self, source: Source) -> Outcome:
        """Pin the running branch to `source`, and park it until a wake marker comes."""
        branch = self.branch
        if branch is not None and branch.pin is None:
            branch.pin = source
            source.watch(self, branch)
        return SUSPENDED

    def wake(self, branch: Branch, *, first: bool = False) -> None:
        """Put the branch's wake marker in the mailbox, unless it is there."""
        if not branch.woken:
            branch.woken = True
            if first:
                self.mailbox.appendleft(branch)
            else:
                self.mailbox.append(branch)

    def issue(self, command: C, origin: Origin = NO_ORIGIN) -> C:
        """Take a step, which is built with `turn` and `next_ordinal`.

        Live, it is kept for the turn's commit. On replay the recorded step is returned in its
        place; if that is another step, the process halts.
        """
        self.next_ordinal += 1
        if (unwinding := sys.exception()) is not None and isinstance(command, EFFECTS):
            self.origin_of(unwinding).cleaned_up = True
        if self.live:
            self.size_bytes += len(getattr(command, "input_data", b""))
            self.note(command)
            return command
        recorded = self.expected()
        if recorded is None:
            self.diverge(command.ordinal, self._unexpected(command))
            return command
        problem = resolver.difference(
            recorded, command, origin, check_arguments=self.check_arguments
        )
        if problem is not None:
            self.diverge(command.ordinal, problem)
            return command
        # The same arguments can take other bytes now, and `is_long` must answer as it did.
        self.size_bytes += len(getattr(recorded, "input_data", b""))
        if self.history.commands:
            self.history.commands.popleft()
        return recorded  # type: ignore[return-value]  # The resolver found them of one type.

    def note(self, command: Command) -> None:
        """Record a command in a live turn. Unless `issue` has numbered it, its ordinal is 0."""
        if self.live:
            self.commands.append(command)
            # An endless loop of steps would use up the memory long before its turn was over.
            if len(self.commands) > self.max_events:
                self.halt(history_full(self.max_events))
                if self.branch is not None:
                    raise Dropped

    def consume(self, queue: SignalQueue) -> tuple[int, Queued]:
        """Take the first of a queue, with its tick."""
        first = queue.signals.popleft()
        self.last_taken = first[1].seq
        self.count_consumed(first[1])
        return first

    def count_consumed(self, message: Queued) -> None:
        self.consumed_signals += 1
        if message.seq < self.first_turn:
            self.backlog_taken.append(message.seq)

    def count_waiting(self) -> int:
        """How many signals and updates are recorded and not consumed."""
        unrevealed = sum(isinstance(each, Queued) for each in self.history.arrivals)
        queued = sum(len(each.signals) for each in self.signals.values())
        return unrevealed + queued + len(self.unseen) + self.count_set_aside()

    def count_set_aside(self) -> int:
        return sum(len(each.misfits) for each in self.set_aside.values())

    def origin_of(self, error: BaseException) -> ExceptionOrigin:
        if self.origins is None:
            self.origins = ExceptionOrigins()
        return self.origins.of(error)

    def expected(self) -> Command | None:
        """The next step that was recorded for this turn."""
        commands = self.history.commands
        return commands[0] if commands and commands[0].turn <= self.turn else None

    def settle(self, step: Step, answer: Answer | None) -> None:
        """Close an open step, with its answer or as cancelled."""
        del self.steps[step.command.ordinal]
        self.tick += 1
        step.tick, step.answer = self.tick, answer
        if type(answer) is events.ActivityCompleted or isinstance(answer, HasFailure):
            self.unheeded[step] = None
        if step.watchers:
            step.announce(self)

    def diverge(self, step: int, problem: resolver.Difference, place: str | None = None) -> None:
        """Halt because the code has left its history."""
        place = place or user_line(running_frames(sys._getframe()))
        error = problem.error(step, place)
        error.turn = self.turn
        self.halt(error)

    def halt(self, fault: BaseException, crashed_in: Handling | None = None) -> None:
        """Stop the run for something that its code must not see, and so could not handle."""
        if not self.gone:
            self.fault, self.crashed_in, self.gone = fault, crashed_in, True

    def close(self) -> None:
        """Drop every branch. Their `finally` blocks run, to no effect."""
        self.gone = True
        branches, self.branches = self.branches, {}
        for branch in reversed(branches):
            if branch.task is None:
                branch.context.run(discard, branch.coroutine)
            else:
                branch.context.run(branch.task.drop)
            branch.pin = branch.task = None
        if self.loop is not None:
            self.loop.unwind()
        # These refer back to the context, and would leave it to the cycle collector.
        self.steps.clear()
        self.signals.clear()
        self.conditions.clear()
        self.unheeded.clear()
        self.unseen.clear()
        self.mailbox.clear()
        self.main = self.branch = self.giving_way = self.fault = self.origins = None
        self.on_queued = self.loop = self.offered_loop = None

    def _unexpected(self, command: Command) -> resolver.Difference:
        commands = self.history.commands
        later = f", and then {resolver.describe(commands[0])}" if commands else ""
        return resolver.Difference(f"a wait{later}", resolver.describe(command))
