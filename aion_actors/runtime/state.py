"""What a process is made of, and the pid that names it."""

from __future__ import annotations

import contextvars
import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Final, Protocol

from aion_actors.model.errors import InvalidValue
from aion_actors.runtime.alarms import Alarms
from aion_actors.runtime.clock import Clock
from aion_actors.runtime.dispatcher import Dispatcher

if TYPE_CHECKING:
    import pykka

    from aion_actors.runtime.dirty import LoopWorker, ThreadPool

RECEIVING: Final = "receive"

# One series for all runtimes in this interpreter, so that no two pids ever print alike.
_numbers = itertools.count(1)


class Owed(Protocol):
    """A reply, as the process that must settle it sees it."""

    done: bool

    def succeed(self, value: Any) -> None: ...
    def fail(self, error: BaseException) -> None: ...


class _Registry(Protocol):
    def add(self, name: str, state: ProcessState) -> None: ...
    def remove(self, name: str) -> None: ...
    def get(self, name: str, /) -> ProcessState | None: ...
    def whereis(self, name: str) -> Pid | None: ...
    def members(self, group: str) -> list[Pid]: ...


class ProcessHost(Dispatcher, Protocol):
    """What a process may use of its scheduler. The loop that runs processes is no part of it."""

    processes: dict[ProcessState, None]
    ready: deque[ProcessState]
    dying: deque[ProcessState]
    current: ProcessState | None
    restarts: Counter[str]
    budget: int
    closed: bool
    clock: Clock
    alarms: Alarms
    offload_pool: ThreadPool
    loop_worker: LoopWorker
    client: Any
    runs: Any
    is_closing: bool
    handing_over: ProcessState | None

    @property
    def names(self) -> _Registry: ...
    def resolve(self, address: Address | Durable) -> ProcessState: ...
    def wake(self, state: ProcessState) -> None: ...
    def request(self, function: Callable[..., object], reply: Owed, *args: object) -> None: ...
    def on_own_thread(self) -> bool: ...


class Pid:
    """A process's address, as ``spawn`` returns it. It is never reused, and keeps the result."""

    __slots__ = ("_state",)

    # Set by the state that makes it: an `__init__` would be one more call in every spawn.
    _state: ProcessState

    def __repr__(self) -> str:
        return f"<pid {self._state.number}>"

    def __deepcopy__(self, memo: object) -> Pid:
        return self

    def __copy__(self) -> Pid:
        return self


class Durable:
    """The base of the handles on runs and entities, which a process can use as it does a pid.

    The first two methods are each the body of a process.
    """

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def id(self) -> str: ...

    async def _aion_follow(self, ctx: Any) -> None:
        """Wait for the run's end, and exit for the reason that it gives."""
        raise NotImplementedError

    async def _aion_cancel(self, ctx: Any, reason: str) -> None:
        raise NotImplementedError

    async def _aion_call(self, message: object, timeout_seconds: float | None) -> Any:
        """For the calling process to await."""
        raise self._takes_no_messages()

    def _aion_cast(self, message: object, reply: Owed) -> None:
        """Send it at once, from any thread. `reply` is settled on the handle's own scheduler."""
        raise self._takes_no_messages()

    def _takes_no_messages(self) -> InvalidValue:
        return InvalidValue(f"{self!r} takes no calls or casts; use its signal or update")


class Ref:
    """The name of one monitor, as `Process.monitor` returns it. It is equal only to itself."""

    __slots__ = ("_target", "_watcher")

    def __init__(self, watcher: ProcessState, target: ProcessState | None) -> None:
        self._watcher = watcher
        self._target = target

    def __repr__(self) -> str:
        return f"<ref {id(self):x}>"


