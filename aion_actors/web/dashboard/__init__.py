"""The dashboard: static files that read the JSON API, and the routes that only they need.

Each part of a page asks again every second, and no connection is held open, so that many tabs do
not use up the six that a browser allows a host. Every view is cut to a size that does not grow with
the store or the run, and counts what it leaves out. State machines are drawn from history, and a
durable tree's children have their status from the store, so neither needs the run to answer.
"""

from __future__ import annotations

from collections.abc import Callable

from fastapi import FastAPI

from aion_actors.operations.verbs import Operations
from aion_actors.web.dashboard.files import add_files
from aion_actors.web.dashboard.routes import add_routes


def install(app: FastAPI, operations: Callable[[], Operations]) -> None:
    """Add the page at ``/``, its files under ``/static/`` and its data under ``/api/``."""
    add_files(app)
    add_routes(app, operations)
