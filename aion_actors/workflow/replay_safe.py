"""The random generator, the logger and the timeout scope that a `Context` gives out."""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import MutableSequence
from typing import Any

from aion_actors.history.run_history import seq_of
from aion_actors.model.ids import random_seed
from aion_actors.nif import determinism, query_pump, run, timeout
from aion_actors.nif.context import RunContext
from aion_actors.workflow.handles import blamed, started

_logger = logging.getLogger("aion_actors.workflow")


class RunRandom(random.Random):
    """A Mersenne Twister seeded by the run.

    Python promises that only `random()` stays the same between versions, so the ways in which
    integers and orders are drawn from it are fixed here.
    """

    def __init__(self, ctx: RunContext) -> None:
        self._ctx, self._is_seeded_by_code = ctx, False
        # Not `__init__`, which calls our `seed`: a query may be the first to touch the generator.
        self._follow_run()

    def _follow_run(self) -> None:
        """Take the run's seed, which changes in a fork, unless the code has chosen its own."""
        if not self._is_seeded_by_code:
            super().seed(random_seed(self._ctx.seed))

    def seed(self, a: Any = None, version: int = 2) -> None:
        started(self._ctx, determinism.draw(self._ctx))
        super().seed(random_seed(self._ctx.seed) if a is None else a, version)
        self._is_seeded_by_code = a is not None

    def setstate(self, state: tuple[Any, ...]) -> None:
        started(self._ctx, determinism.draw(self._ctx))
        super().setstate(state)
        self._is_seeded_by_code = True

    def random(self) -> float:
        started(self._ctx, determinism.draw(self._ctx))
        return super().random()

    def getrandbits(self, k: int, /) -> int:
        started(self._ctx, determinism.draw(self._ctx))
        return super().getrandbits(k)

    def gauss(self, mu: float = 0.0, sigma: float = 1.0) -> float:
        # The inherited one keeps a value in hand, which a query could take unnoticed.
        return self.normalvariate(mu, sigma)

    def shuffle(self, x: MutableSequence[Any]) -> None:
        for index in range(1, len(x)):
            other = self._randbelow(index + 1)
            x[index], x[other] = x[other], x[index]

    def _randbelow(self, n: int) -> int:
        # With 64 bits to spare, the remainder's bias cannot be observed.
        return self.getrandbits(n.bit_length() + 64) % n


class RunLogger(logging.LoggerAdapter[logging.Logger]):
    """Silent on replay. Its records carry `workflow_id` and `run_id`."""

    def __init__(self, ctx: RunContext, run_id: str) -> None:
        super().__init__(_logger, {"workflow_id": ctx.workflow_id, "run_id": run_id})
        self._ctx = ctx

    def isEnabledFor(self, level: int) -> bool:
        ctx = self._ctx
        speaking = ctx.live or ctx.read_only == query_pump.IN_QUERY
        return speaking and not ctx.gone and super().isEnabledFor(level)

    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        kwargs["extra"] = {**(self.extra or {}), **(kwargs.get("extra") or {})}
        return msg, kwargs


class Timeout:
    """``async with ctx.timeout(duration)``."""

    __slots__ = ("_ctx", "_scope", "_seconds")

    def __init__(self, ctx: RunContext, seconds: float | None) -> None:
        self._ctx = ctx
        self._seconds = seconds
        self._scope: timeout.Scope | None = None

    async def __aenter__(self) -> None:
        if self._seconds is not None:
            self._scope = started(self._ctx, timeout.enter(self._ctx, self._seconds))

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        scope, self._scope = self._scope, None
        if scope is None:
            return
        expired = started(self._ctx, timeout.leave(self._ctx, scope))
        if expired is True and isinstance(run.unwinding(self._ctx, error), asyncio.CancelledError):
            timed_out = TimeoutError(f"timed out after {self._seconds:g} s")
            raise blamed(self._ctx, timed_out, seq_of(scope.deadline.tick or 0)) from error
