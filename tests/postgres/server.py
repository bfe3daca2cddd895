"""A throwaway PostgreSQL server on loopback."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import signal
import tempfile
from pathlib import Path

from benchmarks.servers import PostgresCluster, postgres_programs
from tests.support import PATIENCE_SECONDS, require

# Without fsync a commit still survives anything but the machine's own crash.
SETTINGS = {"fsync": "off", "shared_buffers": "32MB", "max_connections": 200}


def missing():
    """Why PostgreSQL cannot be tested here, if it cannot."""
    if importlib.util.find_spec("psycopg") is None:
        return "psycopg is not installed, so the PostgreSQL store is not tested"
    if postgres_programs() is None:
        return "PostgreSQL's initdb is not installed, so the PostgreSQL store is not tested"
    return None


class Server:
    """Runs for the length of a ``with`` block, and keeps its port and data across restarts."""

    def __init__(self, **settings):
        self.settings = SETTINGS | settings
        self._schemas = itertools.count(1)
        self._serving = contextlib.ExitStack()

    def __enter__(self):
        require("postgres", missing())
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aion-postgres-")))
            folder.chmod(0o711)
            self._cluster = cluster = PostgresCluster(folder, stack)
            self.url, self.port, self.password = cluster.url, cluster.port, cluster.password
            self.data, self.log = cluster.home / "data", cluster.log
            stack.enter_context(self._serving)
            self.start()
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._resources.close()

    def new_url(self, **keys):
        """The URL of a schema not used before. ``lease="1s"`` adds ``aion_lease=1s``."""
        keys = {"schema": f"test_{next(self._schemas)}"} | keys
        return f"{self.url}?" + "&".join(f"aion_{key}={value}" for key, value in keys.items())

    def start(self):
        self._process = self._serving.enter_context(self._cluster.serving(**self.settings))

    def stop(self, *, immediate=False):
        """An immediate stop writes no checkpoint, so the next start recovers as from a crash."""
        self._process.send_signal(signal.SIGQUIT if immediate else signal.SIGINT)
        self._process.wait(PATIENCE_SECONDS)
        self._serving.close()

    def restart(self, *, immediate=False):
        self.stop(immediate=immediate)
        self.start()

    def connect(self):
        """A psycopg connection as the superuser, in autocommit."""
        return importlib.import_module("psycopg").connect(self.url, autocommit=True)

    def sql(self, statement, values=None):
        """Run it on a new connection, and return its rows if it has any."""
        with self.connect() as connection:
            cursor = connection.execute(statement, values)
            return cursor.fetchall() if cursor.description is not None else None
