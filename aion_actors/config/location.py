"""The store that a config file names."""

from __future__ import annotations

import os
from pathlib import Path

from aion_actors.config.tables import Table, read_file, text
from aion_actors.stores.locations import POSTGRES_PREFIXES, is_connection_string, is_url

TOP_KEYS = (
    "store",
    "modules",
    "engine",
    "workflows",
    "activities",
    "executors",
    "queues",
    "supervisors",
    "schedules",
)


def configured_store(path: str | os.PathLike[str]) -> str | Path:
    """The store that `load_config` would give, found without importing anything."""
    return store_in(read_file(expand_user(path).absolute(), TOP_KEYS))


def store_in(top: Table) -> str | Path:
    given: str | None = top.read(store=text).get("store")
    if override := os.environ.get("AION_STORE"):
        return override
    if given is None:
        raise top.error("store", 'is missing; give a folder, as in store = "shop.aion"')
    if given == ":memory:" or given.startswith(POSTGRES_PREFIXES):
        return given
    if is_url(given) or is_connection_string(given):
        raise top.error("store", "cannot be a URL other than postgresql://; give one, or a folder")
    if any(character < " " for character in given):
        problem = f"{given!r} has a control character; put a path with backslashes in single quotes"
        raise top.error("store", problem)
    return top.file.parent / expand_user(given)


def expand_user(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  # Path raises for ~nobody.
