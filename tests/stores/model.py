"""The contract's data, written as plainly as possible, for back ends to be compared with."""

from __future__ import annotations

import copy

from aion_actors.model.errors import StoreConflict
from aion_actors.stores.contract import Chunk, Head


class Model:
    def __init__(self, epoch):
        self.epoch = epoch
        self.ids = {}
        self.heads = {}
        self.streams = {}
        self.rows = {}
        self.messages = []

    def after(self, commit, positions):
        """The model that `commit` leads to; `positions` are those of the present messages."""
        new = copy.deepcopy(self)
        if any(epoch != new.epoch for epoch in commit.epochs.values()):
            raise StoreConflict
        for workflow_id in commit.removals:
            key = new.ids.pop(workflow_id, None)
            new.heads.pop(key, None)
            new.streams.pop(key, None)
        for workflow_id, key, expected_seq, last_seq, events, summary in commit.appends:
            if expected_seq == 0:
                if workflow_id in new.ids or key in new.heads:
                    raise StoreConflict
                new.ids[workflow_id] = key
            elif key not in new.heads or new.heads[key].last_seq != expected_seq:
                raise StoreConflict
            new.heads[key] = Head(key, last_seq, summary)
            if last_seq != expected_seq:
                new.streams.setdefault(key, []).append(Chunk(last_seq, events))
        for key, seq in commit.trims:
            new.streams[key] = [c for c in new.streams.get(key, []) if c.last_seq >= seq]
        new.rows = {k: v for k, v in (new.rows | commit.rows).items() if v is not None}
        waiting = dict(zip(positions, new.messages, strict=True))
        for _, position in commit.consumed:
            if waiting.pop(position, None) is None:
                raise StoreConflict
        new.messages = [*waiting.values(), *(message for _, message in commit.posts)]
        return new

    def head(self, workflow_id):
        return self.heads.get(self.ids.get(workflow_id))

    def chunks(self, key, from_seq, max_bytes):
        found = [chunk for chunk in self.streams.get(key, []) if chunk.last_seq >= from_seq]
        while len(found) > 1 and sum(len(chunk.events) for chunk in found[:-1]) >= max_bytes:
            found.pop()
        return found

    def scan(self, start, stop, limit, *, reverse):
        found = [row for row in self.rows.items() if start <= row[0] < stop]
        return sorted(found, reverse=reverse)[:limit]
