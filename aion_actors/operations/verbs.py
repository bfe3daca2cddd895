"""All the operations on one engine or client."""

from __future__ import annotations

from aion_actors.engine.verbs import AsyncVerbs
from aion_actors.operations.histories import Histories
from aion_actors.operations.overview import Overview
from aion_actors.operations.runs import Runs
from aion_actors.operations.schedules import Schedules


class Operations:
    """Made from ``engine.aio`` or ``client.aio``. Its calls raise what those raise."""

    def __init__(self, verbs: AsyncVerbs) -> None:
        self.verbs = verbs
        self.runs = Runs(verbs)
        self.histories = Histories(verbs)
        self.schedules = Schedules(verbs)
        self.overview = Overview(verbs)
