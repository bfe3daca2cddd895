"""The examples, run as their readers would run them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import aion_actors as aion

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def ingest(tmp_path):
    leftovers = shutil.ignore_patterns("inbox", "*.aion", "__pycache__")
    return shutil.copytree(EXAMPLES / "ingest", tmp_path / "ingest", ignore=leftovers)


def run_main(folder):
    environment = {name: value for name, value in os.environ.items() if name != "AION_STORE"}
    return subprocess.run(
        [sys.executable, "-W", "error", folder / "main.py"],
        cwd=folder.parent,
        env=environment,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
        check=False,
    )


def order(id, **changes):
    fields = {"id": id, "item": "café", "quantity": 3, **changes}
    return json.dumps(fields, ensure_ascii=False).encode()


def test_ingest_fulfils_every_order_while_its_workers_are_killed(ingest):
    done = run_main(ingest)
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(r"500 orders fulfilled, through [1-9]\d* kills\n", done.stdout)
    assert "restarts child 'worker." in done.stderr
    assert [path.suffix for path in (ingest / "inbox").iterdir()] == [".done"] * 50


def test_ingest_sets_bad_lines_aside_and_says_why(ingest):
    bad = {
        b"not json": "Expecting value",
        b"[1, 2]": "not a JSON object",
        b'{"id": "short"}': "missing",
        b'{"id": "\xff"}': "decode",
        b"[" * 100_000: "recursion",
        order("extra", colour="red"): "colour",
        order("text", quantity="3"): "quantity",
        order("first", quantity=4): "order-first",
        order("x" * 500): "400",
    }
    lines = [b"\xef\xbb\xbf" + order("first"), b" ", *bad, order("first"), order("last")]
    inbox = ingest / "inbox"
    (inbox / "folder.jsonl").mkdir(parents=True)
    (inbox / "empty.jsonl").touch()
    (inbox / "mixed.jsonl").write_bytes(b"\r\n".join(lines))
    done = run_main(ingest)
    assert done.returncode == 0, done.stderr
    assert (inbox / "mixed.rejected").read_bytes().splitlines() == list(bad)
    for number, cause in enumerate(bad.values(), 3):
        assert re.search(f"'mixed.jsonl', line {number}, is rejected: .*{cause}", done.stderr)
    assert "Traceback" not in done.stderr
    with aion.Engine(ingest / "ingest.aion") as engine:
        for id in ("order-first", "order-last"):
            assert engine.get(id).result() == "3 x café reserved"
