import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.desk import desk_fixture, ending, parked, start_engine_fixture  # noqa: F401
from tests.engine.helpers import Collector, Declined, echo, waiter
from tests.support import events_of, kinds, wait_for, wait_for_event


@pytest.fixture
def steps(desk):
    @aion.workflow
    async def steps(ctx, names):
        return "".join([await ctx.run(desk.step, name) for name in names])

    return steps


def failed(engine, desk, failing, workflow, *args):
    """A run that the steps named in `failing` have failed. They would now succeed."""
    desk.failing.update(failing)
    run = engine.start(workflow, *args, id="a")
    assert ending(run).status == "failed"
    desk.failing.clear()
    return run


def test_a_retry_inherits_work_seed_keys_and_time(start_engine, desk, clock):
    drawn = set()

    @aion.workflow
    async def job(ctx):
        await ctx.run(desk.step, "a")
        drawn.add((ctx.random.random(), ctx.uuid(), ctx.now(), ctx.run_id))
        await ctx.run(desk.step, "b")
        return await ctx.receive("go")

    first_id = failed(start_engine(job, clock=clock), desk, "b", job).run_id
    clock.advance(100)
    run = start_engine(job, clock=clock).get("a").retry()
    parked(run, "signal", "go")
    engine = start_engine(job, clock=clock)
    engine.get("a").signal("go", 1)
    assert (engine.get("a").result(), desk.calls) == (1, ["a", "b", "b"])
    assert (len(drawn), len(desk.keys["b"])) == (1, 1)
    assert engine.get("a").run_id == run.run_id != first_id
    assert "ActivityFailed" not in kinds(engine.get("a"))
    first = engine.get("a", first_id)
    assert (first.status(), ending(first).failure.code) == ("failed", "b")
    assert kinds(first)[-2:] == ["ActivityFailed", "WorkflowFailed"]
    assert (engine.count(), engine.count(status="failed")) == (1, 0)
    with pytest.raises(aion.WorkflowNotFound):
        engine.get("a", "unknown")
    with pytest.raises(aion.InvalidValue):
        engine.get("a", 5)


def test_a_run_can_be_retried_again_and_again(start_engine, desk, steps):
    engine = start_engine(steps)
    run = failed(engine, desk, "b", steps, "abc")
    codes = {run.run_id: "b"}
    for code in "bc":
        desk.failing = {code}
        ending(run.retry())
        codes[run.run_id] = code
    desk.failing.clear()
    assert (run.retry().result(), "".join(desk.calls)) == ("abc", "abbbcc")
    assert [ending(engine.get("a", each)).failure.code for each in codes] == ["b", "b", "c"]


def test_a_stalled_run_is_revived_and_gets_its_cancel(start_engine):
    fixed = []

    @aion.workflow
    async def buggy(ctx):
        await ctx.receive(fixed[0])

    run = start_engine(buggy).start(buggy)
    wait_for(lambda: run.status() == "stalled")
    found = run.describe()
    assert ("IndexError" in found.reason, "fixed[0]" in found.traceback) == (True, True)
    run.cancel()
    fixed.append("go")
    assert (ending(run.retry()).status, run.run_id) == ("cancelled", found.run_id)


def test_a_gather_repeats_only_what_had_not_succeeded(start_engine, desk):
    @aion.workflow
    async def job(ctx):
        return await ctx.gather(*(ctx.run(desk.step, name) for name in "abc"))

    failing, slow = desk.hold("b"), desk.hold("c")
    desk.failing.add("b")
    run = start_engine(job).start(job)
    wait_for_event(run, events.ActivityCompleted)
    slow.reached()
    failing.open()
    ending(run)
    desk.failing.clear()
    slow.open()
    assert (run.retry().result(), sorted(desk.calls)) == (tuple("abc"), list("abbcc"))


def test_a_step_taken_for_a_result_that_came_before_the_failure_is_no_clean_up(start_engine, desk):
    @aion.workflow
    async def job(ctx):
        return await ctx.map(desk.step, "abc", limit=2)

    good, bad = desk.hold("a"), desk.hold("b")
    desk.failing.add("b")
    run = start_engine(job).start(job)
    bad.reached()
    run.pause()
    for gate, kind in [(good, events.ActivityCompleted), (bad, events.ActivityFailed)]:
        gate.open()
        wait_for_event(run, kind)
    run.resume()
    ending(run)
    desk.failing.clear()
    assert (run.retry().result(), desk.calls.count("a")) == (list("abc"), 1)


