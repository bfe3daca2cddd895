import asyncio
import threading
from dataclasses import dataclass

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

import aion_actors as aion
from aion_actors.sql import Database
from aion_actors.testing import VirtualEngine, crash_test
from tests.sql.conftest import ADD, POSTGRES, every_driver, on, on_both, on_postgres, running
from tests.support import PATIENCE_SECONDS, wait_for

AT_ONCE = aion.Retry(attempts=3, initial=0)


@dataclass
class Entry:
    note: str


@every_driver
def test_only_the_attempt_that_succeeds_writes_whatever_its_session_does(app, open_engine):
    app.connect(isolation_level="AUTOCOMMIT")

    @app.step(retry=AT_ONCE)
    def write(session, note: str) -> Entry:
        session.execute(ADD, {"note": "rolled back"})
        session.rollback()
        session.execute(ADD, {"note": "committed"})
        session.commit()
        session.close()
        nested = session.begin_nested()
        session.execute(ADD, {"note": "in a savepoint"})
        nested.rollback()
        session.execute(ADD, {"note": note})
        if aion.current_activity().attempt < 3:
            raise OSError
        return Entry(note)

    @aion.workflow
    async def flow(ctx):
        return (await ctx.run(write, "last")).note

    assert open_engine(flow).start(flow).result() == "last"
    assert app.notes == ["committed", "last"]


@on("sqlite", "sqlite+aiosqlite", POSTGRES[0])
def test_a_step_that_cannot_be_recorded_commits_nothing(app, open_engine):
    endings = {
        "unencodable": lambda session: object(),
        "too large": lambda session: "x" * 2000,
        "misfit": lambda session: 5,
        "commit": lambda session: session.connection().commit(),
        "statement": lambda session: session.execute(sa.text("COMMIT")),
        "rollback": lambda session: session.connection().rollback() or "",
    }

    @app.step()
    def write(session, ending: str) -> str:
        session.execute(ADD, {"note": ending})
        return endings[ending](session)

    @aion.workflow
    async def flow(ctx, ending: str):
        return await ctx.run(write, ending)

    engine = open_engine(flow, max_value_bytes=1000)
    for ending in endings:
        with pytest.raises(aion.WorkflowFailed):
            engine.start(flow, ending).result()
    assert app.notes == app.sql("select key from aion_steps") == []


@every_driver
@pytest.mark.parametrize("has_committed", [True, False])
def test_a_lost_answer_to_the_last_commit_is_settled_by_the_database(
    app, open_engine, monkeypatch, has_committed
):
    dialect, armed = app.engine.dialect, []
    commit = dialect.do_commit

    def lose_answer(connection):
        is_lost = armed and threading.get_ident() == armed[0] and armed.pop()
        if has_committed or not is_lost:
            commit(connection)
        if is_lost:
            raise ConnectionResetError

    @app.step()
    def write(session):
        session.execute(ADD, {"note": "a"})
        armed.append(threading.get_ident())
        return "done"

    monkeypatch.setattr(dialect, "do_commit", lose_answer)
    result = open_engine(flow := running(write)).start(flow).result()
    assert (result, app.notes) == (
        ("done", ["a"]) if has_committed else ("ConnectionResetError", [])
    )


@on_both
@pytest.mark.parametrize("attempts", [1, 2])
def test_an_attempt_that_has_timed_out_never_commits(app, open_engine, attempts):
    release, threads = threading.Event(), []

    @app.step(timeout=0.2, retry=aion.Retry(attempts, initial=0, on=KeyError))
    def write(session):
        number = aion.current_activity().attempt
        session.execute(ADD, {"note": f"attempt {number}"})
        if number == 1:
            threads.append(threading.current_thread())
            release.wait(PATIENCE_SECONDS)
        return "done"

    run = open_engine(flow := running(write)).start(flow)
    if attempts == 1 or not app.is_sqlite:  # PostgreSQL ends the hung transaction itself.
        run.result()
    wait_for(lambda: attempts == 1 or "ActivityAttemptFailed" in map(_kind, run.history()))
    release.set()
    threads[0].join()
    expected = ("TimeoutError", []) if attempts == 1 else ("done", ["attempt 2"])
    assert (run.result(), app.notes) == expected


def _kind(event):
    return type(event).__name__


