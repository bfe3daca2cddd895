"""The dashboard: static files that read the JSON API, and the route that feeds its chart."""

from __future__ import annotations

from collections.abc import Callable

from fastapi import FastAPI

from aion_actors.operations.verbs import Operations
from aion_actors.web.dashboard.files import add_files


def install(app: FastAPI, operations: Callable[[], Operations]) -> None:
    """Add the page at ``/`` and its files under ``/static/``, which hold no data."""
    add_files(app)
