"""What must hold of queues, in every seed: even those with none declared have an activity's own.

Limits are checked against histories and the bodies that really run, and turns against the rows.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from aion_actors import events
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.model.queues import parse_rate
from aion_actors.protocol import queues
from aion_actors.protocol.between import Enqueue
from tests.simulation import internals

LIMITS = "no limit is passed"
LEAKS = "no place leaks"
TURNS = "no group starves"
LOST = "no call is lost"
DEADLOCKS = "a deadlock is told, and nothing else"


class _Start(NamedTuple):
    """A run that was admitted, or a body that began. It got its place after it was `asked`."""

    queue: str
    group: str | None
    asked: events.Event


class QueueChecks:
    def __init__(self, world):
        self._world, self._fail, self._store = world, world.fail, world.record.store
        self.records = {}
        # By queue: its limits after each commit that touched it, and those that it may have had.
        self._limits, self._unsure = defaultdict(list), defaultdict(list)
        # By the `id` of an event that asks for a place: how many commits there had been.
        self._asked_at, self._first_written = {}, {}
        self._waiting, self._places = defaultdict(dict), defaultdict(dict)
        self._arrived = {}
        # By queue, a lane that waits and another: how many turns the other has had meanwhile.
        self._passes = Counter()
        self._bodies = {}
        self._starts = []

    def knows(self, name):
        """Whether a client would find the queue in the store."""
        return name in self.records

    def may_have_changed(self, name, limits):
        self._unsure[name].append(limits)

    def written(self, commit, added):
        for history, _, event in added:
            # A reserved run's first events are written again by its owner, but it asked only once.
            key = (history.id, event.seq, event.recorded_microseconds)
            commits = self._first_written.setdefault(key, self._world.record.commits)
            self._asked_at[id(event)] = commits
        if any(key.startswith(rows.QUEUES) for key in commit.rows):
            self.records = {each.name: each for each in queues.read_records(self._store)}
            for name, record in self.records.items():
                self._read_queue(name, record, commit)
        for history, _, event in added:
            if type(event) is events.WorkflowAdmitted:
                self._check_admission(history, event)
            elif type(event) is events.WorkflowQueued:
                self._check_inheritance(history, event)
            elif getattr(getattr(event, "failure", None), "type", None) == "Deadlock":
                self._check_refusal(history, event)

    def body_began(self, host, attempt, has_lease=lambda: True):
        """Returns what to call when it ends."""
        activity, id = attempt.activity, attempt.workflow_id
        if activity.queue is not None and _serves(host, id) and has_lease():
            run = next(e for e in self._histories[id].runs if e.id == attempt.order.key[0])
            group = activity.placement.group or getattr(attempt.order.queueing, "group", None)
            start = _Start(activity.queue, group, run.steps[attempt.ordinal])
            self._bodies[attempt] = (start, host, host.machine.epoch_of(id), has_lease)
            self._world.reached[f"queue: a body in {activity.queue}"] += 1
            self._check_limits(start, self._world.clock.wall_microseconds(), activity.own_limits)
        return lambda: self._bodies.pop(attempt, None)

    def waits_for_a_place(self, id):
        return any(e.holder_id == id for each in self._waiting.values() for e in each.values())

    def check_at_rest(self):
        """No body runs and no rate holds anything back, or there would be more to happen."""
        attempts = [e for host in self._world.hosts for e in host.machine.waiting_attempts()]
        claims = [key for key, _ in rows.each_with_prefix(self._store, rows.CLAIMS)]
        if len(claims) != len(attempts):
            self._fail(LEAKS, f"{len(attempts)} attempts wait, and {len(claims)} have a row")
        waiters = [(each.queue, each.holder_id, True) for each in attempts]
        waiters += [
            (each.queued.queue, each.id, False)
            for each in self._histories.values()
            if each.status == "queued"
        ]
        stored = [e for name in self.records for e in self._waiting[name].values()]
        if Counter(waiters) != Counter((e.queue, e.holder_id, e.is_attempt) for e in stored):
            self._fail(LOST, f"{waiters} wait, and the queues have {stored}")
        for name, record in self.records.items():
            holders = {each.id: each.queued.group for each in self._holders(name)}
            if Counter(holders.values()) != Counter(self._places[name].values()):
                self._fail(LEAKS, f"{holders} are open, and {name} has {self._places[name]}")
            elif not record.paused:
                self._check_standstill(name, record.limits, holders)

    def check_empty(self):
        """Every run has ended."""
        kind_at = len(queues.prefix_of("", b""))
        keys = [key for key, _ in rows.each_with_prefix(self._store, rows.IN_QUEUE)]
        if left := [key for key in keys if key[kind_at] not in queues.START + queues.WORKER]:
            self._fail(LEAKS, f"the rows {left} are left")

    @property
    def _histories(self):
        return self._world.record.histories

    def _holders(self, name):
        return [
            each
            for each in self._histories.values()
            if each.queued and each.queued.queue == name and not (each.is_waiting or each.ended)
        ]

    def _ancestors(self, id):
        """Those that wait for it, and it itself."""
        found = [id]
        while parent := self._histories[found[-1]].run.started.parent:
            step = self._world.record.run_at(parent).steps[parent[2]]
            if step.on_parent_close == "abandon" or parent[0] in found:
                break
            found.append(parent[0])
        return found

    def _read_queue(self, name, record, commit):
        def read(kind):
            prefix = queues.prefix_of(name, kind)
            found = rows.each_with_prefix(self._store, prefix)
            return {key.removeprefix(prefix): unpack(row) for key, row in found}

        commits, waited, had = self._world.record.commits, self._waiting[name], self._places[name]
        self._limits[name].append((commits, record.limits))
        entries = [Enqueue(*fields) for fields in read(queues.WAITING).values()]
        waiting = self._waiting[name] = {each.ticket: each for each in entries}
        places = self._places[name] = {key: row[0] for key, row in read(queues.PLACE).items()}
        lanes = {(*row[:2], row[4]): row[2] for row in read(queues.LANE).values()}
        if (
            lanes != Counter((*_lane(each), each.activity) for each in entries)
            or read(queues.TICKET).keys() != waiting.keys()
            or (record.depth, record.running) != (len(waiting), len(places))
        ):
            self._fail(LEAKS, f"the rows of {record} disagree")
        for ticket in waiting.keys() - waited.keys():
            self._arrived[ticket] = commits
        prefix = queues.prefix_of(name, queues.PLACE)
        granted = [each for ticket, each in waited.items() if prefix + ticket in commit.rows]
        served = {_lane(each) for ticket, each in waited.items() if ticket not in waiting}
        limits = self._loosest_and_tightest(name, commits)[1]
        stayed = [each for ticket, each in waited.items() if ticket in waiting]
        could_go = [each for each in stayed if not _may_be_held(each.group, limits)]
        self._check_turns(name, granted, could_go, served)
        self._world.reached["queue: a group at its limit"] += any(
            each.group and each.group in had.values() for each in stayed if each not in could_go
        )

    def _check_turns(self, name, granted, could_go, served):
        passed_over = {_lane(each) for each in could_go} - served
        for key in [e for e in self._passes if e[0] == name and e[1] not in passed_over]:
            del self._passes[key]
        for one in granted:
            for other in could_go:
                is_older = other.ticket < one.ticket and (
                    self._arrived[other.ticket] < self._arrived[one.ticket]
                )
                if other.priority < one.priority or (_lane(one) == _lane(other) and is_older):
                    self._fail(TURNS, f"{one} has overtaken {other}")
            for lane in (each for each in passed_over if each[0] == one.priority):
                self._passes[name, lane, _lane(one)] += 1
                self._world.reached["queue: a group waited its turn"] += 1
                if self._passes[name, lane, _lane(one)] > 1:
                    self._fail(TURNS, f"{_lane(one)} has had two turns in {name} before {lane}")

    def _loosest_and_tightest(self, name, since):
        """Of each limit, since just before that commit. A rate that has changed is not checked."""
        log = self._limits[name]
        first = max(sum(at < since for at, _ in log) - 1, 0)
        had = [*(limits._asdict() for _, limits in log[first:]), *self._unsure[name]]
        loosest, tightest = {}, {}
        for key in had[0]:
            values = {each[key] for each in had if key in each}
            tightest[key] = next(filter(None, values), None)
            if key.endswith("rate"):
                loosest[key] = tightest[key] if len(values) == 1 else None
            else:
                loosest[key] = None if None in values else max(values)
        return loosest, tightest

    def _check_admission(self, history, event):
        earlier = history.events[: event.seq]
        asked = next(each for each in reversed(earlier) if type(each) is events.WorkflowQueued)
        self._world.reached["queue: a retry admitted"] += history.has(events.WorkflowRetried)
        if asked.is_delayed:
            self._world.reached["queue: a delay ended"] += 1
            if asked.deadline_microseconds > self._world.latest_wall_microseconds():
                self._fail("no deadline comes early", f"{history.id} has begun in its delay")
        if asked.queue is not None:
            self._check_limits(_Start(asked.queue, asked.group, asked), event.recorded_microseconds)

    def _check_limits(self, start, now, own_limits=None):
        name, world = start.queue, self._world
        self._starts.append(start)
        under_way = [each.queued.group for each in self._holders(name)] + [
            body.group
            for attempt, (body, host, epoch, has_lease) in self._bodies.items()
            if body.queue == name and _serves(host, attempt.workflow_id)
            if host.machine.epoch_of(attempt.workflow_id) == epoch and has_lease()
        ]
        if own_limits is None:
            limits, ever = (
                self._loosest_and_tightest(name, since)[0]
                for since in (self._asked_at[id(start.asked)], 0)
            )
        else:
            limits = ever = own_limits._asdict()
        is_timed = (
            world.wall_clock_is_steady() and not world.reached["fault: wall clock set forward"]
        )
        for kind in ("", "group_") if start.group else ("",):
            count = under_way.count(start.group) if kind else len(under_way)
            if count > (limits[f"{kind}concurrency"] or math.inf):
                self._fail(LIMITS, f"{under_way} are under way in {name}, which has {limits}")
            if is_timed and (rate := ever[f"{kind}rate"]):
                peers = [e for e in self._starts if e.queue == name]
                peers = [e for e in peers if not kind or e.group == start.group]
                self._check_rate(name, rate, peers, now)

    def _check_rate(self, name, rate, starts, now):
        """Any that asked since some moment have all been let in since then."""
        count, seconds = parse_rate(rate)
        times = sorted((each.asked.recorded_microseconds for each in starts), reverse=True)
        for others, asked in enumerate(times):
            self._world.reached["queue: a rate held one back"] += others == count
            if now - asked < others // count * (seconds * 1e6 - 2):
                self._fail(LIMITS, f"{others + 1} began in {now - asked} us, and {name} has {rate}")

    def _check_standstill(self, name, limits, holders):
        waiting = list(self._waiting[name].values())
        groups = Counter(holders.values())
        is_full = len(holders) >= (limits.concurrency or math.inf)
        for each in waiting:
            in_group = groups[each.group] if each.group else 0
            if not is_full and in_group < (limits.group_concurrency or math.inf):
                self._fail(TURNS, f"{each} waits, with {holders} in {name}, which has {limits}")
        waited_on = {id for e in waiting for id in self._ancestors(e.holder_id)}
        if is_full and holders.keys() <= waited_on:
            self._fail(DEADLOCKS, f"{holders} wait for {waiting}")

    def _check_refusal(self, history, event):
        if type(event) is events.ActivityFailed or not event.ordinal:  # Not passed on from another.
            self._world.reached["queue: a deadlock was told"] += 1
            ancestors = self._ancestors(history.id)[type(event) is not events.ActivityFailed :]
            if not any(self._histories[id].queued for id in ancestors):
                self._fail(DEADLOCKS, f"{history.id} got {event}, and nothing above it has a place")

    def _check_inheritance(self, history, event):
        if (parent := history.run.started.parent) is None:
            return
        self._world.reached["queue: a child"] += 1
        _, group, priority, _ = self._world.record.run_at(parent).steps[parent[2]].placement
        above = internals.read_stream(self._store, parent[0]).queueing
        wanted = (group or (above and above.group), priority or (above.priority if above else 0))
        if (event.group, event.priority) != wanted:
            self._fail(TURNS, f"{history.id} has {event}, in place of {wanted}")


def _lane(entry):
    return entry.priority, entry.group


def _may_be_held(group, limits):
    return group is not None and bool(limits["group_concurrency"] or limits["group_rate"])


def _serves(host, workflow_id):
    """A body that outlasts its node's hold on the run is beyond any limit."""
    return host.is_current(workflow_id) and host.machine.owns(workflow_id)
