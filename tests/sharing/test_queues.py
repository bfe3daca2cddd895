"""Queues of runs and activities, used by the engine's own process and by another."""

import contextlib
import time
from datetime import timedelta

import pytest

import aion_actors as aion
from aion_actors import Queue, events
from aion_actors.history import rows
from aion_actors.testing import VirtualEngine
from tests.engine.helpers import Gate, echo, failure_of, lands_but_fails, running, waiter
from tests.support import PATIENCE_SECONDS, events_of, kinds, wait_for, wait_for_event

ONE = Queue("one", concurrency=1)


@aion.workflow
async def stamp(ctx):
    return ctx.now()


@aion.workflow
async def parent(ctx, options, count=1):
    return await ctx.gather(*(ctx.spawn(echo, each, **options) for each in range(count)))


WORKFLOWS = [echo, waiter, stamp, parent]


def counts(verbs, name="one"):
    info = verbs.queues.get(name)
    return info.depth, info.running


def is_admitted(run):
    wait_for_event(run, events.WorkflowAdmitted)
    return True


def admission_order(engine, starts):
    """Start a waiter for each id and its options, and finish them one at a time."""
    engine.queues.pause("one")
    runs = [engine.start(waiter, id=id, queue="one", **options) for id, options in starts.items()]
    engine.queues.resume("one")
    order = []
    while runs:
        (run,) = wait_for(lambda: [each for each in runs if each.status() == "running"])
        order.append(run.id)
        runs.remove(run)
        run.signal("go")
    return " ".join(order)


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.open()


@pytest.fixture(params=["engine", "client"])
def verbs(request, site):
    engine = site.engine(WORKFLOWS, queues=[ONE])
    return engine if request.param == "engine" else site.client()


@pytest.fixture
def virtual():
    with contextlib.ExitStack() as stack:
        yield lambda *queues, more=(): stack.enter_context(
            VirtualEngine([*WORKFLOWS, *more], queues=queues)
        )


def test_a_run_waits_with_no_process_takes_signals_and_runs_when_a_place_is_free(verbs):
    first, second = (verbs.start(waiter, queue=each) for each in (ONE, "one"))
    assert is_admitted(first)
    second.signal("go", "early")
    assert (second.status(), second.pid, counts(verbs)) == ("queued", None, (1, 1))
    assert [each.id for each in verbs.list(status="queued")] == [second.id]
    assert verbs.queues.list()[0].oldest_wait >= timedelta(0)
    first.signal("go")
    assert second.result(PATIENCE_SECONDS) == "early"
    assert counts(verbs) == (0, 0)


def test_priorities_go_first_and_groups_take_turns(verbs):
    starts = {id: {"group": id[0]} for id in ("a1", "a2", "a3", "b1", "b2", "c1")}
    starts |= {"late": {"priority": 1}, "urgent": {"priority": -1, "group": "a"}}
    assert admission_order(verbs, starts) == "urgent a1 b1 c1 a2 b2 a3 late"


def test_an_unknown_queue_and_bad_options_are_refused_and_start_nothing(verbs):
    for options, problem in [
        ({"queue": "once"}, "no queue 'once'; did you mean 'one'"),
        ({"queue": "activity:x"}, "no queue"),
        ({"queue": "one", "group": 7}, "group must be a str"),
        ({"queue": "one", "priority": "high"}, "priority"),
        ({"queue_timeout": "1s"}, "needs a queue"),
        ({"delay": "soon"}, "delay"),
    ]:
        with pytest.raises(aion.InvalidValue, match=problem):
            verbs.start(echo, 1, **options)
    with pytest.raises(aion.InvalidValue, match="no queue 'two'"):
        verbs.queues.pause("two")
    with pytest.raises(aion.InvalidValue, match="no limit 'concurency'"):
        verbs.queues.update("one", concurency=2)
    assert verbs.count() == 0


@pytest.mark.parametrize("verb", ["cancel", "terminate", "signal"])
def test_a_place_is_freed_however_a_run_ends_and_a_waiting_one_runs_no_code(site, verb):
    engine = site.engine(WORKFLOWS, queues=[ONE])
    holder, waiting = engine.start(waiter, queue="one"), engine.start(echo, 1, queue="one")
    assert is_admitted(holder)
    waiting.cancel("not needed")
    assert waiting.status() == "cancelled"
    assert "WorkflowAdmitted" not in kinds(waiting)
    getattr(holder, verb)("go")
    assert engine.start(echo, 2, queue="one").result(PATIENCE_SECONDS) == 2
    assert site.store.keys(rows.IN_QUEUE, rows.TIMERS) == []


