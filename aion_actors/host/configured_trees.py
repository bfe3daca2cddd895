"""Starting and stopping the config file's trees, which run in one engine at a time."""

from __future__ import annotations

import contextlib
import logging
import operator
from collections.abc import Mapping

from aion_actors.host.tree import TREES, configured_child
from aion_actors.model.errors import AionError, ChildStartError, ProcessExited
from aion_actors.model.text import printable
from aion_actors.runtime.messages import Invoke
from aion_actors.supervision.specs import Child, Supervisor
from aion_actors.supervision.tree import Runtime

logger = logging.getLogger("aion_actors")


class ConfiguredTrees:
    def __init__(
        self,
        runtime: Runtime,
        trees: Mapping[str, Supervisor],
        started: list[Child],
        grace_seconds: float,
    ) -> None:
        self._runtime, self._trees, self._started = runtime, trees, started
        self._grace_seconds = grace_seconds
        self.are_configured, self.are_started = bool(trees), False

    def start(self, *, at_open: bool) -> None:
        """At open, one that fails raises. Later there is no caller to tell, and it is logged."""
        self.are_started = True
        for name, tree in self._trees.items():
            child = configured_child(name, tree)
            try:
                self._runtime.tree(TREES).start_child(child)
            except ChildStartError as error:
                if at_open:
                    raise
                logger.critical(
                    "The configured tree %r did not start at the takeover (%s). Workflows "
                    "carry on. Restart the engine to try it again",
                    name,
                    printable(str(error)),
                )
            except ProcessExited:
                # The trees' own supervisor has been killed. The next look starts them all again.
                self.stop()
                raise
            else:
                self._started.append(child)

    def stop(self) -> None:
        """Their workflows stay open, for the next engine that runs the trees to adopt."""
        self.are_started = False
        scheduler = self._runtime._scheduler
        scheduler.post(lambda: setattr(scheduler, "handing_over", scheduler.names.get(TREES)))
        try:
            self._stop_each()
        finally:
            scheduler.post(setattr, scheduler, "handing_over", None)

    def _stop_each(self) -> None:
        grace, started = max(self._grace_seconds, 1.0), self._started
        while started:
            child = started.pop()
            # Both are sent even to a scheduler that is held up, or the next start would clash.
            for verb in ("terminate_child", "delete_child"):
                call = Invoke(operator.methodcaller(verb, child.id))
                with contextlib.suppress(TimeoutError, AionError):
                    self._runtime.call(TREES, call, child.start.stop_seconds() + grace)
