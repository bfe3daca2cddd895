"""Carries the id of an HTTP request into the activities of the order that it placed."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator

import aion_actors as aion

request_id = contextvars.ContextVar("request_id", default="-")


class RequestId(aion.Interceptor):
    def headers(self) -> dict[str, str]:
        return {"request_id": request_id.get()}

    @contextlib.contextmanager
    def activity(self, context: aion.ActivityContext) -> Iterator[None]:
        request_id.set(context.headers.get("request_id", "-"))
        yield


def add_request_id(record: logging.LogRecord) -> bool:
    """A logging filter, which lets a format use ``%(request_id)s``."""
    record.request_id = request_id.get()
    return True
