"""Ways to break the engine, to show that the simulator notices."""

import functools
import itertools

import attrs

from aion_actors import current_context, events
from aion_actors.client import bulk, selection
from aion_actors.client.selection import Selection
from aion_actors.client.supervised_run import SupervisedRun
from aion_actors.core import limiter, retention, retries, steps as core_steps, versions
from aion_actors.core.activities import Activities
from aion_actors.core.callers import OUTPUT, Callers, InboxCaller
from aion_actors.core.checks import Checks
from aion_actors.core.forks import Forks
from aion_actors.core.kept import Kept
from aion_actors.core.lanes import Lanes
from aion_actors.core.limiter import Limiter
from aion_actors.core.outbox import Outbox
from aion_actors.core.outputs import Outputs
from aion_actors.core.receipts import Receipts
from aion_actors.core.runs import Runs
from aion_actors.core.schedules import Schedules
from aion_actors.core.starts_by_id import StartsById
from aion_actors.core.tickets import Tickets
from aion_actors.history import forking, rows
from aion_actors.history.batch import Writes
from aion_actors.host.committer import Committer
from aion_actors.host.lease import Lease
from aion_actors.host.membership import Membership
from aion_actors.host.observers import Observers
from aion_actors.nif.custom import NifCall
from aion_actors.nif.event_loop import RunLoop
from aion_actors.nif.signal import Receive
from aion_actors.protocol import between
from aion_actors.runtime import dirty
from aion_actors.runtime.durable import Follower
from aion_actors.runtime.outlet import FaultLog
from aion_actors.sql import attempts as sql_attempts, sweeping
from aion_actors.stores import checks as store_checks, sealed
from aion_actors.workers import process_executor
from aion_actors.workers.attempt import RunningAttempt
from aion_actors.workers.leased_attempt import LeasedAttempt
from aion_actors.workers.leases import Leases
from aion_actors.workers.serving import Serving
from aion_actors.workers.stopping import Stopping
from aion_actors.workflow import snapshots, steps
from aion_actors.workflow.context import Context
from aion_actors.workflow.interception import Interceptors
from aion_actors.workflow.registry import Registry
from tests.simulation import world


def answer_before_commits(monkeypatch):
    answer = Callers.answer

    def too_soon(callers, caller, value, error=None):
        answer(callers, caller, value, error)
        if not isinstance(caller, InboxCaller):
            caller.settle(value, error)

    monkeypatch.setattr(Callers, "answer", too_soon)


def commit_without_epochs(monkeypatch):
    seal = Writes.seal
    monkeypatch.setattr(Writes, "seal", lambda *args: attrs.evolve(seal(*args), epochs={}))


def trust_a_lease_for_ever(monkeypatch):
    monkeypatch.setattr(Lease, "covers", lambda lease, shard, epoch: epoch is not None)


def count_on_the_long_lease(monkeypatch):
    is_running = property(lambda lease: lease.silent_seconds < lease.store.lease_seconds)
    monkeypatch.setattr(Lease, "is_running", is_running)


def read_past_a_commit_under_way(monkeypatch):
    monkeypatch.setattr(Committer, "_wait", lambda committer: None)


def send_steps_twice(monkeypatch):
    _post_each(monkeypatch, between.Step, times=2)


def stop_no_child_of_another_shard(monkeypatch):
    _post_each(monkeypatch, between.Stop, times=0)


def forget_restarts_in_snapshots(monkeypatch):
    _spoil_snapshots(monkeypatch, "restarts", [])


def forget_state_timeouts_in_snapshots(monkeypatch):
    _spoil_snapshots(monkeypatch, "timeout", None)


def wake_a_nif_only_at_its_deadline(monkeypatch):
    awaited = NifCall.awaited

    def broken(call):
        sources = awaited(call)
        return [each for each in sources if not isinstance(each, Receive)] or sources

    monkeypatch.setattr(NifCall, "awaited", broken)


