import codecs

import pytest

import aion_actors as aion
from aion_actors.cli.arguments import Reader


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("order-1", "order-1"),
        ("in/", "in/"),
        ("", ""),
        ("007", "007"),
        ("1.2.3", "1.2.3"),
        ("2030-01-31", "2030-01-31"),
        ("NaN", "NaN"),
        ("nullable", "nullable"),
        ('"5"', "5"),
        ('"@home"', "@home"),
        ("-5", -5),
        ("1.5e3", 1500.0),
        (str(2**80), 2**80),
        ("null", None),
        (' {"a": [true]} ', {"a": [True]}),
    ],
)
def test_a_word_is_json_or_else_a_string(word, value):
    found = Reader().value(word, "it")

    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("word", ['{"a":1', "[1,]", '"open', "'a'", "{a:1}", "\u201ca\u201d"])
def test_broken_json_is_refused_with_its_place(word):
    with pytest.raises(aion.InvalidValue, match=r"^argument 2 .*not JSON"):
        Reader().arguments(["fine", word])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "in.json").write_bytes('{\r\n  "name": "thé"\r\n}\r\n'.encode(encoding))

    assert Reader().value(f"@{tmp_path}/in.json", "it") == {"name": "thé"}


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "cannot be read"),
        (b"\n", "is empty"),
        (b"plain", "not JSON"),
        (b"[\n1,\n?]", "line 3, column 1"),
        (codecs.BOM_UTF8 + b'"\xe9"', "not JSON"),
        (b'"' + b"x" * 100 + b'"', "larger than max_value_bytes"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, problem):
    if content is not None:
        (tmp_path / "in.json").write_bytes(content)

    with pytest.raises(aion.InvalidValue, match=rf"in\.json.*{problem}"):
        Reader(max_bytes=100).value(f"@{tmp_path}/in.json", "it")


def test_an_endless_file_is_refused():
    with pytest.raises(aion.InvalidValue, match="larger than"):
        Reader(max_bytes=100).value("@/dev/zero", "it")


@pytest.mark.parametrize(("pairs", "problem"), [(["a"], "name=value"), (["a=1", "a=2"], "twice")])
def test_bad_attributes_are_refused(pairs, problem):
    with pytest.raises(aion.InvalidValue, match=problem):
        Reader().attributes(pairs)
