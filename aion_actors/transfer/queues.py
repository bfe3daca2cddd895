"""The lines that hold queues' limits. Who is in a queue follows from the runs' heads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from aion_actors.history import json_fields
from aion_actors.history.json_fields import BOOL, NAME, Field, Form
from aion_actors.model.limits import Limits
from aion_actors.model.misfits import Misfit, brief
from aion_actors.model.queues import OWN_QUEUE_PREFIX, QueueLimits, check_limits
from aion_actors.protocol.between import RestoreQueue
from aion_actors.protocol.queues import read_records
from aion_actors.stores.contract import Reader


def _read_limits(given: Any, limits: Limits) -> QueueLimits:
    if type(given) is not dict:
        raise Misfit(f"must be an object, not {brief(given)}")
    check_limits(given)
    return QueueLimits(**given)


_LIMITS = Form(QueueLimits._asdict, _read_limits)
_FIELDS = (
    Field("name", NAME),
    Field("declared", json_fields.optional(_LIMITS)),
    Field("limits", _LIMITS),
    Field("paused", BOOL),
)


def queue_lines(store: Reader) -> Iterator[dict[str, Any]]:
    """An activity's own queue gets its limits from the code, so only a pause of it is kept."""
    for each in read_records(store):
        if each.paused or not each.name.startswith(OWN_QUEUE_PREFIX):
            values = (each.name, each.declared, each.limits, each.paused)
            yield {"kind": "queue", **json_fields.dump_fields(_FIELDS, values)}


def read_queue(form: dict[str, Any], limits: Limits) -> RestoreQueue:
    return RestoreQueue(*json_fields.read_fields(_FIELDS, form, limits))
