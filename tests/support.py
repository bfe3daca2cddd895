"""Ways of waiting on a condition, and of looking at histories, that many tests share."""

import os
import time

import pytest

PATIENCE_SECONDS = 30


def require(name, problem):
    """Skip for `problem`, if there is one, or fail where `name` has to be tested."""
    __tracebackhide__ = True
    if not problem:
        return
    required = [each.strip() for each in os.environ.get("AION_REQUIRE", "").split(",")]
    if os.environ.get("CI") == "true" or name in required:
        pytest.fail(problem)
    pytest.skip(problem)


def wait_for(condition):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    pause = 0.0005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"{condition!r} never became true")
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return value


def await_delivery(engine):
    """Wait until what runs have sent to runs of other shards is recorded there."""
    store = engine._endpoint.store
    wait_for(lambda: not store.inboxes(range(store.shard_count), 1))


def kinds(run):
    """The class names of the run's committed events."""
    return [type(event).__name__ for event in run.history()]


def events_of(run, kind):
    return [event for event in run.history() if isinstance(event, kind)]


def wait_for_event(run, kind, count=1):
    """Wait until `count` events of the class are committed, and return the last of those."""
    wait_for(lambda: len(events_of(run, kind)) >= count)
    return events_of(run, kind)[count - 1]
