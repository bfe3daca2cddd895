"""The streams that a run writes: which there are, and their entries as they come."""

from __future__ import annotations

from collections.abc import AsyncGenerator

from aion_actors.client.histories import read_current
from aion_actors.client.stream_reader import StreamReader, StreamReset
from aion_actors.client.verbs import AsyncVerbs
from aion_actors.history.output_listing import read_end
from aion_actors.history.outputs import read_ends
from aion_actors.model.choices import whole_number
from aion_actors.model.durations import Duration
from aion_actors.model.limits import check_name
from aion_actors.operations.forms import ItemRecord, ResetRecord
from aion_actors.operations.json_values import stored_to_json
from aion_actors.operations.runs import LAST_SEQ
from aion_actors.runtime.process import optional_seconds

# A batch is made without giving the loop's other tasks a turn.
_BATCH_ENTRIES = 500
_BATCH_BYTES = 256 * 1024

Entries = list[ItemRecord | ResetRecord]


class Streams:
    def __init__(self, verbs: AsyncVerbs) -> None:
        self._gateway = verbs._gateway

    async def last_offsets(self, id: str) -> dict[str, int]:
        """Of all the id's streams, by name."""
        stream = await read_current(self._gateway, check_name(id, "workflow id"))
        return await self._gateway.offload(lambda: dict(read_ends(self._gateway.store, stream)))

    async def last_offset(self, id: str, name: str) -> int:
        """It is 0 if nothing has been written."""
        stream = await read_current(self._gateway, check_name(id, "workflow id"))
        name = check_name(name, "stream name")
        return await self._gateway.read(lambda: read_end(self._gateway.store, stream, name))

    def follow(
        self,
        id: str,
        name: str,
        after: int = 0,
        max_value_bytes: int | None = None,
        timeout: Duration | None = None,
    ) -> AsyncGenerator[Entries, None]:
        """The entries after that offset until the run ends, in batches of those that are ready."""
        reader = StreamReader(
            self._gateway,
            check_name(id, "workflow id"),
            check_name(name, "stream name"),
            whole_number(after, "after", least=0, most=LAST_SEQ),
            bytes,
            optional_seconds(timeout),
        )
        return self._batches(reader, max_value_bytes)

    async def _batches(
        self, reader: StreamReader[bytes], max_value_bytes: int | None
    ) -> AsyncGenerator[Entries, None]:
        batch: Entries = []
        size = 0
        async for entry in reader:
            if isinstance(entry, StreamReset):
                batch.append(ResetRecord(entry.offset, entry.discard))
            else:
                batch.append(ItemRecord(entry.offset, stored_to_json(entry.value, max_value_bytes)))
                size += len(entry.value)
            if not reader.buffered or len(batch) == _BATCH_ENTRIES or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
                await self._gateway.pause()
