"""A project whose code a test can hold up through files, and a server on it."""

import contextlib
import json
import textwrap

from tests.cli.support import started
from tests.support import wait_for

PRELUDE = """\
import asyncio, contextlib, os, pathlib, time
import aion_actors as aion

def mark(name):
    with open(name, "a") as file:
        file.write("x")

def hold(name):
    mark(f"{name}.began")
    while not os.path.exists(f"{name}.go"):
        time.sleep(0.01)
"""

FLOWS = """
@aion.activity
def step(name: str) -> str:
    print("noise")
    mark(name)
    return name

@aion.activity
def held(name: str) -> int:
    hold(name)
    return os.getpid()

@aion.workflow
async def echo(ctx, value):
    ctx.log.info("echoing %s", value)
    await ctx.run(step, "echoed")
    return value

@aion.workflow
async def slow(ctx) -> int:
    await ctx.run(step, "first")
    return await ctx.run(held, "second")

@aion.workflow
async def greet(ctx, greeting: str) -> str:
    return f"{greeting}, {await ctx.receive('name')}"
"""


def write_module(folder, code=FLOWS, name="flows"):
    """Returns the file."""
    file = folder / f"{name}.py"
    file.write_text(PRELUDE + textwrap.dedent(code))
    return file


def write_project(folder, code=FLOWS, config=""):
    (folder / "aion.toml").write_text(f'store = "s.aion"\nmodules = ["flows"]\n{config}')
    return write_module(folder, code)


def line_of(file, text):
    """As ``path:number``."""
    (number,) = (at for at, line in enumerate(file.read_text().splitlines(), 1) if text in line)
    return f"{file}:{number}"


def wait_until_held(folder, name):
    wait_for((folder / f"{name}.began").exists)


def read_until(stream, text):
    assert any(text in line for line in iter(stream.readline, ""))


@contextlib.contextmanager
def serving(*args, **options):
    """The process, and its ready line."""
    with started("serve", "--json", *args, **options) as process:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        yield process, json.loads(line)
