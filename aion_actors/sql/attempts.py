"""What a transaction step needs to know of its attempt, in an engine or in a worker."""

from __future__ import annotations

import time
import weakref
from typing import Any

from aion_actors.client.gateway import Gateway
from aion_actors.model.errors import AionError, NoEngine
from aion_actors.model.limits import DEFAULT_LIMITS
from aion_actors.protocol.starting import ForgetReceipts
from aion_actors.stores.keyring import Keyring
from aion_actors.workers.attempt import RunningAttempt
from aion_actors.workers.leased_attempt import LeasedAttempt
from aion_actors.workflow.current import current_activity

_store_ids: weakref.WeakKeyDictionary[object, bytes] = weakref.WeakKeyDictionary()


class Attempt:
    """The one that the calling code is part of."""

    def __init__(self) -> None:
        context = self.context = current_activity()
        self.activity = getattr(context, "activity", None)
        self.limits = DEFAULT_LIMITS
        if isinstance(context, RunningAttempt):
            self.limits = context.surroundings.limits
        elif isinstance(context, LeasedAttempt):
            self.limits = context._limits
        self._gateway = _gateway_of(context)
        endpoint: Any = self._gateway and self._gateway.endpoint
        self.keyring: Keyring | None = endpoint and endpoint.store.keyring
        # Virtual engines that have one seed give the same keys, and may share a database.
        self._trial: bytes = endpoint.trial if endpoint else b""
        self.key = context.idempotency_key + self._trial.hex()

    def is_current(self) -> bool:
        """Whether it is wanted, and no other process can have been given its step.

        A process that has been frozen may not know yet that it has lost the step. By then the
        step's row may have been swept, so this goes by the lease.
        """
        context = self.context
        if isinstance(context, LeasedAttempt):
            if time.monotonic() >= context.heard_at + context.task.lease_seconds:
                return False
        elif self._gateway is not None and self._gateway.endpoint.store.is_cluster:
            endpoint: Any = self._gateway.endpoint
            shard = endpoint.node.shards.of(context.workflow_id)
            if not endpoint.lease.covers(shard, endpoint.node.shards.epochs.get(shard)):
                return False
        return not context.cancelled

    async def store_id(self) -> bytes | None:
        """That of its run's store. A worker that goes by HTTP does not know it."""
        if self._gateway is None or self._trial:
            return self._trial or None
        endpoint = self._gateway.endpoint
        if endpoint not in _store_ids:
            if (fence := await self._gateway.ask(ForgetReceipts(()))) is None:
                raise NoEngine("no engine is running")
            _store_ids[endpoint] = fence[0]
        return _store_ids[endpoint]


def _gateway_of(context: Any) -> Gateway | None:
    try:
        verbs = context.client
    except AionError:
        return None
    gateway = getattr(getattr(verbs, "_verbs", verbs), "_gateway", None)
    return gateway if isinstance(gateway, Gateway) else None
