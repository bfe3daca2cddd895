"""A worker's two calls, made through a store."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from aion_actors.client.gateway import Gateway
from aion_actors.model.ids import shard_of
from aion_actors.protocol.leases import Offer, Report, Task
from aion_actors.protocol.requests import FetchWork, ReportWork, Request, TakeWork
from aion_actors.runtime.blocking import blocking
from aion_actors.runtime.replies import CallbackReply, Reply

# How much longer than it asked to wait a take may go unanswered.
_PATIENCE_SECONDS = 10.0
_FETCH_SECONDS = 3.0


class AsyncWork:
    """The calls of `Transport`, as coroutines."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def take(self, offer: Offer, room: int, wait_seconds: float) -> list[Task] | None:
        request = TakeWork(offer, room, wait_seconds)
        taken = await self._gateway.ask(request, wait_seconds + _PATIENCE_SECONDS)
        if taken is None:
            return None
        tasks = {ticket: task for _, ticket, task in taken}
        # The queues' owner has only the attempts of its own runs.
        elsewhere = defaultdict(list)
        for workflow_id, ticket, task in taken:
            if task is None:
                elsewhere[self._shard_of(workflow_id)].append(ticket)
        fetches = {shard: FetchWork(shard, offer.queues, each) for shard, each in elsewhere.items()}
        for fetched in (await self._ask_each(fetches, _FETCH_SECONDS)).values():
            tasks.update((each[0], each) for each in fetched or ())
        return [Task(*each) for each in tasks.values() if each is not None]

    async def report(
        self, queues: Sequence[str], reports: Sequence[Report], timeout_seconds: float
    ) -> list[bool | None]:
        shards, by_shard = [self._shard_of(each.workflow_id) for each in reports], defaultdict(list)
        for shard, report in zip(shards, reports, strict=True):
            by_shard[shard].append(report)
        asked = {shard: ReportWork(shard, queues, each) for shard, each in by_shard.items()}
        answers = await self._ask_each(asked, timeout_seconds)
        # With no engine up none is wanted, since the next one begins them again.
        in_order = {shard: iter(each or itertools.repeat(False)) for shard, each in answers.items()}
        return [next(in_order[shard]) if shard in in_order else None for shard in shards]

    def _shard_of(self, workflow_id: str) -> int:
        return shard_of(workflow_id, self._gateway.store.shard_count)

    async def _ask_each(self, asked: Mapping[int, Request], seconds: float) -> dict[int, Any]:
        """Send them in one commit, and return the answers that come in time, by shard."""
        endpoint, parts = self._gateway.endpoint, dict[int, Reply[Any]]()

        def send(reply: Reply[None]) -> None:
            def answered() -> None:
                if all(each.done for each in parts.values()):
                    reply.succeed(None)

            parts.update({shard: CallbackReply(answered) for shard in asked})
            for shard, request in asked.items():
                endpoint.submit(parts[shard], request)

        if asked:
            with contextlib.suppress(TimeoutError):
                await self._gateway.call(send, timeout_seconds=seconds)
        answers = {}
        for shard, part in parts.copy().items():
            if not part.done:
                endpoint.scheduler.post(endpoint.withdraw, part, asked[shard])
            elif part.error is None:
                answers[shard] = part.value
        return answers


class StoreTransport:
    """The same calls, blocking."""

    def __init__(self, verbs: AsyncWork) -> None:
        self._verbs = verbs

    take = blocking(AsyncWork.take)
    report = blocking(AsyncWork.report)
