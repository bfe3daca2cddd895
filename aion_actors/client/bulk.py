"""Retrying, cancelling, terminating, signalling and deleting all the runs that pass a filter.

Each run gets the request that its handle would send. A page of them is sent together, and so shares
a commit; the next page waits for the answers, which leaves room for the engine's other work.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, Unpack

from aion_actors.client.calls import checked_reason
from aion_actors.client.gateway import Gateway
from aion_actors.client.histories import in_pages
from aion_actors.client.selection import Chosen, Selection
from aion_actors.client.start_options import signal_of
from aion_actors.history.filters import RunFilters
from aion_actors.model import errors
from aion_actors.model.errors import AionError, InvalidValue
from aion_actors.protocol import requests
from aion_actors.protocol.requests import Delivery, Request
from aion_actors.runtime.replies import Reply

MAX_REFUSALS = 100
_PAYLOAD_BYTES_AT_ONCE = 4 * 1024 * 1024


@dataclass
class BulkResult:
    """What a call such as `Engine.retry_many` did.

    Attributes:
        matched: How many runs passed the filters. It is the sum of the next four.
        done: Those whose request is recorded.
        refused: Those that cannot take it, like an open run that is to be deleted.
        skipped: Those that changed before their turn, as a child does when its parent is retried.
        queued: Those whose signal, cancel or terminate is stored until an engine is up.
        refusals: The reasons for up to 100 refusals, by workflow id. A wrong status comes last.
    """

    matched: int = 0
    done: int = 0
    refused: int = 0
    skipped: int = 0
    queued: int = 0
    refusals: dict[str, str] = field(default_factory=dict)


class BulkOptions(RunFilters, total=False):
    """What the bulk verbs take as keywords."""

    as_of: datetime | None
    on_progress: Callable[[int, int], object] | None


class Action(NamedTuple):
    """What to ask of each run."""

    verb: str
    request: Callable[[str, bytes], Request]
    """It takes the workflow id and the `only_if`."""
    payload_bytes: int = 0
    advice: str = ""
    """What the caller must know to repeat the call safely."""


RETRY = Action("retry", lambda id, only_if: requests.Retry(id, None, only_if=only_if))
DELETE = Action("delete", lambda id, only_if: requests.Delete(id, False, only_if=only_if))


def stopping(verb: str, reason: str | None) -> Action:
    kind, reason = (
        requests.Cancel if verb == "cancel" else requests.Terminate,
        checked_reason(reason),
    )
    return Action(verb, lambda id, only_if: kind(id, reason, only_if=only_if))


async def signalling(gateway: Gateway, name: str, payload: object, key: str | None) -> Action:
    """Without a key it makes one, or a call that was interrupted could never be finished."""
    advice = ""
    if key is None:
        key = f"bulk-{os.urandom(8).hex()}"
        advice = f"to repeat this and signal no run twice, give the key {key}"
    signal = signal_of((name, payload, key), await gateway.limits())

    def request(id: str, only_if: bytes) -> Request:
        return requests.Signal(id, *signal, only_if=only_if)

    return Action("signal", request, len(signal[1]), advice)


class AsyncBulkVerbs:
    """The part of `AsyncVerbs` that acts on many runs."""

    _gateway: Gateway

    async def retry_many(self, **filters: Unpack[BulkOptions]) -> BulkResult:
        """Retry each failed or stalled run that passes the ``filters`` of `list`, sharing commits.

        All the runs are listed before any is changed, so one that fails again is not retried twice.
        The oldest go first. A run is skipped if by its turn it has been deleted, retried or
        replaced, or no longer passes. The call does not wait for the runs' own work.

        If the call is interrupted, its exception says how far it got. Make the same call again to
        finish. With ``limit``, that takes the newest runs that match by then.

        Keyword Args:
            as_of: A datetime. Runs that were started, retried or ended since then are left out, so
                a repeated call with the same value retries no run twice.
            on_progress: A plain function of the runs done and their total, called after each page
                of up to 200. If it raises, the call stops.

        Raises:
            InvalidValue: There is no filter but ``limit``, or one is unknown, None or empty. For
                every run, give the present time as ``started_before``.
            NoEngine: No engine is up.
        """
        return await self._for_each(RETRY, filters)

    async def cancel_many(
        self, *, reason: str | None = None, **filters: Unpack[BulkOptions]
    ) -> BulkResult:
        """Cancel each open run that passes the ``filters``, and record the ``reason``.

        The keywords are those of `retry_many`. An entity is always ``running``, so it is refused
        unless ``type`` names its class.
        """
        return await self._for_each(stopping("cancel", reason), filters)

    async def terminate_many(
        self, *, reason: str | None = None, **filters: Unpack[BulkOptions]
    ) -> BulkResult:
        """Terminate each open run that passes the filters.

        ``reason`` and ``filters`` are as in `cancel_many`.
        """
        return await self._for_each(stopping("terminate", reason), filters)

    async def signal_many(
        self,
        name: str,
        payload: object = None,
        key: str | None = None,
        **filters: Unpack[BulkOptions],
    ) -> BulkResult:
        """Send the signal ``name``, with ``payload``, to each open run that passes the ``filters``.

        Those work as in `cancel_many`. A repeated call with the same ``key`` signals no run twice.
        Without one the call makes its own, and an exception that interrupts it gives that key.
        Durable supervisors are refused.
        """
        return await self._for_each(await signalling(self._gateway, name, payload, key), filters)

    async def delete_many(self, **filters: Unpack[BulkOptions]) -> BulkResult:
        """Delete each ended run that passes the ``filters``, which work as in `retry_many`."""
        return await self._for_each(DELETE, filters)

    async def _for_each(self, action: Action, options: Mapping[str, Any]) -> BulkResult:
        filters = dict(options)
        as_of, on_progress = filters.pop("as_of", None), filters.pop("on_progress", None)
        is_plain = callable(on_progress) and not inspect.iscoroutinefunction(on_progress)
        if on_progress is not None and not is_plain:
            raise InvalidValue("on_progress must be a plain def of the runs done and their total")
        with Selection(self._gateway, action.verb, filters, as_of) as selection:
            await selection.choose()
            return await carry_out(action, selection, on_progress)


async def carry_out(
    action: Action, selection: Selection, on_progress: Callable[[int, int], object] | None = None
) -> BulkResult:
    """Act on the runs that have been chosen."""
    result, dealt_with = BulkResult(selection.count), 0
    most_at_once = 1 + _PAYLOAD_BYTES_AT_ONCE // (action.payload_bytes + 1)
    # Kept apart, or thousands of them would crowd out the one refusal that is news.
    unfit = BulkResult()
    with _saying_how_far(action, result):
        async for page in selection.pages():
            for run in page:
                if run.refusal is not None:
                    _refuse(unfit, run, run.refusal)
            for generation in _generations([run for run in page if run.refusal is None]):
                for runs in in_pages(iter(generation), most_at_once):
                    await _send(action, selection, runs, result)
            dealt_with += len(page)
            if on_progress is not None:
                on_progress(dealt_with, result.matched)
    result.refused += unfit.refused
    room = MAX_REFUSALS - len(result.refusals)
    result.refusals.update(itertools.islice(unfit.refusals.items(), room))
    return result


def _generations(runs: list[Chosen]) -> list[list[Chosen]]:
    """A child waits for its parent's answer, since what is done to a parent may be done to it."""
    depths: dict[str | None, int] = {}
    generations = collections.defaultdict(list)
    for run in runs:
        depth = depths[run.workflow_id] = depths.get(run.parent_id, -1) + 1
        generations[depth].append(run)
    return list(generations.values())


