"""Values on the command line: JSON, ``@file``, ``-`` for standard input, or a plain word."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from aion_actors.model.errors import InvalidValue
from aion_actors.model.headers import check_headers
from aion_actors.model.limits import DEFAULT_LIMITS
from aion_actors.model.misfits import brief
from aion_actors.model.value_json import parse_json
from aion_actors.operations.forms import Json

Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="ARG", help="Each is JSON, a plain word, @file, or - for stdin."),
]

_SCALAR = r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?"
# Editors and chat programs curl quotes, and such a word is broken JSON rather than a string.
_MEANT_AS_JSON = re.compile(rf"""[\s\ufeff]*(["'\u201c\u2018[{{]|({_SCALAR})\s*\Z)""", re.ASCII)
_CHUNK_BYTES = 1024 * 1024


class Reader:
    """Reads one command's values. A file may be as large as the store's `max_value_bytes`."""

    def __init__(self, max_bytes: int = DEFAULT_LIMITS.max_value_bytes) -> None:
        self._max_bytes = max_bytes
        self._stdin_taken = False

    def arguments(self, words: Sequence[str] | None) -> list[Json]:
        return [self.value(word, f"argument {at}") for at, word in enumerate(words or (), 1)]

    def attributes(self, pairs: Sequence[str] | None) -> dict[str, Json] | None:
        """From ``name=value`` words."""
        found: dict[str, Json] = {}
        for pair in pairs or ():
            name, equals, word = pair.partition("=")
            if not equals:
                raise InvalidValue(f"--attr takes name=value, not {brief(pair)}")
            if name in found:
                raise InvalidValue(f"attribute {brief(name)} is given twice")
            found[name] = self.value(word, f"attribute {brief(name)}")
        return found or None

    def value(self, word: str, what: str) -> Json:
        """`what` names it in an error."""
        source = "standard input" if word == "-" else word if word[:1] == "@" else brief(word)
        try:
            if word == "-" or word.startswith("@"):
                return parse_json(self._read(word))
            return parse_json(word) if _MEANT_AS_JSON.match(word) else word
        except InvalidValue as error:
            raise InvalidValue(f"{what} ({source}): {error}") from None
        except OSError as error:
            raise InvalidValue(f"{what} ({source}): cannot be read: {error.strerror}") from None

    def _read(self, word: str) -> bytes:
        if word == "-":
            if self._stdin_taken or sys.stdin is None:
                raise InvalidValue("it is closed, or an earlier value has used it up")
            self._stdin_taken = True
        # The shell leaves a tilde after the @ alone.
        path = Path.home() / word[3:] if word.startswith("@~/") else Path(word[1:])
        data = bytearray()
        with open(0 if word == "-" else path, "rb", buffering=0, closefd=word != "-") as file:
            while chunk := file.read(_CHUNK_BYTES):
                data += chunk
                if len(data) > self._max_bytes:
                    raise InvalidValue(
                        f"it is larger than max_value_bytes, which is {self._max_bytes:,}"
                    )
        if not data.strip():
            raise InvalidValue("it is empty")
        return bytes(data)


Headers = Annotated[
    list[str] | None,
    typer.Option("--header", metavar="NAME=TEXT", help="A header for the run. May be repeated."),
]


def header_pairs(words: list[str] | None) -> dict[str, str]:
    """The headers that ``--header`` gives. A value is text as it stands, and never JSON."""
    if any("=" not in word for word in words or ()):
        raise InvalidValue("--header must be written as NAME=TEXT")
    return check_headers(dict(word.split("=", 1) for word in words or ()))
