"""What `describe` and a `VirtualEngine` say of why work waits."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import aion_actors as aion
from aion_actors import Queue, events
from aion_actors.testing import VirtualEngine, crash_test
from tests.engine.helpers import echo, failure_of, waiter
from tests.support import wait_for, wait_for_event

ONE = Queue("one", concurrency=1)


@aion.activity(queue="one")
def work():
    return "done"


@aion.workflow
async def job(ctx):
    return await ctx.run(work.options(priority=2))


@aion.workflow
async def parent(ctx):
    return await ctx.gather(ctx.spawn(echo, 1, queue="one"), ctx.run(work))


@aion.activity
def plain_step():
    pass


@aion.workflow
async def limited(ctx):
    await ctx.run(plain_step.options(concurrency=1))


class Till(aion.Workflow):
    async def run(self, ctx):
        await ctx.receive("close")

    @aion.update
    async def take(self, ctx, amount: int) -> int:
        return amount

    @take.validator
    def check_take(self, amount: int) -> None:
        assert amount > 0


WORKFLOWS = [echo, waiter, job, Till]


def wait_of(run):
    (wait,) = run.describe().waiting_for
    return wait


@pytest.mark.parametrize(
    ("limit", "reason", "holds_others"),
    [
        ({"concurrency": 1}, "the queue is at its concurrency of 1", True),
        ({"rate": "1/1h"}, "the queue has used up its rate of 1/1h", True),
        ({"group_concurrency": 1}, "its group is at the queue's group_concurrency of 1", False),
        ({"group_rate": "1/1h"}, "its group has used up the queue's group_rate of 1/1h", False),
    ],
)
def test_a_queued_run_names_the_limit_that_is_full(limit, reason, holds_others):
    with VirtualEngine(WORKFLOWS, queues=[Queue("one", **limit)]) as engine:
        options = {"queue": "one", "priority": 3, "queue_timeout": "10m"}
        holder, held, other = (engine.start(waiter, group=each, **options) for each in "aab")
        wait = wait_of(held)
        assert (wait.kind, wait.name, wait.group, wait.priority) == ("queue", "one", "a", 3)
        assert (wait.reason, wait.due_at) == (reason, engine.now + timedelta(minutes=10))
        assert wait_of(other).reason == (reason if holds_others else None)
        told = holder.describe()
        assert (told.status, told.queue, told.group, told.priority) == ("running", "one", "a", 3)
        engine.queues.pause("one")
        assert wait_of(held).reason == "the queue is paused"


def test_a_delay_is_shown_until_it_is_over_and_then_the_queue():
    with VirtualEngine(WORKFLOWS, queues=[ONE]) as engine:
        engine.start(waiter, queue="one")
        run = engine.start(waiter, queue="one", delay="1h")
        assert (wait_of(run).kind, wait_of(run).due_at) == (
            "delay",
            engine.now + timedelta(hours=1),
        )
        engine.advance("1h")
        assert (wait_of(run).kind, wait_of(run).since) == ("queue", engine.now)
        run.pause()
        assert run.describe().waiting_for == []


def test_another_process_sees_which_queue_an_activity_waits_in(site):
    engine, client = site.engine(WORKFLOWS, queues=[ONE]), site.client()
    wait_for_event(engine.start(waiter, queue="one"), events.WorkflowAdmitted)
    run = client.start(job, group="a")
    (wait,) = wait_for(lambda: [each for each in run.describe().waiting_for if each.queue])
    assert (wait.name, wait.queue, wait.group, wait.priority) == ("work", "one", "a", 2)
    assert wait.reason == "the queue is at its concurrency of 1"
    assert wait.seq == wait_for_event(run, events.ActivityScheduled).seq


@pytest.mark.parametrize("hold", ["pause", "delay"])
def test_requests_that_wait_for_a_validator_are_counted(site, hold):
    engine = site.engine(WORKFLOWS)
    run = engine.start(Till, id="till", delay="1h" if hold == "delay" else None)
    if hold == "pause":
        wait_for(lambda: run.describe().waiting_for)
        run.pause()
    elsewhere = site.client().get("till")
    with ThreadPoolExecutor() as pool, engine:
        pool.submit(run.update, "take", 1)
        wait_for(lambda: elsewhere.describe().pending_requests == 1)
        run.signal("other")
        assert elsewhere.describe().pending_requests == 2
    # The signal has been acknowledged, and so is stored.
    assert elsewhere.describe().pending_requests >= 1


def test_a_deadlock_in_a_test_says_which_place_is_lacking():
    with VirtualEngine(WORKFLOWS, queues=[ONE]) as engine:
        engine.queues.pause("one")
        with pytest.raises(aion.Deadlock, match=r"a place in queue 'one' \(the queue is paused"):
            engine.start(echo, 1, queue="one").result()
        with pytest.raises(aion.Deadlock, match="a place in queue 'one' for activity 'work'"):
            engine.start(job).result()


def test_the_config_files_queue_replaces_the_limit_that_a_variant_has(tmp_path):
    (file := tmp_path / "aion.toml").write_text(
        "store = 'x'\n[queues.one]\n[activities.plain_step]\nqueue = 'one'\nqueue_timeout = '1m'"
    )
    with VirtualEngine.from_config(file) as engine:
        engine.load(limited)
        engine.queues.pause("one")
        assert "no place in 'one'" in str(failure_of(engine.start(limited)))


def test_a_crash_at_any_commit_leaves_queued_work_with_the_same_result():
    report = crash_test(parent, workflows=[echo], queues=[ONE])
    assert report.crashes
    assert (report.expected.result, report.differences) == ((1, "done"), [])
