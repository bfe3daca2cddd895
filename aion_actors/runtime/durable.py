"""Links and monitors from a process to a run, which outlives its own processes.

The runtime knows nothing of stores. A run's handle does the work, on behalf of the process.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aion_actors.runtime import exits, mailbox, requests
from aion_actors.runtime.messages import Down, Exited, is_reason
from aion_actors.runtime.replies import CallbackReply, Reply
from aion_actors.runtime.state import Durable, Pid, ProcessHost, ProcessState, Ref

Spawn = Callable[..., Pid]


def followed(scheduler: ProcessHost, address: object) -> Durable | None:
    """Return the run that a handle or a pid stands for, if it stands for one."""
    if isinstance(address, Durable):
        return address
    if type(address) is Pid and (workflow_id := scheduler.resolve(address).holds_run) is not None:
        run: Durable = scheduler.runs.by_id(workflow_id)
        return run
    return None


class Follower:
    """One link or monitor. A process of its own waits for the run's end, and exits for that reason.

    `address` is what the watcher has named the run by. A link has no `ref`.
    """

    def __init__(
        self, watcher: ProcessState, spawn: Spawn, run: Durable, address: Any, ref: Ref | None
    ) -> None:
        self._watcher, self._run, self._address, self._ref = watcher, run, address, ref
        self._spawn = spawn
        self._key: object = run.id if ref is None else ref
        self._lineage = lineage_of(watcher)
        self._process = spawn(run._aion_follow)._state
        self._process.label = f"follower of workflow {run.id!r}"
        self._watcher_ended = CallbackReply(self._after_watcher)
        requests.begin_join(self._watcher_ended, watcher)
        requests.begin_join(CallbackReply(self._after_run), self._process)
        ties = watcher.tied()
        ties.followers = ties.followers or {}
        ties.followers[self._key] = self

    def stop(self) -> None:
        """Send nothing from now on."""
        watcher = self._watcher
        if watcher.ties and watcher.ties.followers:
            watcher.ties.followers.pop(self._key, None)
        mailbox.withdraw(watcher, self._watcher_ended)
        self._watcher_ended.done = True
        exits.end(self._process, "normal")

    def _after_run(self) -> None:
        watcher, reason = self._watcher, self._process.reason
        if self._watcher_ended.done or watcher.scheduler.is_closing:
            return
        self.stop()
        if self._ref is not None:
            mailbox.deliver(watcher, Down(self._ref, self._address, reason))
        elif watcher.trap_exit:
            mailbox.deliver(watcher, Exited(self._address, reason))
        else:
            exits.send_exit(watcher, self._process, reason)

    def _after_watcher(self) -> None:
        watcher = self._watcher
        self.stop()
        if (
            self._ref is None
            and not is_reason(watcher.reason, "normal")
            and not is_leaving(self._lineage)
        ):
            # This is recorded, and a pid means nothing once the program has ended.
            name = watcher.label if watcher.name is None else repr(watcher.name)
            why = f"the linked process {name} exited: {exits.brief(watcher.reason)}"
            self._spawn(self._run._aion_cancel, why)


class LoggedRefusal(Reply[object]):
    """For a cast to an entity, whose sender does not wait."""

    def __init__(self, entity_id: str) -> None:
        super().__init__()
        self._entity_id = entity_id

    def _notify(self) -> None:
        if self.error is not None:
            exits.logger.error(
                "A cast to %r was refused: %s", self._entity_id, exits.brief(self.error)
            )


def unfollow(watcher: ProcessState, key: object) -> None:
    """`key` is a monitor's ref, or the workflow id of a link."""
    if watcher.ties and watcher.ties.followers and key in watcher.ties.followers:
        watcher.ties.followers[key].stop()


def is_linked(watcher: ProcessState, run: Durable) -> bool:
    return bool(watcher.ties and watcher.ties.followers and run.id in watcher.ties.followers)


def lineage_of(state: ProcessState) -> list[ProcessState]:
    """Return the process, its parent, and so on up. The dead forget their parents."""
    lineage = [state]
    while (ties := lineage[-1].ties) is not None and ties.parent is not None:
        lineage.append(ties.parent)
    return lineage


def is_leaving(lineage: list[ProcessState]) -> bool:
    """Whether a process is stopping only because its work here is over, to go on elsewhere."""
    scheduler = lineage[0].scheduler
    return scheduler.is_closing or scheduler.handing_over in lineage
