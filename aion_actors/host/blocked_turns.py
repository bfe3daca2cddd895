"""What the watchdog's thread does for an engine whose workflow code is blocked in C.

The call may yet return, so nothing here is for good: the scheduler then goes on from where it was.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from aion_actors.core.blocked_runs import blocked_key
from aion_actors.core.run_process import run_among
from aion_actors.host.endpoint import StoreEndpoint
from aion_actors.host.node import Node
from aion_actors.host.stand_in import refuse_callers
from aion_actors.model.errors import StoreError
from aion_actors.model.text import printable
from aion_actors.protocol.blocked import BlockedRun
from aion_actors.runtime.watchdog import BLOCKED_SECONDS
from aion_actors.stores.contract import Commit

logger = logging.getLogger("aion_actors")

_WRITING_SECONDS = 5.0
_LONGEST_DELAY_OF_CLOSE_SECONDS = 15.0


class BlockedTurns:
    def __init__(self, endpoint: StoreEndpoint, node: Node) -> None:
        self._endpoint, self._node, self._scheduler = endpoint, node, endpoint.scheduler
        self._turn_timeout = endpoint.scheduler.turn_timeout
        self._handled: object = None

    def look(self) -> None:
        """For the watchdog to call at each tick."""
        block = self._turn_timeout.block
        if block is not None and block is not self._handled:
            self._handled = block
            self._stand_in()

    def wait_out_turn(self) -> None:
        """Before closing, see how a long turn ends, so that the next engine is spared it."""
        turn_timeout = self._turn_timeout
        call, limit = turn_timeout.running, turn_timeout.limit_seconds
        if call is not None and limit is not None:
            seconds = min(limit + 2 * BLOCKED_SECONDS, _LONGEST_DELAY_OF_CLOSE_SECONDS)
            deadline = time.monotonic() + seconds
            while turn_timeout.running is call and time.monotonic() < deadline:
                if self._endpoint.stuck_for() is not None:
                    return
                time.sleep(0.005)

    def _stand_in(self) -> None:
        turn_timeout, node = self._turn_timeout, self._node
        with turn_timeout.holding() as block:
            run = None if block is None else run_among(block.frames)
            if block is None or run is None:
                return
            stream, key = run.stream, blocked_key(run.stream)
        problem = f"{turn_timeout.describe(block.overrun)}, in a call that cannot be interrupted"
        now = self._scheduler.clock.wall_microseconds()
        blocked = BlockedRun(
            stream.workflow_id, stream.workflow_type, problem, block.overrun.args[1], now
        )
        reason = blocked.explain()
        logger.critical(
            "%s. No run can move here until that call returns. Restart the process: the next "
            "engine stalls that run and serves the rest",
            printable(reason[0].upper() + reason[1:]),
        )

        def withdraw() -> None:
            if stream.shard in node.shards.epochs and not node.closed:
                node.core.crashes.blocked.withdraw(key)

        # First, since a caller who hears of this may well end the process.
        writing = threading.Thread(
            target=self._write, args=(key, blocked, withdraw), name="aion-stand-in", daemon=True
        )
        writing.start()
        writing.join(_WRITING_SECONDS)
        with turn_timeout.holding() as still:
            if still is block:
                refuse_callers(
                    self._endpoint, reason, lambda: turn_timeout.block is block, node.callers()
                )

    def _write(self, key: bytes, blocked: BlockedRun, withdraw: Callable[[], None]) -> None:
        try:
            self._endpoint.store.commit(Commit(rows={key: blocked.row()}))
        except StoreError as error:
            logger.error("The next engine may be blocked too, as the store failed: %s", error)
        self._scheduler.post(withdraw)
