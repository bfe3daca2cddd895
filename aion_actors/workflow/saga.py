"""``async with ctx.saga()``."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, ParamSpec, Self

from aion_actors.model.errors import Failure, InvalidValue, UndoFailed
from aion_actors.nif import run, task
from aion_actors.nif.activity import SagaBlock, mark_as_undo, saga_blocks
from aion_actors.nif.context import RunContext
from aion_actors.runtime.exits import brief
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.crashes import NeedsRetry
from aion_actors.workflow.handles import Handle, started

logger = logging.getLogger("aion_actors")

P = ParamSpec("P")

_UNDOES_INHERITED = (
    "it is a fork, and a saga is about to undo steps that it inherited. Its original may rely on "
    "those, or have undone them already. Call retry() to undo them, or terminate the fork to leave "
    "them and its own steps as they are"
)

Prepare = Callable[[Activity[..., Any], tuple[Any, ...], dict[str, Any]], Callable[[], Handle[Any]]]


class Saga:
    """Undoes its steps, in reverse, when an outcome leaves the block. A crash undoes nothing."""

    def __init__(self, ctx: RunContext, prepare: Prepare) -> None:
        self._ctx = ctx
        self._prepare = prepare
        self._undos: list[Callable[[], Handle[Any]]] | None = None

    def undo(self, activity: Activity[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Have the activity run, with the arguments as they are now, should the block fail."""
        if self._undos is None:
            raise InvalidValue("saga.undo works only inside `async with ctx.saga() as saga`")
        self._undos.append(self._prepare(activity, args, kwargs))
        self._block.has_undos = True

    async def __aenter__(self) -> Self:
        self._undos = []
        self._block, self._seed = SagaBlock(), self._ctx.seed
        saga_blocks.set((*saga_blocks.get(), self._block))
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        undos, self._undos = self._undos, None
        self._block.has_undos = False
        saga_blocks.set(tuple(each for each in saga_blocks.get() if each is not self._block))
        if not undos or self._ctx.gone or (cause := run.unwinding(self._ctx, error)) is None:
            return
        errors: list[BaseException] = []
        started(self._ctx, task.shield(self._ctx, 1))
        for undo in reversed(undos):
            if self._needs_consent():
                self._ctx.halt(NeedsRetry(_UNDOES_INHERITED))
                return
            handle = undo()
            mark_as_undo(handle._source, self._block)
            try:
                await handle
            except Failure as failure:
                errors.append(failure)
                # Nobody may be left to see `UndoFailed`, as when the saga has lost a race.
                if self._ctx.live:
                    logger.warning(
                        "Workflow %r could not undo a step: %s",
                        self._ctx.workflow_id,
                        brief(failure),
                    )
        task.shield(self._ctx, -1)
        if errors:
            raise UndoFailed(cause, errors) from error

    def _needs_consent(self) -> bool:
        """Whether this is a fork, and the block began under the seed of one of its forebears.

        Nothing ties an undo to its step, so we cannot run only those of the fork's own steps.
        """
        ctx = self._ctx
        is_inherited = ctx.seed != self._seed
        return is_inherited and ctx.live and ctx.history.retried_stall != _UNDOES_INHERITED
