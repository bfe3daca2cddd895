"""Our side of the mailbox workloads."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

import aion_actors as aion
from aion_actors.bench.job import (
    RING,
    SENDERS,
    THREADS,
    Figures,
    Job,
    Stopwatch,
    check,
    memory_kib,
    percentiles,
    send_from_threads,
    total_below,
)


def in_a_process(workload: Callable[..., Coroutine[Any, Any, Figures]]) -> Callable[[Job], Figures]:
    def measure(job: Job) -> Any:
        with aion.Runtime() as runtime:
            return runtime.join(runtime.spawn(workload, job))

    return measure


async def adder(ctx: aion.Process, count: int) -> int:
    total = 0
    for _ in range(count):
        total += await ctx.receive()
    return total


async def echo(ctx: aion.Process) -> None:
    while True:
        sender, body = await ctx.receive()
        ctx.send(sender, body)


class Successor(aion.Server):
    async def handle_call(self, ctx: aion.Process, message: int) -> int:
        return message + 1


@in_a_process
async def one_way(ctx: aion.Process, job: Job) -> Figures:
    sink, watch = ctx.spawn(adder, job.size), Stopwatch()
    for number in range(job.size):
        ctx.send(sink, number)
    check(await ctx.join(sink), total_below(job.size))
    return watch.rate(job.size)


@in_a_process
async def ping_pong(ctx: aion.Process, job: Job) -> Figures:
    other, total, watch = ctx.spawn(echo), 0, Stopwatch()
    for number in range(job.size):
        ctx.send(other, (ctx.pid, number))
        total += await ctx.receive()
    check(total, total_below(job.size))
    return watch.rate(job.size)


@in_a_process
async def ring(ctx: aion.Process, job: Job) -> Figures:
    async def relay(ctx: aion.Process, onward: aion.Pid) -> None:
        while True:
            ctx.send(onward, await ctx.receive() + 1)

    first, laps = ctx.pid, max(1, job.size // RING)
    for _ in range(RING - 1):
        first = ctx.spawn(relay, first)
    ctx.send(first, 1)
    hops, watch = await ctx.receive(), Stopwatch()
    for _ in range(laps):
        ctx.send(first, hops + 1)
        hops = await ctx.receive()
    check(hops, (laps + 1) * RING)
    return watch.rate(laps * RING)


@in_a_process
async def spawn(ctx: aion.Process, job: Job) -> Figures:
    async def report(ctx: aion.Process, parent: aion.Pid, number: int) -> None:
        ctx.send(parent, number)

    watch = Stopwatch()
    for number in range(job.size):
        ctx.spawn(report, ctx.pid, number)
    check(await adder(ctx, job.size), total_below(job.size))
    return watch.rate(job.size)


@in_a_process
async def idle_processes(ctx: aion.Process, job: Job) -> Figures:
    waiting = 0

    async def wait(ctx: aion.Process) -> None:
        nonlocal waiting
        waiting += 1
        ctx.send(await ctx.receive(), 1)

    before = memory_kib()
    pids = [ctx.spawn(wait) for _ in range(job.size)]
    while waiting < job.size:
        await ctx.sleep(0.001)
    kib = (memory_kib() - before) / job.size
    for pid in pids:
        ctx.send(pid, ctx.pid)
    check(await adder(ctx, job.size), job.size)
    return {"kib": kib}


@in_a_process
async def fan_in(ctx: aion.Process, job: Job) -> Figures:
    each = max(1, job.size // SENDERS)

    async def sender(ctx: aion.Process, sink: aion.Pid) -> None:
        for number in range(each):
            ctx.send(sink, number)

    watch = Stopwatch()
    for _ in range(SENDERS):
        ctx.spawn(sender, ctx.pid)
    check(await adder(ctx, each * SENDERS), total_below(each) * SENDERS)
    return watch.rate(each * SENDERS)


@in_a_process
async def call(ctx: aion.Process, job: Job) -> Figures:
    server, seconds = ctx.spawn(Successor), []
    for number in range(job.size):
        began = time.perf_counter()
        answer = await ctx.call(server, number)
        seconds.append(time.perf_counter() - began)
        check(answer, number + 1)
    return percentiles(seconds)


def from_threads(job: Job) -> Figures:
    each = max(1, job.size // THREADS)
    with aion.Runtime() as runtime:
        sink, watch = runtime.spawn(adder, each * THREADS), Stopwatch()
        send_from_threads(functools.partial(runtime.send, sink), each)
        check(runtime.join(sink), total_below(each) * THREADS)
        return watch.rate(each * THREADS)


@in_a_process
async def selective(ctx: aion.Process, job: Job) -> Figures:
    """It goes on for a set time, since a scan of the backlog and none are orders apart."""
    other, server = ctx.spawn(echo), ctx.spawn(Successor)
    for _ in range(job.size):
        ctx.send(ctx.pid, "unmatched")

    async def receive_one(number: int) -> Any:
        ctx.send(other, (ctx.pid, number + 1))
        return await ctx.receive(int)

    figures = {}
    for key, step in (("receives", receive_one), ("calls", functools.partial(ctx.call, server))):
        done, seconds, watch = 0, job.seconds(0.3), Stopwatch()
        while not done or watch.seconds() < seconds:
            check(await step(done), done + 1)
            done += 1
        figures[key] = done / watch.seconds()
    check([await ctx.receive() for _ in range(job.size)], ["unmatched"] * job.size)
    return figures


def restarts(job: Job) -> Any:
    """A child tells of its start and then crashes, until it has been restarted enough."""
    logging.disable()

    async def crasher(ctx: aion.Process, boss: aion.Pid) -> None:
        ctx.send(boss, ctx.pid)
        raise RuntimeError(await ctx.receive())

    async def boss(ctx: aion.Process) -> Figures:
        pids, watch = [await ctx.receive()], Stopwatch()
        for _ in range(job.size):
            ctx.send(pids[-1], "crash")
            pids.append(await ctx.receive())
        figures = watch.rate(job.size)
        check([ctx.alive(pid) for pid in pids], [False] * job.size + [True])
        return figures

    with aion.Runtime() as runtime:
        pid = runtime.spawn(boss)
        child = aion.Child("crasher", crasher, args=(pid,))
        runtime.supervise(aion.Supervisor([child], max_restarts=job.size + 1))
        return runtime.join(pid)
