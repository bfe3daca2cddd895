"""Three node processes and a client under load, the faults that befall them, and the audit."""

import collections
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import aion_actors as aion
from aion_actors import events
from aion_actors.protocol.members import name_of
from aion_actors.stores.opening import open_store
from tests.cluster import member
from tests.cluster.shares import id_on, is_even
from tests.faults import kill_load, kills
from tests.faults.kill_load import PATIENCE_SECONDS, STEPS, expect
from tests.faults.programs import ROOT

NODES = 3
_TICK = timedelta(milliseconds=250)


class Crew(kills.Crew):
    """Its workers are new programs, since this process has threads and connections."""

    program = member.__name__

    def __init__(self, url, log):
        super().__init__(url)
        self._log, self._processes = log, {}

    def signal(self, worker, number):
        self._processes[worker].send_signal(number)

    def until(self, what, condition):
        try:
            super().until(what, condition)
        except AssertionError as error:
            for worker in self.pids:
                self.signal(worker, signal.SIGUSR2)
                time.sleep(0.2)
            error.add_note(f"steps: {self.reports['acknowledged']}\n{self._log.read_text()}")
            raise

    def end(self, worker, number, code):
        self.signal(worker, number)
        process = self._processes[worker]
        self.until(f"the end of worker {worker}", lambda: process.poll() is not None)
        del self.pids[worker]
        expect(f"the exit code of worker {worker}", process.returncode, code)

    def close(self):
        for process in self._processes.values():
            process.kill()
            process.wait()
        os.close(self._reading)
        os.close(self._writing)

    def _start(self, role):
        worker, pipe = len(self.roles), self._writing
        self.roles.append(role)
        command = [sys.executable, "-m", self.program, self._store, role, str(worker), str(pipe)]
        with self._log.open("a") as log:
            process = subprocess.Popen(command, cwd=ROOT, stderr=log, pass_fds=[pipe])
        self._processes[worker], self.pids[worker] = process, process.pid


