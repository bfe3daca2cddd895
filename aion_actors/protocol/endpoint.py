"""What the verbs need of the process that they are called in."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any, Protocol

from aion_actors.model.errors import Closed
from aion_actors.model.limits import Limits
from aion_actors.protocol.requests import Request
from aion_actors.protocol.subscriptions import Subscription
from aion_actors.runtime.replies import Reply
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.runtime.state import Pid
from aion_actors.stores.contract import Store
from aion_actors.workflow.registry import Registry


class Endpoint(Protocol):
    """Any thread may use it, except for `submit` and `withdraw`, which are for the scheduler's."""

    scheduler: Scheduler
    store: Store
    registry: Registry
    closed: bool

    @property
    def is_owner(self) -> bool:
        """Whether this process owns a shard."""

    @property
    def is_node(self) -> bool:
        """Whether it runs the store's workflows, or in a cluster is ready to."""

    @property
    def sees_every_commit(self) -> bool: ...

    def closed_error(self) -> Closed: ...

    def stuck_for(self) -> str | None:
        """Return why the scheduler is stuck, while it is."""

    def has_engine(self) -> bool:
        """Return whether any process runs the store's workflows now. This may read the store."""

    def read_limits(self) -> Limits:
        """Return an engine's own. A client reads those of the store's latest owner."""

    def advertise(self) -> None:
        """Tell a cluster's other nodes what this one has loaded. This may wait for the store."""

    def pid_of(self, workflow_id: str, run_id: str | None) -> Pid | None: ...

    def submit(self, reply: Reply[Any], request: Request, shard: int | None = None) -> None:
        """For the owner of `shard`, if that is given. However it goes, the caller is answered."""

    def withdraw(self, reply: Reply[Any], request: Request) -> None:
        """The caller has stopped waiting. What has been sent stays sent."""

    def subscribe(self, id: str | None, subscription: Subscription) -> bool:
        """Return False if it may miss events until every owner has answered a `Follow`."""


def unheard_owners(
    owners: Iterable[Mapping[int, int]], asked: Set[tuple[int, int]]
) -> list[tuple[int, int]]:
    """For each owner that has not been `asked`, return a shard and epoch to reach it by.

    An owner is given as its shards' epochs. An answer was an owner's only if that still has the
    shard afterwards, at the same epoch.
    """
    return [min(epochs.items()) for epochs in owners if epochs and asked.isdisjoint(epochs.items())]
