"""A worker's two calls, made through an engine's HTTP API."""

from __future__ import annotations

import http.client
import re
import ssl
import urllib.request
from collections import deque
from collections.abc import Sequence
from typing import Any

from aion_actors.model.calls import NO_LIMITS
from aion_actors.model.errors import InvalidValue, NoEngine
from aion_actors.model.headers import pack_headers
from aion_actors.model.limits import check_token
from aion_actors.model.text import printable
from aion_actors.model.value_json import (
    dump_json,
    parse_json,
    tree_to_json,
    value_from_json,
    value_to_json,
)
from aion_actors.protocol.leases import Offer, Raised, Report, Task

_ADDRESS = re.compile(
    r"https?://(\[[0-9a-f:.]+\]|[\w-]{1,63}(\.[\w-]{1,63})*\.?)(:(?P<port>\d{1,5}))?(/[\w.~%/-]*)?",
    re.ASCII | re.IGNORECASE,
)
# How much longer than the server was asked to wait a call may go unanswered.
_TAKE_PATIENCE_SECONDS = 15.0
_REPORT_PATIENCE_SECONDS = 2.0
_LONGEST_REPORT_SECONDS = 60.0


class HttpTransport:
    """A `Transport`. It follows no redirect and uses no proxy, so only `address` gets the token."""

    def __init__(self, address: str, token: str | None) -> None:
        check_token(token)
        if (found := _ADDRESS.fullmatch(address)) is None or int(found["port"] or 0) > 65535:
            # It may hold a password, so it is not repeated.
            raise InvalidValue(
                "an engine's address is http[s]://HOST[:PORT][/PREFIX], with no user or query"
            )
        self._address, self._headers = address.rstrip("/"), {"Content-Type": "application/json"}
        if token is not None:
            self._headers["Authorization"] = f"Bearer {token}"
        self._opener = urllib.request.OpenerDirector()
        if address.lower().startswith("https"):
            context = ssl.create_default_context()
            self._opener.add_handler(urllib.request.HTTPSHandler(context=context))
        else:
            self._opener.add_handler(urllib.request.HTTPHandler())
        self._max_request_bytes = 0
        """The server's, which comes with each task."""

    def take(self, offer: Offer, room: int, wait_seconds: float) -> list[Task] | None:
        body = _json({**offer._asdict(), "room": room, "wait": wait_seconds})
        forms = self._post("take", body, wait_seconds + _TAKE_PATIENCE_SECONDS, "tasks")
        if forms:
            self._max_request_bytes = forms[0]["limits"]["max_request_bytes"]
        return list(map(_task, forms))

    def report(
        self, queues: Sequence[str], reports: Sequence[Report], timeout_seconds: float
    ) -> list[bool | None]:
        """It makes as many requests as the server's size limit calls for."""
        seconds = min(timeout_seconds, _LONGEST_REPORT_SECONDS)
        opening = b'{"queues":%b,"timeout":%b,"reports":[' % (_json(queues), _json(seconds))
        room = self._max_request_bytes - len(opening) - len("]}")
        unsent = deque(
            (index, part) for index, each in enumerate(reports) for part in self._parts(each, room)
        )
        wanted: list[bool | None] = [True] * len(reports)
        while unsent:
            batch = [unsent.popleft()]
            size = len(batch[0][1])
            while unsent and (size := size + len(",") + len(unsent[0][1])) <= room:
                batch.append(unsent.popleft())
            body = opening + b",".join(part for _, part in batch) + b"]}"
            answers = self._post("report", body, seconds + _REPORT_PATIENCE_SECONDS, "wanted")
            for (index, _), is_wanted in zip(batch, answers, strict=True):
                wanted[index] = is_wanted
            # The rest of a report must not overtake a part that has gone unheard.
            unsent = deque(each for each in unsent if wanted[each[0]] is not None)
        return wanted

    def _parts(self, report: Report, room: int) -> list[bytes]:
        """Divide a report until each part fits. What cannot be divided fails the attempt."""
        if len(text := _json(_report_form(report))) <= room:
            return [text]
        writes, has_details = report.writes, report.details is not None
        if len(writes) + has_details + (report.outcome is not None) > 1:
            half = (len(writes) + 1) // 2
            early = report._replace(writes=writes[:half], outcome=None)
            late = report._replace(writes=writes[half:], first_write=report.first_write + half)
            if writes:
                early = early._replace(details=None)
            else:
                late = late._replace(details=None)
            return self._parts(early, room) + self._parts(late, room)
        what = report.outcome[0] if report.outcome else "heartbeat" if has_details else "write"
        why = (
            f"its {what} cannot be sent: that takes {len(text):,} bytes of JSON, and the HTTP "
            f"API's max_request_bytes is {self._max_request_bytes:,}"
        )
        refusal = Report(report.workflow_id, report.ticket, outcome=("refused", why))
        return [_json(_report_form(refusal))]

    def _post(self, route: str, body: bytes, seconds: float, key: str) -> list[Any]:
        """Return the list that the answer has under `key`."""
        url = f"{self._address}/api/work/{route}"
        request = urllib.request.Request(url, body, self._headers)
        try:
            with self._opener.open(request, timeout=seconds) as response:
                status, data = response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise NoEngine(printable(f"{self._address} cannot be reached: {reason}")) from None
        try:
            form = parse_json(data)
            if status == 200:
                return list(form[key])
            problem = form["error"]["message"]
        except (InvalidValue, LookupError, TypeError):
            problem = "that is not an answer of an engine's HTTP API"
        kind = NoEngine if status >= 500 or status in (408, 429) else InvalidValue
        raise kind(printable(f"{self._address} answered {status}: {problem}"))


def _json(form: object) -> bytes:
    """UTF-8 has no lone surrogates, and Python's escape for one is JSON's too."""
    return dump_json(form).encode(errors="backslashreplace")


def _task(form: dict[str, Any]) -> Task:
    call = [form["args"], form["kwargs"], form["parameters"]]
    limits, details = form["limits"], form["details"]
    return Task(
        bytes.fromhex(form["ticket"]),
        form["activity"],
        form["workflow_id"],
        form["attempt"],
        form["idempotency_key"],
        value_from_json(call if form["is_validated"] else [*call, None], NO_LIMITS),
        None if details is None else value_from_json(details, NO_LIMITS),
        (limits["max_value_bytes"], limits["max_value_depth"], limits["max_stream_bytes"]),
        form["lease"],
        form["is_timed"],
        form["is_suspect"],
        pack_headers(form["headers"]),
    )


def _report_form(report: Report) -> dict[str, Any]:
    outcome = None
    if report.outcome is not None:
        kind, value = report.outcome
        if isinstance(value, bytes):
            outcome = {kind: value_to_json(value)}
        elif isinstance(value, Raised):
            outcome = {kind: _error_form(value)}
        else:
            outcome = {kind: True if value is None else value}
    return {
        "workflow_id": report.workflow_id,
        "ticket": report.ticket.hex(),
        "began": report.began,
        "heartbeat": report.has_beaten,
        "details": None if report.details is None else value_to_json(report.details),
        "first_write": report.first_write,
        "writes": [{"stream": name, "value": value_to_json(data)} for name, data in report.writes],
        "outcome": outcome,
    }


def _error_form(raised: Raised) -> dict[str, Any]:
    attributes = {name: tree_to_json(each) for name, each in (raised.attributes or {}).items()}
    members = list(map(_error_form, raised.members))
    return {**raised._asdict(), "attributes": attributes, "members": members}