class Rig:
    """Each fault returns once the cluster is whole and every process has got on with its load."""

    def __init__(self, server, folder, **keys):
        self._server, self._folder, self._url = server, folder, server.new_url(**keys)
        self._log = folder / "members.log"
        self._freezes = self._restarts = 0

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.store = stack.enter_context(contextlib.closing(open_store(self._url)))
            self._client = stack.enter_context(aion.Client(self._url))
            self._subscription = self._client.subscribe(capacity=10**7)
            self.crew = stack.enter_context(contextlib.closing(self._new_crew()))
            self._heal()
            self._client.schedules.create(
                "ticks", member.tick, every=_TICK, overlap="allow", catch_up="all"
            )
            self._await_rounds()
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._resources.__exit__(*exception)

    @property
    def nodes(self):
        return self.crew.living("engine")

    def shards_of(self, node):
        label = f":{self.crew.pids[node]}"
        members = self.store.members()
        return {at for each in members if name_of(each).endswith(label) for at in each.epochs}

    def first_owner(self):
        """The node that also runs the schedule."""
        while not (found := [node for node in self.nodes if 0 in self.shards_of(node)]):
            self._until("an owner of the first shard", lambda: self.store.is_owned(0))
        return found[0]

    def kill(self, node):
        """Returns the seconds until the others had all its shards."""
        began = time.monotonic()
        self.crew.end(node, signal.SIGKILL, -signal.SIGKILL)
        seconds = self._await_takeover(self.nodes) - began
        self._await_rounds()
        self._heal()
        return seconds

    def freeze(self, node):
        """As `kill`. It wakes with results in hand for runs that have ended elsewhere."""
        self._freezes += 1
        pid, gate = self.crew.pids[node], self._folder / f"gate{self._freezes}"
        runs = self._start_witnesses(node, gate)
        began = time.monotonic()
        self.crew.signal(node, signal.SIGSTOP)
        seconds = self._await_takeover(set(self.nodes) - {node}) - began
        gate.touch()
        for run in runs:
            assert run.result(PATIENCE_SECONDS) != pid
        histories = [run.history() for run in runs]
        self._await_rounds(but=node)
        self.crew.signal(node, signal.SIGCONT)
        self._heal()
        expect("what the thawed node had lost", [run.history() for run in runs], histories)
        return seconds

    def stutter(self, node, seconds):
        """A freeze that may end at any point of a takeover."""
        self._freezes += 1
        self.crew.signal(node, signal.SIGSTOP)
        self.crew.listen(seconds)
        self.crew.signal(node, signal.SIGCONT)
        self._heal()

    def replace(self, node):
        self.crew.end(node, signal.SIGTERM, 0)
        self._heal()

    def restart_server(self, *, immediate, down_seconds):
        self._restarts += 1
        self._server.stop(immediate=immediate)
        self.crew.listen(down_seconds)
        self._server.start()
        self._heal()

    def audit(self):
        """End the load, and hold the store to all that was acknowledged. Returns the runs."""
        crew, client = self.crew, self._client
        self._rest()
        client.schedules.pause("ticks")
        self._await_empty_inboxes()
        steps = crew.reports["acknowledged"]
        orders = sum(kill_load.check(client, each, steps[each]) for each in crew.reports["worker"])
        expect("the orders", client.count("order"), orders)
        expect("the children", client.count("ship", status="completed"), orders)
        self._until("every run's end", lambda: client.count(status="completed") == client.count())
        self._await_empty_inboxes()
        self._audit_events()
        self._audit_log()
        return client.count()

    def _new_crew(self):
        return Crew(self._url, self._log)

    def _rest(self):
        crew = self.crew
        for worker in crew.pids:
            crew.signal(worker, signal.SIGUSR1)
        crew.until("the load's end", lambda: all(crew.reports["resting"][w] for w in crew.pids))

    def _followed(self):
        """Each id's events, as the subscription has had them."""
        followed = collections.defaultdict(list)
        # A new subscription begins by passing on all that has been committed.
        self._client.subscribe().close()
        self._subscription.close()
        for event in self._subscription:
            assert not isinstance(event, aion.Lagged), event
            followed[event.workflow_id].append(event)
        return followed

    def _audit_events(self):
        followed, ends, ticks = self._followed(), 0, []
        for id, stream in followed.items():
            expect(
                f"the events of {id}", [each.seq for each in stream], [*range(1, len(stream) + 1)]
            )
            answers = collections.Counter(
                (each.run_id, each.ordinal)
                for each in stream
                if isinstance(each, events.ActivityCompleted | events.TimerFired)
            )
            assert set(answers.values()) <= {1}, f"a step of {id} has two results"
            ends += isinstance(stream[-1], events.WorkflowCompleted)
            ticks += [each.due_at for each in stream if isinstance(each, events.ScheduleTriggered)]
        expect("the ends that were followed", ends, self._client.count())
        expect("the ticks' gaps", {b - a for a, b in itertools.pairwise(ticks)}, {_TICK})
        expect("the ticks' runs", self._client.count("tick"), len(ticks))

    def _audit_log(self):
        """A fault costs each node a few lines, and only the server's absence is an error."""
        lines = [line for line in self._log.read_text().splitlines() if line[:4] != "INFO"]
        excuses = ("The store failed",) if self._restarts or self._freezes else ()
        for line in lines:
            assert line.startswith("WARNING") or any(each in line for each in excuses), line
        assert len(lines) <= 10 * (len(self.crew.roles) + NODES * (self._restarts + self._freezes))

    def _start_witnesses(self, node, gate):
        runs, begun = [], gate.with_name(f"{gate.name}-{self.crew.pids[node]}")
        for shard in sorted(self.shards_of(node) or range(self.store.shard_count))[:8]:
            id = id_on(self.store, shard, gate.name)
            runs.append(self._client.start(member.witness, str(gate), id=id))
        self._until("an attempt on the node to be frozen", begun.exists)
        return runs

    def _await_takeover(self, heirs):
        count = self.store.shard_count
        self._until("a takeover", lambda: sum(len(self.shards_of(n)) for n in heirs) == count)
        return time.monotonic()

    def _heal(self):
        crew = self.crew
        crew.fill(NODES)
        self._until(
            "even shares",
            lambda: is_even(self.store, NODES) and all(map(self.shards_of, self.nodes)),
        )
        self._await_rounds()

    def _await_rounds(self, but=None):
        """A caller whom a fault had left waiting for ever would otherwise go unnoticed."""
        self.crew.listen(0)
        steps = self.crew.reports["step"]
        goals = {each: steps[each] + len(STEPS) for each in self.crew.pids if each != but}
        self._until("a round of the load", lambda: all(steps[w] >= goals[w] for w in goals))

    def _await_empty_inboxes(self):
        shards = range(self.store.shard_count)
        self._until("empty inboxes", lambda: not self.store.inboxes(shards, 1))

    def _until(self, what, condition):
        # Each look is a query, so they are spaced out.
        self.crew.until(what, lambda: condition() or self.crew.listen(0.04))
