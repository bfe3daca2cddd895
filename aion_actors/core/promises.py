"""Settling a promise, once, for whoever has its token."""

from __future__ import annotations

from aion_actors.core.batch import BatchJournal
from aion_actors.core.checks import Checks
from aion_actors.core.handlers import Deferred, handles
from aion_actors.core.runs import Runs
from aion_actors.model import events
from aion_actors.protocol import promises, requests


class Promises:
    def __init__(self, journal: BatchJournal, checks: Checks, runs: Runs) -> None:
        self._journal, self._checks, self._runs = journal, checks, runs

    @handles(requests.Settle)
    def settle(self, request: requests.Settle) -> Deferred | None:
        checks, ordinal, data = self._checks, request.ordinal, request.data
        stream = promises.find_run(self._journal, request)
        created = promises.find_open(self._journal, stream, request)
        if checks.is_behind(stream, request):
            return checks.defer(stream, request)
        if created.is_typed and not request.failed:
            if checks.code is None:
                return checks.defer(stream, request)
            data = checks.code.admit_to_promise(ordinal, data)
        kind = events.PromiseRejected if request.failed else events.PromiseResolved
        self._runs.arrive(stream, kind(ordinal, data))
        return None