class Ties:
    """A process's connections to others. Many have none, so this is made on first use.

    The dicts are ordered sets: signals go out in the order the ties were made. Most have a link
    and no more, so the other dicts are made on first use too.
    """

    __slots__ = (
        "actor_ref",
        "awaiting_init",
        "blocked",
        "calling",
        "dependents",
        "followers",
        "initialised",
        "links",
        "monitors",
        "parent",
        "server",
        "watching",
    )

    def __init__(self) -> None:
        self.links: dict[ProcessState, None] = {}
        self.monitors: dict[Ref, None] | None = None
        self.watching: dict[Ref, None] | None = None
        # Its links to runs by workflow id, and its monitors of them by ref.
        self.followers: dict[object, Any] | None = None
        self.parent: ProcessState | None = None
        # Calls and joins that this process's end must settle; True marks a join.
        self.dependents: dict[Owed, bool] | None = None
        # Messages waiting for room, by who waits; True if getting in is all that is waited for.
        self.blocked: OrderedDict[Owed, tuple[object, bool]] | None = None
        self.calling: tuple[ProcessState, Owed] | None = None
        self.actor_ref: pykka.ActorRef[Any] | None = None
        # A server's instance, whether its `init` has returned, and who waits for that.
        self.server: object = None
        self.initialised = False
        self.awaiting_init: tuple[Owed, ...] = ()

    def reach_others(self) -> bool:
        """Whether the process's end must be made known to anyone."""
        return bool(self.links or self.dependents or self.monitors or self.watching or self.blocked)


class ProcessState:
    """Everything the scheduler knows of one process. Only its thread may change this."""

    __slots__ = (
        "alive",
        "capacity",
        "context",
        "coroutine",
        "front",
        "graceful",
        "holds_run",
        "interrupt",
        "label",
        "last_message",
        "messages",
        "name",
        "number",
        "parked",
        "pid",
        "reason",
        "result",
        "scheduler",
        "skipped",
        "skipped_by",
        "stopping",
        "ties",
        "trap_exit",
    )

    def __init__(self, scheduler: ProcessHost, label: str, capacity: int | None) -> None:
        self.scheduler = scheduler
        self.number = next(_numbers)
        self.pid = Pid()
        self.pid._state = self
        self.label = label
        self.name: str | None = None
        # The id of the workflow whose process it is, or was.
        self.holds_run: str | None = None
        # None once the process has been buried, which follows `alive` turning false.
        self.coroutine: Coroutine[Any, Any, Any] | None = None
        # Its own context variables: all processes share the thread's otherwise.
        self.context = contextvars.Context()
        self.alive = True
        self.parked: str | None = None
        self.interrupt: BaseException | None = None
        self.trap_exit = False
        # A graceful process is asked to stop, not dropped, by any exit signal but a kill.
        self.graceful = False
        self.stopping: Stopping | None = None
        self.capacity = capacity
        # The mailbox is two lists, since an empty deque would all but double an idle process.
        # Senders append to `messages`. The receiver pops from `front`, which has older ones in
        # reverse, and turns `messages` over to become it when it runs out. It parks as `RECEIVING`
        # only with `front` empty and `messages` None, so what wakes it goes straight to the front.
        self.messages: list[Any] | None = None
        self.front: list[Any] | None = None
        # Messages older than all of those, none of which matches `skipped_by`.
        self.skipped: deque[Any] | None = None
        self.skipped_by: Match | None = None
        self.last_message: object = NO_MESSAGE
        self.ties: Ties | None = None
        self.reason: object = None
        self.result: object = None

    def tied(self) -> Ties:
        """The process's ties, made now if it had none."""
        if self.ties is None:
            self.ties = Ties()
        return self.ties

    def owe(self, reply: Owed, *, is_join: bool) -> None:
        """Have the process's end settle `reply`, unless that is withdrawn first."""
        ties = self.ties or self.tied()
        if ties.dependents is None:
            ties.dependents = {}
        ties.dependents[reply] = is_join

    def describe(self) -> str:
        """How logs and errors refer to the process."""
        return f"<pid {self.number}> ({self.label if self.name is None else repr(self.name)})"


class Stopping(BaseException):
    """Raised in a graceful process to make it wind up and end with `reason`."""

    def __init__(self, reason: object) -> None:
        super().__init__(reason)
        self.reason = reason


Match = type | tuple[type, ...] | Callable[[Any], object]
Address = Pid | str

NO_MESSAGE: Final = object()
