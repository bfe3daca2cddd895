import asyncio
import functools
import itertools

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import aion_actors as aion
from aion_actors.sql import Database
from tests.support import wait_for

_names = itertools.count()

SQLITE = ["sqlite", "sqlite+aiosqlite"]
POSTGRES = [
    pytest.param(name, marks=pytest.mark.postgres)
    for name in ("postgresql+psycopg", "postgresql+asyncpg", "postgresql+psycopg_async")
]
ADD = sa.text("insert into ledger values (:note)")


def on(*drivers):
    return pytest.mark.parametrize("app", drivers, indirect=True)


every_driver = on(*SQLITE, *POSTGRES)
on_postgres = on(POSTGRES[0])
on_both = on(SQLITE[0], POSTGRES[0])


class App:
    """An application's database. `plain` is a sync engine on it, for the test's own use."""

    def __init__(self, url):
        self.url, self.is_async = url, url.get_dialect().is_async
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.plain = sa.create_engine(
            url.set(drivername="sqlite" if self.is_sqlite else "postgresql+psycopg")
        )
        self._engines = [self.plain]
        self.sql("create table ledger (note text)")
        self.connect()

    def connect(self, database=None, **options):
        make = create_async_engine if self.is_async else sa.create_engine
        self.engine = make(self.url, **options)
        self._engines += [] if self.is_async else [self.engine]
        self.db = Database(self.engine, **(database or {}))
        return self.db

    def close(self):
        for each in self._engines:
            each.dispose()

    def sql(self, statement):
        with self.plain.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return result.scalars().all() if result.returns_rows else None

    @property
    def notes(self):
        return sorted(self.sql("select note from ledger"))

    def await_delivery(self):
        wait_for(lambda: not self.sql("select id from aion_outbox where refusal is null"))

    def refused(self):
        with self.plain.connect() as connection:
            return self.db.refused(connection)

    def commit(self, method, *args, **options):
        """Call a method of the `Database` in a transaction, with this driver's kind of session."""
        if not self.is_async:
            with Session(self.engine) as session, session.begin():
                return method(session, *args, **options)

        async def call():
            try:
                async with AsyncSession(self.engine) as session, session.begin():
                    return await method(session, *args, **options)
            finally:
                await self.engine.dispose()

        return asyncio.run(call())

    def step(self, **options):
        """`db.transaction` for a `def`, whichever the driver."""

        def define(body):
            @functools.wraps(body)
            async def awaiting(session, *args):
                return await session.run_sync(body, *args)

            return self.db.transaction(awaiting if self.is_async else body, **options)

        return define


@pytest.fixture
def app(request, tmp_path):
    driver = getattr(request, "param", "sqlite")
    if driver.startswith("sqlite"):
        url = sa.make_url(f"{driver}:///{tmp_path}/app.db")
    else:
        server, name = request.getfixturevalue("postgres"), f"app_{next(_names)}"
        server.sql(f"create database {name}")
        url = sa.make_url(server.url).set(drivername=driver, database=name)
    made = App(url)
    yield made
    made.close()


@pytest.fixture
def open_engine(open_engine, app):
    """The engine closes before the application's pools do."""
    opened = []

    def with_database(*workflows, **options):
        opened.append(open_engine(*workflows, **{"databases": [app.db], **options}))
        return opened[-1]

    yield with_database
    for each in opened:
        each.close()


def running(step):
    """A workflow that returns the step's result, or else the type of its failure."""

    @aion.workflow
    async def one_step(ctx):
        try:
            return await ctx.run(step)
        except aion.ActivityFailed as failure:
            return failure.type

    return one_step


@aion.workflow
async def collect(ctx, count: int):
    return [await ctx.receive("item") for _ in range(count)]