def let_scheduled_runs_overlap(monkeypatch):
    monkeypatch.setattr(Schedules, "_must_wait", lambda schedules, record: False)


def tick_through_a_pause(monkeypatch):
    def aim(schedules, record, now):
        record.next_due = record.next_tick(now)

    monkeypatch.setattr(Schedules, "_aim", aim)


def make_up_every_other_tick(monkeypatch):
    start = Schedules._start

    def broken(schedules, record, due, workflow_id):
        start(schedules, record, due, workflow_id)
        if record.missed and record.missed[0] < record.missed[1]:
            record.missed = record.timing.after(record.missed[0]), record.missed[1]

    monkeypatch.setattr(Schedules, "_start", broken)


def expire_runs_at_once(monkeypatch):
    monkeypatch.setattr(rows, "read_ended_key", lambda key: 0)


def leave_the_attributes_of_deleted_runs(monkeypatch):
    monkeypatch.setattr(retention, "update_attributes", lambda *args: None)


def ignore_routes(monkeypatch):
    monkeypatch.setattr(Registry, "route", lambda *args: None)


def unload_a_version_in_use(monkeypatch):
    monkeypatch.setattr(versions, "check_unused", lambda *args: None)


def leave_runs_stalled_after_a_deploy(monkeypatch):
    monkeypatch.setattr(versions.Versions, "survey", lambda *args: None)


def retry_from_the_beginning(monkeypatch):
    plan = retries.plan_retry
    monkeypatch.setattr(retries, "plan_retry", lambda journal, stream, _: plan(journal, stream, 2))


def retry_no_child(monkeypatch):
    monkeypatch.setattr(retries, "unfinished_children", lambda *args, strict: [])


def hear_no_heartbeat(monkeypatch):
    monkeypatch.setattr(RunningAttempt, "beat", lambda attempt, details: None)


def forget_heartbeat_details(monkeypatch):
    monkeypatch.setattr(RunningAttempt, "last_heartbeat", None)


def cancel_no_task(monkeypatch):
    monkeypatch.setattr(dirty._LoopWork, "_cancel", lambda work: None)


def kill_no_worker_process(monkeypatch):
    monkeypatch.setattr(process_executor, "CANCEL_GRACE_SECONDS", 3600)


def undo_without_waiting(monkeypatch):
    monkeypatch.setattr(Stopping, "hold", lambda stopping, undo: False)


def post_plain_messages(monkeypatch):
    seal = sealed._sealed
    monkeypatch.setattr(
        sealed,
        "_sealed",
        lambda commit, *args: attrs.evolve(seal(commit, *args), posts=commit.posts),
    )


def shut_out_no_writer_without_keys(monkeypatch):
    monkeypatch.setattr(store_checks, "check_key_state", lambda commit, row: None)


def seal_with_the_oldest_key(monkeypatch):
    seal = sealed._sealed

    def broken(commit, keyring, state):
        return seal(commit, keyring, attrs.evolve(state, needed=state.needed[-1:]))

    monkeypatch.setattr(sealed, "_sealed", broken)


def tell_interceptors_before_commits(monkeypatch):
    note = Observers._note_end

    def too_soon(observers, *args):
        note(observers, *args)
        observers.tell([observers._journal.batch.ends.pop()])

    monkeypatch.setattr(Observers, "_note_end", too_soon)


def tell_of_one_end_in_each_commit(monkeypatch):
    tell = Observers.tell
    monkeypatch.setattr(Observers, "tell", lambda observers, ends: tell(observers, ends[:1]))


def let_an_interceptor_fail_a_body(monkeypatch):
    monkeypatch.setattr(
        FaultLog, "__exit__", lambda log, *error: log._message.count("activity") == 0
    )


def let_interceptors_replace_headers(monkeypatch):
    headers_for = Interceptors.headers_for
    monkeypatch.setattr(
        Interceptors,
        "headers_for",
        lambda hooks, given: headers_for(hooks, None if hooks.all else given),
    )


