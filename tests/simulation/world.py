"""One seed's run: a storm of callers and faults, then calm until everything has ended."""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
import logging
import math
import random
import traceback
from collections import Counter, defaultdict

import aion_actors as aion
from tests.simulation import audit, internals, programs, trees
from tests.simulation.asyncio_steps import OUTCOMES
from tests.simulation.callers import Caller
from tests.simulation.encryption import Encryption
from tests.simulation.hosts import INJECTED, Host
from tests.simulation.interceptors import Interceptors
from tests.simulation.processes import Processes
from tests.simulation.queue_checks import QueueChecks
from tests.simulation.queues import Queues
from tests.simulation.record import Record
from tests.simulation.streams import Streams
from tests.simulation.tasks import Task
from tests.simulation.workflows import Stage

COMMIT_FAULTS = (
    "crash before commit",
    "crash after commit",
    "failed commit",
    "failed commit that was written",
)
OTHER_FAULTS = (
    "crash",
    "clean restart",
    "kill of a workflow",
    "kill of a service",
    "spurious wake",
    "clock jump",
    "wall clock set back",
    "wall clock set forward",
)
_MOST_TICKS = 200_000
_MOST_ROUNDS = 200


class Plan:
    """What kind of run a seed is. Each has only some of the faults, so none drowns the others."""

    def __init__(self, rng):
        # Most are small: they cost less, and so does reading their traces.
        self.is_large = rng.random() < 0.12
        self.engines, self.clients = rng.choice((1, 1, 1, 2, 2, 3)), rng.choice((0, 0, 1, 1, 2))
        self.callers = rng.randint(2, 4) if self.is_large else rng.choice((1, 2, 2))
        self.calls = rng.randint(6, 12) if self.is_large else rng.randint(2, 5)
        self.commit_faults = [each for each in COMMIT_FAULTS if rng.random() < 0.5]
        self.other_faults = [each for each in OTHER_FAULTS if rng.random() < 0.5]
        self.commit_fault_rate = rng.choice((0.02, 0.06, 0.2))
        self.other_fault_rate = rng.choice((0.01, 0.03, 0.08))
        self.most_faults = rng.choice((10, 25) if self.is_large else (2, 5, 10))
        self.read_fault_rate = rng.choice((0, 0, 0, 0.01, 0.04))
        self.steps_per_slice = rng.choice((1, 3, 8, 128, 128))
        self.snapshot_after = rng.choice((5, 5, 12, 200))
        self.settings = {
            "max_resident": rng.choice((1, 2, 3, 1000, 1000)),
            "hibernate_after": rng.choice((0, 0.05, 1, 60)),
            "shutdown_grace": rng.choice((0, 0.3, 10)),
            "max_activity_crashes": rng.choice((None, 3, 8)),
            "max_turn_time": None,
            "worker_lease": 2,
        }
        self.shards, self.skew_seconds = 1, 0
        self.policy = {
            "backoff": rng.choice((None, 0.05)),
            "max_restarts": rng.choice((1, 3, 3)),
        }


class _Stop(Exception):
    pass


