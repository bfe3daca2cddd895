"""Starting and stopping the config file's trees, which run in one engine at a time."""

from __future__ import annotations

import contextlib
import logging
import operator
from collections.abc import Callable, Iterator, Mapping

from aion_actors.host.tree import TREE_RESTARTS, TREES, configured_child
from aion_actors.model.errors import AionError, ChildStartError, ProcessExited
from aion_actors.model.text import printable
from aion_actors.runtime import exits
from aion_actors.runtime.messages import Invoke
from aion_actors.supervision.specs import Child, Supervisor
from aion_actors.supervision.tree import Runtime

logger = logging.getLogger("aion_actors")

_LOOK_SECONDS = 0.05
# None where no lease can run out.
_Duty = Callable[[], bool] | None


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

    def start(self, is_on_duty: _Duty, *, at_open: bool) -> None:
        """At open, one that fails raises. Later there is no caller to tell, and it is logged."""
        self.are_started = True
        for name, tree in self._trees.items():
            child = configured_child(name, tree)
            try:
                if not self._start_one(child, is_on_duty, 0 if at_open else TREE_RESTARTS):
                    self.stop()
                    return
            except ChildStartError as error:
                if at_open:
                    raise
                logger.critical(
                    "The configured tree %r did not start at the takeover (%s). Workflows "
                    "carry on. Restart the engine to try it again",
                    name,
                    printable(str(error)),
                )
                self._started.append(child)
                keep = Invoke(operator.methodcaller("keep_down", child, str(error)))
                # If the trees' own supervisor has just been restarted, it has the tree already.
                with contextlib.suppress(TimeoutError, AionError):
                    self._runtime.call(TREES, keep)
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

    def _start_one(self, child: Child, is_on_duty: _Duty, restarts: int) -> bool:
        """Return False if this node went off duty. A failed start counts as any crash does."""
        try:
            with self._killed_unless(is_on_duty, child.id) as kills:
                self._runtime.tree(TREES).start_child(child)
        except ChildStartError as error:
            if kills:
                return False
            if not restarts:
                raise
            message = "The configured tree %r did not start (%s), and is tried again"
            logger.warning(message, child.id, printable(str(error)))
            return self._start_one(child, is_on_duty, restarts - 1)
        return True

    @contextlib.contextmanager
    def _killed_unless(self, is_on_duty: _Duty, name: str) -> Iterator[list[str]]:
        """A start can wait for the store until the lease is gone, and takes no request to stop."""
        scheduler, is_starting = self._runtime._scheduler, True
        kills: list[str] = []

        def look(is_on_duty: Callable[[], bool]) -> None:
            if is_starting and not is_on_duty() and (tree := scheduler.names.get(name)):
                kills.append(name)
                exits.send_exit(tree, None, "kill")
            elif is_starting:
                scheduler.alarms.after(_LOOK_SECONDS, lambda: look(is_on_duty))

        if is_on_duty is not None:
            scheduler.post(look, is_on_duty)
        try:
            yield kills
        finally:
            is_starting = False

    def _stop_each(self) -> None:
        grace, started = max(self._grace_seconds, 1.0), self._started
        while started:
            child = started.pop()
            # Both are sent even to a scheduler that is held up, or the next start would clash.
            for verb in ("terminate_child", "delete_child"):
                call = Invoke(operator.methodcaller(verb, child.id))
                with contextlib.suppress(TimeoutError, AionError):
                    self._runtime.call(TREES, call, child.start.stop_seconds() + grace)