@on("sqlite+aiosqlite", POSTGRES[1])
def test_an_async_body_is_cancelled_at_its_timeout(app, open_engine):
    @app.db.transaction(timeout=0.2, retry=AT_ONCE)
    async def write(session):
        number = aion.current_activity().attempt
        await session.execute(ADD, {"note": f"attempt {number}"})
        if number == 1:
            await asyncio.Event().wait()
        return "done"

    assert open_engine(flow := running(write)).start(flow).result() == "done"
    assert app.notes == ["attempt 2"]


def test_a_timeout_does_not_ring_during_the_commit(app, open_engine, clock):
    armed = []

    @app.step(timeout="1m")
    def write(session):
        session.execute(ADD, {"note": "a"})
        armed.append(True)
        return "done"

    @sa.event.listens_for(app.engine, "commit")
    def be_slow(connection):
        if armed and threading.current_thread().name != "aion-outbox":
            clock.advance(3600)
            engine.start(flow, delay="1d")  # By its answer, due alarms have rung.

    engine = open_engine(flow := running(write), clock=clock)
    assert engine.start(flow).result() == "done"


def test_a_cancelled_step_commits_nothing(app, open_engine):
    began = threading.Event()

    @app.step()
    def write(session):
        session.execute(ADD, {"note": "a"})
        began.set()
        wait_for(lambda: aion.current_activity().cancelled)

    run = open_engine(flow := running(write)).start(flow)
    began.wait(PATIENCE_SECONDS)
    run.terminate()
    app.sql("insert into ledger values ('after its lock')")
    assert app.notes == ["after its lock"]


@on_postgres
@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_overlapping_attempts_write_once_and_agree(app, tmp_path, level):
    """A backup that runs beside its original has the same keys, as a node that takes over does."""
    app.connect(isolation_level=level)
    bodies = []

    @app.step()
    def write(session):
        bodies.append(session.execute(ADD, {"note": "a"}))
        wait_for(lambda: app.sql("select 1 from pg_locks where not granted"))
        return len(bodies)

    flow = running(write)
    with aion.Client(tmp_path / "one") as client:
        client.start(flow, id="a")
        client.backup(tmp_path / "two")
    with aion.Engine(tmp_path / "one", [flow]) as one, aion.Engine(tmp_path / "two", [flow]) as two:
        assert one.get("a").result() == two.get("a").result() == 1
    assert app.notes == ["a"]


@on("sqlite", "sqlite+aiosqlite")
def test_steps_on_sqlite_take_turns_and_leave_the_pool_to_the_application(app, open_engine):
    held, most = set(), []
    step = app.step(name="count")(lambda session: most.append(len(held)))

    @sa.event.listens_for(app.engine.pool, "checkout")
    def take(connection, record, proxy):
        held.add(record)

    @sa.event.listens_for(app.engine.pool, "checkin")
    def give_back(connection, record):
        held.discard(record)

    @aion.workflow
    async def flow(ctx):
        await ctx.gather(*(ctx.run(step) for _ in range(10)))

    open_engine(flow, databases=[]).start(flow).result()
    assert most == [1] * 10


def test_a_retry_keeps_a_step_and_a_new_run_takes_it_again(app, open_engine):
    @app.step()
    def write(session, turn: int):
        session.execute(ADD, {"note": str(turn)})

    @aion.workflow
    async def flow(ctx, turn: int):
        await ctx.run(write, turn)
        if turn == 1:
            await ctx.continue_as_new(2)
        raise aion.Failure("no")

    engine = open_engine(flow)
    for expected in (["1", "2"], ["1", "1", "2", "2"]):
        run = engine.start(flow, 1, id="a")
        with pytest.raises(aion.WorkflowFailed):
            run.result()
        run = engine.get("a")
        step = [each for each in run.history() if _kind(each) == "ActivityScheduled"][-1]
        with pytest.raises(aion.WorkflowFailed):
            run.retry(from_seq=step.seq).result()
        assert app.notes == expected
        run.delete()


@on("sqlite", POSTGRES[1])
def test_a_worker_runs_a_step(app, open_engine, location):
    @app.step(queue="sql", timeout="30s")
    def write(session):
        session.execute(ADD, {"note": "a"})
        return "done"

    engine = open_engine(flow := running(write), queues=[aion.Queue("sql", workers=True)])
    with aion.Worker(location, [write]):
        assert engine.start(flow).result() == "done"
    assert app.notes == ["a"]


