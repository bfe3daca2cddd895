"""The size limits, and the checks that every id, name and token passes."""

from __future__ import annotations

import re
import reprlib

import attrs

from aion_actors.model.errors import InvalidValue

MAX_NAME_BYTES = 400

FORBIDDEN = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


@attrs.frozen
class Limits:
    """The limits that an engine's settings can change. Field names are the settings' names."""

    max_value_bytes: int = 64 * 1024 * 1024
    max_value_depth: int = 100
    warn_events: int = 500_000
    max_events: int = 2_000_000
    max_pending_signals: int = 100_000
    max_stream_bytes: int = 256 * 1024 * 1024


DEFAULT_LIMITS = Limits()


def check_name(name: object, what: str) -> str:
    """Return `name` if it is a valid id or name; `what` says which in the error."""
    if not isinstance(name, str):
        raise InvalidValue(f"{what} must be a str, not {type(name).__name__}")
    if type(name) is not str:
        name = str.__str__(name)  # The plain text of a string enum's member.
    if len(name) <= MAX_NAME_BYTES and FORBIDDEN.search(name):
        raise InvalidValue(
            f"{what} {reprlib.repr(name)} has a control character or a lone surrogate"
        )
    if not 0 < len(name) <= MAX_NAME_BYTES or len(name.encode()) > MAX_NAME_BYTES:
        raise InvalidValue(
            f"{what} must be 1 to {MAX_NAME_BYTES} bytes of UTF-8, and {reprlib.repr(name)} is not"
        )
    return name


def check_token(token: str | None) -> None:
    """Refuse what cannot be the HTTP API's token, without repeating it."""
    if token is None:
        return
    if token == "":
        raise InvalidValue("the token is empty; give a secret, or no token at all")
    if not isinstance(token, str) or not re.fullmatch("[!-~]+", token):
        raise InvalidValue("the token must be printable ASCII with no spaces, to fit in a header")
