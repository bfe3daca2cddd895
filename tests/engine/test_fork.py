"""`run.fork`: what a fork inherits, what is new in it, and that its original is left alone."""

import asyncio
import io
import random

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.core import forks
from aion_actors.testing import VirtualEngine
from tests.engine.helpers import failure_of
from tests.support import PATIENCE_SECONDS, await_delivery, events_of, wait_for_event

CALLS, BROKEN = [], set()


@pytest.fixture(autouse=True)
def fresh():
    CALLS.clear()
    BROKEN.clear()


@aion.activity
def step(name, *_):
    CALLS.append((name, aion.current_activity().idempotency_key))
    if name in BROKEN:
        raise ConnectionError(name)
    return name


@aion.workflow
async def steps(ctx, names):
    """Gives who it took itself for before each step, and at the end."""
    generator, seen = ctx.random, []
    for name in [*names, None]:
        seen.append([ctx.workflow_id, ctx.run_id, str(ctx.uuid()), generator.random()])
        if name == "wait":
            await ctx.receive("go")
        elif name:
            await ctx.run(step, name, seen[-1])
    return seen


def result(run):
    return run.result(PATIENCE_SECONDS)


def done():
    return [name for name, _ in CALLS]


def seq_of(run, kind, index=0):
    return wait_for_event(run, kind, index + 1).seq


def scheduled(run, index):
    return seq_of(run, events.ActivityScheduled, index)


def test_earlier_steps_are_inherited_and_the_rest_has_a_new_identity(open_engine):
    run = open_engine(steps).start(steps, ["a", "b", "c"], id="original")
    before, history = result(run), run.history()
    one, two = run.fork(scheduled(run, 1), id="one"), run.fork(scheduled(run, 1))
    first, second = result(one), result(two)
    assert sorted(done()) == ["a", *"bbb", *"ccc"]
    assert len({key for _, key in CALLS}) == 7
    assert first[0] == second[0] == before[0]
    assert [each[:2] for each in first[1:]] == [["one", one.run_id]] * 3
    assert len({value for each in (before, first, second) for value in each[1]}) >= 11
    assert one.describe().forked_from == aion.ForkedFrom("original", run.run_id, scheduled(run, 1))
    assert one.describe().event_count == len(one.history())
    assert (run.history(), run.describe().forked_from) == (history, None)


def test_forks_of_forks_and_their_retries_replay_after_the_originals_have_gone(open_engine):
    engine = open_engine(steps)
    run = engine.start(steps, ["a", "b", "c", "wait"], id="zero")
    scheduled(run, 2)
    one = run.fork(scheduled(run, 1), id="one")
    two = one.fork(scheduled(one, 2), id="two")
    wait_for_event(two, events.ActivityCompleted, 3)
    for each in (run, one):
        each.terminate()
        each.delete()
    two = open_engine(steps).get("two")
    two.fork(id="three").signal("go")
    two.terminate()
    two.retry(scheduled(two, 1)).signal("go")
    assert [each[0] for each in result(two)] == ["zero", *["two"] * 4]
    three = open_engine(steps).get("three")
    assert [each[0] for each in result(three)] == ["zero", "one", "two", "two", "three"]


def test_with_no_number_it_goes_on_from_what_went_wrong_or_from_where_the_run_stands(open_engine):
    engine = open_engine(steps)
    BROKEN.add("b")
    failed = engine.start(steps, ["a", "b"])
    failure_of(failed)
    BROKEN.clear()
    completed = failed.fork()
    result(completed)
    assert result(again := completed.fork())[-1][0] == again.id
    assert (done(), failed.status()) == (["a", "b", "b"], "failed")
    for stop in ("pause", "cancel", "terminate"):
        CALLS.clear()
        run = engine.start(steps, ["a", "wait", "b"])
        wait_for_event(run, events.ActivityCompleted)
        getattr(run, stop)()
        fork = run.fork()
        fork.signal("go")
        result(fork)
        assert done() == ["a", "b"]


def test_a_fork_keeps_the_headers_and_only_its_own_end_is_reported():
    class Ends(aion.Interceptor):
        def run_ended(self, info):
            ended.append(info.workflow_id)

    @aion.workflow
    async def headed(ctx):
        await ctx.run(step, "a")
        return dict(ctx.headers)

    ended = []
    with aion.Engine(":memory:", [headed], interceptors=[Ends()]) as engine:
        result(run := engine.start(headed, id="run", headers={"request": "r1"}))
        assert result(run.fork(id="fork")) == {"request": "r1"}
    assert ended == ["run", "fork"]


