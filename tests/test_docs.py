"""The manual's examples run, and print what the manual says.

A block that begins with ``# name.py`` or ``# name.toml`` is saved under that name for later blocks
to use. Any other ``python`` block is run, and must print the ``text`` block that follows it. Each
``$ python`` line of a ``console`` block must print the lines below it.
"""

import re
import shlex
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

from aion_actors.cli.index import root
from tests.integrations.conftest import PACKAGES
from tests.support import require

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.rst", *sorted((ROOT / "docs").rglob("*.rst"))]
BLOCK = re.compile(r"^\.\. code-block:: (\w+)\n\n((?:(?: {4}.*)?\n)+)", re.MULTILINE)


def blocks(page):
    found = BLOCK.findall(page.read_text())
    return [(language, textwrap.dedent(body).strip() + "\n") for language, body in found]


def output_of(arguments, folder):
    command = [sys.executable, "-W", "error", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode <= 0, done.stderr
    return done.stdout


def has_examples(page):
    return any(language == "python" or "$ python " in body for language, body in blocks(page))


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_examples_print_what_the_page_says(page, tmp_path):
    if page.name == "agents.rst":
        missing = [each for each in PACKAGES.values() if find_spec(each) is None]
        require("agents", missing and f"{page.name} needs {', '.join(missing)}")
    remaining, checked = iter(blocks(page)), 0
    for language, body in remaining:
        if named := re.match(r"# (\w+\.(?:py|toml))\n", body):
            (tmp_path / named[1]).write_text(body)
        elif language == "python":
            (tmp_path / "example.py").write_text(body)
            assert ("text", output_of(["example.py"], tmp_path)) == next(remaining)
            checked += 1
        elif language == "console":
            for command, expected in re.findall(r"^\$ python (.*)\n((?:[^$].*\n)*)", body, re.M):
                assert output_of(shlex.split(command), tmp_path) == expected
                checked += 1
    assert checked


def test_every_command_that_the_manual_names_exists():
    named = {name for page in PAGES for name in re.findall(r"`aion\s+([a-z]+)", page.read_text())}
    command = root()
    assert "serve" in named
    assert named <= set(command.list_commands(command.context_class(command)))
