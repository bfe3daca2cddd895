"""A state machine's states and transitions, from the events of one run and nothing else."""

from __future__ import annotations

from collections import Counter
from typing import Any

from aion_actors.model import events
from aion_actors.model.value_tree import load
from aion_actors.operations.forms import Machine, Transition

_Key = tuple[str, str | None, str]


def machine_snapshot(event: events.Event) -> dict[str, Any] | None:
    """Return the snapshot that a run starts from, unless it is an entity's or a supervisor's."""
    if not isinstance(event, events.WorkflowStarted) or not event.snapshot_data:
        return None
    snapshot = load(event.snapshot_data)
    return snapshot if "transitions" in snapshot else None


class MachineHistory:
    """Give `add` each event in order."""

    def __init__(self) -> None:
        self._state: str | None = None
        self._named: list[str] = []
        self._counts: Counter[_Key] = Counter()
        self._entered: events.StateEntered | None = None

    def add(self, event: events.Event) -> None:
        if isinstance(event, events.StateEntered):
            self._state, self._entered = event.name, event
            if event.previous is None:
                self._named = list(event.states)
            else:
                self._counts[event.previous, event.signal, event.name] += 1
        elif (snapshot := machine_snapshot(event)) is not None:
            self._state, self._named = snapshot["state"], list(snapshot["states"])
            self._counts = Counter({tuple(key): count for *key, count in snapshot["transitions"]})

    def machine(self) -> Machine | None:
        """Return None if the run has entered no state, as for any other kind of workflow."""
        if self._state is None:
            return None
        last = self._entered
        latest = last and (last.previous, last.signal, last.name)
        visited = [state for source, _, target in self._counts for state in (source, target)]
        return Machine(
            self._state,
            None if last is None else last.recorded_at,
            list(dict.fromkeys([*visited, self._state, *self._named])),
            [Transition(*key, count, key == latest) for key, count in self._counts.items()],
        )
