"""What a `Worker` and the engine tell each other. It is all plain data, and no pickle.

A worker takes a `Task`, and sends a `Report` of it now and then, the last with an outcome. Both
name the attempt by its ticket, which is never given out twice.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from aion_actors.model.written import Write

TAKE_SECONDS = 5.0
"""The longest that a worker's request for work is held. It should ask at least this often."""
MAX_ROOM = 1000
"""The most attempts that one worker may have."""
PRESENT_SECONDS = 3 * TAKE_SECONDS
"""How long after its last such request a worker still counts as one of a queue's."""


class Offer(NamedTuple):
    """Who a worker is, and what it can run. A `concurrency` of 0 says that it is leaving."""

    name: str
    queues: Sequence[str]
    activities: Sequence[str]
    concurrency: int


class Task(NamedTuple):
    """All of an attempt that a worker needs, but its code. Values are in their stored form."""

    ticket: bytes
    activity: str
    workflow_id: str
    attempt: int
    idempotency_key: str
    input_data: bytes
    details: bytes | None
    """Those of the last heartbeat."""
    limits: tuple[int, int, int]
    """`max_value_bytes`, `max_value_depth` and `max_stream_bytes`."""
    lease_seconds: float
    """With no report for this long, it is given to another worker."""
    is_timed: bool
    """Whether it has a timeout, which counts from the report that it has begun."""
    is_suspect: bool
    """Whether it may be what kills workers. It should run alone, once `began` has been heard."""
    headers_data: bytes = b""


class Raised(NamedTuple):
    """An exception. The retry policy is shown one of the first of `classes` that is loaded."""

    type: str
    message: str
    traceback: str = ""
    classes: Sequence[str] = ()
    """Its class and the bases of that, each as ``module:qualname``."""
    attributes: Mapping[str, object] | None = None
    """Those that are None, booleans, numbers or text."""
    members: Sequence[Raised] = ()
    """Those of an exception group."""


Outcome = tuple[str, bytes | str | Raised | None]
"""One of these:

* ``("result", an encoded value)``
* ``("failure", an encoded Failure)``, which is never retried
* ``("error", Raised)``, which the retry policy judges
* ``("refused", why)``: the result cannot be stored
* ``("unfit", why)``: the code cannot take the arguments, so the run stalls
* ``("returned", None)``: the worker gives it up, and it is to run elsewhere
"""


class Report(NamedTuple):
    """It renews the lease. To send one twice does no harm."""

    workflow_id: str
    ticket: bytes
    began: bool = True
    has_beaten: bool = False
    details: bytes | None = None
    first_write: int = 0
    """How many of the attempt's writes came before `writes`."""
    writes: Sequence[Write] = ()
    outcome: Outcome | None = None
    """Given once its body has stopped, even if it is no longer wanted."""


class Transport(Protocol):
    """A worker's way to the engine. Both calls block, and may be under way at the same time.

    They raise `InvalidValue` for a refusal. After any other error the worker tries again.
    """

    def take(self, offer: Offer, room: int, wait_seconds: float) -> list[Task] | None:
        """Lease up to `room` attempts, and wait that long for the first. None: no engine is up.

        It ends the wait of the same worker's earlier call.
        """

    def report(
        self, queues: Sequence[str], reports: Sequence[Report], timeout_seconds: float
    ) -> list[bool | None]:
        """For each, whether the attempt is still wanted, or None if it has to be sent again."""
