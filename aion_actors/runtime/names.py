"""Registered names, and the groups that numbered names form."""

from __future__ import annotations

from aion_actors.model.errors import InvalidValue, NameTaken
from aion_actors.model.limits import check_name
from aion_actors.runtime.exits import brief
from aion_actors.runtime.state import Pid, ProcessState


class Names:
    """``"pool.worker.0"`` and ``"pool.worker.1"`` are the members of ``"pool.worker"``."""

    def __init__(self) -> None:
        self._states: dict[str, ProcessState] = {}
        self._groups: dict[str, dict[str, int]] = {}
        self.get = self._states.get

    def add(self, name: str, state: ProcessState) -> None:
        name = check_name(name, "a process name")
        if name in self._states:
            raise NameTaken(f"{self._states[name].pid!r} is already registered as {name!r}")
        state.name = name
        self._states[name] = state
        group, _, number = name.rpartition(".")
        if group and number.isdecimal():
            self._groups.setdefault(group, {})[name] = int(number)

    def remove(self, name: str) -> None:
        del self._states[name]
        group = name.rpartition(".")[0]
        if name in self._groups.get(group, ()):
            del self._groups[group][name]
            if not self._groups[group]:
                del self._groups[group]

    def whereis(self, name: str) -> Pid | None:
        if not isinstance(name, str):
            raise InvalidValue(f"expected a name, not {brief(name)}")
        state = self._states.get(name)
        return None if state is None else state.pid

    def members(self, group: str) -> list[Pid]:
        """In the order of their numbers. A process with the group's own name comes first."""
        own = self.whereis(group)
        numbered = self._groups.get(group, {})
        pids = [self._states[name].pid for name in sorted(numbered, key=numbered.__getitem__)]
        return pids if own is None else [own, *pids]