@pytest.mark.parametrize("scope", [None, 10])
def test_a_timeout_gets_its_whole_time_again(start_engine, clock, scope):
    @aion.workflow
    async def job(ctx):
        async with ctx.timeout(scope):
            await ctx.receive("go", timeout=None if scope else 10)

    run = parked(start_engine(job, clock=clock).start(job), "signal", "go")
    clock.advance(11)
    ending(run)
    (wait, _) = run.retry().describe().waiting_for
    assert (wait.due_at - run.started_at).total_seconds() == 21
    clock.advance(11)
    assert type(ending(run).failure) is TimeoutError
    run.retry().signal("go")
    assert run.result() is None


@pytest.mark.parametrize("error", [Declined(1), KeyError(1)], ids=["failure", "crash"])
def test_the_last_turn_is_taken_again_when_the_code_itself_failed(tmp_path, desk, error):
    errors = [error]

    @aion.workflow
    async def job(ctx):
        await ctx.run(desk.step, "a")
        value = await ctx.receive("go")
        if errors:
            raise errors.pop()
        return value

    config = tmp_path / "aion.toml"
    config.write_text("store = 'store'\n[workflows.default]\nrestart = 'temporary'")
    with aion.Engine.from_config(config) as engine:
        engine.load(job)
        run = engine.start(job)
        run.signal("go", 7)
        assert ending(run).status == "failed"
        assert (run.retry().result(), desk.calls) == (7, ["a"])


def test_signals_are_kept_and_counted(start_engine, desk):
    @aion.workflow
    async def job(ctx):
        first = await ctx.receive("n")
        await ctx.run(desk.step, "a")
        return [first, await ctx.receive("n"), await ctx.receive("n")]

    held, run = desk.hold("a"), start_engine(job).start(job)
    desk.failing.add("a")
    run.signal("n", 1, key="one")
    run.signal("n", 2)
    held.open()
    ending(run)
    desk.failing.clear()
    run.retry().signal("n", 1, key="one")
    run.signal("n", 3)
    assert (run.result(), run.describe().pending_signals) == ([1, 2, 3], 0)


def test_going_back_to_the_first_turn_counts_signals_afresh(start_engine, desk):
    @aion.workflow
    async def job(ctx):
        await ctx.run(desk.step, "a")
        raise Declined(await ctx.receive("go"))

    run = start_engine(job).start(job)
    run.signal("go", 1)
    ending(run)
    assert ending(run.retry(from_seq=2)).failure.code == 1
    assert (run.describe().pending_signals, desk.calls) == (0, ["a", "a"])


def test_a_failed_child_is_retried_through_its_parent(start_engine, desk, steps):
    @aion.workflow
    async def parent(ctx):
        return await ctx.spawn(echo, "x") + await ctx.spawn(steps, "ab", id="child")

    failed(start_engine(parent, steps, echo), desk, "b", parent)
    engine = start_engine(parent, steps, echo)
    desk.failing.add("b")
    for _ in range(2):
        with pytest.raises(aion.RetryRefused, match="parent 'a' has taken"):
            engine.get("child").retry()
        ending(engine.get("a").retry())
    desk.failing.clear()
    assert (engine.get("a").retry().result(), "".join(desk.calls)) == ("xab", "abbbb")


@pytest.mark.parametrize("policy", ["cancel", "terminate", "abandon"])
def test_children_that_the_failure_stopped_go_on(start_engine, desk, steps, policy):
    @aion.workflow
    async def middle(ctx):
        return await ctx.spawn(waiter, id="leaf", on_parent_close=policy)

    @aion.workflow
    async def parent(ctx):
        return await ctx.gather(ctx.spawn(steps, "a"), ctx.spawn(middle, on_parent_close=policy))

    failed(start_engine(parent, middle, steps, waiter), desk, "a", parent).retry()
    engine = start_engine(parent, middle, steps, waiter)
    engine.get("leaf").signal("go", 1)
    assert engine.get("a").result() == ("a", 1)


def test_a_child_that_has_cleaned_up_refuses_its_parents_retry(start_engine, desk):
    @aion.workflow
    async def child(ctx):
        async with ctx.saga() as saga:
            saga.undo(desk.step, "undo")
            await ctx.receive("go")

    @aion.workflow
    async def parent(ctx):
        await ctx.gather(ctx.spawn(child, id="child"), ctx.run(desk.step, "a"))

    engine = start_engine(parent, child)
    run = failed(engine, desk, "a", parent)
    ending(engine.get("child"))
    with pytest.raises(aion.RetryRefused, match=r"'child'.*clean-up"):
        run.retry()
    assert run.status() == "failed"


