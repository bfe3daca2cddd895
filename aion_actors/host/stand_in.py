"""Answering callers from the watchdog's thread, for a scheduler that nothing can interrupt.

It may yet go on, and then does so from where it was.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import Any

from aion_actors.host import frozen_owner
from aion_actors.host.endpoint import StoreEndpoint
from aion_actors.model.errors import NoEngine
from aion_actors.protocol import requests
from aion_actors.runtime.replies import Reply
from aion_actors.runtime.scheduler import Job
from aion_actors.runtime.watchdog import Meter

logger = logging.getLogger("aion_actors")


class StuckCommits:
    """Notices a commit that waits for a frozen process. The watchdog calls `look` at each tick."""

    def __init__(self, endpoint: StoreEndpoint) -> None:
        self._endpoint, self._scheduler = endpoint, endpoint.scheduler
        self._commit_meter = Meter()
        # The commit that has last been acted on.
        self._handled: object = None

    @property
    def is_stuck(self) -> bool:
        return self._handled is not None and self._handled is self._endpoint.remote.owner.committing

    def look(self) -> None:
        owner = self._endpoint.remote.owner
        commit = owner.committing
        self._commit_meter.watch(self._scheduler.actor.thread, commit)
        if commit is self._handled or self._commit_meter.seconds < frozen_owner.SILENT_SECONDS:
            return
        self._handled = commit
        reason = (
            f"the store has taken no write for {frozen_owner.SILENT_SECONDS:g} s; its owner or "
            "another process may be frozen in the middle of a commit"
        )
        logger.warning("Calls fail for now, because %s", reason)
        with owner.commit_ending:
            if commit is not None and owner.committing is commit:
                refuse_callers(self._endpoint, reason, lambda: owner.committing is commit, commit)


def refuse_callers(
    endpoint: StoreEndpoint,
    reason: str,
    is_stuck: Callable[[], bool],
    callers: Iterable[tuple[Reply[Any], requests.Request]],
) -> None:
    """The scheduler's thread must be held meanwhile, since this works on its state."""
    scheduler = endpoint.scheduler
    endpoint.stuck_for = lambda: reason if is_stuck() else None
    for reply, request in [*callers, *endpoint.remote.callers()]:
        reply.fail(NoEngine(reason + _fate_of(request)))
        scheduler.post(endpoint.withdraw, reply, request)

    def refusal(job: Job) -> BaseException | None:
        if job[0] == endpoint.submit and is_stuck():
            return NoEngine(f"{reason}. This request was not taken")
        return None

    scheduler.screen_requests(refusal)


def _fate_of(request: requests.Request) -> str:
    if isinstance(request, requests.AwaitUpdate):
        return ". The update is recorded, and will still be handled"
    return "" if request.is_wait else ". This request may yet be carried out"
