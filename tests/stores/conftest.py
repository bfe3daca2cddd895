from __future__ import annotations

import subprocess
import sys
import textwrap
from contextlib import ExitStack, closing

import pytest

from aion_actors.stores.lmdb import LmdbStore
from aion_actors.stores.opening import open_store

PRELUDE = """
import os, signal, sys
from aion_actors.model.errors import StoreError
from aion_actors.stores.contract import Commit
from aion_actors.stores.lmdb import LmdbStore
path = sys.argv[1]
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def open_lmdb(folder):
    """Opens handles, on `folder` by default, and closes them after the test."""
    with ExitStack() as handles:
        yield lambda path=folder, **options: handles.enter_context(
            closing(LmdbStore(path, **options))
        )


@pytest.fixture
def open_postgres(postgres_url):
    """Opens handles, on `postgres_url` by default, and closes them after the test."""
    with ExitStack() as handles:

        def open_handle(url=postgres_url, *, create=True, **keys):
            url += "".join(f"&aion_{key}={value}" for key, value in keys.items())
            return handles.enter_context(closing(open_store(url, create=create)))

        yield open_handle


@pytest.fixture
def spawn(folder):
    """Runs a script in another process, with `folder` as its `path`."""
    with ExitStack() as processes:

        def start(script, *arguments):
            code = PRELUDE + textwrap.dedent(script)
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", code, folder, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            processes.enter_context(process)
            processes.callback(process.kill)
            return process

        yield start
