"""What the command tells the process that measures a user's class."""

from __future__ import annotations

import json
from pathlib import Path

import attrs

from aion_actors.operations.forms import Json

SECONDS_EACH = 2.0
"""How long each kind of message is sent for, at scale 1."""
_FILE = "subject.json"


@attrs.frozen
class Subject:
    target: str
    """``module:Class``."""
    message: Json
    args: list[Json]
    config: str | None
    timeout_seconds: float
    """The longest wait for one answer."""

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(attrs.asdict(self, recurse=False)))

    @classmethod
    def load(cls, folder: Path) -> Subject:
        return cls(**json.loads((folder / _FILE).read_text()))