def test_a_signal_that_is_sent_just_before_a_fork_reaches_both(open_engine):
    engine = open_engine(steps)

    async def fork_at_once():
        run = await engine.aio.start(steps, ["wait"], id="run")
        _, fork = await asyncio.gather(run.signal("go"), run.fork(id="fork"))
        return [(await each.result())[-1][0] for each in (run, fork)]

    assert asyncio.run(fork_at_once()) == ["run", "fork"]


def test_a_fork_from_the_first_event_inherits_only_arguments_and_signals(open_engine):
    run = open_engine(steps).start(steps, ["a", "wait"])
    run.signal("go", key="once")
    result(run)
    fork = run.fork(1)
    assert {each[0] for each in result(fork)} == {fork.id}
    fork.signal("go", key="once")
    assert (done(), fork.describe().pending_signals) == (["a", "a"], 0)


def test_the_same_call_gives_the_same_fork_and_bad_ones_change_nothing(open_engine, monkeypatch):
    engine = open_engine(steps)
    run, other = (engine.start(steps, ["a"], id=id) for id in ("run", "other"))
    result(run), result(other)
    fork = run.fork(2, id="fork")
    assert run.fork(2, id="fork") == fork
    for original, from_seq, id in [(run, 3, "fork"), (other, 2, "fork"), (run, 2, "run")]:
        with pytest.raises(aion.IdConflict):
            original.fork(from_seq, id)
    for arguments in [(0,), ("2",), (True,), (2, ""), (2, 7)]:
        with pytest.raises(aion.InvalidValue):
            run.fork(*arguments)
    with pytest.raises(aion.ForkRefused, match="from 1 to 5"):
        run.fork(6)
    for limit in ("MAX_BYTES", "MAX_EVENTS"):
        monkeypatch.setattr(forks, limit, 4)
        with pytest.raises(aion.ForkRefused, match="limit"):
            run.fork()
    assert engine.count() == 3
    result(fork)
    result(engine.start(steps, [], id="fork", reuse="ended"))
    assert engine.get("fork").describe().forked_from is None
    with pytest.raises(aion.NotRunning):
        engine.get("fork", fork.run_id).fork()


def test_the_rest_runs_with_the_routed_version(open_engine):
    def version(number):
        @aion.workflow(name="priced", version=number)
        async def priced(ctx):
            return [await ctx.run(step, "a"), await ctx.run(step, f"v{number}")]

        return priced

    engine = open_engine(version(1))
    run = engine.start("priced")
    result(run)
    engine.load(version(2))
    fork = run.fork(scheduled(run, 1))
    assert (result(fork), fork.version, done()) == (["a", "v2"], 2, ["a", "v1", "v2"])


@aion.workflow
async def child(ctx):
    await ctx.run(step, "child")
    return await ctx.receive("go")


@aion.workflow
async def parent(ctx):
    handle = ctx.spawn(child)
    if (then := await ctx.receive("then")) == "cancel":
        return handle.cancel()
    if then == "signal":
        await handle.signal("go", "from a fork")
    return await handle


def test_an_open_child_is_awaited_and_stays_the_originals(open_engine):
    engine = open_engine(parent, child)
    run = engine.start(parent)
    shared = engine.get(wait_for_event(run, events.ChildWorkflowStarted).child_id)
    cancelling, terminated, waiting = run.fork(), run.fork(), run.fork().fork()
    cancelling.signal("then", "cancel")
    assert result(cancelling) is True
    (signalling := run.fork()).signal("then", "signal")
    assert "is a fork, and cannot signal" in str(failure_of(signalling))
    terminated.terminate()
    await_delivery(engine)
    assert not shared.describe().cancel_requested
    shared.signal("go", 7)
    for each in (run, waiting):
        each.signal("then")
        assert result(each) == 7
    shared.delete()
    assert result(run.fork(seq_of(run, events.ChildWorkflowCompleted))) == 7
    assert done() == ["child"]


