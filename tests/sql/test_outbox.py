import concurrent.futures
import socket
import threading
import time

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy.orm import Session

import aion_actors as aion
from aion_actors.history import rows
from aion_actors.sql import Database
from aion_actors.stores.keyring import generate_key
from aion_actors.testing import VirtualEngine
from tests.sql.conftest import (
    ADD,
    POSTGRES,
    collect,
    every_driver,
    on,
    on_both,
    on_postgres,
    running,
)
from tests.support import PATIENCE_SECONDS, wait_for


@aion.workflow
async def echo(ctx, value: str):
    return value, dict(ctx.headers)


def ids_in(engine):
    return sorted(run.id for run in engine.list())


@every_driver
def test_a_start_and_its_signals_arrive_in_order(app, open_engine):
    id = app.commit(app.db.start, collect, 3, signal=("item", 0))
    app.commit(app.db.signal, id, "item", 1)
    engine = open_engine(collect)
    app.commit(app.db.signal, id, "item", 2)
    app.await_delivery()
    assert engine.get(id).result() == [0, 1, 2]


@on_both
def test_only_what_commits_is_started_though_the_first_use_rolls_back(app, open_engine):
    with Session(app.engine) as session:
        session.execute(ADD, {"note": "holds the write lock"})
        app.db.start(session, echo, "x", id="rolled back")
        session.rollback()
        session.execute(ADD, {"note": "a"})
        nested = session.begin_nested()
        app.db.start(session, echo, "x", id="savepoint")
        nested.rollback()
        app.db.start(session, echo, "x", id="session")
        session.commit()
    with app.engine.begin() as connection:
        app.db.start(connection, "echo", "x", id="connection")
    engine = open_engine(echo)
    app.await_delivery()
    assert ids_in(engine) == ["connection", "session"]


@on_postgres
def test_commits_out_of_order_are_not_missed(app, open_engine):
    engine = open_engine(echo)
    with Session(app.engine) as slow:
        app.db.start(slow, echo, "x", id="first")
        app.commit(app.db.start, echo, "x", id="second")
        app.await_delivery()
        assert ids_in(engine) == ["second"]
        slow.commit()
    app.await_delivery()
    assert ids_in(engine) == ["first", "second"]


@on_postgres
def test_many_may_make_the_tables_at_once(app):
    together = threading.Barrier(6)

    def first_use(number):
        with app.engine.begin() as connection:
            together.wait(PATIENCE_SECONDS)
            Database(app.engine).start(connection, echo, "x")

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(first_use, range(6)))
    assert len(app.sql("select id from aion_outbox")) == 6


@on_both
def test_the_metadata_describes_the_tables(app):
    app.commit(app.db.start, echo, "x")
    app.sql("drop table ledger")
    with app.plain.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), app.db.metadata) == []


@on_both
def test_a_refused_message_is_kept_and_blocks_no_other(app, open_engine, caplog):
    db, engine = app.db, open_engine(echo)
    engine.start(echo, "x", id="taken")
    with app.engine.begin() as connection:
        db.start(connection, echo, "other", id="taken")
        db.start(connection, collect, 1, id="unloaded")
        db.signal(connection, "unloaded", "item", "late")
        db.start(connection, "echo", 5, id="misfit")
        db.start(connection, echo, "x", id="unqueued", queue="nowhere")
        db.start(connection, echo, "x", id="good")
    app.await_delivery()
    assert ids_in(engine) == ["good", "taken"]
    refused = app.refused()
    assert [(each.workflow_id, each.what, each.reason.split(":")[0]) for each in refused] == [
        ("taken", "start echo", "IdConflict"),
        ("unloaded", "start collect", "InvalidValue"),
        ("unloaded", "signal item", "WorkflowNotFound"),
        ("misfit", "start echo", "InvalidValue"),
        ("unqueued", "start echo", "InvalidValue"),
    ]
    wait_for(lambda: caplog.text.count("was refused, and is kept") == 5)
    engine.load(collect)
    assert app.commit(db.discard, [refused[0].id]) == 1
    assert app.commit(db.resend) == 4
    app.await_delivery()
    assert engine.get("unloaded").result() == ["late"]
    assert [each.workflow_id for each in app.refused()] == ["misfit", "unqueued"]


