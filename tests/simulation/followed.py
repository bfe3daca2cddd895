"""A scenario that is told of each event as it is committed, and keeps them all."""

from __future__ import annotations

from aion_actors import events
from tests.simulation import internals
from tests.simulation.record import ENDINGS
from tests.simulation.scenario import Scenario

_BEGINNINGS = (events.WorkflowStarted, events.WorkflowRetried)


class Log:
    """One id's events, from its start until it is deleted."""

    def __init__(self, id):
        self.id, self.events = id, []
        self.end = None
        """The event that has ended it, unless it has been opened again."""
        self.is_stalled = False

    def add(self, event):
        self.events.append(event)
        kind = type(event)
        if kind in ENDINGS or kind in _BEGINNINGS:
            self.end = event if kind in ENDINGS else None
        if kind in (*ENDINGS, *_BEGINNINGS, events.WorkflowStalled, events.WorkflowRevived):
            self.is_stalled = kind is events.WorkflowStalled

    def of(self, kind):
        return [each for each in self.events if type(each) is kind]


class Followed(Scenario):
    busy_seconds = 10
    """About how long its callers are at work."""

    def __init__(self, seed, trace):
        super().__init__(seed, trace)
        self.logs, self._removed = {}, set()
        # The seed's digest is of these.
        self._committed = self.record.observations["events"] = []
        self.record.published = self._published
        self._is_halted = False
        # Left to themselves, the faults are mostly used up while the engines start.
        held_back = self._faults_left * self.rng.choice((0, 1, 2)) // 2
        self._faults_left -= held_back
        self._later_faults = [
            self.after(self.rng.uniform(0, self.busy_seconds), self._allow_a_fault)
            for _ in range(held_back)
        ]

    def _allow_a_fault(self):
        self._faults_left += 1

    def on_removal(self, log):
        """Called before the commit's events are added."""

    def on_events(self, added):
        """`added` has each of a commit's events, with the log that now has it."""

    def written(self, commit):
        added = []
        for id in commit.removals:
            # The owner confirms another process's start by writing the stream again.
            is_rewritten = any(
                each.workflow_id == id and self.logs[id].events[0].run_id == new[0].run_id
                for each, (_, _, new) in zip(
                    commit.appends, internals.appended(commit), strict=True
                )
                if id in self.logs and new and type(new[0]) is events.WorkflowStarted
            )
            if (log := self.logs.pop(id, None)) is not None and not is_rewritten:
                self.trace("    %r is removed", id)
                self._removed.add(id)
                self.on_removal(log)
        for id, _, new in internals.appended(commit):
            log = self.logs.setdefault(id, Log(id))
            for event in new:
                self.trace("    %r %s", id, event)
                if type(event) is events.WorkflowStalled and not self.may_stall(event.reason):
                    self.fail("no run stalls without cause", f"{id} recorded {event}")
                log.add(event)
                self._committed.append((id, event.seq, event.recorded_microseconds))
                added.append((log, event))
        self.on_events(added)

    def _published(self, event):
        id = event.workflow_id
        if (id, event.seq, event.recorded_microseconds) not in self._committed:
            self.fail("nothing leaves before its commit", f"a subscriber got {event} of {id}")
        # The events of an id that is used again are numbered afresh.
        for host in self.hosts if id in self._removed else ():
            host._published.pop(id, None)

    def upset(self, fault):
        """Have it strike the first shard's owner."""
        owners = [h for h in self.hosts if h.can_run and h.is_engine and h.machine.epoch(0)]
        if owners and (what := self._cause(fault, owners[0])):
            self.reached[f"fault: {fault}"] += 1
            self.trace("fault: %s: %s", fault, what)

    def stop_faults(self):
        self._faults_left = 0
        for each in self._later_faults:
            each.clear()

    def run_for(self, seconds, is_done=lambda: False):
        """For a world that never comes to rest. Return whether `is_done` came true."""
        alarm = self.after(seconds, lambda: setattr(self, "_is_halted", True))
        self.run_until(lambda: self._is_halted or is_done())
        self._is_halted = False
        alarm.clear()
        return is_done()

    def run_until(self, is_done):
        while self.failure is None and not is_done() and self._tick():
            pass
        if self.failure is not None:
            self._run_until_at_rest()  # Which ends the seed.
