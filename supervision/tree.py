"""A handle on a running supervisor, and the runtime that can start one."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aion_actors.model.durations import Duration, wait_seconds
from aion_actors.model.errors import ChildStartError, Closed, InvalidValue, ProcessExited
from aion_actors.runtime import exits, process, requests, runtime as base
from aion_actors.runtime.blocking import blocking
from aion_actors.runtime.clock import Clock
from aion_actors.runtime.exits import brief
from aion_actors.runtime.messages import Invoke
from aion_actors.runtime.replies import CallbackReply, Reply
from aion_actors.runtime.state import Address, Pid, ProcessState
from aion_actors.supervision.specs import Child, Supervisor
from aion_actors.supervision.supervisor import SupervisorServer, is_supervisor

T = TypeVar("T")


class AsyncTree:
    """The calls of a `Tree`, for a process to await. They hold no thread."""

    def __init__(self, invoke: Callable[[Invoke], Awaitable[Any]]) -> None:
        self._invoke = invoke

    async def children(self) -> dict[str, Pid | None]:
        """Each child's pid by its id, in start order; None for one that is down."""
        return await self._call(lambda supervisor: supervisor.children())

    async def start_child(self, child: Child) -> Pid:
        """Add ``child`` last, start it and return its pid.

        Raises:
            ChildStartError: It failed to start, and is not kept.
        """
        return await self._call(lambda supervisor: supervisor.start_child(child))

    async def terminate_child(self, id: str) -> None:
        """Stop the child ``id``, with no restart. A temporary or dynamic one loses its spec."""
        await self._call(lambda supervisor: supervisor.terminate_child(id))

    async def restart_child(self, id: str) -> Pid:
        """Start the child ``id``, which is down, and return its pid.

        Raises:
            InvalidValue: It is running.
            ChildStartError: It failed to start.
        """
        return await self._call(lambda supervisor: supervisor.restart_child(id))

    async def delete_child(self, id: str) -> None:
        """Drop the spec of the child ``id``. Raises `InvalidValue` if it is running."""
        await self._call(lambda supervisor: supervisor.delete_child(id))

    async def _call(self, call: Callable[[SupervisorServer], Awaitable[T]]) -> T:
        value: T = await self._invoke(Invoke(call))
        return value


class Tree:
    """A handle on a running supervisor, from `Runtime.supervise` or `Runtime.tree`.

    Its methods block. They raise `InvalidValue` for an unknown or duplicate child id, and
    `ProcessExited` once the supervisor has ended. A child that calls one in its ``init``, for which
    the supervisor is waiting, gets `Deadlock`.

    Attributes:
        pid: The supervisor's `Pid`.
        aio: The same methods but `stop`, for a process or asyncio code to await.
    """

    def __init__(self, runtime: base.Runtime, pid: Pid) -> None:
        self._runtime = runtime
        self._verbs = AsyncTree(self._call_blocking)
        self.aio = AsyncTree(self._call_awaiting)
        self.pid = pid

    def __repr__(self) -> str:
        return f"<Tree {self.pid._state.describe()}>"

    children = blocking(AsyncTree.children)
    start_child = blocking(AsyncTree.start_child)
    terminate_child = blocking(AsyncTree.terminate_child)
    restart_child = blocking(AsyncTree.restart_child)
    delete_child = blocking(AsyncTree.delete_child)

    def stop(self, timeout: Duration | None = None) -> None:
        """Stop the children in reverse, then the supervisor. Stopping twice is harmless.

        Raises:
            TimeoutError: If the supervisor is still stopping after ``timeout``.
        """
        scheduler, state = self._runtime._scheduler, self.pid._state
        scheduler.refuse_to_block("`await ctx.offload(tree.stop)`")
        seconds = process.optional_seconds(timeout)
        scheduler.post(exits.ask_to_stop, state, "shutdown")
        with contextlib.suppress(ProcessExited):
            self._runtime.join(self.pid, seconds)

    async def _call_blocking(self, message: Invoke) -> Any:
        self._runtime._scheduler.refuse_to_block("`await tree.aio.method(...)`")
        return self._runtime.call(self.pid, message, timeout=None)

    async def _call_awaiting(self, message: Invoke) -> Any:
        scheduler = self._runtime._scheduler
        if scheduler.on_own_thread() and scheduler.current is not None:
            return await process.Process(scheduler.current).call(self.pid, message, timeout=None)
        return await asyncio.to_thread(self._runtime.call, self.pid, message, timeout=None)


