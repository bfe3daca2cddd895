"""A state machine for each device: ready -> booting -> ready."""

import logging
from dataclasses import dataclass
from typing import Literal

import aion_actors as aion

logger = logging.getLogger("fleet")


@dataclass
class Install:
    version: int
    reply_to: str


@dataclass
class Firmware:
    bad_installs: int
    version: int = 1
    installs: int = 0
    pending: Install | None = None


@aion.activity
def flash(device: str, version: int) -> None:
    """An attempt that a kill cuts off runs again, so this must be safe to repeat."""
    logger.info("Flashing %s with version %d", device, version)


class Device(aion.StateMachine):
    state: Literal["ready", "booting"]
    data: Firmware

    async def init(self, ctx: aion.Context, bad_installs: int) -> aion.Next:
        self.data = Firmware(bad_installs)
        return aion.Next("ready")

    # No other state handles "install", so one that comes during another waits for its turn.
    @aion.on("ready", "install")
    async def begin(self, ctx: aion.Context, install: Install) -> aion.Next:
        self.data.pending = install
        self.data.installs += 1
        await ctx.run(flash, ctx.workflow_id, install.version)
        return aion.Next("booting", timeout="50ms")

    @aion.on("booting", aion.STATE_TIMEOUT)
    async def check(self, ctx: aion.Context) -> aion.Next:
        install, self.data.pending = self.data.pending, None
        assert install is not None
        has_booted = self.data.installs > self.data.bad_installs
        if has_booted:
            self.data.version = install.version
        ctx.signal(install.reply_to, "booted", has_booted)
        return aion.Next("ready")

    @aion.query
    def firmware(self) -> Firmware:
        return self.data
