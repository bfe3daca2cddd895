"""A process context over a made-up history, with no thread, store or engine."""

from aion_actors.history.run_history import RunHistory
from aion_actors.model import events
from aion_actors.model.calls import pack_call
from aion_actors.model.codec import encode
from aion_actors.model.intake import intake_of
from aion_actors.model.limits import Limits
from aion_actors.nif import signal, task, turns, waiting
from aion_actors.nif.context import Branch, RunContext

SEED = bytes(range(16))
NOW = 1_000_000_000


def data(value):
    return encode(value, Limits())


def call(*args, **kwargs):
    return pack_call(args, kwargs, Limits())


def signalled(name, payload=None):
    return events.SignalReceived(name, data(payload), None)


def completed(step, value=None):
    return events.ActivityCompleted(step.command.ordinal, data(value))


def fired(step):
    return events.TimerFired(step.command.ordinal)


def ok(outcome):
    assert outcome[0] == "ok", outcome
    return outcome[1]


def _no_clock():
    raise AssertionError("replay read the clock")


class Bench:
    """A run in its first turn, with one branch running.

    Given `recorded` commands, it replays them, and every turn up to `mark`.
    """

    def __init__(self, recorded=None, mark=10**6, **options):
        history = RunHistory(0 if recorded is None else mark)
        history.load(recorded or ())
        clock = (lambda: NOW) if recorded is None or mark < 10**6 else _no_clock
        self.ctx = RunContext("run", SEED, history, clock, **options)
        self.issued = []
        self.main = None
        self.reveal(events.WorkflowStarted("Test", 1, "run-1", SEED, call(), None))
        self.branch = self.new_branch()

    def new_branch(self):
        """Make another branch the running one. It has no code: the test calls NIFs for it."""
        self.ctx.branch = Branch(self.ctx, None)
        return self.ctx.branch

    def reveal(self, *arrivals):
        for arrival in arrivals:
            self.issued += self.ctx.commands
            arrival.seq = self.ctx.turn + 1
            arrival.recorded_microseconds = NOW + arrival.seq
            self.ctx.history.arrivals.append(arrival)
            turns.reveal(self.ctx)

    @property
    def commands(self):
        """All that the live turns have issued."""
        return self.issued + self.ctx.commands

    @property
    def kinds(self):
        return [type(command).__name__ for command in self.commands]

    @property
    def woken(self):
        return [branch for branch in self.ctx.mailbox if branch.woken]

    def wish(self, name="go", kind=object, timeout=None):
        return signal.Receive(self.ctx, name, intake_of(kind), timeout)

    def start(self, coroutine):
        """Finish the first turn with real code as the main branch."""
        self.main = task.begin(self.ctx, coroutine)
        return self.run()

    def run(self, *arrivals):
        """Take a whole turn for each arrival, or finish this one. Counts the times it gave way."""
        gave_way = 0
        for arrival in arrivals or [None]:
            if arrival is not None:
                self.reveal(arrival)
            while turns.run_branches(self.ctx, self.main):
                gave_way += 1
            turns.check_complete(self.ctx, self.main)
        return gave_way

    async def wait(self, nif, source):
        return await waiting.call(self.ctx, nif, source)

    async def receive(self, name="go"):
        return await self.wait(signal.receive, self.wish(name))
