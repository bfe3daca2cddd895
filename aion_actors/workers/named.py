"""An engine's executors, by name."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Iterator, Mapping
from typing import Protocol

from aion_actors.model.choices import nearest
from aion_actors.model.errors import CannotRun, InvalidValue
from aion_actors.workers.futures import FuturesExecutor
from aion_actors.workers.local import Executor
from aion_actors.workers.ray_cluster import RayCluster, why_no_ray
from aion_actors.workers.ray_executor import RayExecutor
from aion_actors.workflow.executor_options import (
    BUILT_IN_EXECUTORS,
    LOCAL_EXECUTORS,
    RAY,
    executor_name,
)


class NamedExecutor(Executor, Protocol):
    """It outlasts an engine: it is closed off the scheduler's thread, and may open again."""

    def open(self) -> None:
        """As the engine opens. It may raise `ConfigError`."""


class Executors:
    """``"ray"`` is always among them, and uses `cluster` unless it is given."""

    def __init__(
        self, given: Mapping[str, NamedExecutor] | None = None, cluster: RayCluster | None = None
    ) -> None:
        self._by_name: dict[str, NamedExecutor] = {RAY: RayExecutor(cluster or RayCluster(), {})}
        self._by_name.update(given or {})

    @classmethod
    def lent(cls, given: Mapping[str, concurrent.futures.Executor] | None) -> Executors:
        """Of instances that stay the caller's."""
        if given is not None and not isinstance(given, Mapping):
            raise InvalidValue(
                f"executors must be a dict from name to Executor, not {type(given).__name__}"
            )
        lent = {}
        for name, executor in (given or {}).items():
            if not isinstance(executor, concurrent.futures.Executor):
                raise InvalidValue(
                    f"executor {name!r} must be an instance of concurrent.futures.Executor, "
                    f"not {executor!r}"
                )
            lent[own_name(name)] = FuturesExecutor(name, executor)
        return cls(lent)

    @property
    def names(self) -> set[str]:
        return {*BUILT_IN_EXECUTORS, *self._by_name}

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for executor in self._by_name.values():
                executor.open()
                stack.callback(executor.close)
            yield

    def find(self, name: str, activity: str) -> NamedExecutor:
        """Raises `CannotRun` if this engine has no such executor."""
        executor = self._by_name.get(name)
        if executor is None:
            problem = (
                f"this engine has none of that name; {nearest(name, self.names).rstrip('?')}. Give "
                f"it in Engine(executors=...) or as [executors.{name}] in the config file"
            )
        elif type(executor) is RayExecutor and (missing := why_no_ray()):
            problem = missing
        else:
            return executor
        raise CannotRun(
            f"activity {activity!r} runs on the executor {name!r}, and {problem}. Nothing is lost: "
            "the run goes on when the engine is restarted with it"
        )


def own_name(value: object) -> str:
    """The name for an executor that a user defines."""
    name = executor_name(value)
    if name in LOCAL_EXECUTORS:
        raise InvalidValue(f"the executor {name!r} is the engine's own; choose another name")
    return name
