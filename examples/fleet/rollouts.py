"""A rollout waits for a quorum of approvals, and then upgrades each device under a supervisor."""

from devices import Install

import aion_actors as aion


def quorum(process: aion.ProcessContext, needed: int, within: str) -> aion.Outcome:
    """A NIF that waits until so many different teams have approved."""
    teams = process.local.setdefault("teams", set())
    while len(teams) < needed and (approval := process.take_signal("approve", str)):
        teams.add(approval.payload)
    if len(teams) == needed:
        return ("ok", sorted(teams))
    if process.deadline_passed(within):
        return ("error", "too few approvals")
    return process.request_suspend()


@aion.workflow
async def upgrade(ctx: aion.Context, device: str, version: int) -> int:
    """Tries once. To try again is its supervisor's job."""
    await ctx.signal(device, "install", Install(version, reply_to=ctx.workflow_id))
    if not await ctx.receive("booted", bool):
        raise aion.Failure(f"{device} did not boot version {version}")
    return version


@aion.workflow
async def rollout(ctx: aion.Context, version: int, devices: list[str], within: str) -> str:
    teams = await ctx.nif(quorum, 2, within)
    children = [
        aion.Child(device, upgrade, args=(device, version), restart="transient")
        for device in devices
    ]
    upgraded = await ctx.supervise(
        aion.Supervisor(children, max_restarts=5, within="1h", backoff="20ms")
    )
    return f"upgraded {len(upgraded)} devices, approved by {' and '.join(teams)}"