def check_no_listed_run_again(monkeypatch):
    monkeypatch.setattr(Selection, "only_if", lambda selection, run: b"")


def signal_many_without_the_key(monkeypatch):
    signalling = bulk.signalling
    monkeypatch.setattr(bulk, "signalling", lambda *args: signalling(*args[:-1], None))


def retry_many_as_of_now(monkeypatch):
    monkeypatch.setattr(selection, "moment_of", lambda moment, name, default: default)


def let_streams_grow(monkeypatch):
    monkeypatch.setattr(Outputs, "check_room", lambda *args: None)


def cancel_no_body_in_a_worker(monkeypatch):
    monkeypatch.setattr(Serving, "_cancel", lambda serving, attempt: None)


def take_work_without_room(monkeypatch):
    monkeypatch.setattr(Serving, "_room", lambda serving: serving._offer.concurrency)


def take_a_lost_report_for_heard(monkeypatch):
    report = LeasedAttempt.report

    def broken(attempt):
        attempt.acknowledge(sent := report(attempt))
        return sent

    monkeypatch.setattr(LeasedAttempt, "report", broken)


def keep_no_receipt(monkeypatch):
    deliver = Receipts.deliver

    @functools.wraps(deliver)
    def broken(receipts, request):
        refusals = deliver(receipts, request)
        for key, _ in request.messages:
            receipts._journal.put(rows.RECEIPTS + key, None)
        return refusals

    monkeypatch.setattr(Receipts, "deliver", broken)


def repeat_a_committed_transaction(monkeypatch):
    init = sql_attempts.Attempt.__init__
    numbers = itertools.count()

    def broken(attempt):
        init(attempt)
        attempt.key += str(next(numbers))

    monkeypatch.setattr(sql_attempts.Attempt, "__init__", broken)


def sweep_the_steps_of_open_runs(monkeypatch):
    monkeypatch.setattr(sweeping, "_open_run", lambda store, workflow_id: sweeping._OVER)


def take_back_no_attempt(monkeypatch):
    monkeypatch.setattr(Outputs, "reset_activity", lambda *args: None)


def trust_a_failed_commit(monkeypatch):
    forget = Activities.forget

    def broken(activities, is_lost):
        written = [each.written for each in activities._workers.unacknowledged if each.written]
        counts = [each.recorded for each in written]
        forget(activities, is_lost)
        for each, count in zip(written, counts, strict=True):
            each.recorded = count

    monkeypatch.setattr(Activities, "forget", broken)


def wake_no_reader(monkeypatch):
    settle = Callers.settle

    def broken(callers, workflow_id, topic, *outcome):
        if topic != OUTPUT:
            settle(callers, workflow_id, topic, *outcome)

    monkeypatch.setattr(Callers, "settle", broken)


def forget_places_at_a_load(monkeypatch):
    monkeypatch.setattr(Limiter, "load", lambda self: self.lanes.load())


def let_one_more_in(monkeypatch):
    is_full = limiter._Use.is_full
    monkeypatch.setattr(
        limiter._Use, "is_full", lambda use, most, rate: is_full(use, most and most + 1, rate)
    )


def keep_a_dead_nodes_places(monkeypatch):
    def broken(tickets):
        tickets._claims.changed.extend(tickets._claims.unanswered())

    monkeypatch.setattr(Tickets, "load", broken)


def serve_a_lane_until_it_is_empty(monkeypatch):
    pop = Lanes.pop

    def broken(lanes, *args):
        with monkeypatch.context() as patch:
            patch.setattr(Lanes, "_to_back", lambda *_: None)
            pop(lanes, *args)

    monkeypatch.setattr(Lanes, "pop", broken)


