"""The files of a new project."""

CONFIG = """\
# The folder that holds every run's history. It is made on first use.
store = "orders.aion"

# The modules whose workflows the engine loads.
modules = ["orders"]
"""

MODULE = '''\
"""An order that is charged, waits for approval, and ships."""

import aion_actors as aion


class NotApproved(aion.Failure):
    """A business error. It fails the run, where any other exception is a bug that stalls it."""


# Activities deal with the world. One may run again after a crash, so make it safe to repeat.
@aion.activity(retry=aion.Retry(attempts=5), timeout="30s")
def charge(item: str, cents: int) -> str:
    print(f"charging {cents} cents for {item}")
    return f"receipt-{aion.current_activity().workflow_id}"


@aion.activity(retry=aion.Retry(attempts=5), timeout="30s")
def refund(receipt: str) -> None:
    print(f"refunding {receipt}")


# A workflow decides what happens next. It is replayed from its history, so it reaches the world,
# the clock and randomness only through ctx.
class Order(aion.Workflow):
    stage = "charging"

    async def run(self, ctx: aion.Context, item: str, cents: int) -> str:
        receipt = await ctx.run(charge, item, cents)
        if cents < 10_000:
            return f"{item} shipped"
        self.stage = "awaiting approval"
        try:
            approver = await ctx.receive("approve", str, timeout="3d")
        except TimeoutError:
            self.stage = "refunding"
            await ctx.run(refund, receipt)
            raise NotApproved(f"nobody approved the {item} in time") from None
        return f"{item} shipped, approved by {approver}"

    @aion.query
    def status(self) -> str:
        return self.stage
'''

TESTS = '''\
"""These run in memory and on a virtual clock, so three days take no time."""

import pytest

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from orders import Order, charge, refund


def test_a_large_order_waits_for_approval_through_a_restart():
    with VirtualEngine([Order]) as engine:
        run = engine.start(Order, "piano", 250_000)
        assert run.query(Order.status) == "awaiting approval"
        engine.restart()
        run.signal("approve", "Ada")
        assert run.result() == "piano shipped, approved by Ada"


def test_a_charge_that_fails_is_tried_again():
    def flaky(item, cents):
        if aion.current_activity().attempt < 3:
            raise ConnectionError("the bank is down")
        return "receipt"

    with VirtualEngine([Order], mocks={charge: flaky}) as engine:
        assert engine.start(Order, "teapot", 1999).result() == "teapot shipped"


def test_an_order_that_nobody_approves_is_refunded():
    refunded = []
    with VirtualEngine([Order], mocks={refund: refunded.append}) as engine:
        run = engine.start(Order, "piano", 250_000, id="order-1")
        with pytest.raises(aion.WorkflowFailed, match="nobody approved"):
            run.result()
    assert refunded == ["receipt-order-1"]
'''

IGNORED = """\
*.aion/
__pycache__/
.pytest_cache/
"""

FILES = {"aion.toml": CONFIG, "orders.py": MODULE, "test_orders.py": TESTS, ".gitignore": IGNORED}

NEXT_STEPS = (
    ("pytest", "run its tests"),
    ("aion run orders:Order teapot 1999", "run one order, and print its result"),
    ("aion start Order piano 250000 --id order-1", "record one that needs approval"),
    ("aion serve", "run the engine; then, in another terminal:"),
    ("aion query order-1 status", "ask where the order stands"),
    ("aion signal order-1 approve Ada", "approve it"),
    ("aion result order-1", "wait for its result"),
)