def test_a_full_mailbox_delays_only_its_own_signals(app, open_engine):
    engine = open_engine(collect, echo, max_pending_signals=2)
    run = engine.start(collect, 3, id="full")
    run.pause()
    with app.engine.begin() as connection:
        for number in range(3):
            app.db.signal(connection, "full", "item", number)
        app.db.start(connection, echo, "x", id="other")
    wait_for(lambda: app.sql("select workflow_id from aion_outbox") == ["full"])
    assert (ids_in(engine), app.refused()) == (["full", "other"], [])
    run.resume()
    assert run.result() == [0, 1, 2]


def test_a_bad_call_is_refused_to_its_caller(app, tmp_path):
    elsewhere = sa.create_engine(f"sqlite:///{tmp_path}/other.db", poolclass=sa.NullPool)
    with Session(app.engine) as session, Session(elsewhere) as stranger:
        refusals = {
            "argument 'value'": lambda: app.db.start(session, echo, 5),
            "no option 'value'": lambda: app.db.start(session, echo, value="x"),
            "reuse needs an id": lambda: app.db.start(session, echo, "x", reuse="ended"),
            "workflow id": lambda: app.db.signal(session, "", "item"),
            "Session or Connection": lambda: app.db.start(app.engine, echo, "x"),
            "another database": lambda: app.db.start(stranger, echo, "x"),
            "must be a list": lambda: app.db.discard(session, 5),
        }
        for words, call in refusals.items():
            with pytest.raises(aion.InvalidValue, match=words):
                call()


def test_a_virtual_engine_delivers_as_it_settles_with_all_of_starts_options(app):
    class Tenant(aion.Interceptor):
        def headers(self):
            return {"tenant": "t1"}

    with VirtualEngine([echo, collect], databases=[app.db], interceptors=[Tenant()]) as engine:
        app.commit(app.db.signal, "early", "item", "held", hold="1h")
        app.commit(app.db.start, collect, 1, id="early", delay="1m", attributes={"k": 1})
        for value in "ab":
            app.commit(app.db.start, echo, value, id="last", debounce="5m", headers={"r": "1"})
        engine.advance("59s")
        assert engine.count(status="queued") == 2
        engine.advance("2s")
        assert engine.count(status="completed", attributes={"k": 1}) == 1
        assert engine.get("early").result() == ["held"]
        assert engine.get("last").result() == ("b", {"tenant": "t1", "r": "1"})


def test_receipts_are_swept_and_a_relay_that_wakes_late_repeats_nothing(app, open_engine):
    """The second relay has read the row, and is then frozen until its receipt has gone."""
    has_read, thaw = threading.Event(), threading.Event()
    app.commit(app.db.start, echo, "x", id="a")
    app.connect({"sweep_after": 0.01})
    frozen, live = app.db, Database(app.plain, sweep_after=0.01)

    @sa.event.listens_for(app.engine, "after_cursor_execute")
    def freeze(connection, cursor, statement, *rest):
        if "aion_outbox.what" in statement and not has_read.is_set():
            has_read.set()
            thaw.wait(PATIENCE_SECONDS)

    @sa.event.listens_for(app.plain, "before_cursor_execute")
    def go_second(*arguments):
        if threading.current_thread().name == "aion-outbox":
            has_read.wait(PATIENCE_SECONDS)

    app.sql("pragma journal_mode=wal")
    engine = open_engine(echo, databases=[frozen, live])
    app.await_delivery()
    engine.get("a").result()
    engine.get("a").delete()
    wait_for(lambda: not list(rows.each_with_prefix(engine._gateway.store, rows.RECEIPTS)))
    thaw.set()
    engine.close()
    assert ids_in(open_engine(echo)) == []


@on_postgres
def test_nodes_deliver_each_message_once(app, postgres_url):
    def node():
        return aion.Engine(postgres_url, [collect], databases=[app.db])

    ids = [f"run-{number}" for number in range(20)]
    with node() as first, node() as second:
        wait_for(lambda: second.is_owner)
        for number in range(3):
            with app.engine.begin() as connection:
                for id in ids:
                    app.db.start(connection, collect, 3, id=id)
                    app.db.signal(connection, id, "item", number)
            if number == 1:
                first.close()
        app.await_delivery()
        assert [second.get(id).result() for id in ids] == [[0, 1, 2]] * len(ids)
    assert app.refused() == []


