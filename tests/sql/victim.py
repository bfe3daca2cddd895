"""An application that dies at one commit: ``victim.py URL STORE STATEMENT before|after``.

That is the commit of its first transaction with a statement that begins so.
"""

import asyncio
import os
import signal
import sys
import threading

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

import aion_actors as aion
from aion_actors.sql import Database


def program(db, is_async=False):
    def credit(session, cents: int):
        session.execute(sa.text("insert into ledger values ('credit')"))
        return cents

    async def awaiting(session, cents: int):
        return await session.run_sync(credit, cents)

    step = db.transaction(awaiting if is_async else credit, name="credit")

    @aion.workflow
    async def checkout(ctx):
        return await ctx.run(step, await ctx.receive("paid"))

    return checkout


def main(url, store, fatal, when):
    is_async, doomed = sa.make_url(url).get_dialect().is_async, threading.local()
    given = (create_async_engine if is_async else sa.create_engine)(url)
    engine = given.sync_engine if is_async else given
    commit = engine.dialect.do_commit

    @sa.event.listens_for(engine, "before_cursor_execute")
    def watch(connection, cursor, statement, *rest):
        if statement.startswith(fatal):
            doomed.now = True

    def do_commit(connection):
        is_doomed = getattr(doomed, "now", False)
        if not is_doomed or when == "after":
            commit(connection)
        if is_doomed:
            os.kill(os.getpid(), signal.SIGKILL)

    engine.dialect.do_commit = do_commit
    db = Database(given)
    checkout = program(db, is_async)

    def order(connection):
        connection.execute(sa.text("insert into ledger values ('order')"))
        db.signal(connection, db.start(connection, checkout), "paid", 5)

    async def await_order():
        async with given.begin() as connection:
            await connection.run_sync(order)

    if is_async:
        asyncio.run(await_order())
    else:
        with engine.begin() as connection:
            order(connection)
    with aion.Engine(store, [checkout], databases=[db]):
        threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