def test_a_child_that_failed_is_started_afresh_and_a_forked_child_has_no_parent(open_engine):
    @aion.workflow
    async def inner(ctx):
        await ctx.run(step, "a", ctx.parent_id)
        await ctx.run(step, "b")
        return ctx.parent_id

    @aion.workflow
    async def outer(ctx):
        await ctx.run(step, "first")
        return await ctx.spawn(inner)

    engine = open_engine(outer, inner)
    BROKEN.add("b")
    run = engine.start(outer)
    failure_of(run)
    failed = engine.get(events_of(run, events.ChildWorkflowStarted)[0].child_id)
    history = (run.history(), failed.history())
    BROKEN.clear()
    assert result(run.fork(id="fork")) == "fork"
    assert result(failed.fork()) is None
    assert done() == ["first", "a", "b", "a", "b", "b"]
    assert (run.history(), failed.history()) == history


class Till(aion.Entity):
    state: int = 0

    async def handle_call(self, ctx, amount):
        await ctx.receive("open")
        self.state += amount
        return self.state


def test_a_message_is_never_sent_again_and_an_entity_is_not_forked(open_engine):
    @aion.workflow
    async def payer(ctx):
        return await ctx.entity(Till, "t").call(5)

    engine = open_engine(payer, Till)
    run = engine.start(payer)
    wait_for_event(run, events.EntityMessageSent)
    await_delivery(engine)
    with pytest.raises(aion.ForkRefused, match=r"entity 'Till/t' would be open.*from_seq=2"):
        run.fork()
    till = engine.get("Till/t")
    till.signal("open")
    assert result(run) == result(run.fork(seq_of(run, events.EntityAnswered))) == 5
    assert len(events_of(till, events.UpdateRequested)) == 1
    with pytest.raises(aion.ForkRefused, match="is an entity"):
        till.fork()


def test_a_promise_is_made_again_with_a_token_of_its_own(open_engine):
    @aion.workflow
    async def asking(ctx):
        promise = ctx.promise()
        await ctx.run(step, "ask", promise.token)
        answer = await promise
        await ctx.run(step, "use")
        return answer

    engine = open_engine(asking)
    run = engine.start(asking)
    wait_for_event(run, events.ActivityCompleted)
    with pytest.raises(aion.ForkRefused, match=r"a promise would be open.*from_seq=2"):
        run.fork()
    fork = run.fork(2)
    BROKEN.add("use")
    for each, answer in [(run, "old"), (fork, "new")]:
        engine.resolve(wait_for_event(each, events.ActivityScheduled).args[1], answer)
        failure_of(each)
    failure_of(later := run.fork())
    with pytest.raises(aion.RetryRefused, match=r"a promise would be open.*from_seq=2"):
        later.retry(seq_of(later, events.PromiseResolved))
    BROKEN.clear()
    assert (result(later.retry()), result(fork.retry())) == ("old", "new")


def test_a_running_tree_is_not_shared(open_engine):
    @aion.workflow
    async def owner(ctx):
        return await ctx.supervise(aion.Supervisor([aion.Child("one", child, restart="transient")]))

    engine = open_engine(owner, child)
    run = engine.start(owner, id="owner")
    wait_for_event(run, events.ChildWorkflowRunning)
    for each in (run, engine.get("owner:supervisor")):
        with pytest.raises(aion.ForkRefused, match="supervisor"):
            each.fork()
    fork = run.fork(2, id="fork")
    engine.signal("fork.one", "go", 1, hold="1h")
    assert (result(fork), run.status()) == ({"one": 1}, "running")


def test_after_clean_up_it_has_to_be_told_where_to_begin(open_engine):
    @aion.workflow
    async def tidy(ctx):
        try:
            await ctx.run(step, "work")
        finally:
            await ctx.run(step, "undo")

    BROKEN.add("work")
    run = open_engine(tidy).start(tidy)
    failure_of(run)
    with pytest.raises(aion.ForkRefused, match=r"give up activity 'step' .event 5.; pass from_seq"):
        run.fork()


class Basket(aion.Workflow):
    def __init__(self):
        self.items = []

    async def run(self, ctx, is_first):
        if is_first:
            await ctx.receive("roll")
            ctx.continue_as_new(False)
        ctx.set_attributes(stage="open")
        note = await ctx.receive("note")
        await ctx.receive("close")
        ctx.set_attributes(stage="closed", late=True)
        return [note, *self.items]

    @aion.update
    async def add(self, ctx, item):
        self.items.append(item)
        return [ctx.workflow_id, item]


