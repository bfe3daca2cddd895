"""Promises, settled by an engine and by another process."""

import contextlib
import io
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from tests.support import PATIENCE_SECONDS, kinds, wait_for


@dataclass
class Approval:
    by: str


class Denied(aion.Failure): ...


@aion.workflow
async def review(ctx, typed=True):
    promise = ctx.promise(Approval) if typed else ctx.promise()
    ctx.on_query("token", lambda: promise.token)
    for reminders in range(3):
        with contextlib.suppress(TimeoutError):
            async with ctx.timeout("1d"):
                return repr(await promise), reminders
    promise.cancel()
    await ctx.receive("continue")
    ctx.continue_as_new()


@aion.workflow
async def votes(ctx):
    promises = [ctx.promise() for _ in range(2)]
    ctx.on_query("tokens", lambda: [each.token for each in promises])
    return await ctx.gather(*promises)


@pytest.fixture(params=["engine", "client"])
def opened(request, location, open_engine):
    """Restarts the engine, so that its runs have no process, and gives the verbs to use."""
    with contextlib.ExitStack() as stack:

        def opened():
            engine = open_engine(review)
            return (
                engine if request.param == "engine" else stack.enter_context(aion.Client(location))
            )

        yield opened


def test_a_value_that_does_not_fit_is_refused_and_one_that_does_settles_it_once(opened):
    run = opened().start(review, id="a/b c")
    token = run.query("token")
    assert "promise" in [each.kind for each in run.describe().waiting_for]
    verbs = opened()
    with pytest.raises(aion.InvalidValue, match="field 'name'"):
        verbs.resolve(token, {"name": "first"})
    verbs.resolve(token, {"by": "second"})
    with pytest.raises(aion.PromiseClosed):
        verbs.resolve(token, Approval("third"))
    run = verbs.get(run.id)
    assert run.result(PATIENCE_SECONDS) == (repr(Approval("second")), 0)
    assert kinds(run).count("PromiseResolved") == 1


def test_of_senders_that_race_one_wins(opened):
    verbs = opened()
    run = verbs.start(review)
    token = run.query("token")

    def resolve(name):
        with contextlib.suppress(aion.PromiseClosed):
            verbs.resolve(token, Approval(name))
            return name

    with ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(resolve, "abcdefgh"))
    assert run.result(PATIENCE_SECONDS)[0] == repr(Approval(winner))


def test_answers_that_come_with_no_engine_up_are_queued_and_beat_a_later_deadline(site, caplog):
    clock = aion.ManualClock()
    with site.engine([review], clock=clock, max_pending_signals=3) as engine:
        run = engine.start(review)
        token = run.query("token")
    client = site.client(clock=clock)
    with pytest.raises(aion.PromiseNotFound):
        client.resolve(token.replace(".1-", ".9-"), Approval("forger"))
    assert site.queued() == 0
    for value in ({"name": "misfit"}, {"by": "first"}, {"by": "second"}):
        client.resolve(token, value)
    with pytest.raises(aion.TooManySignals):
        client.reject(token, "one too many")
    clock.advance("2d")
    site.engine([review], clock=clock)
    assert client.get(run.id).result(PATIENCE_SECONDS) == (repr(Approval("first")), 0)
    wait_for(lambda: caplog.text.count("A queued Settle was refused") == 2)


def test_with_no_engine_up_a_closed_promise_is_refused_and_a_rejection_is_exported(tmp_path):
    with aion.Engine(tmp_path, [votes]) as engine:
        closed, open = engine.start(votes, id="votes").query("tokens")
        engine.resolve(closed)
    with aion.Client(tmp_path) as client:
        with pytest.raises(aion.PromiseClosed):
            client.resolve(closed)
        client.reject(open, Denied("no"))
        client.export_histories(file := io.StringIO())
    with aion.Engine(":memory:", [votes]) as engine:
        engine.import_histories(io.StringIO(file.getvalue()))
        with pytest.raises(aion.WorkflowFailed, match="Denied: no"):
            engine.get("votes").result(PATIENCE_SECONDS)


