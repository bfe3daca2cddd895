"""That the simulator's checks of queues catch an engine that is broken."""

import pytest

from aion_actors.core.lanes import Lanes
from aion_actors.core.limiter import Limiter
from aion_actors.core.tickets import Tickets
from aion_actors.workers.leases import Leases
from tests.simulation import queue_checks, workers
from tests.simulation.queues import has_queues, has_workers
from tests.simulation.seeds import failures_from
from tests.simulation.streams import has_streams


def forget_places_at_a_load(monkeypatch):
    monkeypatch.setattr(Limiter, "load", lambda limiter: limiter.lanes.load())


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


@pytest.mark.parametrize(
    ("break_engine", "check", "first"),
    [
        (forget_places_at_a_load, queue_checks.LIMITS, 142),
        (keep_a_dead_nodes_places, queue_checks.LEAKS, 67),
        (serve_a_lane_until_it_is_empty, queue_checks.TURNS, 67),
    ],
)
def test_an_engine_with_broken_queues_is_caught(monkeypatch, break_engine, check, first):
    break_engine(monkeypatch)
    assert check in failures_from(first, has_queues)


@pytest.mark.parametrize(
    ("break_engine", "check", "first"),
    [
        (take_a_late_report_for_the_next_attempt, workers.LATE, 67),
        (store_a_repeated_write_again, "a result comes with its items", 367),
    ],
)
def test_an_engine_with_broken_leases_is_caught(monkeypatch, break_engine, check, first):
    break_engine(monkeypatch)
    assert check in failures_from(first, lambda seed: has_workers(seed) and has_streams(seed))
