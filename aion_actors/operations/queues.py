"""Queues."""

from __future__ import annotations

import builtins
from typing import Unpack

from aion_actors.client.verbs import AsyncVerbs
from aion_actors.model.queues import LimitValues
from aion_actors.operations.forms import QueueSummary, WorkerSummary
from aion_actors.protocol.queues import QueueInfo


class Queues:
    def __init__(self, verbs: AsyncVerbs) -> None:
        self._verbs = verbs.queues

    async def list(self) -> builtins.list[QueueSummary]:
        return [_summary(each) for each in await self._verbs.list()]

    async def get(self, name: str) -> QueueSummary:
        return _summary(await self._verbs.get(name))

    async def update(self, name: str, **limits: Unpack[LimitValues]) -> QueueSummary:
        return _summary(await self._verbs.update(name, **limits))

    async def pause(self, name: str) -> QueueSummary:
        return _summary(await self._verbs.pause(name))

    async def resume(self, name: str) -> QueueSummary:
        return _summary(await self._verbs.resume(name))


def _summary(info: QueueInfo) -> QueueSummary:
    workers = [
        WorkerSummary(each.name, each.activities, each.concurrency, each.last_seen)
        for each in info.workers or ()
    ]
    return QueueSummary(
        info.name,
        info.concurrency,
        info.rate,
        info.group_concurrency,
        info.group_rate,
        info.paused,
        info.depth,
        info.running,
        None if info.oldest_wait is None else info.oldest_wait.total_seconds(),
        None if info.workers is None else workers,
        info.unserved,
    )
