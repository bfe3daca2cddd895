"""Reading and checking an export file, one workflow id at a time."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from typing import Any

from aion_actors.history.event_json import event_from_json
from aion_actors.history.json_fields import read_fields
from aion_actors.model.errors import InvalidValue, StoreError
from aion_actors.model.ids import shard_of
from aion_actors.model.limits import DEFAULT_LIMITS, Limits
from aion_actors.model.misfits import Misfit, brief
from aion_actors.protocol.between import RestoreQueue
from aion_actors.protocol.encoding import Message
from aion_actors.stores.keyring import Keyring, Keys
from aion_actors.transfer import parts, queued
from aion_actors.transfer.history import History
from aion_actors.transfer.lines import File, LineReader
from aion_actors.transfer.queues import read_queue


def read_histories(
    source: File, limits: Limits = DEFAULT_LIMITS, keys: Keys | None = None
) -> Iterator[History]:
    """Yield each workflow id's history. A bad line raises `InvalidValue` when it is reached."""
    reader = Reader(source, limits, keyring=Keyring.load(keys))
    return (each for each in reader.histories() if each.stream.workflow_type)


class Reader:
    """What belongs to the store as a whole is gathered while `histories` runs."""

    def __init__(
        self, source: File, limits: Limits, shard_count: int = 1, keyring: Keyring | None = None
    ) -> None:
        self.lines = LineReader(source, limits, keyring)
        self.routes: dict[str, int] = {}
        self.queues: dict[str, RestoreQueue] = {}
        self.requests: list[Message] = []
        self._limits = limits
        self._shard_count = shard_count

    def histories(self) -> Iterator[History]:
        history: History | None = None
        for form in self.lines:
            kind = form.pop("kind", "event")
            if history is not None and kind == "history":
                yield self._finished(history)
            with self._blaming(kind, self.lines.number):
                if kind == "history":
                    stream = parts.HEAD.read(form, self._limits)
                    stream.shard = shard_of(stream.workflow_id, self._shard_count)
                    history = History(stream, self.lines.number)
                else:
                    self._take(kind, form, history)
        if history is not None:
            yield self._finished(history)

    def _take(self, kind: Any, form: dict[str, Any], history: History | None) -> None:
        if kind == "route":
            name, version = read_fields(parts.ROUTE, form, self._limits)
            self.routes[name] = version
        elif kind == "queue":
            restored = read_queue(form, self._limits)
            self.queues[restored.queue] = restored
        elif kind == "request":
            self.requests.append(queued.read_request(form, self._limits))
        elif kind != "event" and not (type(kind) is str and kind in parts.PARTS):
            raise InvalidValue(f"no line is of the kind {brief(kind)}")
        elif history is None:
            raise InvalidValue("it must come after a line of the kind 'history'")
        elif kind == "event":
            history.add(event_from_json(form, self._limits))
        elif form.pop("workflow_id", None) != history.workflow_id:
            raise InvalidValue(f"its workflow_id must be {history.workflow_id!r}, which it follows")
        else:
            part = parts.PARTS[kind]
            values = read_fields(part.fields, form, self._limits)
            history.add_rows(part.rows(history.stream, *values))

    def _finished(self, history: History) -> History:
        with self._blaming("history", history.line):
            history.finish(self._limits)
        return history

    @contextlib.contextmanager
    def _blaming(self, kind: str, number: int) -> Iterator[None]:
        try:
            yield
        except Misfit as misfit:
            raise self.lines.refusal(misfit.refusal(kind), number) from None
        except (InvalidValue, StoreError) as error:
            raise self.lines.refusal(error, number) from None
        except (struct.error, OverflowError, UnicodeError) as error:
            problem = f"this {kind} has a number or a name that cannot be stored ({error})"
            raise self.lines.refusal(problem, number) from None
