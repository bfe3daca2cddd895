"""Checking code against histories, in each of the forms that a user may have them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

from aion_actors.client.run import Identified
from aion_actors.history.reading import carried_in
from aion_actors.history.stream import STATUS_AFTER
from aion_actors.model.errors import InvalidValue
from aion_actors.model.events import Event, WorkflowStarted
from aion_actors.model.limits import Limits
from aion_actors.model.settings import SettingValues, check_settings
from aion_actors.runtime.exits import brief
from aion_actors.stores.keyring import Keyring, Keys
from aion_actors.transfer.history import History
from aion_actors.transfer.lines import File
from aion_actors.transfer.reading import read_histories
from aion_actors.workflow.definition import WorkflowCode
from aion_actors.workflow.entity import Entity
from aion_actors.workflow.registry import Registry
from aion_actors.workflow.replaying import Recording, recordings, replay_runs, stored_runs

Workflows = Iterable[WorkflowCode[Any] | type[Entity]]
Source = Iterable[Event] | Identified | History | File


def replay(
    history: Source | Iterable[Source],
    workflows: Workflows,
    *,
    open_only: bool = False,
    encryption_keys: Keys | None = None,
    **settings: Unpack[SettingValues],
) -> int:
    """Check that code takes the steps that a history has recorded.

    No activity is run and nothing is written. The value that a workflow returns is not compared.

    Args:
        history: One of these, or a list of them. A `Run` whose engine is open stands for every run
            that is kept of its id. An export, as a path or a text file, stands for all its runs.
            ``run.history()`` stands for that run, up to its last command. Such a list lacks the
            signals and updates that the run took over by continuing as new, so a mismatch that they
            could explain is only logged as a warning.
        workflows: The code. An id's earlier runs are passed over if their version is not here.
        open_only: Whether to pass over the runs that have ended.
        encryption_keys: The keys of an encrypted export. The default is ``AION_ENCRYPTION_KEYS``.
        **settings: The engine's settings, such as ``check_arguments``.

    Returns:
        How many runs were checked to their end.

    Raises:
        NonDeterminism: At the first run that does not fit, with both steps and the source line.
        InvalidValue: If the version of an id's current run is not among the workflows.
    """
    encryption_keys = Keyring.load(encryption_keys)  # Error reports may show local variables.
    checked = check_settings(settings)
    registry = Registry(workflows, checked.limits, check_determinism=checked.check_determinism)
    count = 0
    for runs in _runs_by_id(history, checked.limits, encryption_keys):
        if open_only and has_ended(runs[-1]):
            continue
        started = runs[-1].started
        if registry.find(started.workflow_type, started.version) is None:
            raise InvalidValue(
                f"workflow {runs[-1].workflow_id!r} is a run of {started.workflow_type!r} version "
                f"{started.version}, which is not among the workflows given"
            )
        wanted = runs[-1:] if open_only else runs
        count += replay_runs(wanted, registry, check_arguments=checked.check_arguments)
    return count


def has_ended(run: Recording) -> bool:
    statuses = (STATUS_AFTER.get(type(event)) for event in reversed(run.events))
    return next((status.ended for status in statuses if status is not None), False)


def _runs_by_id(source: Any, limits: Limits, keys: Keys | None) -> Iterator[list[Recording]]:
    if isinstance(source, Identified):
        yield stored_runs(source._gateway.store, source.id, earlier=True)
    elif isinstance(source, History):
        carried = carried_in(source.stream, source.rows.items())
        yield recordings(source.workflow_id, source.events, source.watermark, carried)
    elif isinstance(source, str | os.PathLike) or hasattr(source, "readline"):
        for each in read_histories(source, limits, keys):
            yield from _runs_by_id(each, limits, keys)
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        items = list(source)
        if any(isinstance(each, Event) for each in items):
            yield _runs_in(items)
        elif not items:
            raise InvalidValue("the history is empty")
        else:
            for each in items:
                yield from _runs_by_id(each, limits, keys)
    else:
        raise InvalidValue(
            f"a history is a Run, its history() or a JSON Lines export, not {brief(source)}"
        )


def _runs_in(recorded: list[Any]) -> list[Recording]:
    first = recorded[0]
    if not isinstance(first, WorkflowStarted):
        raise InvalidValue("a list of events must begin with its WorkflowStarted; pass the Run")
    if not all(isinstance(e, Event) and e.workflow_id == first.workflow_id for e in recorded):
        raise InvalidValue("a list of events must hold those of one workflow id, and nothing else")
    return recordings(first.workflow_id, recorded)
