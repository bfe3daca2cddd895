"""What has really been written, kept apart from the engine and checked commit by commit."""

from __future__ import annotations

import copy
import re
from collections import Counter

from aion_actors import events
from tests.simulation import internals, trees
from tests.simulation.programs import KEPT_ID
from tests.simulation.workflows import Stage

# It is looked for in whole messages, where the random bytes of an id must not pass for one.
_TOKEN = re.compile(rb"<[-0-9a-z]{1,50}\.[0-9]+>")

ENDINGS = {
    events.WorkflowCompleted: "completed",
    events.WorkflowFailed: "failed",
    events.WorkflowCancelled: "cancelled",
    events.WorkflowTerminated: "terminated",
    events.WorkflowTimedOut: "timed_out",
}
_STATUSES = ENDINGS | {
    events.WorkflowPaused: "paused",
    events.WorkflowStalled: "stalled",
    events.WorkflowResumed: "running",
    events.WorkflowRevived: "running",
    events.WorkflowQueued: "queued",
    events.WorkflowAdmitted: "running",
}
_WAITS = (
    events.ActivityScheduled,
    events.TimerStarted,
    events.SignalSent,
    events.ChildWorkflowStarted,
    events.ChildWorkflowJoined,
    events.EntityMessageSent,
    events.PromiseCreated,
)
_CLOSES = (
    events.ActivityCancelled,
    events.TimerCancelled,
    events.WithTimeoutCompleted,
    events.PromiseCancelled,
)
MESSAGES = (events.SignalReceived, events.UpdateRequested)


def token_in(data):
    found = _TOKEN.search(data)
    return found and found[0].decode()


def token_of(event):
    return token_in(getattr(event, "payload_data", None) or event.input_data)


def ends_in_snapshot(run):
    return bool(getattr(run.end, "snapshot_data", None))


class Run:
    def __init__(self, started):
        self.started, self.id = started, started.run_id
        self.last_ordinal = self.watermark = 0
        self.end = None
        self.steps = {}
        self.open = {}
        self.answers = {}
        self.starts = Counter()
        self.failed_attempts = Counter()
        self.deadlines = {}
        if started.timeout_microseconds is not None:
            self.deadlines[0] = started.recorded_microseconds + started.timeout_microseconds

    def retried(self, note):
        """Return the run that takes over those of its steps and answers that `note` keeps."""

        def kept(by_ordinal):
            return {
                ordinal: event
                for ordinal, event in by_ordinal.items()
                if not any(first <= event.seq <= last for first, last in note.abandoned)
            }

        run = copy.copy(self)
        run.id, run.end, run.deadlines = note.run_id, None, dict(note.deadlines)
        run.steps, run.answers, run.last_ordinal = kept(self.steps), kept(self.answers), None
        run.open = {at: step for at, step in run.steps.items() if at not in run.answers}
        return run


class History:
    """One workflow id's events, with what follows from them.

    A *life* is the runs from a start to an end. Only a supervisor gives an id more than one.
    """

    def __init__(self, id):
        self.id = id
        self.events = []
        self.runs = []
        self.lives = []
        self.head = None
        self.status = "running"
        self.last_arrival = 0
        self.cancel_requested = self.is_waiting = False
        self.queued = None
        """The latest `WorkflowQueued`."""
        self.messages = {}
        self.outcomes = {}
        self.attributes = {}

    run = property(lambda self: self.runs[-1])
    ended = property(lambda self: self.status in ENDINGS.values())
    type = property(lambda self: self.run.started.workflow_type)
    is_entity = property(lambda self: self.type == "Tally")
    is_supervisor = property(lambda self: self.type == internals.SUPERVISOR_TYPE)
    is_interpreted = property(lambda self: self.type in ("Program", "Dial"))

    def endings_since(self, seq):
        """The events by which it was ended at any moment since it had `seq` events."""
        return [each for each in self.events[max(seq - 1, 0) :] if type(each) in ENDINGS]

    def events_of(self, life):
        return self.events[life[0].started.seq - 1 : life[-1].end.seq if life[-1].end else None]

    def has(self, kind, after_seq=0):
        return any(isinstance(each, kind) for each in self.events[after_seq:])


def _begins_life(history, run):
    return any(life[0] is run for life in history.lives)