def test_a_later_run_is_forked_with_its_backlog_keys_and_attributes_and_exported(
    open_engine, tmp_path
):
    engine = open_engine(Basket)
    run = engine.start(Basket, True, id="basket", attributes={"shop": "eu"})
    run.signal("note", "carried")
    run.signal("roll")
    assert run.update("add", "tea", key="tea") == ["basket", "tea"]
    run = engine.get("basket")
    fork = run.fork(id="fork")
    assert fork.update("add", "tea", key="tea") == ["basket", "tea"]
    assert run.fork(seq_of(run, events.UpdateRequested), "early").update(
        "add", "tea", key="tea"
    ) == ["early", "tea"]
    fork.update("add", "jam")
    run.signal("close")
    assert result(run) == ["carried", "tea"]
    assert [each.id for each in engine.list(attributes={"stage": "open", "shop": "eu"})] == [
        "early",
        "fork",
    ]
    engine.export_histories(tmp_path / "forks.jsonl", ids=["fork"])
    with aion.Engine(":memory:", [Basket]) as other:
        other.import_histories(tmp_path / "forks.jsonl")
        other.get("fork").signal("close")
        assert result(other.get("fork")) == ["carried", "tea", "jam"]
        assert other.get("fork").describe().forked_from == fork.describe().forked_from


def test_attributes_are_those_of_the_fork_point_even_after_a_retry(open_engine):
    @aion.workflow
    async def tagged(ctx):
        await ctx.run(step, "a")
        ctx.set_attributes(stage="late", extra=1)
        await ctx.run(step, "b")

    engine = open_engine(tagged, queues=[aion.Queue("line")])
    BROKEN.add("b")
    run = engine.start(tagged, attributes={"stage": "new"}, queue="line", priority=3)
    failure_of(run)
    failure_of(run.retry())
    engine.queues.pause("line")
    fork = run.fork(scheduled(run, 0))
    told = fork.describe()
    assert (told.status, told.priority, told.attributes) == ("queued", 3, {"stage": "new"})
    engine.export_histories(exported := io.StringIO())
    with aion.Engine(":memory:", [tagged]) as other:
        other.import_histories(io.StringIO(exported.getvalue()))
    BROKEN.clear()
    engine.queues.resume("line")
    result(fork)


class Turnstile(aion.StateMachine):
    data: int

    async def init(self, ctx):
        self.data = 0
        return aion.Next("on")

    @aion.on("on", "push")
    async def push(self, ctx):
        self.data += 1

    @aion.on("on", "stop")
    async def stop(self, ctx):
        return aion.Stop(self.data)


def test_a_state_machine_is_forked_after_a_snapshot():
    with VirtualEngine([Turnstile]) as engine:
        run = engine.start(Turnstile)
        for _ in range(210):
            run.signal("push")
        fork = run.fork()
        assert fork.history()[0].snapshot_data
        for name in ["push"] * 210 + ["stop"]:
            fork.signal(name)
        run.signal("stop")
        assert (run.result(), fork.result()) == (210, 420)
        assert fork.describe().forked_from.id == run.id


def test_a_timer_keeps_its_time_and_the_run_timeout_begins_again():
    @aion.workflow
    async def sleeper(ctx):
        began = ctx.now()
        await asyncio.sleep(3 * 3600)
        await ctx.sleep("2h")
        return (ctx.now() - began).total_seconds() // 3600

    with VirtualEngine([sleeper]) as engine:
        run = engine.start(sleeper, run_timeout="4h")
        engine.advance("2h")
        assert run.fork().result() == 5
        assert run.status() == "timed_out"


def test_a_client_forks_into_any_shard(open_engine, location):
    run = open_engine(steps).start(steps, ["a", "b"], id="run")
    result(run)

    async def fork_all(client):
        original = await client.aio.get("run")
        made = [await original.fork(5, id) for id in (*"wxyz", None)]
        return [(await each.result())[-1][0] == each.id for each in made]

    with aion.Client(location) as client:
        assert all(asyncio.run(fork_all(client)))
    assert done() == ["a", *"bbbbbb"]


@aion.workflow
async def trip(ctx):
    async with ctx.saga() as saga:
        for what in ("flight", "car"):
            saga.undo(step, f"undo {what}")
            await ctx.run(step, what)


