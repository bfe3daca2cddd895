"""Ways to break the engine, to show that the simulator notices."""

import attrs

from aion_actors.core import retention, retries, versions
from aion_actors.core.callers import Callers, InboxCaller
from aion_actors.core.outbox import Outbox
from aion_actors.core.schedules import Schedules
from aion_actors.history import rows
from aion_actors.history.batch import Writes
from aion_actors.host.committer import Committer
from aion_actors.host.lease import Lease
from aion_actors.nif.custom import NifCall
from aion_actors.nif.signal import Receive
from aion_actors.protocol import between
from aion_actors.runtime import dirty
from aion_actors.workers import process_executor
from aion_actors.workers.attempt import RunningAttempt
from aion_actors.workers.stopping import Stopping
from aion_actors.workflow import snapshots
from aion_actors.workflow.registry import Registry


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
    """Only one seed in a thousand or fewer meets this, so it is for long sweeps by hand."""
    monkeypatch.setattr(Lease, "covers", lambda lease, shard, epoch: epoch is not None)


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
