"""The subscription example."""

import runpy
from datetime import UTC, datetime

import pytest

import aion_actors as aion
from tests.support import PATIENCE_SECONDS
from tests.test_examples import EXAMPLES


@pytest.fixture
def example():
    return runpy.run_path(str(EXAMPLES / "subscription.py"))


def test_it_renews_by_calendar_month(example, capsys):
    example["main"]()
    assert capsys.readouterr().out.splitlines() == [
        "2031-12-31: charged ann 5",
        "2032-01-31: charged ann 5",
        "2032-02-29: charged ann 5",
        "new price: 20",
        "2032-03-31: charged ann 20",
        "2032-04-30: charged ann 20",
        "months paid: 5",
    ]


def test_months_missed_while_the_engine_was_down_are_each_charged(example, open_engine, capsys):
    subscription, next_renewal = example["Subscription"], example["next_renewal"]
    start, later = datetime(2030, 1, 15, tzinfo=UTC), datetime(2030, 3, 20, tzinfo=UTC)
    engine = open_engine(subscription, clock=aion.ManualClock(start))
    run = engine.start(subscription, "bob", "basic", id="bob")
    next_renewal(run, start)
    with pytest.raises(example["UnknownPlan"]):
        run.update("change_plan", "gold")
    run = open_engine(subscription, clock=aion.ManualClock(later)).get("bob")
    assert next_renewal(run, later) == datetime(2030, 4, 15, tzinfo=UTC)
    run.signal("unsubscribe")
    assert run.result(PATIENCE_SECONDS) == 3
    charges = capsys.readouterr().out.splitlines()
    assert charges == [f"2030-0{month}-15: charged bob 5" for month in (1, 2, 3)]
