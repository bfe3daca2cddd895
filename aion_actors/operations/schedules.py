"""Schedules."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any, Unpack

from aion_actors.client.verbs import AsyncVerbs
from aion_actors.operations.event_records import event_record
from aion_actors.operations.forms import EventRecord, Json, ScheduleSummary, Triggered
from aion_actors.operations.json_values import to_json
from aion_actors.operations.runs import arguments
from aion_actors.protocol.schedules import ScheduleInfo, ScheduleOptions


class Schedules:
    """A workflow is a name or the code, and its arguments are parsed JSON."""

    def __init__(self, verbs: AsyncVerbs) -> None:
        self._verbs = verbs.schedules

    async def list(self) -> builtins.list[ScheduleSummary]:
        return [_summary(each) for each in await self._verbs.list()]

    async def create(
        self, name: str, workflow: Any, args: Sequence[Json], **options: Unpack[ScheduleOptions]
    ) -> ScheduleSummary:
        return _summary(await self._verbs.create(name, workflow, *arguments(args), **options))

    async def update(
        self, name: str, workflow: Any, args: Sequence[Json], **options: Unpack[ScheduleOptions]
    ) -> ScheduleSummary:
        """With None for `workflow`, it and its arguments stay."""
        return _summary(await self._verbs.update(name, workflow, *arguments(args), **options))

    async def pause(self, name: str) -> ScheduleSummary:
        return _summary(await self._verbs.pause(name))

    async def resume(self, name: str) -> ScheduleSummary:
        return _summary(await self._verbs.resume(name))

    async def trigger(self, name: str) -> Triggered:
        before = await self._find(name)
        if (run := await self._verbs.trigger(name)) is not None:
            return Triggered(run.id, "started")
        after = await self._find(name)
        if before is None or after is None or after.overlap != "buffer_one":
            return Triggered(None, "skipped")
        # There is room for one tick. It may have been taken, and freed, since the first read.
        was_full = before.buffered_id is not None and after.buffered_id == before.buffered_id
        return Triggered(None, "skipped" if was_full else "buffered")

    async def delete(self, name: str) -> None:
        await self._verbs.delete(name)

    async def history(self, name: str) -> builtins.list[EventRecord]:
        return [event_record(each) for each in await self._verbs.history(name)]

    async def _find(self, name: str) -> ScheduleInfo | None:
        return next((each for each in await self._verbs.list() if each.name == name), None)


def _summary(info: ScheduleInfo) -> ScheduleSummary:
    return ScheduleSummary(
        info.name,
        info.workflow,
        to_json(info.args),
        info.cron,
        None if info.every is None else info.every.total_seconds(),
        info.timezone,
        info.overlap,
        info.catch_up,
        info.paused,
        info.next_at,
        info.last_id,
        info.buffered_id,
    )
