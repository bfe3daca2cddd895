"""Ways to break the engine, to show that the simulator notices."""

import attrs

from aion_actors.engine.cluster.lease import Lease
from aion_actors.engine.commits import Commits
from aion_actors.engine.sharing.courier import Courier
from aion_actors.history import journal


def answer_before_commits(monkeypatch):
    def answer(commits, reply, value, error=None):
        reply.settle(value, error)

    monkeypatch.setattr(Commits, "answer", answer)


def commit_without_epochs(monkeypatch):
    commit = journal.Commit
    monkeypatch.setattr(journal, "Commit", lambda *parts: attrs.evolve(commit(*parts), epochs={}))


def trust_a_lease_for_ever(monkeypatch):
    monkeypatch.setattr(Lease, "covers", lambda lease, shard, epoch: epoch is not None)


def send_steps_twice(monkeypatch):
    step = Courier.step
    monkeypatch.setattr(Courier, "step", lambda *args: step(*args) or step(*args))


def stop_no_child_of_another_shard(monkeypatch):
    monkeypatch.setattr(Courier, "stop", lambda *args: None)
