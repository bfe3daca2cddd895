"""``engine.queues``."""

from __future__ import annotations

import builtins
from typing import Unpack

from aion_actors.client.gateway import Gateway
from aion_actors.history import rows
from aion_actors.model.queues import LimitValues, Queue, check_limits, name_of
from aion_actors.protocol.queues import (
    QueueInfo,
    QueueRecord,
    find_record,
    info_of,
    read_records,
    record_key,
)
from aion_actors.protocol.requests import UpdateQueue
from aion_actors.runtime.blocking import blocking


class AsyncQueues:
    """``engine.aio.queues``: the verbs of `Queues`, as coroutines."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def update(self, queue: Queue | str, /, **limits: Unpack[LimitValues]) -> QueueInfo:
        """Change those `limits` of `queue` that are given, named as in `Queue`. None removes one.

        A lower limit stops nothing that has begun. The change is stored, and stands until an engine
        is opened whose declaration of that same limit has changed.
        """
        check_limits(limits)
        return await self._change(UpdateQueue(name_of(queue), dict(limits), None))

    async def pause(self, queue: Queue | str) -> QueueInfo:
        """Have `queue` admit nothing until `resume`. Work still joins; what has begun goes on."""
        return await self._change(UpdateQueue(name_of(queue), {}, True))

    async def resume(self, queue: Queue | str) -> QueueInfo:
        """Have `queue` admit work again after a `pause`."""
        return await self._change(UpdateQueue(name_of(queue), {}, False))

    async def get(self, queue: Queue | str) -> QueueInfo:
        """Return the limits of `queue`, and how much work waits in it and is under way."""
        store, name = self._gateway.store, name_of(queue)
        return await self._gateway.read(
            lambda: info_of(store, find_record(store, name), self._now())
        )

    async def list(self) -> builtins.list[QueueInfo]:
        """Return every queue, in order of name."""
        store = self._gateway.store
        return await self._gateway.read(
            lambda: [info_of(store, each, self._now()) for each in read_records(store)]
        )

    async def _change(self, request: UpdateQueue) -> QueueInfo:
        store, as_changed = self._gateway.store, await self._gateway.ask(request)

        def read() -> QueueInfo:
            # An activity's own queue is gone as soon as it is neither paused nor in use.
            row = rows.read_row(store, record_key(request.queue)) or as_changed
            return info_of(store, QueueRecord.read(row), self._now())

        return await self._gateway.read(read)

    def _now(self) -> int:
        return self._gateway.endpoint.scheduler.clock.wall_microseconds()


class Queues:
    """``engine.queues`` and ``client.queues``: reading and changing queues.

    A verb takes a `Queue` or its name, and raises `InvalidValue` if there is no such queue. Those
    that change a queue need a running engine. ``engine.aio.queues`` has the same as coroutines.
    """

    def __init__(self, verbs: AsyncQueues) -> None:
        self._verbs = verbs

    update = blocking(AsyncQueues.update)
    pause = blocking(AsyncQueues.pause)
    resume = blocking(AsyncQueues.resume)
    get = blocking(AsyncQueues.get)
    list = blocking(AsyncQueues.list)
