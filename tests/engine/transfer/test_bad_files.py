import contextlib
import io
import json
import re

import pytest
from hypothesis import given, settings, strategies as st

import aion_actors as aion
from aion_actors.stores.memory import MemoryStore
from aion_actors.transfer.importing import import_histories
from tests.engine.transfer.world import IDS
from tests.model.strategies import altered, any_json, quick


@pytest.fixture(scope="module")
def lines(original):
    return tuple(original.with_suffix(".jsonl").read_text(encoding="utf-8").splitlines())


def as_file(lines):
    return io.StringIO("".join(f"{line}\n" for line in lines))


def assert_refused(store, source, message):
    with pytest.raises(aion.InvalidValue, match=re.escape(message)):
        import_histories(store, source)
    assert store.commits == []


@pytest.mark.parametrize(
    "resave",
    [
        lambda lines: "\ufeff" + "\n".join(lines),
        lambda lines: "\r\n".join(lines) + "\r\n",
        lambda lines: "\n" + "\n \t\n".join(lines) + "\n\n",
        lambda lines: "\n".join(json.dumps(json.loads(line)) for line in lines),
    ],
    ids=["byte-order mark", "CRLF", "blank lines", "spaces and escapes"],
)
def test_a_file_saved_by_another_program_reads_like_a_clean_one(lines, tmp_path, resave):
    (tmp_path / "resaved").write_bytes(resave(lines).encode())
    again = io.StringIO()
    with aion.Client(tmp_path / "new.aion") as client:
        assert client.import_histories(tmp_path / "resaved") == len(IDS)
        client.export_histories(again)
    assert tuple(again.getvalue().splitlines()) == lines


@pytest.mark.parametrize(
    ("in_line", "old", "new", "message"),
    [
        ('"format"', '"version":2', '"version":3', "the file has format version 3"),
        ('"format"', "aion-actors", "other", "not an export"),
        ('"event"', "{", "", "not JSON"),
        ('"event"', '"seq":1', '"seq":1,"seq":2', "not usable JSON: the key 'seq' is repeated"),
        ('"TimerStarted"', "TimerStarted", "Nap", "no event is named 'Nap'"),
        ('"ActivityStarted"', '"seq":', '"seq":1', "event 3 should come next, not event 13"),
        ('"WorkflowCompleted"', "$decimal", "$money", "WorkflowCompleted.result is refused: value"),
        ('"kind":"timer"', '"ordinal":', '"ordinal":-1e0,"_":', "timer.ordinal must be a whole"),
        ('"kind":"timer"', '"due_at":"2', '"due_at":"1', "this timer has a number or a name"),
        ('"kind":"timer"', '"timer"', '"alarm"', "no line is of the kind 'alarm'"),
        ('"kind":"joiner"', '"workflow_id":"', '"workflow_id":"x', "its workflow_id must be"),
        ('"kind":"attributes"', '["a",', "[1,", "attribute 'tags': a list holds only text"),
        ('"cron":"30', '"cron":"30', '"cron":"99', "cron"),
        ('"status":"completed"', "completed", "running", "the history of 'done' gives its status"),
        ('"kind":"history"', '"mark":', '"mark":9', "the mark of"),
        ('"kind":"history"', '"busy":false,', "", "history lacks the key 'busy'"),
        ('"kind":"history"', '"workflow_id":"', '"workflow_id":"\\n', "the workflow id"),
    ],
)
def test_a_bad_line_is_refused_with_its_number_and_cause(lines, store, in_line, old, new, message):
    index = next(index for index, line in enumerate(lines) if in_line in line and old in line)
    changed = [*lines[:index], lines[index].replace(old, new, 1), *lines[index + 1 :]]
    assert_refused(store, as_file(changed), f"line {index + 1}: {message}")


def test_a_file_cut_anywhere_is_refused(lines, store):
    text = "\n".join(lines)
    for length in (*range(1, len(text), len(text) // 20), len(text) - len(lines[-1])):
        assert_refused(store, io.StringIO(text[:length]), "cut short")


def test_a_lost_line_is_noticed(lines, store):
    kept = [line for line in lines if '"signal_key"' not in line]
    assert_refused(store, as_file(kept), "some have been lost or added")


def test_two_exports_in_one_file_are_refused(lines, store):
    assert_refused(store, as_file(lines * 2), f"line {len(lines) + 1}: there is more after the end")


def test_an_id_that_is_there_twice_is_refused(lines, store):
    second = [index for index, line in enumerate(lines) if '"kind":"history"' in line][1]
    assert_refused(store, as_file(lines[:second] + lines[1:]), "of an earlier history")


def test_what_is_no_text_file_is_refused(lines, store, tmp_path):
    (tmp_path / "latin").write_bytes(lines[0].encode() + b'\n{"caf\xe9": 1}\n')
    assert_refused(store, tmp_path / "latin", "latin, line 2: not UTF-8")
    assert_refused(store, tmp_path / "missing", "No such file")
    assert_refused(store, io.BytesIO(b"{}"), "text mode")
    assert_refused(store, io.StringIO(), "is empty")
    assert_refused(store, None, "a path or a text file")


def test_a_line_without_end_is_refused_at_the_limit(store):
    class Endless:
        characters_read = 0

        def readline(self, size):
            self.characters_read += size
            return piece[:size]

    piece, source = "[" * 2**20, Endless()
    assert_refused(store, source, "line 1: longer than")
    assert source.characters_read < 100 * 2**20


@pytest.mark.parametrize(("depth", "message"), [(150, "max_value_depth"), (10**6, "nested deeper")])
def test_deep_nesting_is_refused(lines, store, depth, message):
    deep = '"details":' + "[" * depth + "]" * depth
    changed = [line.replace('"details":{"sent":5}', deep) for line in lines]
    assert_refused(store, as_file(changed), message)


@settings(quick, max_examples=100)
@given(st.data())
def test_any_change_to_a_line_is_imported_or_raises_invalid_value(lines, data):
    index = data.draw(st.integers(0, len(lines) - 1))
    form = data.draw(altered(json.loads(lines[index]), any_json({"$int", "history", "end", ""})))
    changed = [*lines[:index], json.dumps(form), *lines[index + 1 :]]
    with contextlib.suppress(aion.InvalidValue):
        import_histories(MemoryStore(), as_file(changed))