def test_starts_wait_while_no_engine_is_up_and_places_and_changes_outlast_it(site):
    with site.engine(WORKFLOWS, queues=[ONE]) as engine:
        assert is_admitted(engine.start(waiter, id="holder", queue="one"))
        engine.queues.update(ONE, concurrency=2, rate="9/1h")
    runs = site.client().start_many(waiter, [], queue="one")
    runs += [site.client().start(waiter, queue="one") for _ in range(2)]
    assert [each.status() for each in runs] == ["queued"] * 2
    engine = site.engine(WORKFLOWS, queues=[Queue("one", concurrency=1, rate="8/1h")])
    wait_for(lambda: counts(engine) == (1, 2))
    assert [each.status() for each in runs] == ["running", "queued"]
    assert (engine.queues.get(ONE).concurrency, engine.queues.get(ONE).rate) == (2, "8/1h")


def test_a_run_whose_queue_timeout_passed_with_no_engine_up_does_not_begin(site):
    site.engine(WORKFLOWS, queues=[ONE]).close()
    runs = site.client().start_many(echo, range(3), queue="one", queue_timeout=0.05)
    deadline = time.time() + 0.05
    wait_for(lambda: time.time() > deadline)
    site.engine(WORKFLOWS, queues=[ONE])
    wait_for(lambda: all(each.status().ended for each in runs))
    assert [each.status() for each in runs] == ["timed_out"] * 3


