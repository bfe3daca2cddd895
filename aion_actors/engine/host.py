"""An engine's node and configured trees, as the threads that start and stop them see them."""

from __future__ import annotations

import contextlib
import logging
from typing import Any

from aion_actors.engine.config.loading import Config
from aion_actors.engine.configured_trees import ConfiguredTrees
from aion_actors.engine.gateway import BlockingGateway
from aion_actors.engine.node import Node
from aion_actors.engine.opened import CLOSING_SECONDS
from aion_actors.engine.requests import Ping
from aion_actors.engine.verbs import Verbs
from aion_actors.model.errors import Closed, StoreError
from aion_actors.runtime.blocking import finish
from aion_actors.runtime.threads import Ticker
from aion_actors.supervision.tree import Runtime

logger = logging.getLogger("aion_actors")


class Host:
    trees: ConfiguredTrees
    """There once `node` is."""

    def __init__(self, gateway: BlockingGateway, runtime: Runtime, config: Config) -> None:
        self.gateway, self.endpoint = gateway, gateway.endpoint
        self._runtime, self._config = runtime, config
        self.node: Node | None = None
        self.deps: Any = None

    def make_node(self, epochs: dict[int, int]) -> Node:
        node = Node(self.endpoint, epochs, self._config)
        node.client, node.deps = Verbs(self.gateway), self.deps
        self.trees, self.node = ConfiguredTrees(self._runtime, node), node
        finish(self.gateway.call(node.tree.start))
        return node

    def open_node(self) -> None:
        """After a `StoreError` this can be tried again."""
        finish(self.gateway.call(self.endpoint.become_owner, self.node))

    def catch_up(self) -> None:
        """Wait for what was queued to be recorded. If the store fails, that is tried again."""
        with contextlib.suppress(StoreError):
            finish(self.gateway.ask(Ping()))

    def stop_trees(self) -> None:
        self._runtime._stop_trees(self._config.settings.shutdown_grace)
        if self.node is not None:
            self.trees.stop()

    def stop_node(self) -> None:
        node, call = self.node, self.gateway.call
        try:
            if node is not None:
                with contextlib.suppress(TimeoutError, Closed):
                    finish(call(node.drain, timeout_seconds=node.settings.shutdown_grace))
        finally:
            try:
                finish(call(self.endpoint.close, node, timeout_seconds=CLOSING_SECONDS))
            except TimeoutError:
                logger.warning("The engine is closing while something holds its scheduler")
            except Closed:
                pass  # Its runtime has gone first, and all the node's work with it.
            if node is not None and node.tracing is not None:
                node.tracing.join()


def keep_ticking(stack: contextlib.ExitStack, ticker: Ticker) -> None:
    ticker.thread.start()
    stack.callback(ticker.close)
