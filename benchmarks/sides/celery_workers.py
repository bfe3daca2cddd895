"""Celery's side of the workload for workers.

It has no workflows, so both figures are its rate of plain tasks. They push their results on to a
Redis list, in one command, so that they can be checked with no result backend.
"""

from __future__ import annotations

import functools
import sys

import redis
from celery import Celery, signals

from aion_actors.bench.job import Figures, Job, Stopwatch, check
from benchmarks.sides import working

RESULTS = "results"

app = Celery("bench")
app.conf.update(
    task_ignore_result=True,
    task_protocol=1,
    worker_prefetch_multiplier=100,
    worker_enable_remote_control=False,
    worker_redirect_stdouts=False,
    broker_transport_options={"ack_emulation": False},
)


@functools.cache
def _redis() -> redis.Redis:
    return redis.Redis.from_url(app.conf.broker_url)


@app.task(name="add_one")
def add_one(number: int) -> None:
    _redis().rpush(RESULTS, number + 1)


def _rate(count: int) -> float:
    watch, results = Stopwatch(), []
    with app.producer_or_acquire() as producer:
        for number in range(count):
            add_one.apply_async((number,), producer=producer)
    while len(results) < count:
        if popped := _redis().blmpop(1, 1, RESULTS, direction="LEFT", count=count):
            results += map(int, popped[1])
    check(sorted(results), list(range(1, count + 1)))
    return count / watch.seconds()


def through_workers(job: Job) -> Figures:
    app.conf.broker_url = job.address
    with working.workers(job, job.address):
        _rate(max(1, job.size // 20))
        return dict.fromkeys(("wide", "single"), _rate(job.size))


if __name__ == "__main__":
    app.conf.broker_url = sys.argv[1]
    signals.worker_ready.connect(lambda **_: working.say_ready(), weak=False)
    chatter = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    app.worker_main(["--quiet", "worker", "--pool=solo", "--concurrency=1", *chatter])
