"""From aion.toml to all that an engine is opened with, checked before anything starts."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from aion_actors.config import imports
from aion_actors.config.config import Config
from aion_actors.config.executors import executor_options, read_executors
from aion_actors.config.location import TOP_KEYS, expand_user, store_in
from aion_actors.config.tables import Table, items, read_file, text
from aion_actors.config.trees import read_trees
from aion_actors.core.policy import Policies, WorkflowPolicy
from aion_actors.model.choices import boolean, choose, nearest, whole_number
from aion_actors.model.durations import to_seconds
from aion_actors.model.errors import InvalidValue
from aion_actors.model.hints import signature_of
from aion_actors.model.queues import Queue, QueueLimits, check_limit, name_of, parse_rate
from aion_actors.model.settings import SettingValues, check_setting, check_settings
from aion_actors.protocol.databases import check_databases
from aion_actors.protocol.schedules import OPTION_CHECKS, Spec, check_schedule_name
from aion_actors.workers.lifespan import LifespanFactory
from aion_actors.workers.named import Executors
from aion_actors.workers.overrides import ActivityOverride
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.executor_options import executor_name
from aion_actors.workflow.interception import Interceptors
from aion_actors.workflow.registry import Registry
from aion_actors.workflow.retry import Retry

_duration = functools.partial(to_seconds, what="it")
_POLICY_CHECKS: dict[str, Any] = {
    "restart": lambda value: choose(value, ("transient", "temporary"), "it"),
    "max_restarts": lambda value: whole_number(value, "it", least=0),
    "backoff": _duration,
    "give_up": lambda value: choose(value, ("stall", "fail"), "it"),
    "retention": _duration,
}
_ACTIVITY_CHECKS: dict[str, Any] = {
    "timeout": _duration,
    "heartbeat": _duration,
    "executor": lambda value: executor_name(text(value)),
    "concurrency": lambda value: whole_number(value, "it"),
    "rate": lambda value: parse_rate(value) and value,
    "queue": lambda value: name_of(text(value)),
    "queue_timeout": _duration,
}
_RETRY_CHECKS: dict[str, Any] = {
    "attempts": lambda value: whole_number(value, "it"),
    "initial": _duration,
    "factor": lambda value: Retry(1, factor=value).factor,
    "max_delay": _duration,
    "jitter": lambda value: boolean(value, "it"),
}


def load_config(path: str | os.PathLike[str], store: str | Path | None = None) -> Config:
    """Read the file and import what it names. `store` replaces its own. Raises `ConfigError`."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidValue(f"the config file must be a path, not {type(path).__name__}")
    file = expand_user(path).absolute()
    top = read_file(file, TOP_KEYS)
    store = store_in(top) if store is None else store
    engine = top.table(
        "engine", ("lifespan", "interceptors", "databases", *SettingValues.__annotations__)
    )
    checks = {key: functools.partial(check_setting, key) for key in SettingValues.__annotations__}
    settings = check_settings(engine.read(**checks))
    importer = imports.Importer(file.parent)
    with top.checking("modules"):
        modules = [importer.module(name) for name in items(top.values.get("modules", []))]
        registry = Registry(imports.workflows_in(modules), settings.limits)
    lifespan = engine.read(lifespan=lambda value: _lifespan(importer.attribute(value)))
    with engine.checking("interceptors"):
        named = items(engine.values.get("interceptors", []))
        interceptors = Interceptors(map(importer.interceptor, named))
    with engine.checking("databases"):
        named = items(engine.values.get("databases", []))
        databases = check_databases(map(importer.attribute, named))
    trees = read_trees(top.table("supervisors"), importer, registry)
    policies = _policies(top.table("workflows"), registry)
    executors = read_executors(top.table("executors"), importer)
    queues = _queues(top.table("queues"))
    activities = _activities(top.table("activities"), executors, queues)
    return Config(
        store,
        registry,
        settings,
        lifespan.get("lifespan"),
        policies,
        activities,
        trees.started,
        _schedules(top.table("schedules"), registry),
        executors=executors,
        durable_trees=trees.durable,
        queues=queues,
        interceptors=interceptors,
        databases=databases,
    )


