import os
import subprocess
import sys
from pathlib import Path

import pytest

import aion_actors as aion

# Strict mypy reports an ignore comment that hides nothing, so each marks an error that it finds.
PROGRAM = """
from typing import Any, assert_type

import aion_actors as aion

class Order: ...
class Receipt: ...

@aion.activity
def charge(order: Order) -> Receipt:
    return Receipt()

@aion.activity(retry=aion.Retry(attempts=5), timeout="30s")
async def weigh(order: Order, *, tare: float = 0) -> float:
    return tare

@aion.workflow
async def ship(ctx: aion.Context, order: Order) -> str:
    return ""

@aion.workflow(version=2)
async def pack(ctx: aion.Context, order: Order) -> bytes:
    return b""

class Checkout(aion.Workflow, version=2):
    async def run(self, ctx: aion.Context, order: Order) -> int:
        return 0

    @aion.query
    def status(self) -> str:
        return ""

async def steps(ctx: aion.Context, order: Order) -> None:
    assert_type(charge(order), Receipt)
    assert_type(await ctx.run(charge, order), Receipt)
    assert_type(await ctx.run(charge.options(timeout=1), order), Receipt)
    assert_type(await ctx.run(weigh, order, tare=1), float)
    assert_type(await ctx.spawn(ship, order), str)
    assert_type(await ctx.spawn(pack, order), bytes)
    assert_type(await ctx.spawn(Checkout, order, id="a"), int)
    assert_type(await ctx.receive("go", Order), Order)
    assert_type(await ctx.receive("go", list[int]), list[int])
    assert_type(await ctx.receive("go", timeout=1), Any)
    assert_type(await ctx.task(ship(ctx, order)), str)
    assert_type(await ctx.gather(ctx.run(charge, order), ship(ctx, order)), tuple[Receipt, str])
    assert_type(await ctx.gather(*[ctx.run(weigh, order)]), tuple[float, ...])
    assert_type(await ctx.gather(*[ship(ctx, order)]), tuple[str, ...])
    assert_type(await ctx.gather(ship(ctx, order)), tuple[str])
    assert_type(
        await ctx.gather(ctx.run(weigh, order), return_exceptions=True),
        tuple[float | BaseException, ...],
    )
    assert_type(await ctx.race(ctx.run(weigh, order), ctx.run(weigh, order)), tuple[int, float])
    assert_type(await ctx.map(charge, [order], limit=2), list[Receipt])
    assert_type(await ctx.map(weigh, [order]), list[float])
    assert_type(await ctx.map(ship, [order]), list[str])
    assert_type(await ctx.map(Checkout, [order]), list[int])

    ctx.run(charge, "order")  # type: ignore
    ctx.run(charge)  # type: ignore
    ctx.run(weigh, "order")  # type: ignore
    ctx.run(weigh, order, tare="none")  # type: ignore
    ctx.run(ship, order)  # type: ignore
    ctx.spawn(charge, order)  # type: ignore
    await ctx.map(charge, ["order"])  # type: ignore

class Cart(aion.Entity):
    async def handle_call(self, ctx: aion.Context, message: str) -> int:
        return 0

class Till(aion.Server):
    async def handle_call(self, ctx: aion.Process, message: str) -> int:
        return 0

async def kinds(ctx: aion.Context, process: aion.Process, order: Order) -> None:
    assert_type(ctx.entity(Cart, 1).id, str)
    assert_type(process.spawn(Till), aion.Pid)

    ctx.entity(Till, 1)  # type: ignore
    ctx.entity(Cart, 1.5)  # type: ignore
    process.spawn(Cart)  # type: ignore
    await ship(process, order)  # type: ignore

class Door(aion.StateMachine):
    data: str

    async def init(self, ctx: aion.Context, code: str) -> aion.Next:
        self.data = code
        return aion.Next("locked")

    @aion.on("locked", "code")
    async def unlock(self, ctx: aion.Context, code: str) -> aion.Next | None:
        return aion.Next("open", timeout="10s") if code == self.data else None

    @aion.on("open", aion.STATE_TIMEOUT)
    async def relock(self, ctx: aion.Context) -> aion.Next:
        return aion.Next("locked")

    @aion.on(aion.ANY_STATE, "remove")
    async def remove(self, ctx: aion.Context, reason: str) -> aion.Stop:
        return aion.Stop(reason)

    @aion.on(["locked", "open"], aion.ENTER)
    async def entered(self, ctx: aion.Context) -> None:
        assert_type(await self.relock(ctx), aion.Next)
        self.data = 1  # type: ignore
        aion.Next(1)  # type: ignore

async def doors(ctx: aion.Context) -> None:
    assert_type(await ctx.spawn(Door, "1234"), Any)
    with aion.Engine(":memory:", workflows=[Door, ship]) as engine:
        assert_type(engine.start(Door, "1234", id="front"), aion.Run[Any])

async def main(order: Order) -> None:
    with aion.Engine(":memory:", workflows=[Checkout, ship, pack]) as engine:
        assert_type(engine.start(ship, order).result(), str)
        assert_type(engine.start(Checkout, order).result(timeout=1), int)
        assert_type(engine.start(Checkout, order).query(Checkout.status), str)
        assert_type(engine.start_many(ship, [order])[0].result(), str)
        assert_type(await (await engine.aio.start(Checkout, order)).result(), int)
"""


def test_mypy_knows_the_results_and_checks_the_arguments(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    package_parent = Path(aion.__file__).parent.parent
    # An installed package is found as it is, and mypy refuses site-packages on its path.
    path = "" if package_parent.name == "site-packages" else str(package_parent)
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": path},
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
