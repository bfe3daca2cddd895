"""A tenacity policy does what it would do round a plain call, or is refused at definition."""

import asyncio
import logging
import time

import pytest
import tenacity
from tenacity import AsyncRetrying, Retrying, asyncio as async_strategies, stop_after_attempt

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import failure_of, running
from tests.support import wait_for_event

THRICE = stop_after_attempt(3)


async def awaiting(_):
    return False


def attempts_of(retry, body, *args):
    """How many attempts an activity gets, and its result or its failure."""
    calls = []

    def work(*args, **kwargs):
        calls.append(args)
        return body()

    with aion.Engine(":memory:", [running(aion.activity(work, retry=retry), *args)]) as engine:
        try:
            outcome = engine.start("single").result()
        except aion.WorkflowFailed as failed:
            outcome = failed.failure
    return len(calls), outcome


def broken():
    raise OSError("down")


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        (AsyncRetrying(retry=awaiting), "retry= is async"),
        (AsyncRetrying(retry=async_strategies.retry_if_result(awaiting)), "retry= is async"),
        (Retrying(retry=tenacity.retry_if_exception(awaiting)), "retry= is async"),
        (Retrying(retry=tenacity.retry_any(tenacity.retry_never, awaiting)), "retry= is async"),
        (AsyncRetrying(wait=awaiting), "wait= is async"),
        (AsyncRetrying(wait=tenacity.wait_chain(awaiting)), "wait= is async"),
        (AsyncRetrying(stop=tenacity.stop_any(THRICE, awaiting)), "stop= is async"),
        (AsyncRetrying(after=awaiting), "after= is async"),
        (AsyncRetrying(before_sleep=awaiting), "before_sleep= is async"),
        (AsyncRetrying(before=awaiting), "before= is async"),
        (Retrying(sleep=print), "sleep=: the engine does the waiting"),
        (AsyncRetrying(sleep=awaiting), "sleep=: the engine does the waiting"),
        (Retrying(retry_error_callback=print), "retry_error_callback=.*: catch"),
        (Retrying(retry_error_cls=KeyError), "retry_error_cls=: catch"),
        (type("Own", (Retrying,), {"iter": print})(), "its own iter"),
        (tenacity.retry(stop=THRICE), "must be an aion.Retry or tenacity.Retrying"),
    ],
)
def test_what_the_engine_cannot_follow_is_refused_at_definition(policy, words):
    with pytest.raises(aion.InvalidValue, match=words):
        aion.activity(broken, retry=policy)


@pytest.mark.parametrize("kind", [Retrying, AsyncRetrying])
@pytest.mark.parametrize("reraise", [True, False])
def test_the_last_error_is_reported_when_the_policy_stops(kind, reraise):
    count, failure = attempts_of(kind(stop=THRICE, reraise=reraise), broken)
    assert (count, failure.type, failure.message) == (3, "OSError", "down")


@pytest.mark.parametrize(
    ("body", "outcome"), [(broken, aion.ActivityFailed), (lambda: None, type(None))]
)
def test_a_policy_that_is_switched_off_makes_one_attempt(body, outcome):
    policy = Retrying(stop=THRICE, retry=tenacity.retry_always)
    policy.enabled = False
    count, got = attempts_of(policy, body)
    assert (count, type(got)) == (1, outcome)


def test_strategies_and_hooks_see_what_tenacity_would_show_them():
    def policy(seen):
        def noting(part, answer=lambda state: None):
            def note(state):
                sleep = state.next_action and state.next_action.sleep
                number = state.retry_object.statistics["attempt_number"]
                error = state.outcome and str(state.outcome.exception())
                seen.append((part, state.attempt_number, number, state.args, error, sleep))
                return answer(state)

            return note

        return Retrying(
            retry=noting("retry", lambda state: True),
            wait=noting("wait", lambda state: 0.001),
            stop=noting("stop", THRICE),
            before=noting("before"),
            after=noting("after"),
            before_sleep=noting("before_sleep"),
        )

    by_tenacity, by_engine = [], []
    with pytest.raises(tenacity.RetryError):
        policy(by_tenacity)(lambda *args: broken(), "a", 1)
    attempts_of(policy(by_engine), broken, "a", 1)
    assert by_engine == by_tenacity


def test_a_logging_hook_names_the_function(caplog):
    hook = tenacity.before_sleep_log(logging.getLogger("shop"), logging.WARNING)
    attempts_of(Retrying(stop=stop_after_attempt(2), before_sleep=hook), broken)
    (line,) = (each.message for each in caplog.records if each.name == "shop")
    assert ".work in 0" in line


def test_time_spent_waiting_is_counted_across_a_restart(open_engine, clock):
    policy = Retrying(wait=tenacity.wait_fixed(10), stop=lambda state: state.idle_for >= 20)
    workflow = running(aion.activity(broken, retry=policy))
    run = open_engine(workflow, clock=clock).start(workflow, id="one")
    for count in (1, 2):
        wait_for_event(run, events.ActivityAttemptFailed, count)
        run = open_engine(workflow, clock=clock).get("one")
        clock.advance(10)
    assert failure_of(run).type == "OSError"


@pytest.mark.parametrize(
    ("options", "body", "kind"),
    [
        ({"retry": lambda state: state.outcome.failed or 1 / 0}, int, "ZeroDivisionError"),
        ({"after": lambda state: 1 / 0}, broken, "ZeroDivisionError"),
        ({"retry": lambda state: awaiting(state)}, int, "InvalidValue"),
        ({"before_sleep": lambda state: state.kwargs.update(n=1)}, broken, "InvalidValue"),
    ],
)
def test_a_policy_that_goes_wrong_fails_the_activity_at_once(options, body, kind):
    count, failure = attempts_of(Retrying(stop=THRICE, **options), body)
    assert (count, failure.type) == (1, kind)


def test_a_before_hook_that_raises_fails_the_activity_without_an_attempt():
    count, failure = attempts_of(Retrying(stop=THRICE, before=lambda state: 1 / 0), int)
    assert (count, failure.type) == (0, "ZeroDivisionError")


@pytest.mark.parametrize(
    "policy", [Retrying(time.sleep, THRICE), AsyncRetrying(asyncio.sleep, THRICE)]
)
def test_a_sleep_that_only_waits_is_accepted(policy):
    assert attempts_of(policy, broken)[0] == 3


@pytest.mark.parametrize("late", [broken, int])
def test_hooks_hear_once_of_an_attempt_that_outlasts_its_timeout(open_engine, clock, gate, late):
    heard = []
    policy = Retrying(
        stop=stop_after_attempt(2),
        retry=tenacity.retry_always,
        after=lambda state: heard.append(state.attempt_number),
    )

    @aion.activity(retry=policy, timeout=10, concurrency=1)
    def slow():
        if aion.current_activity().attempt == 1:
            gate.wait()
        return late()

    workflow = running(slow)
    run = open_engine(workflow, clock=clock).start(workflow)
    gate.reached()
    clock.advance(10)
    wait_for_event(run, events.ActivityAttemptFailed)
    gate.open()
    failure_of(run)
    assert heard == [1, 2]
