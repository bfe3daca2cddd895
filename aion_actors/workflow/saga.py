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
    """A block that runs its undo steps, last first, if a failure, timeout or cancel leaves it.

    Undo steps run one at a time, and carry on after a restart, so one may run twice. Meanwhile
    cancels and `Context.timeout` scopes are held back, and the run does not return or fail. An undo
    step that fails, after its own retries, is logged and skips no other. The block then raises
    `UndoFailed`.

    An undo step starts only once what it may undo has stopped. `Run.describe` lists under
    ``held_by`` what it waits for, and the wait is no part of its ``timeout``. It waits for:

    * Each attempt of the run, other than an undo step's, that has timed out or been cancelled and
      whose body still runs. A thread that never returns holds it until the process is restarted.
    * Each activity that the block, or a task started in it, has left open, with its retries. Start
      an activity before the block if it is to outlast the saga, or else cancel it before leaving.

    It does not wait for child workflows, so give a child a saga of its own. An engine that closes,
    or hands a shard to another node, waits ``shutdown_grace`` for running bodies. The next engine
    cannot see one that outlasts that, so end the process after closing, as ``aion serve`` does.

    A crash, hibernation and an engine's stop undo nothing, since the run will be replayed.
    `Run.terminate`, a run timeout and `Context.continue_as_new` undo nothing, and cut undo steps
    short. A task that is still waiting when the run ends is dropped with its saga: to undo that,
    cancel the task and await it. A fork stalls before it undoes steps that it has inherited, until
    it is retried.
    """

    def __init__(self, ctx: RunContext, prepare: Prepare) -> None:
        self._ctx = ctx
        self._prepare = prepare
        self._undos: list[Callable[[], Handle[Any]]] | None = None

    def undo(self, activity: Activity[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Add an undo step: ``activity``, with a copy of ``args`` and ``kwargs`` as they are now.

        Raises:
            InvalidValue: The arguments do not fit the activity, or the block is not open.
        """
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
