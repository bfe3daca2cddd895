import json
import signal
import socket

import httpx
import pytest
import typer

from aion_actors import Client
from aion_actors.cli.project.http import address
from tests.cli.project.support import (
    FLOWS,
    line_of,
    read_until,
    serving,
    wait_until_held,
    write_project,
)
from tests.cli.support import aion, error_of, started

LIFESPAN = '[engine]\nlifespan = "flows:life"'
TOKEN = "a-token-of-some-length"


def get(url, **headers):
    return httpx.get(url, headers=headers, trust_env=False)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_a_running_activity_finish_and_exits_with_zero(tmp_path, number):
    write_project(tmp_path)
    with started("serve", cwd=tmp_path) as server, Client(tmp_path / "s.aion") as client:
        assert server.stdout.readline() == f"Ready: owner of {tmp_path / 's.aion'}\n"
        run = client.start("slow")
        wait_until_held(tmp_path, "second")
        server.send_signal(number)
        read_until(server.stderr, "Stopping")
        (tmp_path / "second.go").touch()
        assert server.wait() == 0
        assert run.result(0) == server.pid


def test_a_second_signal_stops_at_once(tmp_path):
    write_project(tmp_path, config='[engine]\nshutdown_grace = "1h"')
    with serving(cwd=tmp_path) as (server, _), Client(tmp_path / "s.aion") as client:
        client.start("slow")
        wait_until_held(tmp_path, "second")
        server.terminate()
        read_until(server.stderr, "Stopping")
        server.terminate()
        assert server.wait() == 143


@pytest.mark.parametrize(
    ("code", "config"),
    [
        ("hold('start')", ""),
        ("with contextlib.suppress(BaseException): hold('start')", ""),
        (
            "@contextlib.asynccontextmanager\n"
            "async def life(): mark('start.began'); await asyncio.Event().wait(); yield",
            LIFESPAN,
        ),
    ],
    ids=["import", "import that swallows it", "lifespan"],
)
def test_a_signal_during_start_up_exits_with_zero(tmp_path, code, config):
    write_project(tmp_path, FLOWS + code, config)
    with started("serve", cwd=tmp_path) as server:
        wait_until_held(tmp_path, "start")
        server.terminate()
        assert (*server.communicate(), server.returncode) == ("", "", 0)


def test_a_standby_takes_over_from_a_killed_owner_and_logs_json(tmp_path):
    write_project(tmp_path)
    with serving(cwd=tmp_path) as (owner, first), serving(cwd=tmp_path) as (standby, second):
        assert (first["role"], second["role"]) == ("owner", "standby")
        assert (second["os_pid"], second["url"]) == (standby.pid, None)
        owner.kill()
        with Client(first["store"]) as client:
            client.start("echo", "\x1b[2J\nx", id="a").result()
        standby.terminate()
        printed, logged = standby.communicate()
    records = [json.loads(line) for line in logged.splitlines() if line != "noise"]
    (echoed,) = (each for each in records if each.get("workflow_id") == "a")
    assert (echoed["level"], echoed["message"]) == ("info", "echoing \x1b[2J\nx")
    assert printed == ""


def test_a_log_line_cannot_be_forged_or_act_on_the_terminal(tmp_path):
    write_project(tmp_path)
    value = '"\\u001b[2J\\nERROR"'
    done = aion("run", "flows:echo", value, "--id", "a", "--log-level", "INFO", cwd=tmp_path)
    assert "INFO aion_actors.workflow [a]: echoing \\x1b[2J\n  ERROR\n" in done.stderr
    assert done.stdout == "\\x1b[2J\nERROR\n"


def test_it_fails_if_the_engine_dies_under_it(tmp_path):
    code = """
        @aion.activity
        def stop_the_scheduler():
            aion.current_activity().client._verbs._gateway.endpoint.scheduler.actor.stop()

        @aion.workflow
        async def fatal(ctx):
            await ctx.run(stop_the_scheduler)
    """
    write_project(tmp_path, code)
    with serving(cwd=tmp_path) as (server, ready), Client(ready["store"]) as client:
        client.start("fatal")
        assert server.wait() == 1
        assert "stopped by itself" in server.stderr.read().splitlines()[-1]


