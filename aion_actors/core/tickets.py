"""The holders of tickets: telling queues of the workers' claims, and taking the queues' answers."""

from __future__ import annotations

from aion_actors.core.admissions import Admissions
from aion_actors.core.attempts import OpenAttempts
from aion_actors.core.batch import BatchJournal
from aion_actors.core.endings import Endings
from aion_actors.core.handlers import handles
from aion_actors.core.outbox import Outbox
from aion_actors.core.quarantine import Quarantine
from aion_actors.core.shards import Shards
from aion_actors.history import rows
from aion_actors.model.errors import Deadlock
from aion_actors.protocol import between
from aion_actors.protocol.attempts import Claims
from aion_actors.protocol.queues import attempt_of

_ADMITTED = b"\0"


class Tickets:
    """An attempt's ticket lasts no longer than the process that has the attempt.

    So each has a row in its run's shard, by which that shard's next owner gives it up.
    """

    def __init__(
        self,
        journal: BatchJournal,
        shards: Shards,
        outbox: Outbox,
        claims: Claims,
        attempts: OpenAttempts,
        admissions: Admissions,
        endings: Endings,
        quarantine: Quarantine,
    ) -> None:
        self._journal, self._shards, self._outbox = journal, shards, outbox
        self._claims, self._admissions, self._endings = claims, admissions, endings
        self._never_began, self._quarantine = attempts.never_began, quarantine

    def record_claims(self) -> None:
        """Send word of the tickets that attempts have taken out or given up."""
        journal, claims = self._journal, self._claims
        while claims.changed and not journal.is_full:
            entry = claims.changed.popleft()
            if (shard := self._shards.of(entry.holder_id)) in self._shards.epochs:
                key = rows.shard_prefix(rows.CLAIMS, shard) + entry.ticket
                is_wanted = claims.has(entry.ticket)
                journal.put(key, entry.queue.encode() if is_wanted else None)
                leave = between.Leave(entry.queue, entry.ticket)
                self._outbox.send_unordered(entry if is_wanted else leave)

    def load(self) -> None:
        """Make the store agree with the workers, after a start or a lost batch."""
        self._never_began.clear()
        for key, row in rows.each_with_prefix(self._journal.store, rows.CLAIMS):
            shard, ticket = rows.read_shard_key(rows.CLAIMS, key)
            if shard in self._shards.epochs and not self._claims.has(ticket):
                queue, was_admitted, _ = row.partition(_ADMITTED)
                if not was_admitted:
                    self._never_began.add(attempt_of(ticket))
                self._journal.put(key, None)
                self._outbox.send_unordered(between.Leave(queue.decode(), ticket))
        self._claims.changed.extend(self._claims.unanswered())

    @handles(between.Admit)
    def admit(self, message: between.Admit) -> None:
        if self._claims.has(message.ticket):
            key = rows.shard_prefix(rows.CLAIMS, self._shards.of(message.workflow_id))
            self._journal.put(key + message.ticket, message.queue.encode() + _ADMITTED)
            self._journal.batch.admitted.append(message)
            self._quarantine.note_admission(attempt_of(message.ticket))
            return
        stream = self._journal.find_open(message.workflow_id)
        if stream is None or stream.queueing is None or stream.queueing.ticket != message.ticket:
            self._outbox.send_unordered(between.Leave(message.queue, message.ticket))
        elif stream.queueing.is_waiting and message.refusal is not None:
            self._endings.fail(stream, Deadlock(message.refusal), "cannot begin")
        elif stream.queueing.is_waiting:
            self._admissions.admit(stream)
