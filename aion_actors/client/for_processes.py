"""What a run's handle does for a process that has linked to it, or supervises it."""

from __future__ import annotations

import contextlib
from typing import Any

from aion_actors.client.gateway import Gateway
from aion_actors.history.refusals import failure_of
from aion_actors.model import events
from aion_actors.model.errors import (
    Closed,
    Exit,
    NoEngine,
    NotRunning,
    StoreError,
    WorkflowNotFound,
    is_outage,
)
from aion_actors.model.events import Event
from aion_actors.protocol import requests
from aion_actors.runtime.process import Process
from aion_actors.runtime.state import Durable

_RETRY_SECONDS = 1.0


class Followed(Durable):
    """The base of the handles on runs and entities."""

    __slots__ = ("_gateway",)

    _gateway: Gateway

    @property
    def _only_run(self) -> str | None:
        return None

    def _own_ending(self) -> Event | None:
        return None

    async def _aion_follow(self, ctx: Process) -> None:
        gateway, stall = self._gateway.awaiting, 0
        try:
            ending = await gateway.read(self._own_ending) if self._only_run else None
            while ending is None or isinstance(ending, events.WorkflowStalled):
                stall = 0 if ending is None else ending.seq
                ending, _ = await ask_patiently(ctx, gateway, requests.Result(self.id, stall))
        except WorkflowNotFound:
            raise Exit("noproc") from None
        except (Closed, StoreError) as error:
            raise Exit(error) from None
        is_completed = isinstance(ending, events.WorkflowCompleted)
        raise Exit("normal" if is_completed else failure_of(self.id, ending))

    async def _aion_cancel(self, ctx: Process, reason: str) -> None:
        request = requests.Cancel(self.id, reason, self._only_run)
        with contextlib.suppress(NotRunning, WorkflowNotFound, Closed):
            await ask_patiently(ctx, self._gateway.awaiting, request)


class WorkflowId(Followed):
    """All that a run's pid says of the run."""

    id: str = ""

    def __init__(self, gateway: Gateway, workflow_id: str) -> None:
        self._gateway, self.id = gateway, workflow_id


async def ask_patiently(ctx: Process, gateway: Gateway, request: requests.Request) -> Any:
    """Make a request that is safe to repeat. A store that is away for a while is not a crash."""
    while True:
        try:
            return await gateway.ask(request)
        except (StoreError, NoEngine) as error:
            if isinstance(error, StoreError) and not is_outage(error):
                raise
        await ctx.sleep(_RETRY_SECONDS)
