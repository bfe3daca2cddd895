"""All the operations on one engine or client."""

from __future__ import annotations

from aion_actors.client.verbs import AsyncVerbs
from aion_actors.history.reading import stored_route
from aion_actors.model.limits import Limits
from aion_actors.operations.bulk import Bulk
from aion_actors.operations.histories import Histories
from aion_actors.operations.overview import Overview
from aion_actors.operations.promises import Promises
from aion_actors.operations.queues import Queues
from aion_actors.operations.runs import Runs
from aion_actors.operations.schedules import Schedules
from aion_actors.operations.streams import Streams


class Operations:
    """Made from ``engine.aio`` or ``client.aio``. Its calls raise what those raise."""

    def __init__(self, verbs: AsyncVerbs) -> None:
        self.verbs = verbs
        self.runs = Runs(verbs)
        self.bulk = Bulk(verbs)
        self.promises = Promises(verbs)
        self.histories = Histories(verbs)
        self.streams = Streams(verbs)
        self.schedules = Schedules(verbs)
        self.queues = Queues(verbs)
        self.overview = Overview(verbs)

    @property
    def limits(self) -> Limits:
        """This and the two methods below block to read the store, so they are for commands."""
        return self.verbs._gateway.endpoint.read_limits()

    def has_engine(self) -> bool:
        """Whether any process runs the store's workflows now."""
        return self.verbs._gateway.endpoint.has_engine()

    def routed_version(self, workflow: str) -> int | None:
        """The version that `route` has set for its new runs, if any."""
        return stored_route(self.verbs._gateway.store, workflow)