def _queues(section: Table) -> dict[str, Queue]:
    checks = {key: functools.partial(check_limit, key) for key in QueueLimits._fields}
    checks["workers"] = functools.partial(boolean, what="it")
    queues = {}
    for name in section.values:
        limits = section.table(name, checks).read(**checks)
        with section.checking(name):
            queues[name] = Queue(name, **limits)
    return queues


def _lifespan(factory: Any) -> LifespanFactory:
    if (
        not callable(factory)
        or inspect.isasyncgenfunction(factory)
        or inspect.iscoroutinefunction(factory)
        or inspect.isgeneratorfunction(inspect.unwrap(factory))
    ):
        raise InvalidValue("must name an async function with @contextlib.asynccontextmanager")
    try:
        # A class that is written in C may have no signature.
        with contextlib.suppress(ValueError):
            signature_of(factory).bind()
    except TypeError as error:
        raise InvalidValue(f"must name a function of no arguments: {error}") from None
    return factory  # type: ignore[no-any-return]


def _policies(section: Table, registry: Registry) -> Policies:
    given: dict[str, dict[str, Any]] = {}
    for name in section.values:
        values = section.table(name, _POLICY_CHECKS).read(**_POLICY_CHECKS)
        if name not in registry.names and name.lower() != "default":
            hint = nearest(name, ["default", *registry.names])
            raise section.error(name, f"the modules have no workflow of that name; {hint}")
        key = name if name in registry.names else "default"
        if key in given:
            raise section.error(name, "is given twice")
        given[key] = values
    default = WorkflowPolicy(**given.pop("default", {}))
    return Policies(default, {name: attrs.evolve(default, **each) for name, each in given.items()})


def _activities(
    section: Table, executors: Executors, queues: dict[str, Queue]
) -> dict[str, ActivityOverride]:
    known = imports.loaded_activities() if section.values else {}
    overrides = {}
    for name in section.values:
        table = section.table(name, ("retry", "executor_options", *_ACTIVITY_CHECKS))
        if name not in known:
            hint = nearest(name, known)
            raise section.error(name, f"no imported module has an activity of that name; {hint}")
        others = table.read(**_ACTIVITY_CHECKS)
        if (executor := others.get("executor", "thread")) not in executors.names:
            hint = nearest(executor, executors.names)
            raise table.error("executor", f"there is no [executors.{executor}]; {hint}")
        _check_queue(table, others, known[name], queues)
        if "executor_options" in table.values:
            others["executor_options"] = executor_options(table, "executor_options")
        values: dict[str, Any] = {"others": others}
        if "retry" in table.values:
            values["retry"] = table.table("retry", _RETRY_CHECKS).read(**_RETRY_CHECKS)
        overrides[name] = ActivityOverride(**values)
        if "retry" in values and not any(map(overrides[name].retry_for, known[name])):
            raise table.error("retry", "needs attempts, since the decorator gives no aion.Retry")
        with table.checking("executor"):
            for activity in known[name]:
                overrides[name].apply(activity)
    return overrides


def _check_queue(
    table: Table,
    given: dict[str, Any],
    activities: Iterable[Activity[..., Any]],
    queues: dict[str, Queue],
) -> None:
    if (queue := given.get("queue")) is not None and queue not in queues:
        hint = f"; {nearest(queue, queues)}" if queues else ""
        raise table.error("queue", f"there is no [queues.{queue}]{hint}")
    limiting = {key: given[key] for key in ("queue", "concurrency", "rate") if key in given}
    for activity in activities if limiting else ():
        with table.checking(next(iter(limiting))):
            activity.options(**limiting)


def _schedules(section: Table, registry: Registry) -> dict[str, Spec]:
    specs = {}
    for name in section.values:
        table = section.table(name, ("workflow", "args", *OPTION_CHECKS))
        given = table.read(workflow=text, args=items)
        options = table.read(**OPTION_CHECKS)
        if "workflow" not in given:
            raise table.error("workflow", "is missing")
        if given["workflow"] not in registry.names:
            hint = nearest(given["workflow"], registry.names)
            raise table.error("workflow", f"the modules have no workflow of that name; {hint}")
        with table.checking("workflow"):
            definition = registry.startable(given["workflow"])
        with table.checking("args"):
            input_data = definition.signature.pack(given.get("args", ()), {}, registry.limits)
        with table.checking(None):
            specs[check_schedule_name(name)] = Spec(definition.name, input_data, **options)
    return specs
