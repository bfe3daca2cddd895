"""What format 2 added is in its saved stores and all later ones, and carries on."""

import shutil
from pathlib import Path

import pytest

import aion_actors as aion
from tests.saved import programs, programs_2
from tests.support import wait_for


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format_*"))[1:], ids=lambda f: f.name)
def saved(request):
    return request.param


def keep_promise(engine):
    run = engine.get("promising")
    engine.resolve(next(iter(run.stream("token"))).value, 5)
    return run.result()


def test_a_queue_keeps_its_limits_its_places_and_its_order(engine):
    statuses = [engine.get(id).status() for id in ("admitted", "next", "last")]
    assert statuses == ["running", "queued", "queued"]
    assert engine.queues.get("line").group_concurrency == 3
    engine.get("admitted").signal("go")
    wait_for(lambda: engine.get("next").status() == "running")
    assert engine.get("last").status() == "queued"


def test_delays_rates_and_timeouts_fall_due(engine, clock):
    engine.get("debounced").signal("go")
    clock.advance("2h")
    assert engine.get("delayed").result() == "mended"
    assert engine.get("debounced").result() == ("kept", {})
    assert engine.get("rationing").result() == (1, 2)
    assert engine.get("looped").result() == ["slept", 2]
    assert engine.get("door").result() == "timed out"


def test_what_waited_for_a_caller_goes_on(engine):
    assert engine.start(programs.waiting, id="not begun").result() == "held"
    for id in ("headed", "forked", "supervising.worker"):
        engine.get(id).signal("go", id)
    engine.get("checked").resume()
    assert engine.get("headed").result() == ("plain", {"tenant": "acme"})
    assert engine.get("forked").result() == (True, "forked")
    assert engine.get("supervising").result() == {"worker": "supervising.worker"}
    assert engine.get("checked").result() == 7
    assert keep_promise(engine) == 5


def test_a_stream_takes_back_the_items_of_the_attempt_that_was_cut_off(engine):
    first, cut_off, reset, last = engine.get("streaming").stream("words")
    assert (first.value, cut_off.value, last.value) == ("first", "attempt 1", "attempt 1")
    assert list(reset.discard) == [cut_off.offset]


def test_an_encrypted_store_opens_with_its_key_alone(saved, store_path, clock):
    shutil.copytree(saved / "encrypted", store_path)
    workflows = [programs.values, programs_2.promising]
    with pytest.raises(aion.EncryptionKeyError):
        aion.Engine(store_path, workflows, encryption_keys=[aion.generate_key()])
    with aion.Engine(
        store_path, workflows, clock=clock, encryption_keys=[programs_2.KEY]
    ) as engine:
        engine.get("values").signal("go", programs.SAMPLE)
        assert repr(engine.get("values").result()) == repr([programs.SAMPLE] * 2)
        assert keep_promise(engine) == 5
