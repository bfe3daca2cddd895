"""The verbs on a run, as blocking calls."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, Generic, Self, TypeVar, overload

from aion_actors.client.run import AsyncRun, Identified
from aion_actors.model.durations import Duration
from aion_actors.runtime.blocking import blocking, finish

R_co = TypeVar("R_co", covariant=True)
T = TypeVar("T")


class Run(Identified, Generic[R_co]):
    """A run. Each call blocks until what it does is durable, and any thread may make it."""

    __slots__ = ("_verbs",)

    def __init__(self, verbs: AsyncRun[R_co]) -> None:
        super().__init__(
            verbs._gateway, verbs._identity, pinned=verbs._pinned, started=verbs._started
        )
        self._verbs = verbs

    signal = blocking(AsyncRun.signal)
    status = blocking(AsyncRun.status)
    history = blocking(AsyncRun.history)
    describe = blocking(AsyncRun.describe)
    cancel = blocking(AsyncRun.cancel)
    terminate = blocking(AsyncRun.terminate)
    pause = blocking(AsyncRun.pause)
    resume = blocking(AsyncRun.resume)
    discard = blocking(AsyncRun.discard)
    delete = blocking(AsyncRun.delete)

    # `blocking` would lose the result's type in these.

    def retry(self, from_seq: int | None = None) -> Self:
        """Revive the run or follow it with another, as `AsyncRun.retry` does."""
        self._identity = finish(self._verbs.retry(from_seq))._identity
        return self

    def fork(self, from_seq: int | None = None, id: str | None = None) -> Run[R_co]:
        """Start a new id that inherits this run's steps, as `AsyncRun.fork` does."""
        return Run(finish(self._verbs.fork(from_seq, id)))

    @overload
    def update(
        self,
        name: Callable[..., Awaitable[T]],
        *args: Any,
        key: str | None = None,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    def update(
        self, name: str, *args: Any, key: str | None = None, timeout: Duration | None = None
    ) -> Any: ...
    def update(self, name: Any, *args: Any, **options: Any) -> Any:
        """Call an `@update` method, as `AsyncRun.update` does."""
        return finish(self._verbs.update(name, *args, **options))

    def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the result. Raises `WorkflowFailed`, `WorkflowStalled` or `TimeoutError`."""
        return finish(self._verbs.result(timeout))

    @overload
    def query(
        self,
        name: Callable[..., T],
        *args: Any,
        timeout: Duration | None = 10,
        allow_ended: bool = False,
    ) -> T: ...
    @overload
    def query(
        self, name: str, *args: Any, timeout: Duration | None = 10, allow_ended: bool = False
    ) -> Any: ...
    def query(self, name: Any, *args: Any, **options: Any) -> Any:
        """Ask the run about its state, as `AsyncRun.query` does."""
        return finish(self._verbs.query(name, *args, **options))
