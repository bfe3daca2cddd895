"""``engine.schedules``."""

from __future__ import annotations

import builtins
from typing import Any, Unpack

import attrs

from aion_actors.client.blocking_run import Run
from aion_actors.client.gateway import Gateway
from aion_actors.client.histories import read_events
from aion_actors.client.run import AsyncRun, find_run
from aion_actors.history import rows
from aion_actors.history.stream import Stream, read_stream
from aion_actors.model.errors import InvalidValue, several_commits
from aion_actors.model.events import Event
from aion_actors.protocol.requests import (
    CheckStart,
    CreateSchedule,
    DeleteSchedule,
    PauseSchedule,
    Request,
    TriggerSchedule,
    UpdateSchedule,
)
from aion_actors.protocol.schedules import (
    Record,
    ScheduleInfo,
    ScheduleOptions,
    Spec,
    check_options,
    check_schedule_name,
    not_scheduled,
    record_key,
    stream_id,
)
from aion_actors.runtime.blocking import blocking, finish
from aion_actors.workflow.definition import WorkflowCode


class AsyncSchedules:
    """``engine.aio.schedules``: the verbs of `Schedules`, as coroutines."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def create(
        self,
        name: str,
        workflow: WorkflowCode[Any] | str,
        /,
        *args: Any,
        **options: Unpack[ScheduleOptions],
    ) -> ScheduleInfo:
        """Start ``workflow(*args)`` at each tick. Repeating the same call changes nothing.

        Args:
            name: Up to 350 bytes. A run's id is this, ``@`` and the tick's time in UTC.
            workflow: A workflow or its name. Each run takes the version that is routed then, and
                stalls if the workflow is not loaded.
            args: The workflow's arguments, the same at each tick.
            options: See `ScheduleOptions`.

        Raises:
            IdConflict: A different schedule has this name.
            InvalidValue: An option is not valid, or the arguments do not fit the workflow.
        """
        spec = Spec(**await self._call(workflow, args), **check_options(options))
        return await self._change(CreateSchedule(check_schedule_name(name), attrs.asdict(spec)))

    async def update(
        self,
        name: str,
        workflow: WorkflowCode[Any] | str | None = None,
        /,
        *args: Any,
        **options: Unpack[ScheduleOptions],
    ) -> ScheduleInfo:
        """Change the schedule called `name`: the `options` that are given, as in `create`.

        Its `args` are replaced only together with its `workflow`.
        """
        if workflow is None and args:
            raise InvalidValue("to change a schedule's arguments, give its workflow before them")
        changes = check_options(options)
        if workflow is not None:
            changes |= await self._call(workflow, args)
        return await self._change(UpdateSchedule(check_schedule_name(name), changes))

    async def pause(self, name: str) -> ScheduleInfo:
        """Stop the ticks of `name`, and drop a buffered one. Ticks in a pause are never run."""
        return await self._change(PauseSchedule(check_schedule_name(name), paused=True))

    async def resume(self, name: str) -> ScheduleInfo:
        """Have the schedule called `name` go on from its next tick, after a `pause`."""
        return await self._change(PauseSchedule(check_schedule_name(name), paused=False))

    async def trigger(self, name: str) -> AsyncRun[Any] | None:
        """Tick `name` now, even if paused. Return the run, or None if it is skipped or buffered."""
        started = await self._gateway.ask(TriggerSchedule(check_schedule_name(name)))
        return None if started is None else await find_run(self._gateway, started)

    async def delete(self, name: str) -> None:
        """Remove the schedule called `name`, and its events. Its runs are left alone."""
        with several_commits("the schedule may have been stopped and not yet removed"):
            await self._gateway.ask(DeleteSchedule(check_schedule_name(name)))

    async def list(self) -> builtins.list[ScheduleInfo]:
        """Return every schedule, in order of name."""
        stored = rows.each_with_prefix(self._gateway.store, rows.SCHEDULES)
        found = await self._gateway.read(lambda: builtins.list(stored))
        return [ScheduleInfo.of(Record.read(row)) for _, row in found]

    async def history(self, name: str) -> builtins.list[Event]:
        """Return the latest 1,000 events of the schedule called `name`, oldest first.

        ``subscribe(family="schedule")`` follows them as they come. Each tick is a
        ``ScheduleTriggered``, with ``due_at`` and ``started_id``, which is None if ``overlap``
        skipped it. A tick that ``catch_up`` drops leaves no event.
        """
        store, id = self._gateway.store, stream_id(check_schedule_name(name))

        def find() -> Stream:
            stream = read_stream(store, id)
            # A stream outlives its schedule if the engine dies in the middle of `delete`.
            if stream is None or rows.read_row(store, record_key(name)) is None:
                raise not_scheduled(name)
            return stream

        return await read_events(self._gateway, await self._gateway.read(find), None)

    async def _change(self, request: Request) -> ScheduleInfo:
        return ScheduleInfo.of(Record.read(await self._gateway.ask(request)))

    async def _call(self, workflow: object, args: tuple[Any, ...]) -> dict[str, Any]:
        gateway = self._gateway
        limits, definition = await gateway.startable(workflow)
        input_data = definition.signature.pack(args, {}, limits)
        if not definition.version:
            told = await gateway.ask(CheckStart(definition.name, [input_data], None))
            input_data = told[1][0] if told else input_data
        return {"workflow_type": definition.name, "input_data": input_data}


class Schedules:
    """``engine.schedules`` and ``client.schedules``: starting workflows by the clock.

    An unknown name raises `ScheduleNotFound`. ``engine.aio.schedules`` has the same as coroutines.

    ``Engine.from_config`` creates, updates and deletes schedules to match aion.toml. That undoes an
    `update` or a `delete`, but not a `pause`. A schedule that was made in code is left alone unless
    the file has its name; from then on it belongs to the file. An engine that is opened without a
    file keeps every schedule.
    """

    def __init__(self, verbs: AsyncSchedules) -> None:
        self._verbs = verbs

    create = blocking(AsyncSchedules.create)
    update = blocking(AsyncSchedules.update)
    pause = blocking(AsyncSchedules.pause)
    resume = blocking(AsyncSchedules.resume)
    delete = blocking(AsyncSchedules.delete)
    list = blocking(AsyncSchedules.list)
    history = blocking(AsyncSchedules.history)

    def trigger(self, name: str) -> Run[Any] | None:
        """Tick `name` now, even if paused. Return the run, or None if it is skipped or buffered."""
        run = finish(self._verbs.trigger(name))
        return None if run is None else Run(run)
