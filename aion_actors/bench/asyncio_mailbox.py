"""The mailbox workloads with a task and a queue for each process."""

from __future__ import annotations

import asyncio
import functools
import time
from asyncio import Queue, create_task
from collections.abc import Callable
from typing import Any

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

Inbox = Queue[Any]


async def adder(inbox: Inbox, count: int) -> int:
    total = 0
    for _ in range(count):
        total += await inbox.get()
    return total


async def one_way(job: Job) -> Figures:
    inbox = Inbox()
    sink, watch = create_task(adder(inbox, job.size)), Stopwatch()
    for number in range(job.size):
        inbox.put_nowait(number)
    check(await sink, total_below(job.size))
    return watch.rate(job.size)


async def ping_pong(job: Job) -> Figures:
    there, back = Inbox(), Inbox()

    async def echo() -> None:
        while True:
            sender, body = await there.get()
            sender.put_nowait(body)

    _other, total, watch = create_task(echo()), 0, Stopwatch()
    for number in range(job.size):
        there.put_nowait((back, number))
        total += await back.get()
    check(total, total_below(job.size))
    return watch.rate(job.size)


async def ring(job: Job) -> Figures:
    async def relay(inbox: Inbox, onward: Inbox) -> None:
        while True:
            onward.put_nowait(await inbox.get() + 1)

    queues, laps = [Inbox() for _ in range(RING)], max(1, job.size // RING)
    _relays = [create_task(relay(*queues[index : index + 2])) for index in range(RING - 1)]
    first, own = queues[0], queues[-1]
    first.put_nowait(1)
    hops, watch = await own.get(), Stopwatch()
    for _ in range(laps):
        first.put_nowait(hops + 1)
        hops = await own.get()
    check(hops, (laps + 1) * RING)
    return watch.rate(laps * RING)


async def spawn(job: Job) -> Figures:
    async def report(inbox: Inbox, parent: Inbox, number: int) -> None:
        parent.put_nowait(number)

    own, watch = Inbox(), Stopwatch()
    _tasks = [create_task(report(Inbox(), own, number)) for number in range(job.size)]
    check(await adder(own, job.size), total_below(job.size))
    return watch.rate(job.size)


async def idle_processes(job: Job) -> Figures:
    async def wait(inbox: Inbox) -> None:
        (await inbox.get()).put_nowait(1)

    own, before = Inbox(), memory_kib()
    inboxes = [Inbox() for _ in range(job.size)]
    _tasks = [create_task(wait(inbox)) for inbox in inboxes]
    await asyncio.sleep(0)
    kib = (memory_kib() - before) / job.size
    for inbox in inboxes:
        inbox.put_nowait(own)
    check(await adder(own, job.size), job.size)
    return {"kib": kib}


async def fan_in(job: Job) -> Figures:
    own, each = Inbox(), max(1, job.size // SENDERS)

    async def sender() -> None:
        for number in range(each):
            own.put_nowait(number)

    watch = Stopwatch()
    _senders = [create_task(sender()) for _ in range(SENDERS)]
    check(await adder(own, each * SENDERS), total_below(each) * SENDERS)
    return watch.rate(each * SENDERS)


async def call(job: Job) -> Figures:
    inbox, loop, seconds = Inbox(), asyncio.get_running_loop(), []

    async def serve() -> None:
        while True:
            reply, number = await inbox.get()
            reply.set_result(number + 1)

    server = create_task(serve())
    for number in range(job.size):
        began = time.perf_counter()
        reply = loop.create_future()
        inbox.put_nowait((reply, number))
        answer = await reply
        seconds.append(time.perf_counter() - began)
        check(answer, number + 1)
    server.cancel()
    return percentiles(seconds)


async def from_threads(job: Job) -> Figures:
    inbox, each = Inbox(), max(1, job.size // THREADS)
    soon: Callable[..., object] = asyncio.get_running_loop().call_soon_threadsafe
    send = functools.partial(soon, inbox.put_nowait)
    sink, watch = create_task(adder(inbox, each * THREADS)), Stopwatch()
    await asyncio.to_thread(send_from_threads, send, each)
    check(await sink, total_below(each) * THREADS)
    return watch.rate(each * THREADS)