class Runtime(base.Runtime):
    """A scheduler thread, with the processes and supervisors on it. It needs no engine or store.

    Use it in ``with``, or call `close`. Any thread may call its methods. A process uses those of
    its own `Process` instead, and gets `Deadlock` from one here that would block. Once the runtime
    has closed, spawning and sending raise `Closed`.

    Args:
        clock: The `Clock` for sleeps and timeouts in processes. By default, the machine's.
        offload_threads: How many calls of `Process.offload` can run on threads at once.
    """

    def __init__(self, *, clock: Clock | None = None, offload_threads: int = 32) -> None:
        super().__init__(clock=clock, offload_threads=offload_threads)
        # The trees that `supervise` has started, with how long each can take to stop.
        self._trees: dict[Tree, float] = {}

    def close(self, grace: Duration = 5) -> None:
        """Stop the trees, newest first, and then every other process.

        Each tree gets the sum of the finite ``shutdown`` times in its spec, plus ``grace``. To wait
        longer, call `Tree.stop` first. The other processes are sent ``"shutdown"``, servers get
        ``grace`` to terminate, and whatever is left is killed.
        """
        seconds = wait_seconds(grace, "grace")
        self._scheduler.refuse_to_block("close() from another thread")
        self._scheduler.is_closing = True
        try:
            self._stop_trees(seconds)
        finally:
            super().close(seconds)

    def supervise(self, supervisor: Supervisor, name: str | None = None) -> Tree:
        """Start a supervisor, and return its `Tree` once all its children have started.

        Args:
            supervisor: The tree to start.
            name: A name to register the supervisor under.

        Raises:
            ChildStartError: If a child fails to start. Those before it have been stopped.
        """
        if not isinstance(supervisor, Supervisor):
            raise InvalidValue(f"supervise takes an aion.Supervisor, not {brief(supervisor)}")
        self._scheduler.refuse_to_block("`await ctx.offload(runtime.supervise, supervisor)`")
        state = process.prepare(self._open(), SupervisorServer, (supervisor,), None)
        tree, seconds = Tree(self, state.pid), supervisor.stop_seconds()

        def start(started: Reply[None], state: ProcessState) -> None:
            # In one job, or a tree that starts and soon ends could look like one that never did.
            process.launch(state, name)
            requests.begin_init_wait(started, state)
            self._trees[tree] = seconds
            requests.begin_join(CallbackReply(lambda: self._trees.pop(tree)), state)

        try:
            self._wait_on(state, "supervise", None, start)
        except Closed:
            base._never_launched(state)
            raise
        except ProcessExited as exited:
            if isinstance(exited.reason, ChildStartError):
                raise exited.reason from exited.reason.__cause__
            raise
        return tree

    def tree(self, supervisor: Address) -> Tree:
        """Return the `Tree` of a running ``supervisor``, such as a nested one, by its pid or name.

        Raises:
            InvalidValue: If that process is not a running supervisor.
        """

        can_wait = not self._scheduler.on_own_thread()

        def find() -> Pid | None:
            state = self._scheduler.resolve(supervisor)
            if is_supervisor(state):
                return state.pid
            instantiated = state.ties is not None and state.ties.server is not None
            if can_wait and state.alive and state.graceful and not instantiated:
                return None  # Its first step, which is queued, will tell.
            raise InvalidValue(f"{state.describe()} is not a running supervisor")

        while (pid := self._ask(find)) is None:
            pass
        return Tree(self, pid)

    def _stop_trees(self, grace_seconds: float) -> None:
        for tree, seconds in reversed(list(self._trees.items())):
            with contextlib.suppress(TimeoutError, Closed):
                tree.stop(seconds + grace_seconds)
