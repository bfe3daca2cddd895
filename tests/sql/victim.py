"""An application that dies at one commit: ``victim.py URL STORE STATEMENT before|after``.

That is the commit of its first transaction with a statement that begins so.
"""

import os
import signal
import sys
import threading

import sqlalchemy as sa

import aion_actors as aion
from aion_actors.sql import Database


def program(db):
    @db.transaction
    def credit(session, cents: int):
        session.execute(sa.text("insert into ledger values ('credit')"))
        return cents

    @aion.workflow
    async def checkout(ctx):
        return await ctx.run(credit, await ctx.receive("paid"))

    return checkout


def main(url, store, fatal, when):
    engine, doomed = sa.create_engine(url), threading.local()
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
    db = Database(engine)
    checkout = program(db)
    with engine.begin() as connection:
        connection.execute(sa.text("insert into ledger values ('order')"))
        db.signal(connection, db.start(connection, checkout), "paid", 5)
    with aion.Engine(store, [checkout], databases=[db]):
        threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
