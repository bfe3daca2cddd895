"""``aion stream``, and the streams in ``aion describe``."""

import json

import pytest

import aion_actors as aion
from aion_actors.cli.runs.streams import _notice
from aion_actors.operations.forms import ResetRecord
from tests.cli import support
from tests.cli.support import error_of, interrupt, json_of, output_of, started
from tests.support import PATIENCE_SECONDS
from tests.writers import WRITERS, counting, many_streams, second_thoughts, writer


@pytest.fixture
def engine(tmp_path):
    (tmp_path / "aion.toml").write_text('store = "test.aion"\n')
    with aion.Engine(tmp_path / "test.aion", WRITERS, shutdown_grace=0) as engine:
        yield engine


def write(run, *values):
    last = run.describe().streams.get("out", 0) + len(values)
    run.signal("write", ["out", *values])
    next(run.stream("out", last - 1, timeout=PATIENCE_SECONDS))


def test_strings_run_on_other_values_have_a_line_and_controls_are_spelt_out(engine, tmp_path):
    run = engine.start(writer, id="a")
    prose = "\t1\xa0km 👩\u200d🚀\n"
    write(
        run, "He", "llo", "", {"n": "\x9b"}, prose, "", 7, "\x1b", "[2J\r\u202e", aion.Secret("x")
    )
    run.terminate()
    assert output_of("stream", "a", "out", cwd=tmp_path) == (
        f'Hello\n{{"n":"\\u009b"}}\n{prose}7\n\\x1b[2J\\r\\u202e**********\n'
    )
    cut = output_of("stream", "a", "out", "--after", 4, "--max-value-bytes", 10, cwd=tmp_path)
    assert cut.startswith('{"$omitted":')


def test_a_reset_is_told_where_it_came(engine, tmp_path):
    engine.start(second_thoughts, id="a").result(PATIENCE_SECONDS)
    assert output_of("stream", "a", "out", cwd=tmp_path) == (
        "Well: maybe\n[taken back, because the writer runs again: items 2 to 3]\nyes\n"
    )
    lines = output_of("stream", "a", "out", "--json", "--after", 3, cwd=tmp_path).splitlines()
    assert list(map(json.loads, lines)) == [
        {"offset": 4, "discard": [2, 3]},
        {"offset": 5, "value": "yes"},
    ]
    assert _notice(ResetRecord(9, (4,))).text.endswith(": item 4]")
    assert _notice(ResetRecord(9, (1, 3))).text.endswith(": 2 of items 1 to 3]")


def test_all_streams_are_listed_and_the_first_are_described(engine, tmp_path):
    engine.start(many_streams, 101, id="a").result(PATIENCE_SECONDS)
    names = [f"s{number:03}" for number in range(101)]
    assert output_of("stream", "a", cwd=tmp_path).splitlines() == [f"{each}\t2" for each in names]
    assert json_of("stream", "a", cwd=tmp_path) == dict.fromkeys(names, 2)
    assert output_of("describe", "a", cwd=tmp_path).splitlines()[-2:] == [
        "stream       s099 up to offset 2",
        "stream       more, which `aion stream` lists",
    ]


def test_silence_and_mistakes_are_explained(engine, tmp_path):
    write(run := engine.start(writer, id="a"), "so far")
    run.pause()
    done = support.aion("stream", "a", "out", "--after", 1, "--timeout", 0, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (5, "")
    assert "a is paused" in done.stderr and "within" in done.stderr
    run.terminate()
    assert "written nothing to uot;" in error_of("stream", "a", "uot", cwd=tmp_path, code=0)
    assert "'b'" in error_of("stream", "b", "out", cwd=tmp_path)
    assert "stream name" in error_of("stream", "a", "", cwd=tmp_path)
    assert "NAME" in error_of("stream", "a", "--after", 1, cwd=tmp_path, code=2)


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "code"), [("run", 0), ("interrupt", 130)])
def test_it_prints_each_token_at_once_and_ends_quietly(engine, tmp_path, ending, code):
    write(run := engine.start(writer, id="a"), "one")
    with started("stream", "a", "out", cwd=tmp_path) as process:
        assert process.stdout.read(3) == "one"
        write(run, " two")
        assert process.stdout.read(4) == " two"
        run.terminate() if ending == "run" else interrupt(process)
        assert (process.stdout.read(), process.stderr.read(), process.wait()) == ("\n", "", code)


@pytest.mark.slow
def test_a_closed_pipe_ends_it_quietly(engine, tmp_path):
    engine.start(counting, 100, 20_000, id="a").result(PATIENCE_SECONDS)
    with started("stream", "a", "out", cwd=tmp_path) as process:
        assert process.stdout.readline().strip() == "1"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)
