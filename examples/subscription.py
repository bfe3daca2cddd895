"""A subscription that renews every calendar month, for as long as the customer likes.

Each month is one run, so the history never grows. ``python subscription.py`` plays some months on
a manual clock.
"""

import calendar
import time
from datetime import UTC, datetime

import aion_actors as aion

PRICES = {"basic": 5, "pro": 20}


class UnknownPlan(aion.Failure): ...


@aion.activity(retry=aion.Retry(attempts=5))
def charge(customer: str, amount: int, due: datetime) -> None:
    # A payment provider would be given aion.current_activity().idempotency_key too.
    print(f"{due:%Y-%m-%d}: charged {customer} {amount}")


def months_after(start: datetime, months: int) -> datetime:
    """Counted from the start, so that the 31st is the 31st again after a short month."""
    year, month = divmod(start.year * 12 + start.month - 1 + months, 12)
    last_day = calendar.monthrange(year, month + 1)[1]
    return start.replace(year=year, month=month + 1, day=min(start.day, last_day))


class Subscription(aion.Workflow):
    async def run(
        self,
        ctx: aion.Context,
        customer: str,
        plan: str,
        since: datetime | None = None,
        months_paid: int = 0,
    ) -> int:
        """Returns how many months were paid for."""
        since = since or ctx.now()
        self.plan = plan
        self.paid_until: datetime | None = None
        await ctx.run(charge, customer, PRICES[plan], months_after(since, months_paid))
        months_paid += 1
        self.paid_until = months_after(since, months_paid)
        winner, _ = await ctx.race(ctx.receive("unsubscribe"), ctx.timer(self.paid_until))
        if winner == 0:
            return months_paid
        ctx.continue_as_new(customer, self.plan, since, months_paid)

    @aion.update
    async def change_plan(self, ctx: aion.Context, plan: str) -> int:
        """Returns the price from the next renewal on."""
        if plan not in PRICES:
            raise UnknownPlan(plan)
        self.plan = plan
        return PRICES[plan]

    @aion.query
    def renews_at(self) -> datetime | None:
        """None while a payment is being taken."""
        return self.paid_until


def next_renewal(run: aion.Run[int], now: datetime) -> datetime:
    """Wait until the month that `now` is in has been paid for."""
    while (due := run.query(Subscription.renews_at)) is None or due <= now:
        time.sleep(0.01)
    return due


def main() -> None:
    now = datetime(2031, 12, 31, tzinfo=UTC)
    clock = aion.ManualClock(now)
    with aion.Engine(":memory:", workflows=[Subscription], clock=clock) as engine:
        run = engine.start(Subscription, "ann", "basic", id="subscription-ann")
        for month in range(4):
            due = next_renewal(run, now)
            if month == 2:
                print("new price:", run.update(Subscription.change_plan, "pro"))
            clock.advance(due - now)
            now = due
        run.signal("unsubscribe")
        print("months paid:", run.result())


if __name__ == "__main__":
    main()
