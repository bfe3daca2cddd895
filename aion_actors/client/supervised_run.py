"""A workflow as the child of a supervisor process."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from aion_actors.client.for_processes import WorkflowId, ask_patiently
from aion_actors.client.gateway import Gateway
from aion_actors.model.errors import Closed, Exit, InvalidValue, NotRunning, WorkflowNotFound
from aion_actors.protocol import requests
from aion_actors.runtime import durable
from aion_actors.runtime.messages import Down, Exited, Refusal, is_reason
from aion_actors.runtime.process import Process
from aion_actors.runtime.server import Server
from aion_actors.supervision.specs import Child

_REASON = "its supervisor is stopping it"


class SupervisedRun(Server):
    """The process that a supervisor has in the place of a run. Each of the two ends with the other.

    The exception is a stop that is not about this child. If the engine closes, the trees move to
    another node or a supervisor above is killed, the run stays open for the next to adopt.
    """

    async def init(self, ctx: Process, gateway: Gateway, child: Child) -> None:
        ctx.trap_exit = True
        self._gateway, self._run = gateway, WorkflowId(gateway, str(child.name))
        self._seconds, self._lineage = child.shutdown_seconds(), durable.lineage_of(ctx._state)
        self._has_ended = False
        try:
            limits, definition = await gateway.startable(child.start)
            ctx._state.label = definition.name
            input_data = definition.signature.pack(child.args, {}, limits)
            request = requests.Adopt(self._run.id, definition.name, definition.version, input_data)
            self._is_adopted = await ask_patiently(ctx, gateway, request)
        except Closed:
            raise Exit("shutdown") from None
        ctx.monitor(self._run)

    async def handle_call(self, ctx: Process, message: Any) -> Any:
        return Refusal(InvalidValue(f"this child is a workflow; use engine.get({self._run.id!r})"))

    async def handle_cast(self, ctx: Process, message: Any) -> None:
        await super().handle_info(ctx, message)

    async def handle_info(self, ctx: Process, message: Any) -> None:
        if type(message) is Down:
            self._has_ended = True
            raise Exit(message.reason)
        if type(message) is not Exited:
            await super().handle_info(ctx, message)
        elif not is_reason(message.reason, "normal"):
            raise Exit(message.reason)

    async def terminate(self, ctx: Process, reason: Any) -> None:
        with contextlib.suppress(NotRunning, WorkflowNotFound, Closed):
            if self._seconds is not None:
                await self._stop(ctx, requests.Cancel(self._run.id, _REASON), self._seconds)
            await self._stop(ctx, requests.Terminate(self._run.id, _REASON), 0)

    async def _stop(self, ctx: Process, request: requests.Request, seconds: float) -> None:
        if self._has_ended or self._stays_open():
            return
        await ask_patiently(ctx, self._gateway, request)
        with contextlib.suppress(TimeoutError):
            await ctx.receive(Down, None if seconds == math.inf else seconds)
            self._has_ended = True

    def _stays_open(self) -> bool:
        above = self._lineage[1:]
        if durable.is_leaving(self._lineage) or not all(each.alive for each in above):
            return True
        # A tree that fails to start stops only the runs that it has started itself.
        return self._is_adopted and not all(each.tied().initialised for each in above)


class EngineRuns:
    """An engine's runs, as its runtime sees them."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def by_id(self, workflow_id: str) -> WorkflowId:
        return WorkflowId(self._gateway, workflow_id)

    def as_process(self, child: Child) -> tuple[type[Server], tuple[Any, ...]]:
        """Return the behaviour and the arguments of the process for a child that is a workflow."""
        return SupervisedRun, (self._gateway, child)
