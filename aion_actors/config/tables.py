"""A TOML table that knows where it is, so that each error names the file and the key."""

from __future__ import annotations

import contextlib
import json
import re
import reprlib
import tomllib
import unicodedata
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from aion_actors.model.choices import nearest, normalise
from aion_actors.model.errors import ConfigError, InvalidValue
from aion_actors.model.text import printable

MAX_FILE_BYTES = 1024 * 1024

_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
_POSITION = re.compile(r"at line (\d+), column (\d+)")


class Table:
    """With `keys`, it takes only those, in any letter case. Without, its keys are users' names."""

    def __init__(
        self, file: Path, where: str, values: object, keys: Collection[str] | None = None
    ) -> None:
        self.file = file
        self.where = where
        if not isinstance(values, dict):
            raise self.error(None, f"must be a table, not {reprlib.repr(values)}")
        self.values: dict[str, Any] = {}
        for key, value in values.items():
            name = key if keys is None else normalise(key)
            if keys is not None and name not in keys:
                raise self.error(key, f"unknown key; {nearest(key, keys)}")
            if name in self.values:
                raise self.error(key, "is given twice")
            self.values[name] = value

    def error(self, key: str | None, problem: str) -> ConfigError:
        place = self.where if key is None else self._path(key)
        return ConfigError(printable(f"{self.file}: {place}: {problem}"))

    @contextlib.contextmanager
    def checking(self, key: str | None) -> Iterator[None]:
        """Blame the key, or the table itself, for a value that is refused in the block."""
        try:
            yield
        except InvalidValue as error:
            raise self.error(key, str(error)) from error.__cause__

    def read(self, **checks: Callable[[Any], Any]) -> dict[str, Any]:
        """Those of the keys that are given, each passed through its check."""
        found = {}
        for key, check in checks.items():
            if key in self.values:
                with self.checking(key):
                    found[key] = check(self.values[key])
        return found

    def table(self, key: str, keys: Collection[str] | None = None) -> Table:
        """The table under `key`, which is empty if it is not given."""
        return Table(self.file, self._path(key), self.values.get(key, {}), keys)

    def tables(self, key: str, keys: Collection[str]) -> list[Table]:
        """The list of tables under `key`."""
        items = self.values.get(key, [])
        if not isinstance(items, list):
            raise self.error(key, f"must be a list of tables, not {reprlib.repr(items)}")
        path = self._path(key)
        return [Table(self.file, f"{path}[{at}]", item, keys) for at, item in enumerate(items)]

    def _path(self, key: str) -> str:
        key = key if _BARE_KEY.fullmatch(key) else json.dumps(key, ensure_ascii=False)
        return f"{self.where}.{key[:100]}" if self.where else key[:100]


def read_file(file: Path, keys: Collection[str]) -> Table:
    try:
        with file.open("rb") as opened:
            data = opened.read(MAX_FILE_BYTES + 1)
        if len(data) <= MAX_FILE_BYTES:
            source = data.decode("utf-8-sig")
            return Table(file, "", tomllib.loads(source), keys)
        problem = f"is larger than {MAX_FILE_BYTES} bytes"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text; save it as UTF-8"
    except tomllib.TOMLDecodeError as error:
        problem = f"is not valid TOML: {error}{_culprit(source, error)}"
    except (ValueError, RecursionError) as error:
        problem = f"cannot be read: {error}"
    raise ConfigError(printable(f"{file}: {problem}"))


def _culprit(source: str, error: tomllib.TOMLDecodeError) -> str:
    """The character at fault, if an editor may not show it for what it is."""
    if position := _POSITION.search(str(error)):
        line, column = map(int, position.groups())
        found = source.replace("\r\n", "\n").split("\n")[line - 1][column - 1 : column]
        if not (found.isascii() and found.isprintable()):
            return f", where it has {unicodedata.name(found, repr(found))}"
    return ""


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        # A table or a list given as the store may hold its password.
        kinds: dict[type, str] = {dict: "a table", list: "a list"}
        given = kinds.get(type(value)) or reprlib.repr(value)
        raise InvalidValue(f"must be a string that is not empty, not {given}")
    return value.strip()


def items(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise InvalidValue(f"must be a list, not {reprlib.repr(value)}")
    return value
