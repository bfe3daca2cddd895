"""Ways to break the engine, to show that the simulator notices."""

import attrs

from aion_actors.core.callers import Callers, InboxCaller
from aion_actors.core.outbox import Outbox
from aion_actors.history.batch import Writes
from aion_actors.host.committer import Committer
from aion_actors.host.lease import Lease
from aion_actors.nif.custom import NifCall
from aion_actors.nif.signal import Receive
from aion_actors.protocol import between
from aion_actors.workflow import snapshots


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