class Record:
    def __init__(self, world, store):
        self._world, self._fail = world, world.fail
        self.store = store
        self.histories = {}
        self.inbox = {}
        self.deferred = []
        # Each is an id, and the tokens that at some moment waited for it, in their order.
        self.lines = set()
        # By token: what was deferred for its target when it was first sent.
        self.ahead = {}
        self.shards_with_mail = set()
        # Positions of mail that was posted before its run existed. A node may look for the run at
        # once, and commit its refusal only after another node has started that run.
        self._early_mail = set()
        self.commits = 0
        # By run id: the turn, the time and the substance of all that its live turns saw.
        self.observations = {}
        # Messages that left the inbox when their run had ended.
        self.too_late = set()
        # The ids that were sent an update. One that is deferred has no row while its caller waits.
        self.updated = set()
        # By token, for signals sent while no engine was up: the time, and the target's length.
        self._queued = {}
        self._jobs = {}
        self._bodies = Counter()
        self._keys = {}
        self._new_children = []

    def written(self, commit, handle):
        self.commits += 1
        for shard in internals.shards_written(self.store, commit):
            if self.store.shard_count > 1 and self.store.owners[shard] is not handle:
                self._fail("only an owner writes", f"another has changed shard {shard}")
        added, existing = [], set(self.histories)
        lengths = {id: len(each.events) for id, each in self.histories.items()}
        for id, after_seq, new in internals.appended(commit):
            former = self.histories.get(id)
            if not after_seq:
                if former and (former.head.watermark or former.run.id != new[0].run_id):
                    self._fail("an id starts once", f"{id} was started again")
                self.histories[id] = History(id)
            history = self.histories[id]
            mark = history.head.watermark if history.head else 0
            for event in new:
                self._world.trace("    %s %s", id, event)
                mark = 0 if type(event) is events.WorkflowRetried else mark
                self._add(history, event, mark)
                added.append((history, history.run, event))
            history.head = internals.read_head(self.store, id)
            history.run.watermark = history.head.watermark
            for owner, run, event in added:
                if owner is history and run is not history.run and event is run.end:
                    # The next run's head has replaced the one that would say how far this got.
                    turns = (each[0] for each in self.observations.get(run.id, ()))
                    run.watermark = max([run.watermark, *(t for t in turns if t < event.seq)])
            if history.head[:2] != (history.status, history.run.id):
                self._fail("heads agree with histories", f"{id} is {history.head}")
        self._check_new_children()
        waited = self.deferred
        if internals.touches_deferred(commit):
            self.deferred = internals.deferred(self.store)
            for kind, id, data in waited:
                if not self._is_deferred(kind, id, data):
                    self._check_consumed(kind, id, data, True, lengths[id])
        if internals.touches_inbox(commit):
            before, self.inbox = self.inbox, internals.inbox(self.store)
            self.shards_with_mail = {each[3] for each in self.inbox.values()}
            for position, (kind, id, data, _) in before.items():
                if position not in self.inbox and not self._is_deferred(kind, id, data):
                    existed = id in existing and position not in self._early_mail
                    self._check_consumed(kind, id, data, existed, lengths.get(id, 0))
            self._early_mail.update(
                position for position, each in self.inbox.items() if each[1] not in self.histories
            )
            if not internals.is_owned(self.store):
                for position, (kind, id, data, _) in self.inbox.items():
                    if kind == "Signal" and position not in before:
                        now = self._world.clock.wall_microseconds()
                        self._queued[token_in(data)] = now, len(self.histories[id].events)
        for kind, id, _ in self.deferred:
            self.note_line(id, self.inbox.values())
            self._world.reached[f"deferred: {kind}"] += 1
            self._world.reached[f"deferred while: {self.histories[id].status}"] += 1
        for history, run, event in added:
            ahead = self.ahead.get(token_of(event), ()) if type(event) in MESSAGES else ()
            if any(each in self.deferred for each in ahead):
                self._fail("messages keep their order", f"{event} has overtaken a check")
            self._check_other_streams(history, run, event)
        self._world.queue_checks.written(commit, added)
        self._world.interceptors.written(added)

    def is_far(self, one, other):
        count = self.store.shard_count
        return internals.shard_of(one, count) != internals.shard_of(other, count)

    def is_queued(self, kind, id, token=None):
        return any(
            each[:2] == (kind, id) and (token is None or token_in(each[2]) == token)
            for each in (*self.inbox.values(), *self.deferred)
        )

    def was_refused(self, token):
        return any(not passed for _, passed in Stage.verdicts[token])

    def _is_deferred(self, kind, id, data):
        request = internals.request_in(data) if self.deferred else None
        return any(
            each[:2] == (kind, id) and internals.request_in(each[2]) == request
            for each in self.deferred
        )

    def note_line(self, id, behind):
        """Those requests come after all that is deferred for the id.

        One with a key may be a repeat, and so has no one place in the order.
        """
        line = [each for each in (*self.deferred, *behind) if each[1] == id]
        tokens = [token_in(each[2]) for each in line if each[0] in ("Signal", "Update")]
        self.lines.add((id, tuple(each for each in tokens if each not in self._world.keyed)))

    def attempt_began(self, job, current):
        attempt, idempotency_key = current.attempt, current.idempotency_key
        run, ordinal = self._jobs.get(token_in(job.encode()), (None, None))
        self._bodies[job, attempt] += 1
        self._world.interceptors.body_runs(current, job)
        if run is None or self._bodies[job, attempt] > run.starts[ordinal, attempt]:
            problem = f"attempt {attempt} of {job} runs, and no start of it is recorded"
            self._fail("nothing leaves before its commit", problem)
        elif ordinal in run.answers and self._world.working.is_current(current.workflow_id):
            self._fail("a recorded activity is not repeated", f"{job} runs after its outcome")
        elif current.headers != run.started.headers:
            self._fail("headers follow a run", f"{job} has {dict(current.headers)}")
        if self._keys.setdefault(job, idempotency_key) != idempotency_key:
            self._fail("attempts share one key", job)
        self._world.reached["activity: ran again"] += self._bodies[job, attempt] > 1
        self._world.reached["saga: undo"] += " undo " in job

    def published(self, event):
        history = self.histories.get(event.workflow_id)
        if history is None or history.events[event.seq - 1 : event.seq] != [event]:
            problem = f"a subscriber got {event} of {event.workflow_id}"
            self._fail("nothing leaves before its commit", problem)

    def _add(self, history, event, mark):
        kind, past = type(event), history.events

        def refuse(check):
            self._fail(check, f"{history.id} recorded {event}")

        self._world.reached[f"event: {kind.__name__}"] += 1
        back = past[-1].recorded_microseconds - event.recorded_microseconds if past else 0
        if back > 0 and not (back > 60e6 and self._world.reached["fault: wall clock set back"]):
            refuse("times decrease only with a clock that is set far back")
        follows = not past or type(past[-1]) is events.WorkflowContinuedAsNew
        is_restart = history.ended and kind is events.WorkflowStarted
        if is_restart and not self._is_supervised(history.id, event):
            refuse("an id starts once")
        is_reopened = is_restart or kind is events.WorkflowRetried
        if not is_reopened and (history.ended or follows != (kind is events.WorkflowStarted)):
            refuse("a run has one start and one end")
        if kind is events.WorkflowStarted:
            self._check_headers(history, event, refuse)
        if is_restart or not past:
            self._world.reached["supervised id: restarted"] += is_restart
            history.lives.append([])
            history.attributes, history.queued, history.is_waiting = {}, None, False
        past.append(event)
        if kind is events.WorkflowStarted or kind is events.WorkflowRetried:
            is_start, history.status = kind is events.WorkflowStarted, "running"
            history.runs.append(Run(event) if is_start else history.run.retried(event))
            history.lives[-1].append(history.run)
            history.cancel_requested = is_start and event.cancel is not None
            history.last_arrival = 0
        run = history.run
        if kind is events.UpdateRequested and event.name == "apply":
            self._world.reached["validator: passed"] += 1
            if (history.last_arrival, True) not in Stage.verdicts[token_of(event)]:
                refuse("an update is validated against all that came before it")
        if isinstance(event, internals.Arrival):
            history.last_arrival = event.seq
        if isinstance(event, internals.Command) and event.turn:
            if event.turn <= mark:
                refuse("replay appends nothing")
            if history.status != "running" or history.is_waiting:
                refuse("only a running run takes steps")
            if event.ordinal:
                if run.last_ordinal not in (None, event.ordinal - 1):
                    refuse("no step is recorded twice")
                run.last_ordinal = event.ordinal
        history.status = _STATUSES.get(kind, history.status)
        if kind in ENDINGS or kind is events.WorkflowContinuedAsNew:
            if kind is events.WorkflowTimedOut and self._is_early(run, 0):
                refuse("no deadline comes early")
            run.end = event
            self._world.reached[f"snapshot: {history.type}"] += ends_in_snapshot(run)
        elif kind in MESSAGES:
            if history.messages.setdefault(token_of(event), event) is not event:
                refuse("a message is delivered once")
            if self._was_overtaken(history, event):
                refuse("a queued signal beats a later deadline")
        elif kind is events.UpdateCompleted:
            if history.outcomes.setdefault(event.request_seq, event) is not event:
                refuse("an update is handled once")
        elif kind is events.WorkflowCancelRequested:
            if history.cancel_requested:
                refuse("a cancel is requested once")
            history.cancel_requested = True
        elif kind is events.WorkflowQueued or kind is events.WorkflowAdmitted:
            if kind is events.WorkflowAdmitted and not history.is_waiting:
                refuse("a run is admitted once")
            history.is_waiting = kind is events.WorkflowQueued
            history.queued = event if history.is_waiting else history.queued
            run.deadlines.pop(0, None)
            if event.deadline_microseconds is not None:
                run.deadlines[0] = event.deadline_microseconds
        elif kind is events.WorkflowPaused and history.is_waiting:
            run.deadlines.pop(0, None)
        elif kind is events.SearchAttributesUpdated:
            history.attributes |= event.attributes
        elif kind is events.WorkflowStalled:
            if not self._world.may_stall(event.reason):
                refuse("no run stalls without cause")
        else:
            self._add_to_step(run, event, refuse)

    def _is_supervised(self, id, started):
        # The step itself may come later in this commit, and is looked for after that.
        return id == KEPT_ID or started.parent is not None

    def _check_headers(self, history, started, refuse):
        """A child's id may be written before its parent's, so it is checked with the commit."""
        if history.runs and not history.ended:
            if started.headers != history.run.started.headers:
                refuse("headers follow a run")
        elif started.parent is not None:
            self._new_children.append((history.id, started))
        else:
            has_none = history.id == KEPT_ID or started.workflow_type == "Tally"
            wanted = {} if has_none else self._world.interceptors.headers_of(history.id)
            if started.headers != wanted:
                refuse("headers follow a run")

    def _check_new_children(self):
        for id, started in self._new_children:
            parent_id, run_id, _ = started.parent
            for run in getattr(self.histories.get(parent_id), "runs", ()):
                if run.id == run_id:
                    self._world.reached["headers: inherited"] += bool(started.headers)
                    if started.headers != run.started.headers:
                        self._fail("headers follow a run", f"{id} has {dict(started.headers)}")
        self._new_children.clear()

    def _add_to_step(self, run, event, refuse):
        kind = type(event)
        if kind in _WAITS:
            run.steps[event.ordinal] = run.open[event.ordinal] = event
            if kind is events.TimerStarted:
                run.deadlines[event.ordinal] = event.due_microseconds
            elif kind is events.ActivityScheduled:
                # A closure has no input, so its token is in its name.
                self._jobs[token_of(event) or token_in(event.name.encode())] = run, event.ordinal
        elif kind in _CLOSES:
            run.open.pop(event.target, None)
            run.deadlines.pop(event.target, None)
        elif isinstance(event, internals.Answer):
            if event.ordinal not in run.steps or event.ordinal in run.answers:
                refuse("a step is answered once")
            if kind is events.TimerFired and self._is_early(run, event.ordinal):
                refuse("no deadline comes early")
            run.answers[event.ordinal] = event
            run.open.pop(event.ordinal, None)
            run.deadlines.pop(event.ordinal, None)
        elif kind is events.ActivityStarted:
            if event.ordinal in run.answers:
                refuse("a recorded activity is not repeated")
            run.starts[event.ordinal, event.attempt] += 1
            run.deadlines.pop(event.ordinal, None)
        elif kind is events.ActivityAttemptFailed:
            run.failed_attempts[event.ordinal] += 1
            if event.attempt != run.failed_attempts[event.ordinal]:
                refuse("no step is recorded twice")
            if event.ordinal in run.open:
                run.deadlines[event.ordinal] = event.due_microseconds

    def _was_overtaken(self, history, message):
        sent, seq = self._queued.pop(token_of(message), (None, None))
        if sent is None or not self._world.wall_clock_is_steady():
            return False
        run = history.run
        return any(
            type(answer) is events.TimerFired
            and answer.seq > seq
            and run.steps[ordinal].due_microseconds > sent
            for ordinal, answer in run.answers.items()
        )

    def _is_early(self, run, ordinal):
        return run.deadlines.get(ordinal, 0) > self._world.latest_wall_microseconds()

    def _check_other_streams(self, history, run, event):
        """A turn commits with all that it does to other runs."""
        kind, whole = type(event), True
        if kind is events.SignalSent or kind is events.EntityMessageSent:
            target, answer = self.histories.get(event.target_id), run.answers.get(event.ordinal)
            arrived = target is not None and token_of(event) in target.messages
            if self.is_far(history.id, event.target_id):
                self._world.reached[f"between shards: {kind.__name__}"] += 1
                whole = not arrived and self.is_queued(
                    kind.__name__, event.target_id, token_of(event)
                )
            elif kind is events.SignalSent:
                whole = answer is not None and arrived == (type(answer) is events.SignalDelivered)
            else:
                whole = arrived
        elif kind is events.SignalDelivered or kind is events.SignalRefused:
            sent = run.steps[event.ordinal]
            arrived = token_of(sent) in getattr(self.histories.get(sent.target_id), "messages", ())
            whole = arrived == (kind is events.SignalDelivered)
        elif kind is events.ChildWorkflowStarted and event.supervised:
            is_answered = event.ordinal in run.answers or any(
                type(each) is events.ChildWorkflowRunning and each.ordinal == event.ordinal
                for each in history.events[event.seq :]
            )
            whole = is_answered or self.is_queued(kind.__name__, event.child_id)
        elif kind is events.ChildWorkflowStarted:
            child = self.histories.get(event.child_id)
            whole = child is not None and (
                child.events[0].input_data == event.input_data
                or type(run.answers.get(event.ordinal)) is events.ChildWorkflowRefused
            )
        elif kind is events.WorkflowStarted and event.parent and _begins_life(history, run):
            parent = self.run_at(event.parent)
            step = parent and parent.steps.get(event.parent[2])
            whole = getattr(step, "child_id", None) == history.id
            whole = whole and (event.seq == 1 or step.supervised)
        elif kind in ENDINGS:
            if history.is_supervisor:
                trees.check_end(self._world, history, run)
            if (address := run.started.parent) is not None:
                parent = self.run_at(address)
                whole = parent.end is not None or address[2] in parent.answers
                if not whole and self.is_far(history.id, address[0]):
                    self._world.reached["between shards: a child's end"] += 1
                    whole = self.is_queued("StepAnswered", address[0])
            self._check_children(history, run)
        if not whole:
            self._fail("a turn commits atomically", f"{history.id} has only its half of {event}")

    def run_at(self, address):
        history = self.histories.get(address[0])
        return (
            next((run for run in history.runs if run.id == address[1]), None) if history else None
        )

    def _check_children(self, history, run):
        reason = f"its parent {history.id!r} ended"
        for each in next(life for life in history.lives if run in life):
            for step in each.steps.values():
                child = self.histories.get(getattr(step, "child_id", None))
                if not child or child.run.started.parent != (history.id, each.id, step.ordinal):
                    continue
                policy = step.on_parent_close
                recorded = child.events_of(child.lives[-1])
                told = [type(e) for e in recorded if getattr(e, "reason", None) == reason]
                self._world.reached[f"parent close: {policy}"] += bool(told) or not child.ended
                asked = child.has(events.WorkflowCancelRequested)
                if policy != "abandon" and self.is_queued(policy.title(), child.id):
                    self._world.reached[f"between shards: {policy}"] += 1
                    continue
                kept = {
                    "abandon": not told,
                    "terminate": child.ended,
                    "cancel": (child.ended or asked) and events.WorkflowTerminated not in told,
                }
                # A child that a spawn has attached to since has that spawn's policy too.
                if not kept[policy] and (child.id != "shared" or not told):
                    self._fail("parent-close policies hold", f"{child.id} under {policy!r}")

    def _check_consumed(self, kind, id, data, existed, length):
        history, done = self.histories.get(id), True
        ended = history is not None and bool(history.endings_since(length))
        if kind in ("Signal", "Update"):
            token = token_in(data)
            done = history is not None and token in history.messages
            if not done and ended:
                self.too_late.add(token)
                done = True
            done = done or self.was_refused(token)
            # Its caller is told that the run has stalled.
            done = done or (kind == "Update" and history.has(events.WorkflowStalled))
        elif kind == "Settle":
            ordinal, token = internals.request_in(data).ordinal, token_in(data)
            # A step's token is of the run that made it.
            run = next(each for each in history.runs if token.startswith(f"<{each.id}."))
            done = run.end is not None or ordinal not in run.open
            if ordinal not in run.answers:
                self.too_late.add(token)
        elif kind in ("SignalSent", "EntityMessageSent"):
            is_refused = kind == "SignalSent" and (not existed or ended)
            done = is_refused or (history is not None and token_in(data) in history.messages)
        elif kind in ("Cancel", "Terminate"):
            stopper = internals.stopper_in(data)
            # A parent's stop can follow a start that was called off on its way.
            if stopper is not None and not existed:
                return
            done = ended or (kind == "Cancel" and history.has(events.WorkflowCancelRequested))
            # A spawn that only attached to a run has no say in its end.
            parent = history.run.started.parent
            done |= stopper is not None and not (parent and parent[0] == stopper)
        if not done:
            self._fail("nothing acknowledged is lost", f"a {kind} for {id} left the inbox unused")
