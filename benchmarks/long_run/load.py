"""The workflows of a long run, and the jobs that its callers take in turn.

Every job uses new ids, keys, groups and attributes, so whatever is kept for each of those shows.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
from collections.abc import Awaitable, Callable
from typing import Any

from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

import aion_actors as aion
from aion_actors.bench.job import check
from aion_actors.sql import Database

COUNTERS = 20

sql = create_engine(os.environ["LONG_RUN_DATABASE"])
db = Database(sql, sweep_after="30s")


class Listener(aion.Interceptor):
    def run_ended(self, info: object) -> None:
        """Its presence has the engine hand over each end."""


class DeclinedError(aion.Failure):
    pass


@aion.activity(retry=aion.Retry(attempts=2, initial=0.01))
def charge(number: int) -> int:
    if number % 10 == 0 and aion.current_activity().attempt == 1:
        raise OSError("the first try fails")
    return number


@aion.activity
async def refund(number: int) -> None:
    await asyncio.sleep(0)


@aion.activity(executor="process")
def square(number: int) -> int:
    return number * number


@aion.activity(queue="remote", heartbeat="1m")
def compose(count: int) -> None:
    for word in range(count):
        aion.current_activity().stream("words").write(word)
        aion.current_activity().heartbeat(word)


@db.transaction
def book_sale(session: Session) -> None:
    session.execute(text("update sales set total = total + 1"))


class Counter(aion.Entity):
    state: int = 0

    async def handle_call(self, ctx: aion.Context, amount: int) -> int:
        self.state += amount
        ctx.stream("totals").write(self.state)
        return self.state


class Basket(aion.Workflow):
    async def run(self, ctx: aion.Context) -> None:
        self.items = 0
        await ctx.receive("close")

    @aion.update
    async def add(self, ctx: aion.Context, count: int) -> int:
        self.items += count
        return self.items

    @aion.query
    def count(self) -> int:
        return self.items


@aion.workflow
async def ship(ctx: aion.Context, number: int) -> int:
    await ctx.sleep(0.01)
    await ctx.entity(Counter, number % COUNTERS).call(1)
    return await ctx.run(square, number)


@aion.workflow
async def order(ctx: aion.Context, number: int) -> int:
    ctx.set_attributes(customer=ctx.workflow_id)
    async with ctx.saga() as saga:
        await ctx.run(charge, number)
        saga.undo(refund, number)
        if not await ctx.receive("approve", timeout="24h"):
            raise DeclinedError
        return await ctx.spawn(ship, number)


@aion.workflow
async def chain(ctx: aion.Context, links: int, padding: bytes) -> None:
    await asyncio.gather(ctx.run(refund, links), asyncio.sleep(0.01))
    if links:
        ctx.continue_as_new(links - 1, padding)


@aion.workflow
async def article(ctx: aion.Context) -> None:
    await ctx.run(compose, 5)


@aion.workflow
async def sale(ctx: aion.Context) -> None:
    await ctx.run(book_sale)


@aion.workflow
async def tick(ctx: aion.Context) -> None:
    await ctx.run(refund, 0)


async def approved_order(aio: Any, id: str, number: int) -> None:
    run = await aio.start(order, number, id=id, headers={"request_id": id})
    await run.signal("approve", True, key=id)
    check(await run.result(), number * number)


async def declined_order(aio: Any, id: str, number: int) -> None:
    run = await aio.start(order, number, id=id, signal=("approve", False))
    with contextlib.suppress(aion.WorkflowFailed, DeclinedError):
        await run.result()
    check(await run.status(), "failed")


async def abandoned_order(aio: Any, id: str, number: int) -> None:
    run = await aio.start(order, number, id=id)
    with contextlib.suppress(TimeoutError):
        await run.result(timeout=0.02)
    await (run.cancel() if number % 3 else run.terminate())


async def basket(aio: Any, id: str, number: int) -> None:
    run = await aio.start(Basket, id=id)
    check(await run.update(Basket.add, number, key=id), number)
    check(await run.query(Basket.count), number)
    await run.signal("close")
    await run.result()


async def queued_chain(aio: Any, id: str, number: int) -> None:
    padding = bytes(number % 7 * 3000)
    run = await aio.start(chain, 2, padding, id=id, queue="imports", group=id)
    await run.result()


async def streamed_article(aio: Any, id: str, number: int) -> None:
    run = await aio.start(article, id=id)
    check([item.value async for item in run.stream("words")], [*range(5)])


async def outbox_sale(aio: Any, id: str, number: int) -> None:
    await asyncio.to_thread(functools.partial(_start_sale, id))
    while True:
        with contextlib.suppress(aion.WorkflowNotFound):
            return await (await aio.get(id)).result()
        await asyncio.sleep(0.02)


def _start_sale(id: str) -> None:
    with Session(sql) as session, session.begin():
        db.start(session, sale, id=id)


async def look_around(aio: Any, id: str, number: int) -> None:
    await aio.entity(Counter, number % COUNTERS).call(1)
    await aio.list(status="failed", limit=20)
    await aio.count(status="running")


JOBS: list[Callable[[Any, str, int], Awaitable[None]]] = [
    approved_order,
    declined_order,
    abandoned_order,
    basket,
    queued_chain,
    streamed_article,
    outbox_sale,
    look_around,
]