def test_a_stalled_run_keeps_a_value_until_it_can_check_it(tmp_path):
    with aion.Engine(tmp_path, [review]) as engine:
        token = engine.start(review, id="one").query("token")
    with aion.Engine(tmp_path) as engine:
        engine.resolve(token, {"name": "misfit"})
        engine.resolve(token, {"by": "me"})
        assert engine.get("one").status() == "stalled"
    with aion.Engine(tmp_path, [review]) as engine:
        assert engine.get("one").result(PATIENCE_SECONDS) == (repr(Approval("me")), 0)


@pytest.fixture
def engine():
    with VirtualEngine([review]) as engine:
        yield engine


def test_a_rejection_is_raised_as_its_class_and_a_retry_opens_the_promise_again(engine):
    run = engine.start(review)
    token = run.query("token")
    engine.reject(token, Denied("too dear"))
    with pytest.raises(aion.WorkflowFailed) as raised:
        run.result()
    assert type(raised.value.failure) is Denied
    run.retry()
    engine.resolve(token, Approval("me"))
    assert run.result()[0] == repr(Approval("me"))


@pytest.mark.parametrize("typed", [True, False])
def test_it_outlasts_a_timeout_and_can_be_resolved_while_the_run_is_paused(engine, typed):
    run = engine.start(review, typed)
    token = run.query("token")
    engine.advance("36h")
    run.pause()
    if typed:
        with pytest.raises(aion.InvalidValue):
            engine.resolve(token, {"name": "misfit"})
    engine.resolve(token, {"by": "me"})
    with pytest.raises(aion.PromiseClosed):
        engine.reject(token, "too late")
    run.resume()
    assert run.result() == (repr(Approval("me") if typed else {"by": "me"}), 1)


def test_a_token_is_refused_once_it_is_cancelled_or_its_run_is_over(engine):
    run = engine.start(review)
    token = run.query("token")
    engine.advance("3d")
    with pytest.raises(aion.PromiseClosed, match="cancelled"):
        engine.resolve(token, Approval("late"))
    run.signal("continue")
    newer = run.query("token")
    with pytest.raises(aion.PromiseNotFound):
        engine.resolve(token, Approval("late"))
    run.terminate()
    with pytest.raises(aion.PromiseClosed, match="has ended as terminated"):
        engine.resolve(newer, Approval("late"))


def test_no_change_to_a_token_and_no_other_run_s_proof_is_accepted(engine):
    token, other = (engine.start(review, id=id).query("token") for id in ("one", "two"))
    proof, ordinal, id = token.split(".")
    forged = [f"{other.split('.')[0]}.{ordinal}.{id}", f"{proof}.2-0.{id}", "", "é", token[:-1], id]
    for each in itertools.chain(forged, ["0" * 32 + ".1.AA"]):
        with pytest.raises(aion.PromiseNotFound):
            engine.resolve(each, Approval("forger"))
    with pytest.raises(aion.InvalidValue, match="Failure or a text"):
        engine.reject(token, ValueError())
    engine.resolve(f" {token}\n", Approval("pasted"))


def test_a_token_does_not_settle_the_promise_that_a_retry_has_put_in_its_place():
    @aion.workflow
    async def buy(ctx):
        await ctx.sleep(1)
        promise = ctx.promise()
        ctx.on_query("token", lambda: promise.token)
        async with ctx.timeout(10):
            return await promise

    with VirtualEngine([buy]) as engine:
        run, stale = engine.start(buy), []
        for _ in range(2):
            engine.advance(1)
            stale.append(run.query("token"))
            with pytest.raises(aion.WorkflowFailed):
                run.result()
            run = engine.get(run.id)
            run.retry(from_seq=run.history()[1].seq)
        engine.advance(1)
        for token in stale:
            with pytest.raises(aion.PromiseClosed, match="a retry"):
                engine.resolve(token, "stale")
        engine.resolve(run.query("token"), "fresh")
        assert run.result() == "fresh"