def test_a_step_waits_for_its_database(app, open_engine, tmp_path, caplog):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/later/app.db", poolclass=sa.NullPool)
    db = Database(engine)
    write = db.transaction(lambda session: "done", name="write")
    run = open_engine(flow := running(write), databases=[db]).start(flow)
    wait_for(lambda: "'write' of workflow" in caplog.text and "is held up" in caplog.text)
    (tmp_path / "later").mkdir()
    assert run.result() == "done"


def test_rows_are_swept_only_once_their_own_stores_run_is_over(app, open_engine, tmp_path):
    app.connect({"sweep_after": 0.01})
    write = app.db.transaction(lambda session: None, name="write")

    @aion.workflow
    async def flow(ctx, then: str):
        await ctx.run(write)
        if then == "fail":
            raise aion.Failure("no")
        if then == "continue":
            await ctx.continue_as_new(await ctx.receive("next"))
        if then == "wait":
            await ctx.receive("never")

    def rows():
        return sorted(app.sql("select workflow_id from aion_steps"))

    with aion.Engine(tmp_path / "other", [flow]) as other:
        other.start(flow, "end", id="other").result()
    engine = open_engine(flow)
    for then in ("fail", "wait", "continue"):
        engine.start(flow, then, id=then)
    wait_for(lambda: len(app.sql("select key from aion_steps where run is not null")) == 3)
    engine.signal("continue", "next", "wait")
    engine.start(flow, "end", id="end").result()
    wait_for(lambda: rows() == ["continue", "fail", "other", "wait"])
    engine.get("fail").delete()
    wait_for(lambda: rows() == ["continue", "other", "wait"])


def test_each_pass_of_a_crash_test_writes_once_and_delivers_once(app):
    @app.step()
    def write(session):
        session.execute(ADD, {"note": "a"})
        app.db.signal(session, aion.current_activity().workflow_id, "item", 1)
        return session.scalar(sa.text("select count(*) from ledger"))

    @aion.workflow
    async def flow(ctx):
        seen = [await ctx.run(write), await ctx.receive("item")]
        try:
            return [*seen, await ctx.receive("item", timeout="1h")]
        except TimeoutError:
            return seen

    passes = []

    def setup():
        passes.append(app.notes)
        app.sql("delete from ledger")

    report = crash_test(flow, databases=[app.db], setup=setup)
    assert (report.differences, report.expected.result) == ([], [1, 1])
    assert len(passes) > 8
    assert passes[1:] == [["a"]] * (len(passes) - 1)


def test_a_transaction_can_be_mocked_or_called_with_a_session(app):
    write = app.db.transaction(
        lambda session: session.execute(ADD, {"note": "a"}).rowcount, name="w"
    )
    with VirtualEngine([flow := running(write)], mocks={write: lambda: "mocked"}) as engine:
        assert engine.start(flow).result() == "mocked"
    assert (app.commit(write), app.notes) == (1, ["a"])


def test_what_cannot_work_is_refused(app):
    async def awaiting(session): ...

    def plain(session): ...

    refusals = {
        "must be a `def`": lambda: app.db.transaction(awaiting),
        "must be an `async def`": lambda: Database(
            create_async_engine("sqlite+aiosqlite:///unused.db")
        ).transaction(plain),
        "must take a session": lambda: app.db.transaction(lambda: None, name="none"),
        "no executor or heartbeat": lambda: app.db.transaction(plain).options(heartbeat=1),
        "only the timeout in its": lambda: app.db.transaction(plain, queue="q").options(timeout=1),
        "use a file": lambda: Database(sa.create_engine("sqlite://")),
        "create_engine": lambda: Database("postgresql://localhost/app"),
        "prefix": lambda: Database(app.engine, prefix="a;b"),
        "must be a list": lambda: aion.Engine(":memory:", databases=app.db),
        "sql.Database, not Engine": lambda: aion.Engine(":memory:", databases=[app.engine]),
    }
    for words, call in refusals.items():
        with pytest.raises(aion.InvalidValue, match=words):
            call()