def test_a_fork_undoes_inherited_steps_only_when_it_is_told_to(open_engine):
    engine = open_engine(trip)
    result(run := engine.start(trip))
    BROKEN.add("car")
    CALLS.clear()
    with pytest.raises(aion.WorkflowStalled, match="about to undo steps that it inherited"):
        result(run.fork(scheduled(run, 1), id="fork"))
    engine = open_engine(trip)
    fork = engine.get("fork")
    fork.pause()
    fork.resume()
    wait_for_event(fork, events.WorkflowStalled, 2)
    assert (fork.status(), done()) == ("stalled", ["car"])
    failure_of(fork.retry())
    with pytest.raises(aion.WorkflowStalled, match="about to undo steps that it inherited"):
        result(fork.fork(scheduled(fork, 3)))
    assert done() == ["car", "undo car", "undo flight"]
    CALLS.clear()
    failure_of(engine.get(run.id).fork(1))
    assert done() == ["flight", "car", "undo car", "undo flight"]


def test_a_retry_of_a_fork_neither_restarts_nor_repeats_what_the_original_asked(open_engine):
    @aion.workflow
    async def inner(ctx):
        await ctx.receive("go")
        return await ctx.run(step, "inner")

    @aion.workflow
    async def outer(ctx):
        await ctx.entity(Till, "t").call(5)
        return await ctx.spawn(inner)

    engine = open_engine(outer, inner, Till)
    engine.signal("Till/t", "open", hold="1h")
    run = engine.start(outer)
    spawn = wait_for_event(run, events.ChildWorkflowStarted)
    one, two, shared = run.fork(), run.fork(), engine.get(spawn.child_id)
    BROKEN.add("inner")
    shared.signal("go")
    for each in (run, one, two):
        failure_of(each)
    BROKEN.clear()
    with pytest.raises(aion.RetryRefused, match=f"ended as failed; pass from_seq={spawn.seq}"):
        one.retry()
    with pytest.raises(aion.RetryRefused, match="entity 'Till/t' would be open"):
        one.retry(seq_of(one, events.EntityAnswered))
    assert result(run.retry()) == result(one.retry()) == "inner"
    shared.delete()
    failure_of(two.retry(seq_of(two, events.ChildWorkflowFailed)))
    assert engine.count() == 4


def test_a_seed_that_the_code_chose_is_kept(open_engine):
    @aion.workflow
    async def seeded(ctx):
        ctx.random.seed(42)
        await ctx.run(step, "a")
        return ctx.random.random()

    run = open_engine(seeded).start(seeded)
    assert result(run) == result(run.fork()) == random.Random(42).random()


@pytest.mark.lmdb_only
def test_tasks_and_closures_are_forked_at_every_event_and_share_no_key(open_engine):
    @aion.workflow
    async def tasks(ctx):
        async def one(number):
            await ctx.step("closure", lambda: step(str(number)), returns=str)
            ctx.stream("done").write(number)
            return number

        return sorted([await each for each in asyncio.as_completed([one(1), one(2), one(3)])])

    result(run := open_engine(tasks).start(tasks))
    written = list(run.stream("done"))
    for event in run.history():
        assert result(fork := run.fork(event.seq)) == result(fork.fork()) == [1, 2, 3]
    assert len({key for _, key in CALLS}) == len(CALLS) > 3
    assert list(run.stream("done")) == written


def test_by_default_it_inherits_no_child_that_the_originals_end_has_stopped(open_engine):
    @aion.workflow
    async def outer(ctx, policy):
        handle = ctx.spawn(child, on_parent_close=policy)
        await ctx.run(step, "a")
        if policy == "cancel":
            await handle.signal("go", 7)
        return await handle

    engine = open_engine(outer, child)
    BROKEN.add("a")
    stopping, abandoning = engine.start(outer, "cancel"), engine.start(outer, "abandon")
    failure_of(stopping), failure_of(abandoning)
    BROKEN.clear()
    with pytest.raises(aion.ForkRefused, match=r"stops .*child.*; pass from_seq=2"):
        stopping.fork()
    engine.signal(events_of(abandoning, events.ChildWorkflowStarted)[0].child_id, "go", 7)
    assert result(stopping.fork(2)) == result(abandoning.fork()) == 7
