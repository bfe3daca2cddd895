import json
import os

import pytest

from aion_actors import Client, Engine, workflow
from tests.cli.support import aion, error_of, json_of, on_terminal, output_of, started


@workflow
async def greet(ctx, greeting: str) -> str:
    return f"{greeting}, {await ctx.receive('name')}"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """With an engine running on it."""
    path = tmp_path_factory.mktemp("transfer") / "s.aion"
    with Engine(path, [greet]) as engine:
        engine.start(greet, "héllo", id="a")
        engine.start(greet, "x" * 200_000, id="b")
        yield path


def assert_carries_on(path):
    with Engine(path, [greet]) as engine:
        engine.get("a").signal("name", "Ada")
        assert engine.get("a").result() == "héllo, Ada"


def test_a_backup_is_verified_and_carries_on(store, tmp_path):
    assert json_of("backup", "copy", "--store", store, cwd=tmp_path) == {"folder": "copy"}
    assert output_of("verify", "copy", cwd=tmp_path) == "copy is sound.\n"
    assert_carries_on(tmp_path / "copy")
    os.truncate(tmp_path / "copy/data.mdb", 20_000)
    assert "copy" in error_of("verify", "--store", "copy", cwd=tmp_path)


def test_an_export_goes_through_a_pipe_in_any_locale(store, tmp_path):
    options = {"cwd": tmp_path, "env": {"PYTHONIOENCODING": "ascii"}}
    text = output_of("export", "-", "--json", "--store", store, **options)
    assert json.loads(text.splitlines()[-1])["kind"] == "end"
    assert json_of("import", "-", "--store", "new", stdin=text, **options) == {"imported": 2}
    assert_carries_on(tmp_path / "new")


def test_chosen_ids_go_through_a_file_with_bars_on_a_terminal(store, tmp_path):
    screen = on_terminal("export", "out", "a", "--store", store, cwd=tmp_path)
    assert "Exporting" in screen
    assert "Exported 1 workflow id to out." in screen
    assert "Importing" in on_terminal("import", "out", "--store", "new", cwd=tmp_path)
    with Client(tmp_path / "new") as client:
        assert [run.id for run in client.list()] == ["a"]


def test_an_export_into_a_closed_pipe_ends_quietly(store, tmp_path):
    with started("export", "-", "--store", store, cwd=tmp_path) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_an_export_cannot_replace_a_file_of_the_store(store):
    assert "own folder" in error_of("export", "data.mdb", "--store", ".", cwd=store)


def test_a_bad_line_is_named(tmp_path):
    done = aion("import", "-", "--store", "new", stdin="{}\n", cwd=tmp_path)
    assert done.stderr.startswith("aion: standard input, line 1: not an export")
    assert not list(tmp_path.iterdir())


def test_an_export_that_is_cut_short_makes_no_store(store, tmp_path):
    *lines, _ = output_of("export", "-", "--store", store, cwd=tmp_path).splitlines(keepends=True)
    (tmp_path / "cut").write_text("".join(lines), encoding="utf-8")

    assert "cut short" in error_of("import", "cut", "--store", "new", cwd=tmp_path)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("words", [["backup", "x"], ["export", "x"], ["import", "x"], ["verify"]])
def test_a_mistyped_path_makes_no_store(tmp_path, words):
    error_of(*words, "--store", "missing", cwd=tmp_path)
    assert not list(tmp_path.iterdir())