@on_both
def test_a_second_store_on_one_outbox_repeats_nothing_and_is_reported(app, tmp_path):
    """The first store has started the run, and cannot delete the row."""
    first = app.db
    app.commit(first.start, echo, "x", id="a")

    @sa.event.listens_for(app.engine, "before_cursor_execute")
    def fail(connection, cursor, statement, *rest):
        if statement.startswith("DELETE FROM aion_outbox"):
            raise ConnectionResetError

    with aion.Engine(tmp_path / "one", [echo], databases=[first]) as one:
        wait_for(one.count)
    with aion.Engine(tmp_path / "two", [echo], databases=[app.connect()]) as two:
        app.await_delivery()
        assert ids_in(two) == []
        assert "another store has taken it" in app.refused()[0].reason
        app.commit(app.db.resend)
        app.await_delivery()
        assert ids_in(two) == ["a"]


@on_postgres
def test_a_tenants_session_cannot_put_a_message_out_of_the_engines_sight(app, open_engine):
    app.sql("create schema tenant")
    tenant = app.engine.execution_options(schema_translate_map={None: "tenant"})
    with Session(tenant) as session, session.begin():
        with pytest.raises(aion.InvalidValue, match="schema_translate_map"):
            app.db.start(session, echo, "x")
        app.connect({"schema": "public"}).start(session, echo, "x", id="a")
    engine = open_engine(echo)
    app.await_delivery()
    assert ids_in(engine) == ["a"]


@on(*POSTGRES[:2])
def test_the_application_may_connect_while_the_relay_is_the_first_to(app, open_engine, monkeypatch):
    dialect, began, connected = app.engine.dialect, threading.Event(), threading.Event()
    initialize = dialect.initialize

    def be_slow(connection):
        began.set()
        connected.wait(PATIENCE_SECONDS)
        time.sleep(0.1)  # Time for the application to run ahead, if it can.
        initialize(connection)

    def columns(session):
        if app.is_async:
            return session.run_sync(
                lambda each: sa.inspect(each.connection()).get_columns("ledger")
            )
        return sa.inspect(session.connection()).get_columns("ledger")

    monkeypatch.setattr(dialect, "initialize", be_slow)
    open_engine(echo)
    began.wait(PATIENCE_SECONDS)
    sa.event.listen(app.engine.pool, "connect", lambda *_: connected.set(), insert=True)
    assert [each["name"] for each in app.commit(columns)] == ["note"]


def test_a_standby_delivers_once_it_has_taken_over(app, open_engine, location):
    owner = open_engine(echo, databases=[])
    with aion.Engine(location, [echo], databases=[app.db]) as standby:
        app.commit(app.db.start, echo, "x", id="a")
        owner.close()
        app.await_delivery()
        assert standby.get("a").result() == ("x", {})


def test_a_database_that_is_down_stops_no_engine_and_shows_no_password(open_engine, caplog):
    pytest.importorskip("psycopg")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"me:hunter2@127.0.0.1:{unheard.getsockname()[1]}/app?password=hunter2"
        db = Database(sa.create_engine(f"postgresql+psycopg://{address}"))
        engine = open_engine(echo, databases=[db])
        wait_for(lambda: "is held up" in caplog.text)
        assert engine.start(echo, "x").result() == ("x", {})
        engine.close()
    assert "hunter2" not in caplog.text + repr(db)


def test_with_keys_the_tables_hold_no_user_data(app, open_engine, tmp_path):
    db = app.connect({"encryption_keys": [generate_key()]})
    flow = running(db.transaction(lambda session: "MARKER", name="write"))
    app.commit(db.start, echo, "MARKER", id="a", headers={"h": "MARKER"})
    app.commit(db.start, "collect", "MARKER")
    engine = open_engine(echo, collect, flow)
    assert engine.start(flow).result() == "MARKER"
    app.await_delivery()
    assert engine.get("a").result() == ("MARKER", {"h": "MARKER"})
    assert "MARKER" in app.refused()[0].reason
    assert b"MARKER" not in (tmp_path / "app.db").read_bytes()


def test_a_message_waits_for_an_engine_that_has_its_key(app, open_engine, caplog):
    sealing = Database(app.engine, encryption_keys=[generate_key()])
    app.commit(sealing.start, echo, "x", id="a")
    open_engine(echo)
    wait_for(lambda: "needs the key" in caplog.text)
    engine = open_engine(echo, databases=[sealing])
    app.await_delivery()
    assert ids_in(engine) == ["a"]
