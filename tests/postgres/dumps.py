"""Backing a database up and restoring it, with PostgreSQL's own programs."""

import subprocess
import uuid

from benchmarks.servers import environment, postgres_programs
from tests.support import PATIENCE_SECONDS


def _run(program, *arguments, input=None):
    return subprocess.run(
        [postgres_programs() / program, *arguments],
        input=input,
        stdout=subprocess.PIPE,
        env=environment(),
        timeout=PATIENCE_SECONDS,
        check=True,
    ).stdout


def dump(url):
    """The store in the default schema, as SQL."""
    return _run("pg_dump", "--schema=aion", "--no-owner", url)


def restore(server, sql):
    """The URL of a new database that holds it."""
    name = f"restored_{uuid.uuid4().hex}"
    server.sql(f"CREATE DATABASE {name}")
    url = f"{server.url.rpartition('/')[0]}/{name}"
    _run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", url, input=sql)
    return url
