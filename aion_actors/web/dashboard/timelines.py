"""The timelines of the runs being looked at. A second look reads only the events that are new."""

from __future__ import annotations

import functools
import threading
import time
from typing import Any

from aion_actors.client.gateway import Gateway
from aion_actors.client.run import read_run
from aion_actors.history.reading import (
    closed_run,
    current_stream,
    each_page,
    event_at,
    events_at,
    span_of,
)
from aion_actors.history.stream import Stream
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.events import WorkflowStarted
from aion_actors.operations.machines import MachineHistory
from aion_actors.stores.contract import Store
from aion_actors.web.dashboard.chart import chart
from aion_actors.web.dashboard.steps import Steps
from aion_actors.workflow.entity import Entity

_KEPT_RUNS = 8

Window = tuple[int | None, int | None]


class _Timeline:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._steps = Steps()
        self._seen = 0
        self._machine = MachineHistory()
        self._drawn_for: object = None
        self._chart: dict[str, Any] = {}

    def read(
        self, store: Store, stream: Stream, run_id: str | None, window: Window
    ) -> dict[str, Any]:
        with self._lock:
            steps, (first, last) = self._steps, span_of(store, stream, run_id)
            if self._seen < last:
                for page in each_page(store, stream, run_id, self._seen + 1):
                    for event in page:
                        abandoned = range(max(self._seen + 1, first), event.seq)
                        for each in events_at(store, stream, abandoned).values():
                            steps.pass_over(each)
                        steps.add(event)
                        self._machine.add(event)
                        self._seen = event.seq
            if self._drawn_for != (self._seen, window):
                self._chart, self._drawn_for = chart(steps, *window), (self._seen, window)
            return {
                **self._chart,
                "key": stream.key.hex(),
                "run_id": run_id or stream.run_id,
                "first_seq": first,
                "last_seq": last,
                "began": steps.first_at,
                "now": max(time.time_ns() // 1000, steps.last_at),
                "ended": steps.ended or run_id is not None,
                "machine": self._machine.machine(),
            }


class Timelines:
    def __init__(self) -> None:
        self._kept = functools.lru_cache(_KEPT_RUNS)(lambda *identity: _Timeline())

    async def read(
        self, gateway: Gateway, id: str, run_id: str | None, window: Window
    ) -> dict[str, Any]:
        """Of the id's current run, or of an earlier one."""

        def read() -> dict[str, Any]:
            read_run(gateway, id, run_id)
            store = gateway.store
            stream = current_stream(store, id)
            earlier = run_id if closed_run(store, stream, run_id) else None
            which = earlier or (stream.run_id, stream.run_start)
            drawn = self._kept(id, stream.key, which).read(store, stream, earlier, window)
            is_entity = _is_entity(gateway, stream)
            takes_signals = not is_entity or _may_have_handle_info(gateway, stream)
            return {**drawn, "is_entity": is_entity, "takes_signals": takes_signals}

        try:
            return await gateway.offload(read)
        except StoreDamaged:
            # A snapshot or retention may have taken the events while we read.
            return await gateway.offload(read)


def _may_have_handle_info(gateway: Gateway, stream: Stream) -> bool:
    definition = gateway.catalog.registry.find(stream.workflow_type, stream.version)
    return getattr(definition and definition.owner, "handle_info", None) is not Entity.handle_info


def _is_entity(gateway: Gateway, stream: Stream) -> bool:
    """The store does not say, so without the code this goes by how an entity is started."""
    definition = gateway.catalog.registry.find(stream.workflow_type, stream.version)
    if definition is not None:
        return definition.is_entity
    kind, id = stream.workflow_type, stream.workflow_id
    if not id.startswith(f"{kind}/"):
        return False
    match event_at(gateway.store, stream, stream.run_start):
        case WorkflowStarted(args=[key, None | bytes()]):
            return id == f"{kind}/{key}"
    return False
