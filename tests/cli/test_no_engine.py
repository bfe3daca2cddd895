"""The command on a store that no engine is running."""

import json
import signal
import subprocess

import pytest

import aion_actors as aion
from tests.cli import counter, support
from tests.cli.support import error_of, json_of, on_terminal, output_of, started, unstyled

MANY = 2100


@pytest.fixture
def project(tmp_path):
    (tmp_path / "aion.toml").write_text('store = "test.aion"\nmodules = ["noisy"]\n')
    (tmp_path / "noisy.py").write_text("from tests.cli.counter import *\nprint('imported')\n")
    return {"cwd": tmp_path, "env": {"PYTHONPATH": str(support.ROOT)}}


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """A project whose code is broken, and whose runs are more than two pages and a pipe hold."""
    folder = tmp_path_factory.mktemp("crowded")
    (folder / "aion.toml").write_text('store = "test.aion"\nmodules = ["missing"]\n')
    with aion.Client(folder / "test.aion") as client:
        client.start(counter.waiter, id="first")
        client.start_many(counter.echo, range(MANY))
    return folder


def test_a_start_and_a_signal_wait_for_the_next_engine(project, open_engine):
    begun = support.aion("start", "Basket", '{"name": "tea"}', "--id", "b", "--json", **project)
    sent = support.aion("signal", "b", "close", "-", stdin="-5", **project)

    assert json.loads(begun.stdout)["id"] == "b"
    assert "queued" in begun.stderr
    assert (sent.returncode, sent.stdout, "queued" in sent.stderr) == (0, "", True)
    assert open_engine(*counter.WORKFLOWS).get("b").result()["note"] == -5


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        (["ecoh"], "did you mean 'echo'?"),
        (["tests.cli.counter:Basket", "5"], "argument 'first' should be Item"),
    ],
)
def test_a_refused_start_records_nothing(project, store_path, args, problem):
    done = support.aion("start", *args, **project)

    assert (done.returncode, done.stdout) == (1, "")
    assert problem in done.stderr
    assert not store_path.exists()


@pytest.mark.parametrize("args", [["list"], ["signal", "a", "go"]])
def test_only_start_creates_a_store(tmp_path, args):
    assert "typo.aion" in error_of(*args, "--store", "typo.aion", cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_with_no_config_it_says_how_to_name_a_store(tmp_path):
    assert "--store" in error_of("list", cwd=tmp_path)


def test_the_store_option_beats_the_variable_which_beats_the_config(crowded, project):
    store, elsewhere = crowded / "test.aion", project["cwd"]

    by_variable = json_of("list", "--count", cwd=elsewhere, env={"AION_STORE": str(store)})
    by_option = json_of("--store", store, "list", "--count", cwd=elsewhere, env={"AION_STORE": "x"})

    assert by_variable == by_option == MANY + 1


@pytest.mark.parametrize(("option", "printed"), [("--limit=5", ""), ("--count", "0\n")])
def test_a_mistyped_type_gets_a_hint(crowded, option, printed):
    done = support.aion("list", "--type", "ecko", option, cwd=crowded)
    assert (done.returncode, done.stdout) == (0, printed)
    assert done.stderr == "aion: the store has no run of 'ecko'; did you mean 'echo'?\n"
    assert not support.aion("list", "--type", "echo", "--status=failed", option, cwd=crowded).stderr


def test_a_listing_runs_through_pages_without_importing_the_code(crowded, tmp_path):
    found = json_of("list", "--config", crowded / "aion.toml", "--limit", MANY, cwd=tmp_path)

    assert len({run["id"] for run in found}) == MANY
    assert {run["workflow_type"] for run in found} == {"echo"}


def test_a_terminal_gets_the_newest_runs_and_is_told_of_the_rest(crowded):
    heading, *rows, hint = unstyled(on_terminal("list", cwd=crowded)).splitlines()

    assert len(rows) == 50
    assert {row.index("running") for row in rows} == {heading.index("STATUS")}
    assert "--limit" in hint


def test_a_closed_pipe_is_quiet(crowded):
    with started("list", cwd=crowded) as process:
        assert process.stdout.readline().split("\t")[1:4] == ["echo", "1", "running"]
        process.stdout.close()

        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_describe_and_a_timeout_both_say_that_no_engine_is_running(crowded):
    assert "aion serve" in output_of("describe", "first", cwd=crowded)
    assert "no engine" in error_of("result", "first", "--timeout", "10ms", code=5, cwd=crowded)


@pytest.mark.parametrize(
    ("word", "is_shown"),
    [
        ("user:ann@example.com", True),
        ("order:12/item@3", True),
        ("ann:hunter2@127.0.0.1", False),
        ("postgresql//ann:hunter2@db.invalid", False),
    ],
)
def test_an_unknown_id_is_repeated_unless_it_is_plainly_a_login(crowded, word, is_shown):
    error = support.aion("describe", word, cwd=crowded).stderr
    assert f"the id '{word if is_shown else '<a connection string>'}'" in error


def test_a_wait_for_an_engine_is_announced_and_can_be_interrupted(crowded):
    with started("result", "first", cwd=crowded) as process:
        assert "waiting" in process.stderr.readline()
        process.send_signal(signal.SIGINT)

        assert (process.stderr.read(), process.wait()) == ("", 130)


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        (["start", "echo", "--wiat"], "--wait"),
        (["start", "echo", "--id"], "requires an argument"),
        (["schedule", "lst\x1b[31m"], "No such command"),
    ],
)
def test_a_usage_error_is_one_line(tmp_path, args, problem):
    line = error_of(*args, code=2, cwd=tmp_path)

    assert problem in line
    assert line.isprintable()


def test_reading_imports_neither_rich_nor_the_web_app(crowded):
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    with started("list", "--count", cwd=crowded, env=env, stdout=subprocess.DEVNULL) as process:
        imported = {line.rpartition("|")[2].strip() for line in process.stderr}

    assert "typer" in imported
    assert not imported & {"rich", "fastapi", "uvicorn"}


def test_a_pipe_gets_utf_8_under_an_ascii_locale(store_path, tmp_path):
    with aion.Client(store_path) as client:
        client.start(counter.echo, id="thé ☕")
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    words, options = ("list", "--store", store_path), {"cwd": tmp_path, "env": env}

    assert output_of(*words, **options).startswith("thé ☕\t")
    assert json_of(*words, **options)[0]["id"] == "thé ☕"


@pytest.mark.parametrize("workflow", ["echo", "noisy:echo"])
def test_a_start_names_the_line_at_which_a_module_fails(project, workflow):
    (project["cwd"] / "noisy.py").write_text("\n1 / 0\n")

    assert "noisy.py:2" in error_of("start", workflow, **project)
