"""The ``[executors.*]`` tables."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from aion_actors.config.imports import Importer
from aion_actors.config.tables import Table, items, text
from aion_actors.model.choices import choose
from aion_actors.model.errors import InvalidValue
from aion_actors.model.hints import signature_of
from aion_actors.workers.futures import FuturesExecutor
from aion_actors.workers.named import Executors, NamedExecutor, own_name
from aion_actors.workers.ray_cluster import RayCluster, check_address, check_init, why_no_ray
from aion_actors.workers.ray_executor import RayExecutor
from aion_actors.workflow.executor_options import EXECUTOR_OPTIONS, RAY

_KEYS = ("type", "factory", "options", "address", "init")


def read_executors(section: Table, importer: Importer) -> Executors:
    """Nothing is made, and Ray is not imported, until they are opened."""
    executors: dict[str, NamedExecutor] = {}
    on_ray: dict[str, Table] = {}
    for key in section.values:
        table = section.table(key, _KEYS)
        with section.checking(key):
            name = own_name(key)
        if name in executors or name in on_ray:
            raise section.error(key, "is given twice")
        table.read(type=lambda value: choose(value, (RAY,), "it"))
        if "factory" in table.values and "type" not in table.values:
            executors[name] = FuturesExecutor(name, _factory(table, importer))
        elif "factory" not in table.values and ("type" in table.values or name == RAY):
            on_ray[name] = table
        else:
            raise table.error(None, 'needs either type = "ray" or factory = "module:name"')
    cluster = _cluster(list(on_ray.values()))
    for name, table in on_ray.items():
        check = functools.partial(_check_ray, table)
        executors[name] = RayExecutor(cluster, executor_options(table, "options"), check)
    return Executors(executors, cluster)


def executor_options(table: Table, key: str) -> dict[str, Any]:
    checks = {name: functools.partial(_option, name) for name in EXECUTOR_OPTIONS}
    return table.table(key, checks).read(**checks)


def _option(name: str, value: object) -> Any:
    if name == "scheduling_strategy":
        text(value)  # A file cannot hold an object of Ray's.
    return EXECUTOR_OPTIONS[name](value, "it")


def _cluster(tables: list[Table]) -> RayCluster:
    """A process has one connection to Ray, so what any table says of it holds for all."""
    given: dict[str, Any] = {}
    for table in tables:
        own = table.read(address=lambda value: check_address(text(value)))
        if "init" in table.values:
            own["init"] = _init(table.table("init"))
        for key, value in own.items():
            if given.setdefault(key, value) != value:
                raise table.error(key, "differs from another executor's; a process has one Ray")
    return RayCluster(**given)


def _init(table: Table) -> dict[str, Any]:
    """Its folders are relative to the file, as the store is. Ray would start from the process's."""

    def located(value: object) -> str:
        given = text(value)
        try:
            return given if "://" in given else str(table.file.parent / Path(given).expanduser())
        except RuntimeError:
            raise InvalidValue(f"{given!r} starts with a home folder that is unknown") from None

    if "runtime_env" not in table.values:
        return table.values
    environment = table.table("runtime_env")
    folders = environment.read(
        working_dir=located, py_modules=lambda value: [located(each) for each in items(value)]
    )
    return {**table.values, "runtime_env": {**environment.values, **folders}}


def _check_ray(table: Table) -> None:
    if problem := why_no_ray():
        raise table.error(None, problem)
    with table.checking("init"):
        check_init(table.table("init").values)


def _factory(table: Table, importer: Importer) -> Callable[[], Executor]:
    for key in ("address", "init"):
        if key in table.values:
            raise table.error(key, 'is only for type = "ray"; a factory takes options')
    factory = table.read(factory=importer.attribute)["factory"]
    options = table.table("options").values
    if not callable(factory):
        raise table.error("factory", "must name a class or a function that makes an Executor")
    try:
        # A class that is written in C may have no signature.
        with contextlib.suppress(ValueError):
            signature_of(factory).bind(**options)
    except TypeError as error:
        raise table.error("options", f"do not fit the factory: {error}") from None

    def make() -> Executor:
        with table.checking("factory"):
            try:
                made = factory(**options)
            except Exception as error:
                raise InvalidValue(f"failed: {type(error).__name__}: {error}") from error
            if not isinstance(made, Executor):
                kind = type(made).__name__
                raise InvalidValue(f"must return a concurrent.futures.Executor, not {kind}")
        return made

    return make
