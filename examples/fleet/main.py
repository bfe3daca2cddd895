"""Rolls firmware out to a fleet of devices: ``python examples/fleet/main.py``.

The failures in its log are meant: three installs go wrong, and version 3 gets too few approvals.
Kill it at any moment and run it again, and it ends the same. Delete ``fleet.aion`` to start over.
"""

import contextlib
import logging
from pathlib import Path

from devices import Device
from rollouts import rollout

import aion_actors as aion

DEVICES = ["fleet.gate", "fleet.lamp", "fleet.pump"]


async def watch(ctx: aion.Process, ids: list[str]) -> None:
    """A plain process. It need not be durable: a run that has already ended is reported too."""
    runs = {}
    for id in ids:
        run = await ctx.client.get(id)
        runs[ctx.monitor(run)] = run
    while runs:
        down = await ctx.receive(aion.Down)
        run = runs.pop(down.ref)
        if down.reason == "normal":
            print(f"{run.id} {await run.result()}")
        else:
            print(f"{run.id} failed: {down.reason.failure}")


def approve(run: aion.Run[str], *teams: str) -> None:
    with contextlib.suppress(aion.NotRunning):
        for team in teams:
            run.signal("approve", team, key=team)


def main() -> None:
    logging.basicConfig(format="  %(message)s")
    logging.getLogger("fleet").setLevel(logging.INFO)
    print("Starting the fleet")
    with aion.Engine.from_config(Path(__file__).with_name("aion.toml")) as engine:
        # With the same ids and keys, a second start of this program repeats none of these.
        second = engine.start(rollout, 2, DEVICES, "30d", id="rollout-2")
        third = engine.start(rollout, 3, DEVICES, "200ms", id="rollout-3")
        approve(second, "ops", "security")
        approve(third, "ops")
        engine.runtime.join(engine.runtime.spawn(watch, [second.id, third.id]))
        for device in DEVICES:
            firmware = engine.get(device).query(Device.firmware)
            print(f"{device} has version {firmware.version} after {firmware.installs} install(s)")


if __name__ == "__main__":
    main()
