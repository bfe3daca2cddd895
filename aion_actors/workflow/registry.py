"""The workflow code that one engine has loaded."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from aion_actors.model.errors import CannotRun, InvalidValue
from aion_actors.model.limits import Limits, check_name
from aion_actors.model.queues import Queue
from aion_actors.supervision.specs import Supervisor
from aion_actors.workflow import durable_supervisor
from aion_actors.workflow.definition import Definition, definition_of, stand_in
from aion_actors.workflow.guard import Guard
from aion_actors.workflow.reachable import Scan

_BUILT_IN = {durable_supervisor.DEFINITION.name: durable_supervisor.DEFINITION}


class Registry:
    """Definitions by name and version. It is the `Host` of every workflow's context."""

    def __init__(
        self, workflows: Iterable[object], limits: Limits, *, check_determinism: bool = True
    ) -> None:
        self.limits = limits
        self.check_determinism = check_determinism
        self.trees: Mapping[str, Supervisor] = {}
        """Those of the config file that are for ``ctx.supervise``."""
        self.queues: Mapping[str, Queue] = {}
        self._scans: dict[Definition, Scan] = {}
        self._unloaded: dict[tuple[str, int], Definition] = {}
        self._loaded: dict[tuple[str, int], Definition] = {}
        self._routed: dict[str, Definition] = {}
        self.routes: dict[str, int] = {}
        self.loads = 0
        """How often code has been loaded."""
        if not isinstance(workflows, Iterable) or isinstance(workflows, str):
            raise InvalidValue(f"workflows must be a list of workflows, not {workflows!r}")
        for code in workflows:
            self.load(definition_of(code, entity=True))

    @property
    def names(self) -> Collection[str]:
        return self._routed.keys()

    @property
    def versions(self) -> frozenset[tuple[str, int]]:
        """The name and version of all that is loaded. Any thread may read this."""
        return frozenset(self._loaded.copy())

    def find(self, name: str, version: int) -> Definition | None:
        """The built-in supervisor is found too, though it is among no names or versions."""
        return self._loaded.get((name, version)) or _BUILT_IN.get(name)

    def best_match(self, name: str, version: int) -> Definition:
        name = _users_name(name)
        return self.find(name, version) or self._routed.get(name) or stand_in(name)

    def loaded(self, name: str, version: int) -> Definition:
        """The code of an existing run. Raises `CannotRun` if it is not loaded."""
        definition = self.find(name, version)
        if definition is None:
            raise not_loaded(name, version)
        return definition

    def check_loaded(self, name: str, version: int) -> None:
        if self.find(name, version) is None:
            raise InvalidValue(f"version {version} of workflow {name!r} is not loaded")

    def routed(self, name: str) -> Definition:
        """The version that new runs take."""
        definition = self._routed.get(name) or _BUILT_IN.get(name)
        if definition is None:
            raise InvalidValue(
                f"workflow {name!r} is not loaded; add it to the engine's workflows=[...]"
            )
        return definition

    def routed_for(self, definition: Definition) -> Definition:
        """The version that a new run of this code takes. Refuses code that is not loaded."""
        routed = self.routed(definition.name)
        if routed is not definition and definition.version:  # A stand-in has the version 0.
            self.check(definition)
        return routed

    def rival_of(self, definition: Definition) -> Definition | None:
        """The other code that has its name here, if there is any.

        A version that has been unloaded or superseded still stands for its type.
        """
        name, version = key = definition.name, definition.version
        routed = self._routed.get(name)
        if routed is None:
            return None
        if known := self._loaded.get(key) or self._unloaded.get(key):
            return None if known.is_same_code(definition) else known
        is_superseded = any(each == name and other > version for each, other in list(self._loaded))
        return None if is_superseded else routed

    def check(self, definition: Definition) -> None:
        """Raise `InvalidValue` if the name belongs to other code here."""
        rival = self.rival_of(definition)
        if rival is None:
            return
        if rival.version != definition.version:
            raise InvalidValue(
                f"{definition.origin} is version {definition.version} of {rival.name!r}, which is "
                f"not loaded, so {rival.origin} would run instead; add it to workflows=[...]"
            )
        raise InvalidValue(
            f"{definition.origin} is not the code that is loaded as {rival.name!r}, which is "
            f"{rival.origin}. If they are two workflows, give one another name=; if it has "
            "been defined again, as in a notebook, close the engine and open a new one"
        )

    def guard(self, definition: Definition) -> Guard:
        """What to run the code under. Not decided at loading, when its helpers may not exist."""
        scan = self._scans.get(definition)
        if scan is None:
            scan = self._scans[definition] = Scan(definition, checks=self.check_determinism)
        return scan.guard()

    def startable(self, workflow: object) -> Definition:
        """The routed version of a workflow that a caller gives as its code or its name."""
        if isinstance(workflow, str):
            definition = self.routed(_users_name(workflow))
        else:
            definition = self.routed_for(definition_of(workflow))
        return definition_of(definition.owner) if definition.is_entity else definition

    def route(self, name: str, version: int | None) -> None:
        if version is None:
            self.routes.pop(name, None)
        else:
            self.routes[name] = version
        self._choose(name)

    def unload(self, name: str, version: int) -> None:
        self._unloaded[name, version] = self._loaded.pop((name, version))
        self._choose(name)

    def load(self, definition: Definition) -> None:
        name, version = definition.name, definition.version
        if name in _BUILT_IN:
            raise InvalidValue(f"the name {name!r} is the engine's own; give the workflow another")
        if (loaded := self._loaded.setdefault((name, version), definition)) is not definition:
            raise InvalidValue(
                f"two workflows are named {name!r} with version {version}, {loaded.origin} and "
                f"{definition.origin}; give one of them another name= or version="
            )
        self.loads += 1
        self._choose(name)

    def replace(self, definition: Definition) -> None:
        self._loaded[definition.name, definition.version] = definition
        self._choose(definition.name)

    def _choose(self, name: str) -> None:
        versions = [version for each, version in self._loaded if each == name]
        if not versions:
            self._routed.pop(name, None)
            return
        routed = self.routes.get(name)
        self._routed[name] = self._loaded[name, routed if routed in versions else max(versions)]


def not_loaded(name: str, version: int) -> CannotRun:
    return CannotRun(
        f"workflow {name!r} version {version} is not loaded. "
        "Restart the engine with it in workflows=[...], call engine.load, or terminate the run"
    )


def _users_name(name: str) -> str:
    if name in _BUILT_IN:
        raise InvalidValue(f"only ctx.supervise starts a run of {name!r}")
    return check_name(name, "a workflow's name")