def test_clean_up_refuses_a_retry_unless_from_seq_goes_back(start_engine, desk):
    @aion.workflow
    async def job(ctx):
        await ctx.run(desk.step, "a")
        async with ctx.saga() as saga:
            saga.undo(desk.step, await ctx.run(desk.step, "b") and "B")
            return await ctx.run(desk.step, "c")

    run = failed(start_engine(job), desk, "c", job)
    with pytest.raises(aion.RetryRefused, match="clean-up"):
        run.retry()
    for bad in (1, 1000):
        with pytest.raises(aion.RetryRefused, match="from_seq must"):
            run.retry(bad)
    for bad in ("2", 2.5, True, -1):
        with pytest.raises(aion.InvalidValue):
            run.retry(bad)
    run.retry(from_seq=events_of(run, events.ActivityScheduled)[1].seq)
    assert (run.result(), "".join(desk.calls)) == ("c", "abcBbc")


def test_from_seq_abandons_what_a_finally_did_before_a_crash(start_engine, desk):
    fixed = []

    @aion.workflow
    async def job(ctx):
        try:
            await ctx.run(desk.step, "a")
            await ctx.run(desk.step, fixed[0])
        finally:
            await ctx.run(desk.step, "z")

    run = start_engine(job).start(job)
    wait_for(lambda: run.status() == "stalled")
    fixed.append("b")
    run.retry(from_seq=events_of(run, events.ActivityScheduled)[1].seq).result()
    assert "".join(desk.calls) == "azbz"


@pytest.mark.parametrize("status", ["running", "paused", "completed", "cancelled", "terminated"])
def test_a_run_that_has_not_failed_is_refused(open_engine, status):
    run = open_engine(waiter).start(waiter)
    verbs = {"paused": run.pause, "cancelled": run.cancel, "terminated": run.terminate}
    {**verbs, "completed": lambda: run.signal("go"), "running": run.status}[status]()
    wait_for(lambda: run.status() == status)
    with pytest.raises(aion.RetryRefused, match=f"it is {status}"):
        run.retry()


def test_a_timed_out_run_goes_on_from_its_end_with_a_new_deadline(start_engine, clock):
    run = start_engine(waiter, clock=clock).start(waiter, run_timeout=10)
    for _ in range(2):
        parked(run, "signal", "go")
        clock.advance(11)
        assert ending(run).status == "timed_out"
        run.retry(from_seq=run.history()[-1].seq)
    run.signal("go", 1)
    assert run.result() == 1


def test_a_retry_whose_commit_failed_changes_nothing(open_watched, desk, steps):
    engine, store = open_watched(steps)
    run = failed(engine, desk, "b", steps, "ab")
    with store.broken(), pytest.raises(aion.StoreError):
        run.retry()
    assert (run.status(), engine.get("a").run_id) == ("failed", run.run_id)
    assert (run.retry().result(), desk.calls) == ("ab", ["a", "b", "b"])


def test_a_refused_signal_is_sent_again_and_a_delivered_one_is_not(start_engine):
    @aion.workflow
    async def job(ctx):
        await ctx.gather(ctx.signal("late", "add", 1), ctx.signal("early", "add", 2))

    engine = start_engine(job, Collector)
    early, run = engine.start(Collector, id="early"), engine.start(job)
    ending(run)
    late = engine.start(Collector, id="late")
    run.retry().result()
    assert (late.query("seen"), early.query("seen")) == ([1], [2])


def test_a_continued_run_is_retried_with_the_signals_that_it_inherited(start_engine, desk):
    @aion.workflow
    async def job(ctx, first):
        if first:
            await ctx.receive("next")
            ctx.continue_as_new(False)
        return [await ctx.receive("n"), await ctx.run(desk.step, "a"), await ctx.receive("n")]

    desk.failing.add("a")
    run = start_engine(job).start(job, True, id="a")
    for name, payload in [("n", 1), ("n", 2), ("next", None)]:
        run.signal(name, payload)
    ending(run)
    run = start_engine(job).get("a")
    ending(run.retry(from_seq=run.history()[1].seq))
    desk.failing.clear()
    assert (run.retry().result(), run.describe().pending_signals) == ([1, "a", 2], 0)