async def _send(
    action: Action, selection: Selection, runs: list[Chosen], result: BulkResult
) -> None:
    gateway = selection.gateway
    asked = [action.request(run.workflow_id, selection.only_if(run)) for run in runs]
    had_engine = await gateway.has_engine()
    replies = await gateway.ask_together(asked)
    is_queued = asked[0].delivery is Delivery.QUEUED and not (
        had_engine and await gateway.has_engine()
    )
    stop = None
    for run, reply in zip(runs, replies, strict=True):
        if reply.error is None:
            result.queued += is_queued
            result.done += not is_queued
        elif isinstance(reply.error, errors.NotRunning | errors.WorkflowNotFound):
            result.skipped += 1
        elif _is_refusal(reply.error):
            _refuse(result, run, str(reply.error))
        else:
            stop = reply.error
    if stop is not None:
        raise stop
    if action is RETRY:
        await _await_children(gateway, replies)


async def _await_children(gateway: Gateway, replies: list[Reply[Any]]) -> None:
    """Children in other shards follow their parent's retry by the inbox, and they may be next."""
    for _ in range(max((each.value[1] for each in replies if each.error is None), default=0)):
        await gateway.ask_all(requests.Drain())


def _is_refusal(error: BaseException) -> bool:
    """Whether it is about one run, and so says nothing of the others."""
    is_general = isinstance(error, errors.NoEngine | errors.Closed | errors.StoreError)
    return isinstance(error, errors.StoreDamaged if is_general else AionError)


def _refuse(result: BulkResult, run: Chosen, reason: str) -> None:
    result.refused += 1
    if len(result.refusals) < MAX_REFUSALS:
        result.refusals[run.workflow_id] = reason


@contextlib.contextmanager
def _saying_how_far(action: Action, result: BulkResult) -> Iterator[None]:
    """The error speaks of one request, and may say that nothing was recorded."""
    try:
        yield
    except BaseException as error:
        count = result.done + result.queued
        so_far = f"the {action.verb} stopped after {count} of {result.matched} runs"
        so_far += f" ({action.advice})" if action.advice else ""
        if isinstance(error, errors.NoEngine | errors.Closed | errors.StoreError):
            raise type(error)(f"{so_far}; at the next: {error}") from error
        error.add_note(so_far)
        raise
