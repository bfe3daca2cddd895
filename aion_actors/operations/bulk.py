"""Acting on all the runs that pass the filters, and saying beforehand which those are."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from aion_actors.client import bulk
from aion_actors.client.bulk import Action, BulkResult
from aion_actors.client.selection import Selection
from aion_actors.client.verbs import AsyncVerbs
from aion_actors.history.stream import read_stream
from aion_actors.model.times import to_datetime
from aion_actors.operations.filters import Filters
from aion_actors.operations.forms import Json, RunSummary
from aion_actors.operations.json_values import from_json
from aion_actors.operations.listing import summary_of

_RUNS_SHOWN = 10


@dataclass
class BulkPreview:
    """How many runs a bulk call would ask, and the oldest of them.

    Those `left_out` pass the filters, but are not for this verb, like ended runs for a cancel.
    Give `as_of` to the call, so that it takes no run that has begun or failed since.
    """

    count: int
    left_out: int
    runs: list[RunSummary]
    as_of: datetime


class Bulk:
    def __init__(self, verbs: AsyncVerbs) -> None:
        self._gateway = verbs._gateway

    async def signalling(self, name: str, payload: Json, key: str | None) -> Action:
        return await bulk.signalling(self._gateway, name, from_json(payload, "payload"), key)

    def selection(
        self, verb: str, filters: Filters, limit: int | None, as_of: datetime | None = None
    ) -> Selection:
        """A time that is given as a duration counts back from `as_of`."""
        given = {**filters.keywords(as_of, keep_empty=True), "limit": limit}
        return Selection(self._gateway, verb, given, as_of)

    async def act(
        self, action: Action, filters: Filters, limit: int | None, as_of: datetime | None
    ) -> BulkResult:
        with self.selection(action.verb, filters, limit, as_of) as selection:
            await selection.choose()
            return await bulk.carry_out(action, selection)

    async def preview(self, verb: str, filters: Filters, limit: int | None) -> BulkPreview:
        now = self._now()
        with self.selection(verb, filters, limit, now) as selection:
            return await self.choose(selection, now)

    async def choose(self, selection: Selection, as_of: datetime | None = None) -> BulkPreview:
        as_of = as_of or self._now()
        await selection.choose()
        count = selection.count - selection.unfit
        return BulkPreview(count, selection.unfit, await self._oldest(selection), as_of)

    def _now(self) -> datetime:
        return to_datetime(self._gateway.endpoint.scheduler.clock.wall_microseconds())

    async def _oldest(self, selection: Selection) -> list[RunSummary]:
        """The first few that would be asked."""
        store, ids = self._gateway.store, list[str]()
        async for page in selection.pages():
            ids += [run.workflow_id for run in page if run.refusal is None]
            if len(ids) >= _RUNS_SHOWN:
                break
        streams = (read_stream(store, id) for id in ids[:_RUNS_SHOWN])
        return await self._gateway.read(
            lambda: [summary_of(store, each) for each in streams if each]
        )