def test_a_run_that_is_cancelled_before_its_queue_hears_of_it_is_not_left_in_line(site):
    engine, client = site.engine(WORKFLOWS, queues=[ONE]), site.client()
    engine.queues.pause(ONE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(site.store, "inboxes", lambda *_: [])
        client.start(echo, 1, id="early", queue="one")
        engine.get("early").cancel()
    client.queues.pause(ONE)  # This comes behind the start in the inbox.
    wait_for(lambda: counts(engine) == (0, 0))


@pytest.mark.parametrize("kind", [events.WorkflowAdmitted, events.WorkflowCompleted])
def test_a_commit_in_doubt_neither_leaks_a_place_nor_gives_one_twice(site, kind):
    engine = site.engine(WORKFLOWS, queues=[ONE])
    holder, *others = (engine.start(waiter, queue="one") for _ in range(3))
    assert is_admitted(holder)
    lands_but_fails(engine.watched, kind)
    with contextlib.suppress(aion.StoreError):
        holder.signal("go")
    assert is_admitted(others[0])
    assert (counts(engine), others[1].status()) == ((1, 1), "queued")


def test_a_long_lane_is_read_back_in_order_after_a_restart_and_cancels(virtual):
    engine = virtual(Queue("one", rate="1/1s"))
    runs = [engine.start(stamp, queue="one", group="ab"[each % 2]) for each in range(150)]
    for run in runs[20:100]:
        run.cancel()
    engine.restart()
    times = [each.result() for each in runs if each not in runs[20:100]]
    assert sorted(each - times[0] for each in times) == [timedelta(seconds=n) for n in range(70)]
    assert (times[0::2], times[1::2]) == (sorted(times[0::2]), sorted(times[1::2]))


def test_a_group_at_its_limits_holds_up_no_other(virtual):
    engine = virtual(Queue("one", group_concurrency=1, group_rate="2/1m"))
    began = engine.now
    holder = engine.start(waiter, queue="one", group="a")
    noisy = [engine.start(stamp, queue="one", group="a") for _ in range(2)]
    free = [engine.start(stamp, queue="one", group=each) for each in ("b", None, None, None)]
    assert [each.result() for each in free] == [began] * 4
    assert counts(engine) == (2, 1)
    holder.signal("go")
    engine.restart()
    assert [each.result() - began for each in noisy] == [timedelta(0), timedelta(minutes=1)]


def test_a_delay_comes_before_the_queue_and_each_timeout_counts_only_its_own_part(virtual):
    engine = virtual(ONE)
    began, holder = engine.now, engine.start(waiter, queue="one", run_timeout="90m")
    delayed = engine.start(stamp, delay=began + timedelta(days=1), run_timeout="1s")
    impatient = engine.start(stamp, queue="one", delay="1h", queue_timeout="10m")
    patient = engine.start(waiter, queue="one", delay="1h", queue_timeout="1h", run_timeout="2h")
    assert (delayed.status(), engine.start(stamp, delay=0).result()) == ("queued", began)
    for run, minutes, why in [(impatient, 70, "queue"), (holder, 90, "run"), (patient, 210, "run")]:
        with pytest.raises(aion.WorkflowFailed, match=f"its {why}_timeout passed"):
            run.result()
        assert engine.now - began == timedelta(minutes=minutes)
    assert delayed.result() == began + timedelta(days=1)


def test_a_paused_run_stands_in_nobodys_way_and_joins_the_line_again(virtual):
    engine = virtual(ONE)
    holder, paused, last = (engine.start(waiter, queue="one") for _ in range(3))
    (delayed := engine.start(stamp, delay="1h")).pause()
    paused.pause()
    holder.signal("go")
    engine.advance("2h")
    paused.resume()
    assert [each.status() for each in (paused, last, delayed)] == ["queued", "running", "paused"]
    delayed.resume()
    paused.signal("go", 1)
    last.signal("go")
    assert (paused.result(), delayed.result()) == (1, engine.now)


def test_a_place_is_kept_through_continue_as_new_and_a_retry_waits_for_another(virtual):
    @aion.activity
    def flaky(moment):
        if failures:
            raise failures.pop()

    @aion.workflow
    async def twice(ctx, first):
        if first:
            await ctx.receive("go")
            ctx.continue_as_new(False)
        await ctx.run(flaky, ctx.now())
        return "done"

    failures, engine = [OSError()], virtual(ONE, more=[twice])
    run, other = engine.start(twice, True, queue="one"), engine.start(waiter, queue="one")
    run.signal("go")
    assert failure_of(run).type == "OSError"
    engine.advance("1h")
    assert (run.retry().status(), other.status()) == ("queued", "running")
    other.signal("go")
    assert run.result() == "done"


def test_children_inherit_their_group_and_one_that_could_never_begin_is_told(virtual):
    engine = virtual(ONE, Queue("two", concurrency=2), Queue("groups", group_concurrency=1))
    run = engine.start(parent, {"queue": "two"}, 3, queue="two", group="a", priority=4)
    assert run.result() == (0, 1, 2)
    queued = engine.get(wait_for_event(run, events.ChildWorkflowStarted).child_id).history()[1]
    assert (queued.queue, queued.group, queued.priority) == ("two", "a", 4)
    for queue, whose in [("one", "queue 'one'"), ("groups", "group 'a' in queue 'groups'")]:
        failure = failure_of(engine.start(parent, {"queue": queue}, queue=queue, group="a"))
        assert f"wait for ever, since every place of {whose}" in str(failure)
    assert engine.start(
        parent, {"queue": "groups", "group": "b"}, queue="groups", group="a"
    ).result()
    with pytest.raises(aion.WorkflowStalled, match="no queue 'three'"):
        engine.start(parent, {"queue": "three"}).result()


def test_activities_share_a_queue_with_runs_and_can_time_out_or_be_told_of_a_deadlock(virtual):
    @aion.activity(queue="one")
    def work():
        return "done"

    @aion.workflow
    async def job(ctx, options):
        return await ctx.run(work.options(**options))

    engine = virtual(ONE, more=[job])
    holder, patient = engine.start(waiter, queue="one"), engine.start(job, {})
    assert failure_of(engine.start(job, {"queue_timeout": "1m"})).type == "TimeoutError"
    assert counts(engine) == (1, 1)
    holder.terminate()
    assert patient.result() == "done"
    assert failure_of(engine.start(job, {}, queue="one")).type == "Deadlock"
    with pytest.raises(aion.WorkflowStalled, match="no queue 'other'"):
        engine.start(job, {"queue": "other"}).result()
    assert counts(engine) == (0, 0)


def test_an_activitys_rate_outlasts_a_restart(virtual):
    workflow = running(aion.activity(lambda: None, name="call", rate="1/1h"))
    engine = virtual(more=[workflow])
    began = engine.now
    engine.start(workflow).result()
    engine.restart()
    engine.start(workflow).result()
    assert engine.now - began == timedelta(hours=1)


def test_the_next_engine_frees_the_place_of_an_attempt_that_nobody_wanted(site, gate):
    call = aion.activity(lambda blocks: blocks and gate.wait(), name="call", concurrency=1)

    @aion.workflow
    async def calling(ctx, blocks):
        return await ctx.run(call, blocks)

    with site.engine([calling]) as engine:
        run = engine.start(calling, True)
        gate.reached()
        run.terminate()
        assert counts(engine, "activity:call") == (0, 1)
    engine = site.engine([calling])
    assert engine.start(calling, False).result(PATIENCE_SECONDS) is False
    wait_for(lambda: not site.store.keys(rows.QUEUES[:1]))


def test_a_death_counts_against_an_attempt_that_had_a_place_and_not_one_in_line(tmp_path, gate):
    job = running(aion.activity(lambda: gate.wait(), name="call", queue="one"))
    with aion.Engine(tmp_path / "first", [job], queues=[ONE]) as engine:
        engine.start(job, id="placed")
        gate.reached()
        engine.start(job, id="in line")
        wait_for(lambda: counts(engine) == (1, 1))
        engine.backup(tmp_path / "as a kill leaves it")
        gate.open()
    with aion.Engine(tmp_path / "as a kill leaves it", [job], queues=[ONE]) as engine:
        runs = [engine.get("placed"), engine.get("in line")]
        for run in runs:
            run.result(PATIENCE_SECONDS)
        assert [len(events_of(run, events.ActivityStarted)) for run in runs] == [2, 1]


def test_an_activitys_own_queue_can_be_resumed_when_it_has_emptied(site, gate):
    job = running(aion.activity(lambda: gate.wait(), name="call", concurrency=1))
    run, queues = site.engine([job]).start(job), site.client().queues
    gate.reached()
    assert queues.pause("activity:call").paused
    gate.open()
    run.result(PATIENCE_SECONDS)
    wait_for(lambda: not queues.get("activity:call").running)
    assert not queues.resume("activity:call").paused
    with pytest.raises(aion.InvalidValue, match="only while it is in use"):
        queues.pause("activity:call")


def test_an_import_keeps_places_the_order_and_delays(tmp_path):
    with aion.Engine(":memory:", WORKFLOWS, queues=[ONE]) as source:
        for id in "cba":
            source.start(waiter, id=id, queue="one")
        source.start(waiter, id="later", delay="1h")
        assert is_admitted(source.get("c"))
        source.export_histories(file := tmp_path / "export.jsonl")
    with aion.Engine(":memory:", WORKFLOWS, queues=[ONE]) as target:
        target.import_histories(file)
        assert counts(target) == (2, 1)
        target.get("c").signal("go")
        assert is_admitted(target.get("b"))
        assert [target.get(id).status() for id in ("a", "later")] == ["queued"] * 2


def test_a_crash_suspect_runs_alone_though_attempts_stand_in_line_until_one_begins(
    tmp_path, gate, clock
):
    suspect = running(aion.activity(lambda: gate.wait(), name="suspect"))
    call = aion.activity(lambda: None, name="call", queue="one")

    @aion.workflow
    async def backlog(ctx, _):
        await ctx.run(call)

    def isolation(run):
        return [each.alone for each in events_of(run, events.ActivityIsolated)]

    options = {"queues": [ONE], "max_activity_crashes": 2, "clock": clock, "shutdown_grace": 0}
    with aion.Engine(tmp_path / "first", [suspect, backlog], **options) as engine:
        engine.queues.pause(ONE)
        engine.start_many(backlog, range(600))
        engine.start(suspect, id="suspect")
        gate.reached()
        wait_for(lambda: counts(engine) == (600, 0))
        engine.backup(tmp_path / "as a kill leaves it")
    with aion.Engine(tmp_path / "as a kill leaves it", [suspect, backlog], **options) as engine:
        run = engine.get("suspect")
        assert wait_for(lambda: isolation(run)) == [True]
        assert counts(engine)[0]
        engine.queues.resume(ONE)
        wait_for(lambda: isolation(run) == [True, False])
