"""Durable trees, state machines and snapshots, in a browser."""

import pytest
from playwright.sync_api import expect

import aion_actors as aion
from tests import actor_world as world
from tests.web.dashboard.gestures import confirm, expect_status, follow

CONFIG = """
store = ":memory:"
modules = ["tests.actor_world"]
[supervisors.billing]
children = [{ id = "sync", start = "tests.actor_world:device" }]
"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    file = tmp_path_factory.mktemp("actors") / "aion.toml"
    file.write_text(CONFIG)
    with aion.Engine.from_config(file) as engine:
        yield engine


def test_the_users_trees_come_first_and_lead_to_their_childrens_runs(engine, visit):
    world.start_fleet(engine, "eu")
    page = visit("tree")
    expect(page.locator(".tree h2")).to_have_text(
        ["Your trees", "Durable trees", "The engine's own"]
    )
    yours, durable = page.locator(".tree").nth(0), page.locator(".tree").nth(1)
    expect(yours.get_by_role("link")).to_have_attribute("href", "#/run?id=billing.sync")
    world.break_device(engine, "eu.d1")
    expect(durable.locator("tr", has_text="d1").locator("td")).to_have_text(
        ["d1", "running", "device", "", "1", "Failure: overheated"]
    )
    follow(page, "d1")
    expect(page.locator(".earlier .badge")).to_have_text("failed")
    follow(page, "eu:supervisor")
    expect(page.locator(".diagnosis h2")).to_have_text("Supervising 3 children")
    expect(page.get_by_role("button", name="Fork")).to_have_count(0)
    expect(page.locator(".tree")).to_contain_text("Failure: overheated")


def test_a_machines_drawing_follows_it_and_stays_when_it_ends(engine, visit):
    door = engine.start(world.Door, id="door")
    page = visit("run", id="door")
    present = page.locator(".node[aria-current]")
    expect(present).to_have_text("locked")
    world.cycle(door, 2)
    door.signal("open")
    expect(page.locator(".exit")).to_have_text(["3×open→open", "2×state timeout→locked"])  # noqa: RUF001
    expect(present).to_have_text("open")
    expect(page.locator(".arrow")).to_have_count(2)
    expect(page.locator(".machine .chip")).to_have_text("jammed")
    expect(page.locator(".lane.state")).to_have_count(6)
    door.signal("remove")
    expect_status(page, "completed")
    expect(page.locator(".machine header")).to_contain_text("Ended in open")


def test_of_very_many_states_the_present_one_is_drawn_and_its_name_is_text(engine, visit):
    run = engine.start(world.Wanderer)
    for state in [*map(str, range(69)), world.ODD_STATE]:
        run.signal("go", state)
    page = visit("run", id=run.id)
    shown = world.ODD_STATE.replace("\u202e", r"\u202e")
    expect(page.locator(".node[aria-current]")).to_have_text(shown)
    expect(page.locator(".node")).to_have_count(61)
    expect(page.locator(".machine")).to_contain_text("And 10 more states, not drawn.")


def test_an_entity_shows_its_snapshots_state_and_its_handle_info_takes_signals(engine, visit):
    meter = engine.entity(world.Meter, "a")
    meter.call(0)
    page = visit("run", id=meter.id)
    confirm(page, "Signal", name="add", payload="41")
    expect(page.locator(".lane.signal")).to_have_count(1)
    for _ in range(200):
        meter.call(0)
    card = page.locator(".card", has_text="State at the last snapshot")
    expect(card.locator("pre")).to_have_text("41")
