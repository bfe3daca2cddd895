"""The dashboard: static files that read the JSON API, and the routes that only they need."""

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