def take_a_late_report_for_the_next_attempt(monkeypatch):
    take = Leases._take_report

    def broken(leases, report, queues):
        # A ticket ends with its step's ordinal and its run's id.
        same_step = (each for each in leases._leases if each[16:] == report.ticket[16:])
        return take(leases, report._replace(ticket=next(same_step, b"")), queues)

    monkeypatch.setattr(Leases, "_take_report", broken)


def store_a_repeated_write_again(monkeypatch):
    take = Leases._take_report

    def broken(leases, report, queues):
        return take(leases, report._replace(first_write=100), queues)

    monkeypatch.setattr(Leases, "_take_report", broken)


def keep_the_originals_identity_in_a_fork(monkeypatch):
    monkeypatch.setattr(Context, "_become", lambda *args: None)


def make_a_repeated_fork_again(monkeypatch):
    monkeypatch.setattr(Forks, "_find_repeated", lambda *args: None)
    monkeypatch.setattr(world, "_MOST_TICKS", 3000)  # The engine never comes to rest.


def share_every_step_with_a_fork(monkeypatch):
    monkeypatch.setattr(forking, "_can_be_shared", lambda *args: True)


def start_no_kept_run(monkeypatch):
    monkeypatch.setattr(Kept, "run_ended", lambda *args: None)


def expire_no_held_signal(monkeypatch):
    monkeypatch.setattr(Kept, "expire", lambda *args: None)


def put_off_no_debounced_start(monkeypatch):
    monkeypatch.setattr(StartsById, "_put_off", lambda *args: None)


def halve_asyncios_delays(monkeypatch):
    call_later = RunLoop.call_later

    def broken(loop, delay, *args, **options):
        return call_later(loop, delay / 2, *args, **options)

    monkeypatch.setattr(RunLoop, "call_later", broken)


def give_a_step_an_earlier_closure(monkeypatch):
    copy, made = steps.Copy, {}

    def broken(function, *args, **options):
        place = current_context().run_id, function.__code__
        return made.setdefault(place, copy(function, *args, **options))

    monkeypatch.setattr(steps, "Copy", broken)


def drop_the_value_of_a_promise(monkeypatch):
    arrive = Runs.arrive

    def broken(runs, stream, event, *args, **options):
        if type(event) is not events.PromiseResolved:
            return arrive(runs, stream, event, *args, **options)
        return None

    monkeypatch.setattr(Runs, "arrive", broken)


def overtake_a_validator(monkeypatch):
    monkeypatch.setattr(Checks, "is_behind", lambda *args: False)


def tell_no_monitor(monkeypatch):
    monkeypatch.setattr(Follower, "_after_run", Follower.stop)


def cancel_no_linked_run(monkeypatch):
    monkeypatch.setattr(Follower, "_after_watcher", Follower.stop)


def restart_no_supervised_run(monkeypatch):
    async def ignore(server, ctx, message):
        pass

    monkeypatch.setattr(SupervisedRun, "handle_info", ignore)


def give_children_no_headers(monkeypatch):
    options = core_steps.StartOptions
    monkeypatch.setattr(
        core_steps, "StartOptions", lambda *args, headers_data, **rest: options(*args, **rest)
    )


def run_the_trees_on_every_engine(monkeypatch):
    monkeypatch.setattr(Membership, "_is_on_duty", lambda membership: True)


def cancel_the_runs_of_a_tree_that_moves(monkeypatch):
    monkeypatch.setattr(SupervisedRun, "_stays_open", lambda run: False)


def keep_schedules_that_the_file_has_dropped(monkeypatch):
    monkeypatch.setattr(Schedules, "delete", lambda schedules, request: None)


def _spoil_snapshots(monkeypatch, key, value):
    take = snapshots.take
    monkeypatch.setattr(
        snapshots, "take", lambda ctx, data, kept: take(ctx, data, kept | {key: value})
    )


def _post_each(monkeypatch, kind, times):
    post = Outbox.post

    def broken(outbox, message):
        for _ in range(times if type(message) is kind else 1):
            post(outbox, message)

    monkeypatch.setattr(Outbox, "post", broken)
