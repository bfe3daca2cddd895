"""An operator hears of a refused message, and deals with it."""

import httpx
import pytest

import aion_actors as aion
from aion_actors.web import HttpServer
from tests.cli.support import error_of, json_of, output_of
from tests.support import wait_for

PROJECT = """
from sqlalchemy.ext.asyncio import create_async_engine
import aion_actors as aion
from aion_actors.sql import Database

db = Database(create_async_engine({url!r}))

@aion.workflow
async def ledger_flow(ctx):
    return await ctx.receive("go")
"""
CONFIG = """
store = "test.aion"
modules = ["ledger_project"]
[engine]
databases = ["ledger_project:db"]
"""


@pytest.mark.slow
def test_refusals_are_counted_and_the_command_resends_or_discards(app, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    url = str(app.url.set(drivername="sqlite+aiosqlite"))
    (tmp_path / "ledger_project.py").write_text(PROJECT.format(url=url))
    (tmp_path / "aion.toml").write_text(CONFIG)
    for id in ("early", "stray"):
        app.commit(app.db.signal, id, "go", 7)
    with (
        aion.Engine.from_config(tmp_path / "aion.toml") as engine,
        HttpServer(engine, port=0) as http,
    ):
        with httpx.Client(base_url=http.url, trust_env=False) as client:
            wait_for(lambda: client.get("/health").json()["refused_messages"] == 2)
            assert "\naion_refused_messages 2.0\n" in client.get("/metrics").text
        early, stray = json_of("outbox", cwd=tmp_path)
        assert early["reason"] == "WorkflowNotFound: no workflow has the id 'early'"
        run = engine.start("ledger_flow", id="early")
        assert output_of("outbox", "resend", early["id"], cwd=tmp_path) == "resent 1\n"
        assert run.result() == 7
    assert "no refused message" in error_of("outbox", "discard", early["id"], cwd=tmp_path)
    assert output_of("outbox", "list", cwd=tmp_path).startswith(f"{stray['id']}\t")
    assert json_of("outbox", "discard", "--all", cwd=tmp_path) == {"discarded": 1}
    assert app.refused() == []