def test_a_lifespan_that_raises_is_one_line_with_its_place(tmp_path):
    code = "@contextlib.asynccontextmanager\nasync def life(): raise KeyError('db'); yield"
    file = write_project(tmp_path, FLOWS + code, LIFESPAN)
    assert f"KeyError: 'db' (at {line_of(file, 'KeyError')}" in error_of("serve", cwd=tmp_path)


def test_http_needs_its_token_and_never_logs_it(tmp_path):
    write_project(tmp_path)
    (tmp_path / "token").write_text(f"\ufeff{TOKEN}\r\n")
    words = ["--http", "--port", 0, "--token-file", "token", "--allow-host", "ops.example"]
    with serving(*words, "--log-level", "debug", cwd=tmp_path) as (server, ready):
        url, bearer = f"{ready['url']}/api/runs", f"Bearer {TOKEN}"
        assert get(url).status_code == 401
        assert get(url, authorization=bearer, host="ops.example").json()["runs"] == []
        server.terminate()
        assert TOKEN not in "".join(server.communicate())
        assert server.returncode == 0


@pytest.mark.parametrize("has_config", [False, True])
def test_http_alone_serves_a_client_and_imports_nothing(tmp_path, has_config):
    if has_config:
        write_project(tmp_path, "1 / 0")
    with Client(tmp_path / "s.aion") as client:
        client.start("greet", "hi", id="a")
    words = ["--no-engine"] if has_config else ["--store", "s.aion"]
    with serving("--http", "0", *words, cwd=tmp_path) as (_, ready):
        assert ready["role"] == "client"
        assert get(f"{ready['url']}/api/runs/a").json()["engine_running"] is False


@pytest.mark.parametrize(
    ("words", "env", "code", "problem"),
    [
        (["--host", "0.0.0.0", "--port", "0"], {}, 1, "needs a token"),
        (["--http"], {"AION_TOKEN": ""}, 1, "AION_TOKEN is empty"),
        (["--no-engine"], {}, 2, "need --http"),
    ],
)
def test_a_refusal_comes_before_the_engine_starts(tmp_path, words, env, code, problem):
    write_project(tmp_path)
    assert problem in error_of("serve", *words, env=env, code=code, cwd=tmp_path)
    assert not (tmp_path / "s.aion").exists()


def test_a_taken_port_is_refused_before_the_engine_starts(tmp_path):
    write_project(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = error_of("serve", "--http", taken.getsockname()[1], cwd=tmp_path)
    assert "already in use" in line
    assert not (tmp_path / "s.aion").exists()


def test_a_missing_extra_is_named(tmp_path):
    write_project(tmp_path)
    (tmp_path / "uvicorn.py").write_text("raise ModuleNotFoundError(name='uvicorn')")
    assert "aion-actors[web]" in error_of("serve", "--http", "0", cwd=tmp_path)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("", None, None), ("127.0.0.1", 8642)),
        (("80", None, None), ("127.0.0.1", 80)),
        ((":80", "::1", None), ("::1", 80)),
        (("localhost:0", None, None), ("localhost", 0)),
        (("[::1]:80", None, None), ("::1", 80)),
        ((None, "[::]", 1), ("::", 1)),
    ],
)
def test_an_address_is_read(given, expected):
    assert address(*given) == expected


@pytest.mark.parametrize(
    "given",
    [
        *((each, None, None) for each in ("::1", "localhost", "65536", "http://a:1", "a:b")),
        ("80", None, 81),
        ("a:80", "b", None),
    ],
)
def test_an_unclear_address_is_refused(given):
    with pytest.raises(typer.BadParameter):
        address(*given)
