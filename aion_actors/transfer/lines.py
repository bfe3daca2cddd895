"""The frame of an export file: a header, one JSON object a line, and a line that ends it.

In an encrypted file each line after the header is sealed, as that line of that file.
"""

from __future__ import annotations

import base64
import codecs
import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from aion_actors.model.errors import InvalidValue, StoreDamaged
from aion_actors.model.limits import DEFAULT_LIMITS, Limits
from aion_actors.model.misfits import brief
from aion_actors.model.value_json import dump_json, parse_json
from aion_actors.stores.contract import FORMAT_VERSION
from aion_actors.stores.keyring import Keyring, key_id_of, missing_key

FORMAT = "aion-actors-histories"

File = str | os.PathLike[str] | IO[str]
"""A path, or an open text file, which is left open."""

_PIECE_CHARACTERS = 1024 * 1024


class LineWriter:
    """`bound_for` is the file that the text will be copied to, if `file` is only a draft."""

    def __init__(
        self,
        file: IO[str],
        keyring: Keyring | None,
        *,
        whole_store: bool,
        bound_for: IO[str] | None = None,
    ) -> None:
        self._file, self._keyring = file, keyring
        encoding = getattr(bound_for or file, "encoding", None) or "utf-8"
        self._ascii_only = codecs.lookup(encoding).name != "utf-8"
        self._count = 0
        self._header = {"format": FORMAT, "version": FORMAT_VERSION, "whole_store": whole_store}
        if keyring is not None:
            self._header["encrypted"] = os.urandom(16).hex()
        self.write(self._header)

    def write(self, form: dict[str, Any]) -> None:
        if self._keyring is not None and self._count:
            place = _place(self._header, self._count)
            sealed = self._keyring.seal(dump_json(form, ascii_only=False).encode(), place)
            form = {"sealed": base64.b64encode(sealed).decode()}
        self._file.write(dump_json(form, ascii_only=self._ascii_only) + "\n")
        self._count += 1

    def end(self) -> None:
        self.write({"kind": "end", "lines": self._count + 1})


def _place(header: dict[str, Any], lines_before: int) -> bytes:
    return b"e%d %a %a" % (lines_before, header["encrypted"], header.get("whole_store"))


class LineReader:
    """Gives the objects between the header and the end. `number` is the latest one's line."""

    def __init__(self, source: File, limits: Limits, keyring: Keyring | None) -> None:
        if not isinstance(source, str | os.PathLike) and not hasattr(source, "readline"):
            raise InvalidValue(f"the source must be a path or a text file, not {brief(source)}")
        self.number = 0
        self.whole_store = False
        self._source, self._keyring = source, keyring
        name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        self._name = os.fspath(name) if isinstance(name, str | os.PathLike) else "the file"
        # Room for the largest value in base64, and for the rest of its event.
        self._max_characters = max(limits.max_value_bytes, DEFAULT_LIMITS.max_value_bytes) * 3 // 2

    def refusal(self, problem: object, number: int | None = None) -> InvalidValue:
        return InvalidValue(f"{self._name}, line {number or self.number}: {problem}")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self._opened() as file:
            forms = self._forms(file)
            header = self._checked_header(next(forms, None))
            if "encrypted" in header:
                self._max_characters = self._max_characters * 4 // 3
                forms = self._unsealed(forms, header)
            for count, form in enumerate(forms, 2):
                if form.get("kind") == "end":
                    if form.get("lines") != count:
                        raise self.refusal(
                            f"the file was written with {brief(form.get('lines'))} lines and has "
                            f"{count}, not counting blank ones; some have been lost or added"
                        )
                    if next(forms, None) is not None:
                        raise self.refusal("there is more after the end; keep one export a file")
                    return
                yield form
        raise self.refusal("the file is cut short: the line that ends an export is missing")

    def _opened(self) -> contextlib.AbstractContextManager[IO[str]]:
        if not isinstance(self._source, str | os.PathLike):
            return contextlib.nullcontext(self._source)
        try:
            # Bad bytes are let through, to be refused with the number of their own line.
            return Path(self._source).expanduser().open(encoding="utf-8", errors="surrogateescape")
        except (OSError, ValueError) as error:
            raise InvalidValue(f"the export cannot be read: {error}") from error

    def _unsealed(
        self, forms: Iterator[dict[str, Any]], header: dict[str, Any]
    ) -> Iterator[dict[str, Any]]:
        for count, form in enumerate(forms, 1):
            try:
                sealed = base64.b64decode(form["sealed"], validate=True)
                if self._keyring is None or key_id_of(sealed) not in self._keyring.ids:
                    raise missing_key(self._name, [key_id_of(sealed)], self._keyring)
                yield parse_json(self._keyring.open(sealed, _place(header, count)).decode())
            except (KeyError, TypeError, ValueError, StoreDamaged):
                raise self.refusal(
                    "the file is encrypted, and this line has been changed, moved or added, or "
                    "one before it is lost"
                ) from None

    def _checked_header(self, header: dict[str, Any] | None) -> dict[str, Any]:
        if header is None:
            raise InvalidValue(f"{self._name} is empty")
        if header.get("format") != FORMAT:
            raise self.refusal(f'not an export: it must begin with {{"format": "{FORMAT}", ...}}')
        # Each version has only added events and fields, so an earlier file is read as it is.
        if header.get("version") not in range(1, FORMAT_VERSION + 1):
            raise self.refusal(
                f"the file has format version {brief(header.get('version'))}, and this release "
                f"of aion-actors reads versions 1 to {FORMAT_VERSION}"
            )
        self.whole_store = header.get("whole_store") is True
        return header

    def _forms(self, file: IO[str]) -> Iterator[dict[str, Any]]:
        for number in itertools.count(1):
            line = self._line(file, number)
            if not line:
                return
            self.number = number
            if not (text := line.removeprefix("\ufeff").rstrip()):
                continue
            try:
                form = parse_json(text)
            except InvalidValue as error:
                is_whole = line.endswith(("\n", "\r"))
                raise self.refusal(
                    error if is_whole else f"the file is cut short; {error}"
                ) from None
            if type(form) is not dict:
                raise self.refusal(f"each line must be a JSON object, not {brief(form)}")
            yield form

    def _line(self, file: IO[str], number: int) -> str:
        """In pieces, so that refusing a line takes no more memory than the longest good one."""
        pieces, length = [], 0
        try:
            while piece := file.readline(_PIECE_CHARACTERS):
                if not isinstance(piece, str):
                    raise InvalidValue(f"{self._name} must be opened in text mode")
                piece.encode()
                pieces.append(piece)
                length += len(piece)
                if length > self._max_characters:
                    raise self.refusal(
                        f"longer than {self._max_characters} characters, which is half as much "
                        "again as the setting max_value_bytes",
                        number,
                    )
                if piece.endswith(("\n", "\r")):
                    break
        except UnicodeError:
            raise self.refusal("not UTF-8 text, or cut short in a character", number) from None
        return "".join(pieces)