class World(logging.Handler):
    reaching_weight = 1
    """How many times as likely a step that reaches another run is made."""
    asyncio_weights = (0, 2)
    """Likewise for a step that uses asyncio. A seed takes one, and with 0 its runs have no loop."""
    jump_seconds = (0.01, 0.6, 3, 100, 10**6)

    def __init__(self, seed, trace):
        super().__init__(logging.WARNING)
        self.rng = random.Random(seed)
        self.plan = Plan(self.rng)
        self.plan.asyncio_weight = self.rng.choice(self.asyncio_weights)
        self.streams = Streams(self, seed)
        self.queues = Queues(self, seed)
        self.encryption = Encryption(self, seed)
        self.interceptors = Interceptors(self, seed)
        self.programs = programs.Programs(
            self.rng,
            3 if self.plan.is_large else 2,
            self.reaching_weight,
            self.plan.asyncio_weight,
            self.streams.some_steps,
            self.queues,
        )
        self.clock = internals.VirtualClock()
        self.record = Record(self, self.encryption.for_checks(self.new_store()))
        self.processes = Processes(self)
        self.queue_checks = QueueChecks(self)
        self.failure = None
        self.reached = Counter()
        self.hosts, self.tasks = [], []
        # The hosts that are in the middle of a step, innermost last.
        self.running = []
        # The host whose activity is running, or ran last.
        self.working = None
        self.glitches = Counter()
        # What callers have been told: tokens by sender and target, and those that were refused.
        self.acknowledged, self.refused, self.keyed = defaultdict(list), [], set()
        self.ticks = 0
        self._print = trace
        self._agenda = []
        self._numbers = itertools.count()
        self._host_numbers = itertools.count()
        self._faults_left = self.plan.most_faults
        self._outage_commits = 0
        self._latest_wall = 0
        self._finished = False

    def run(self):
        self.trace("plan: %s", vars(self.plan))
        self.trace("queues: %s", list(self.queues.declared.values()))
        for id, variants in self.programs.roots.items():
            self.trace("programs of %s: %s", id, variants)
        with self._installed():
            try:
                self.encryption.begin()
                self._storm()
                self._calm()
                self._replay_everything()
                self.encryption.check_end()
            except _Stop:
                pass
            except Exception:
                self.fail("no unexpected error", traceback.format_exc())

    def new_store(self):
        return internals.MemoryStore()

    def new_host(self, name, is_engine):
        return Host(self, name, is_engine=is_engine)

    def in_store_call(self, host):
        """`host` is about to read or commit, or has just committed."""

    def fail(self, check, problem):
        """Never raises: the engine, which may be the caller, would take that for its own fault."""
        if self.failure is None and not self._finished:
            self.failure = (check, problem)
            self.trace("FAILED: %s: %s", check, problem)

    def trace(self, text, *args):
        if self._print is not None and not self._finished:
            self._print(f"{self.clock.monotonic():12.6f} {text % args}")

    def after(self, seconds, action):
        """Returns a list which, once cleared, calls it off."""
        due, entry = self.clock.elapsed_microseconds + round(seconds * 1e6), [action]
        heapq.heappush(self._agenda, (due, self.rng.random(), next(self._numbers), entry))
        return entry

    def settle_after(self, seconds, id, *promise):
        """Have a caller resolve or reject a promise of the workflow `id`."""
        self.after(seconds, lambda: Task(self, Caller(self, "settler").do("settle", id, *promise)))

    def wall_clock_is_steady(self):
        return not (self.reached["fault: wall clock set back"] or self.plan.skew_seconds)

    def latest_wall_microseconds(self):
        ahead = self.clock.wall_microseconds() + round(self.plan.skew_seconds * 1e6)
        return max(self._latest_wall, ahead)

    def commit_fault(self, host):
        plan, rng = self.plan, self.rng
        if self._outage_commits:
            self._outage_commits -= 1
            return "failed commit"
        if not (self._faults_left and plan.commit_faults) or rng.random() > plan.commit_fault_rate:
            return None
        self._faults_left -= 1
        fault = rng.choice(plan.commit_faults)
        if fault == "failed commit":
            self._outage_commits = rng.choice((0, 0, 1, 4))
        return fault

    def read_fails(self, host):
        rate = self.plan.read_fault_rate
        if not (rate and self._faults_left and self.rng.random() < rate) or host.dead:
            return False
        self._faults_left -= 1
        self.reached["fault: failed read"] += 1
        self.trace("fault: failed read in %s", host.name)
        host.polled = None  # If this was a poll's read, that poll has not seen the news.
        return True

    def let_others_run(self):
        """Another process gets in between this one's reads and its commit."""
        while self.rng.random() < 0.4:
            others = [h for h in self.hosts if h not in self.running and self._is_ready(h)]
            if not others:
                return
            self.rng.choice(others).step()

    def restart(self, host):
        """As an operator would, who kills what will not stop. Another takes its place."""
        if host.can_run and not host.closing:
            host.dead = not host.stop()
            self.reached[f"fault: {'crash' if host.dead else 'clean restart'}"] += 1

    def count_faults(self):
        return sum(count for what, count in self.reached.items() if what.startswith("fault: "))

    def may_fail(self, error):
        return INJECTED in str(error) or self.encryption.may_refuse(str(error))

    def means_unwritten(self, error):
        return "nothing was recorded" in str(error)

    def may_stall(self, reason):
        if "a worker died" in reason:
            return self.count_faults() > 0
        if "max_activity_crashes" in reason:
            cut_offs = ("crash", *COMMIT_FAULTS[:2], COMMIT_FAULTS[3], "clean restart")
            count = sum(self.reached[f"fault: {each}"] for each in cut_offs)
            return count >= self.plan.settings["max_activity_crashes"]
        return "Glitch" in reason or ("killed" in reason and self._has_killed())

    def emit(self, record):
        if self.running and self.running[-1].dead:
            return
        text = record.getMessage()
        self.trace("log %s: %s", record.levelname, text.partition("\n")[0])
        if record.levelno < logging.ERROR:
            return
        expected = (
            self.may_fail(text)
            or "Glitch" in text
            or ("has stalled" in text and self.may_stall(text))
            or ("killed" in text and self._has_killed())
            or " gives up: more than" in text
            or self._is_planned_failure(text, record.exc_info and record.exc_info[1])
        )
        if not expected:
            self.fail("no unexpected error", self.format(record))

    def _is_planned_failure(self, text, error):
        """Programs have activities that break or time out, and runs that fail or time out."""
        if "will not be retried" in text:
            is_turned_away = getattr(error, "type", None) in ("Deadlock", "TimeoutError")
            return is_turned_away or type(error) in (OSError, TimeoutError)
        if "cannot begin" in text:
            return type(error) is aion.Deadlock
        if "crashed" in text:
            return self.may_stall(f"{type(error).__name__}: {error}")
        has_ended = ") has failed" in text or ") has timed out" in text
        return has_ended and isinstance(error, OUTCOMES)

    def _has_killed(self):
        return self.reached["fault: kill of a workflow"] or self.reached["fault: kill of a service"]

    @contextlib.contextmanager
    def _installed(self):
        logger = logging.getLogger("aion_actors")
        former = logger.handlers, logger.propagate
        logger.handlers, logger.propagate, Stage.world = [self], False, self
        Stage.verdicts = defaultdict(set)
        try:
            with internals.simulated(
                self.clock,
                self.plan.steps_per_slice,
                self.plan.snapshot_after,
                self.queues.read_ahead,
                has_loops=self.plan.asyncio_weight > 0,
            ):
                yield
        finally:
            self._finished = True
            for task in self.tasks:
                task.close()
            for host in self.hosts:
                host.dead = True
                host.bury()
            (logger.handlers, logger.propagate), Stage.world = former, None

    def _storm(self):
        plan = self.plan
        for is_engine in [True] * plan.engines + [False] * plan.clients:
            self._boot_after(self.rng.choice((0, 0, 0, 0.3)), is_engine)
        for number in range(plan.callers):
            caller = Caller(self, f"c{number}")
            self.after(0, lambda c=caller: Task(self, c.act_at_random(plan.calls)))
        self.queues.begin()
        self._run_until_at_rest()

    def _calm(self):
        """Give each open run what it may be waiting for. Faults go on until they are used up."""
        helper = Caller(self, "helper")
        for round_number in range(_MOST_ROUNDS):
            if round_number == 3:
                self._faults_left = 0
            self.queue_checks.check_at_rest()
            audit.check_at_rest(self)
            trees.check_at_rest(self)
            self.streams.check_at_rest()
            self.processes.check_at_rest()
            self.interceptors.check_at_rest()
            histories = self.record.histories.values()
            waiting = [
                each
                for each in histories
                if not each.ended and (each.status != "running" or not each.is_entity)
            ]
            if not waiting:
                break
            self.trace("at rest, with %s open", [each.id for each in waiting])
            Task(self, self._help(helper, waiting, is_patient=round_number < 2))
            Task(self, self.queues.help(Caller(self, "operator"), round_number))
            self._run_until_at_rest()
        else:
            self.fail("every run ends", f"{[each.id for each in waiting]} never did")
        if not all(task.done for task in self.tasks):
            self.fail("every caller is answered", "every run has ended, and a caller still waits")
        audit.check_messages(self)
        self.streams.check_writers()
        self.queue_checks.check_empty()

    async def _help(self, helper, histories, is_patient):
        for history in histories:
            if history.status == "paused":
                await helper.do("resume", history.id)
            elif history.status == "stalled":
                with contextlib.suppress(aion.RetryRefused):
                    await helper.do("retry", history.id)
            elif history.is_supervisor:
                # Some trees would restart their children for ever.
                await helper.do("query" if is_patient else "cancel", history.id)
            elif history.type != "Owner":
                for name in programs.SIGNALS:
                    await helper.do("signal", history.id, name)

    def _replay_everything(self):
        self._faults_left = self._outage_commits = 0
        histories = self.record.histories.values()
        before = [len(each.events) for each in histories]

        async def replay(caller):
            for each in histories:
                if each.head.watermark and not each.is_entity:
                    await caller.do("replay", each.id)

        task = Task(self, replay(Caller(self, "auditor")))
        self._run_until_at_rest()
        if not task.done:
            self.fail("every caller is answered", "a query of an ended run never was")
        if before != [len(each.events) for each in histories]:
            self.fail("replay appends nothing", "a history grew")

    def _run_until_at_rest(self):
        while self.failure is None:
            if not self._tick():
                return
        raise _Stop

    def _tick(self):
        """Have one thing happen, and say whether there was any."""
        rng = self.rng
        self.ticks += 1
        if self.ticks > _MOST_TICKS:
            self.fail("every run ends", "the engine never comes to rest")
        self._bury_the_dead()
        if not (choices := self._choices()):
            return self._move_to_next_deadline()
        rng.choice(choices)()
        if rng.random() < 0.02:
            self.clock.elapsed_microseconds += rng.choice((1, 1000, 10_000, 100_000))
        if self._faults_left and rng.random() < self.plan.other_fault_rate:
            self._inject()
        return True

    def _choices(self):
        choices = []
        for host in self.hosts:
            if self._is_ready(host):
                choices.append(host.step)
            if host.can_run and host.polls and self._should_poll(host):
                choices.append(functools.partial(self._poll, host))
        if self._agenda and self._agenda[0][0] <= self.clock.elapsed_microseconds:
            choices.append(self._run_agenda)
        return choices

    def _is_ready(self, host):
        machine = host.machine
        return host.can_run and (
            machine.has_jobs() or self.clock.real_seconds_until(machine.next_alarm_seconds()) == 0
        )

    def _news(self):
        """Polling again is of no use until one of these has changed."""
        owners = [host.name for host in self.hosts if host.machine.is_owner]
        return self.record.commits, self.clock.elapsed_microseconds, owners, len(self.hosts)

    def _should_poll(self, host):
        machine = host.machine
        return machine.has_mail(self.record.shards_with_mail) or (
            machine.waits_for_store() and host.polled != self._news()
        )

    def _poll(self, host):
        host.polled = self._news()
        host.machine.poll(self.record.shards_with_mail)

    def _run_agenda(self):
        for action in heapq.heappop(self._agenda)[-1][:]:
            action()

    def _move_to_next_deadline(self):
        agenda = self._agenda
        while agenda and not agenda[0][-1]:
            heapq.heappop(agenda)
        alarms = [host.machine.next_alarm_seconds() * 1e6 for host in self.hosts if host.can_run]
        due = min([*alarms, agenda[0][0] if agenda else math.inf])
        if due == math.inf:
            return False
        self.clock.elapsed_microseconds = max(round(due), self.clock.elapsed_microseconds + 1)
        if not any(host.machine.is_owner for host in self.hosts):
            self.reached["time passed with no engine"] += 1
        return True

    def _boot_after(self, seconds, is_engine):
        def boot():
            name = f"{'engine' if is_engine else 'client'}{next(self._host_numbers)}"
            self.trace("%s starts", name)
            self.hosts.append(self.new_host(name, is_engine))
            Task(self, self.hosts[-1].open())

        self.after(seconds, boot)

    def _bury_the_dead(self):
        gone = [h for h in self.hosts if h.dead or (h.closed and not h.machine.has_jobs())]
        for host in (each for each in gone if each not in self.running):
            self.trace("%s has %s", host.name, "died" if host.dead else "closed")
            self.hosts.remove(host)
            host.bury()
            audit.check_rows(self)
            self._boot_after(self.rng.choice((0, 0.1, 1, 5, 100)), host.is_engine)
            for other in self.hosts:
                if other.is_engine:
                    delay = self.rng.choice((0, 0.1, 1))
                    self.after(delay, lambda other=other: Task(self, other.take_over()))

    def _inject(self):
        rng = self.rng
        hosts = [host for host in self.hosts if host.can_run]
        if not (self.plan.other_faults and hosts):
            return
        fault = rng.choice(self.plan.other_faults)
        owners = [host for host in hosts if host.machine.is_owner]
        if what := self._cause(
            fault, rng.choice(owners if owners and rng.random() < 0.7 else hosts)
        ):
            self._faults_left -= 1
            self.reached[f"fault: {fault}"] += 1
            self.trace("fault: %s: %s", fault, what)

    def _cause(self, fault, host):
        """Returns what it was done to, if it could be done."""
        rng, clock, owner = self.rng, self.clock, host.machine.is_owner and host
        jump = round(rng.choice(self.jump_seconds) * 1e6)
        what = f"{jump / 1e6} s"
        match fault:
            case "crash":
                host.dead, what = True, host.name
            case "clean restart":
                what = host.stop() and host.name
            case "kill of a workflow" | "kill of a service":
                what = owner and owner.machine.kill(rng, workflow=fault.endswith("workflow"))
            case "spurious wake":
                what = owner and (owner.machine.wake_for_nothing(rng) or owner.name)
            case "clock jump":
                clock.elapsed_microseconds += jump
            case "wall clock set back":
                self._latest_wall = self.latest_wall_microseconds()
                clock.offset_microseconds -= jump
            case "wall clock set forward":
                clock.offset_microseconds += jump
        return what
