import re

from playwright.sync_api import expect

from tests.engine.executors.groups import query
from tests.engine.helpers import Gate, failure_of, running
from tests.engine.test_undo_order import Agency


def test_a_failures_cause_and_what_an_undo_waits_for_are_shown(engine, visit):
    agency = Agency(gate := Gate())
    engine.load(running(query))
    engine.load(agency.trip)
    failure_of(engine.start("single", id="caused"))
    why = visit("run", id="caused").locator(".diagnosis pre")
    expect(why).to_contain_text(re.compile("KeyError: 'column'.*in single", re.DOTALL))
    agency.start_and_hold(engine, "cancel")
    why = visit("run", id="trip").locator(".diagnosis")
    expect(why).to_contain_text("an undo that starts once book has stopped")
    gate.open()
