"""An operator finds out why a run waits, and lets it in."""

import re

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.model.settings import Settings
from aion_actors.operations.checking import check_runs
from aion_actors.stores.memory import MemoryStore
from aion_actors.workflow.registry import Registry
from tests.cli.support import aion as run_aion, error_of, json_of, output_of
from tests.engine.helpers import running, waiter
from tests.support import wait_for, wait_for_event


def test_describe_says_why_a_run_waits_and_queues_lets_it_in(tmp_path):
    def aion_says(*words):
        return output_of(*words, cwd=tmp_path)

    (tmp_path / "aion.toml").write_text('store = "test.aion"\n')
    queues = [aion.Queue("one", concurrency=1)]
    with aion.Engine(tmp_path / "test.aion", [waiter], queues=queues) as engine:
        wait_for_event(engine.start(waiter, queue="one"), events.WorkflowAdmitted)
        held = engine.start(waiter, id="held", queue="one", group="acme", priority=1)
        engine.start(waiter, id="later", delay="1h")
        told = aion_says("describe", "held")
        assert "queue one, group acme, priority 1\n" in told
        assert "because    the queue is at its concurrency of 1\n" in told
        assert "`aion queues`" in told
        assert "WorkflowQueued\tin queue one, group" in aion_says("history", "held")
        assert "WorkflowQueued\tuntil 2" in aion_says("history", "later")
        assert aion_says("queues", "pause", "one") == "paused one\n"
        name, state, depth, _, running, limits, *_ = aion_says("queues").rstrip().split("\t")
        assert (name, state, depth, running, limits) == ("one", "paused", "1", "1", "concurrency=1")
        changed = aion_says("queues", "update", "one", "--concurrency", "none", "--rate", "5/s")
        assert changed == "updated one: rate=5/s\n"
        assert "whole number" in error_of(
            "queues", "update", "one", "--concurrency", "x", cwd=tmp_path, code=2
        )
        assert "did you mean 'one'" in error_of("queues", "resume", "on", cwd=tmp_path)
        assert not json_of("queues", "resume", "one", cwd=tmp_path)["paused"]
        wait_for_event(held, events.WorkflowAdmitted)
    assert [each["running"] for each in json_of("queues", cwd=tmp_path)] == [2]
    told = aion_says("describe", "later")
    assert "waiting for  delay since" in told
    assert "so it cannot begin" in told


def test_queues_warns_of_work_that_has_no_worker(tmp_path, store_path):
    job = running(aion.remote_activity("train", queue="gpu"))
    with aion.Engine(store_path, [job], queues=[aion.Queue("gpu", workers=True)]) as engine:
        engine.start(job)
        wait_for(lambda: engine.queues.get("gpu").depth)
        done = run_aion("queues", "--store", store_path, cwd=tmp_path)
    assert done.stdout.endswith("no limits\t0\n")
    assert "work waits in gpu, and no worker has train" in done.stderr


@pytest.mark.parametrize(
    ("declared", "lacking"),
    [((), []), (("mail", "kids"), []), (("mail",), ["kids"]), (("kids",), ["mail"])],
)
def test_check_finds_a_queue_that_the_config_file_has_lost(declared, lacking):
    send = aion.activity(lambda: None, name="send", queue="mail")

    @aion.workflow
    async def job(ctx):
        await ctx.gather(ctx.spawn(waiter, queue="kids"), ctx.run(send))

    store, settings = MemoryStore(), Settings()
    with aion.Engine(store, [job, waiter], queues=map(aion.Queue, ["mail", "kids"])) as engine:
        engine.start(job, id="later", delay="1h")
        registry = Registry([job, waiter], settings.limits)
        registry.queues = {name: aion.Queue(name) for name in declared}
        findings = check_runs(store, registry, settings, ["later"]).findings
    assert [re.findall(r"no queue '(\w+)'", e.problem.message)[0] for e in findings] == lacking
