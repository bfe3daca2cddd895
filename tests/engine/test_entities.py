"""Entities: durable servers that handle one message at a time."""

import asyncio
import uuid

import attrs
import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Declined, double
from tests.support import PATIENCE_SECONDS, await_delivery, wait_for, wait_for_event


@attrs.define
class Balance:
    amount: int = 0


class Account(aion.Entity):
    state: Balance

    async def init(self, ctx):
        self.state = Balance()

    async def handle_call(self, ctx, message: int | str) -> Balance:
        if message == "slow":
            before = self.state.amount
            self.state.amount = before + await ctx.run(double, await ctx.receive("go"))
        elif message == "later":
            ctx.task(self.add_on_go(ctx))
        else:
            await self.handle_cast(ctx, message)
        return self.state

    async def handle_cast(self, ctx, message: int):
        self.state.amount += message
        if self.state.amount < 0:
            raise Declined(self.state.amount)

    async def add_on_go(self, ctx):
        number = await ctx.receive("go")
        self.state.amount += number

    @aion.query
    def amount(self):
        return self.state.amount

    @aion.query
    def whose(self):
        return self.key


@aion.workflow
async def teller(ctx, *messages):
    account, answers = ctx.entity(Account, "ann"), []
    await account.cast(10)
    for message in messages:
        try:
            answers.append((await account.call(message)).amount)
        except aion.AionError as error:
            answers.append(type(error).__name__)
    return answers


@pytest.fixture(params=[60, 0], ids=["resident", "hibernating"])
def reopen(request, open_engine):
    return lambda: open_engine(Account, teller, hibernate_after=request.param)


def flood(engine, key, count):
    """Call the account with 1, that many times, 50 at once."""

    async def main():
        account = engine.aio.entity(Account, key)
        for _ in range(count // 50):
            await asyncio.gather(*(account.call(1) for _ in range(50)))

    asyncio.run(main())


def test_the_first_message_creates_it_and_its_state_survives_a_restart(reopen):
    account = reopen().entity(Account, "ann")
    with pytest.raises(aion.WorkflowNotFound):
        account.query("amount")
    assert account.call(5) == Balance(5)
    account.cast(2)
    engine = reopen()
    assert engine.entity(Account, "ann").query(Account.amount) == 7
    assert engine.entity(Account, "bob").call(1) == Balance(1)


@pytest.mark.parametrize("key", ["a/b", 0, uuid.UUID(int=7)])
def test_it_knows_its_key_after_a_snapshot(open_engine, key):
    engine = open_engine(Account)
    flood(engine, key, 150)
    assert engine.entity(Account, key).query("whose") == key


def test_a_failure_restores_the_state(reopen, caplog):
    account = reopen().entity(Account, "ann")
    account.cast(5)
    with pytest.raises(Declined) as caught:
        account.call(-8)
    assert caught.value.code == -3
    account.cast(-9)
    assert account.query("amount") == 5
    assert reopen().entity(Account, "ann").call(1) == Balance(6)
    assert caplog.text.count("failed a cast") == 1


def test_a_failure_keeps_what_a_task_did_before_the_message(reopen):
    engine = reopen()
    account = engine.entity(Account, "ann")
    account.call("later")
    engine.get(account.id).signal("go", 5)
    with pytest.raises(Declined):
        account.call(-8)
    assert account.query("amount") == 5


def test_a_snapshot_waits_for_a_task_that_a_handler_left_running(open_engine):
    engine = open_engine(Account)
    account = engine.entity(Account, "ann")
    account.call("later")
    flood(engine, "ann", 150)
    run = engine.get(account.id)
    run.signal("go", 1000)
    assert account.call(1) == Balance(1151)
    wait_for(lambda: engine.get(account.id).run_id != run.run_id)


def test_messages_wait_their_turn_across_a_restart_and_snapshots(reopen, threads):
    engine = reopen()
    run = engine.start(teller, "slow", id="teller")
    wait_for_event(run, events.EntityMessageSent, 2)
    await_delivery(engine)
    account = engine.entity(Account, "ann")
    list(threads.map(account.cast, [1] * 450))
    assert account.query("amount") == 10
    engine = reopen()
    engine.get(account.id).signal("go", 100)
    assert engine.get("teller").result(PATIENCE_SECONDS) == [210]
    assert engine.entity(Account, "ann").call(0) == Balance(660)
    assert reopen().entity(Account, "ann").call(0) == Balance(660)


def test_a_workflow_gets_answers_and_failures(reopen):
    assert reopen().start(teller, 1, -50, 2).result(PATIENCE_SECONDS) == [11, "Declined", 13]


def test_each_call_of_many_workflows_is_handled_once(reopen):
    engine = reopen()
    runs = [engine.start(teller, *[1] * 10) for _ in range(25)]
    engine = reopen()
    answers = [each for run in runs for each in engine.get(run.id).result(PATIENCE_SECONDS)]
    assert len(set(answers)) == 250
    assert max(answers) == 500


def test_keys_hold_across_snapshots_and_restarts(reopen):
    def repeat(engine):
        account = engine.entity(Account, "ann")
        assert account.call(1, key="call") == Balance(1)
        account.cast(10, key="cast")
        account.cast(10, key="cast")
        return account.query("amount")

    engine = reopen()
    assert repeat(engine) == 11
    flood(engine, "ann", 250)
    assert repeat(reopen()) == 261


def test_delete_removes_the_state_and_the_keys(open_watched):
    engine, store = open_watched(Account)
    account, before = engine.entity(Account, "ann"), store.scan(b"\0", b"\xff", 1000)
    account.call(1, key="k")
    flood(engine, "ann", 250)
    account.delete()
    assert store.scan(b"\0", b"\xff", 1000) == before
    with pytest.raises(aion.WorkflowNotFound):
        account.delete()
    assert account.call(2, key="k") == Balance(2)


def test_delete_releases_those_who_wait(reopen, threads):
    engine = reopen()
    run, account = engine.start(teller, "slow"), engine.entity(Account, "ann")
    wait_for_event(run, events.EntityMessageSent, 2)
    await_delivery(engine)
    queued = threads.submit(account.call, 1)
    wait_for_event(engine.get(account.id), events.UpdateRequested, 3)
    account.delete()
    assert isinstance(queued.exception(PATIENCE_SECONDS), aion.NotRunning)
    assert run.result(PATIENCE_SECONDS) == ["NotRunning"]


def test_a_first_message_that_could_not_be_recorded_creates_nothing(open_watched):
    engine, store = open_watched(Account)
    account = engine.entity(Account, "ann")
    with store.broken(), pytest.raises(aion.StoreError):
        account.call(1, key="k")
    assert engine.count() == 0
    assert account.call(2, key="k") == Balance(2)


@pytest.mark.lmdb_only("slow over a connection")
def test_neither_the_stream_nor_the_cost_of_a_wake_grows_with_the_messages(open_watched):
    def cost_after(count):
        """The worst of some moments that together span the time between two snapshots."""
        flood(open_watched(Account)[0], count, count - 50)
        costs = []
        for more in range(0, 150, 50):
            flood(open_watched(Account)[0], count, 50)
            engine, store = open_watched(Account)
            account = engine.entity(Account, count)
            assert account.query("amount") == count + more
            chunks = store.real.chunks(store.head(account.id).stream, 1, 2**30)
            costs.append((len(chunks), sum(len(each.events) for each in chunks), store.bytes_read))
        return [max(column) for column in zip(*costs, strict=True)]

    for chunks, stored_bytes, bytes_read in (cost_after(100), cost_after(5000)):
        # Keeping all of 5,000 calls would take over 400,000 bytes, in at least 100 chunks.
        assert chunks <= 201
        assert 0 < bytes_read <= stored_bytes < 20_000


def test_bad_keys_messages_and_classes_are_refused(open_engine):
    engine = open_engine(Account, teller)
    for key in ["", None, 1.5, True, "k" * 400, "a\n"]:
        with pytest.raises(aion.InvalidValue):
            engine.entity(Account, key)
    for attempt in [
        lambda: engine.entity(Account, "ann").cast("one"),
        lambda: engine.entity(Account, "ann").cast(1, key=""),
        lambda: engine.entity(teller, "ann"),
        lambda: engine.entity(aion.Entity, "ann"),
        lambda: engine.start(Account),
        lambda: type("Blocking", (aion.Entity,), {"handle_call": lambda self, ctx, message: 1}),
    ]:
        with pytest.raises(aion.InvalidValue):
            attempt()
    assert engine.count() == 0
    engine.start(teller, id="Account/taken")
    with pytest.raises(aion.IdConflict):
        engine.entity(Account, "taken").cast(1)


class Careless(aion.Entity):
    state: int | None

    async def handle_call(self, ctx, message):
        if message == "attribute":
            self.cache = {}
        elif message == "continue":
            ctx.continue_as_new()
        elif message == "itself":
            await ctx.entity(Careless, self.key).call(1)
        self.state = message


@pytest.mark.parametrize(
    ("message", "reason"), [("attribute", "only self.state"), ("continue", "own snapshots")]
)
def test_what_a_snapshot_would_lose_stalls_it(open_engine, message, reason):
    with pytest.raises(aion.WorkflowStalled, match=reason):
        open_engine(Careless).entity(Careless, 1).call(message, timeout=PATIENCE_SECONDS)


def test_a_state_that_does_not_fit_stalls_it_while_its_history_is_still_there(open_engine):
    engine = open_engine(Careless)
    entity = engine.entity(Careless, 1)
    entity.call(1)
    run_id = engine.get(entity.id).run_id
    with pytest.raises(aion.WorkflowStalled, match="its state"):
        [entity.call("text", timeout=PATIENCE_SECONDS) for _ in range(150)]
    assert engine.get(entity.id).run_id == run_id


def test_a_message_for_a_handler_that_it_lacks_is_refused(open_engine):
    with pytest.raises(aion.UnknownUpdate, match="handle_cast"):
        open_engine(Careless).entity(Careless, 1).cast(1)


def test_a_call_to_itself_is_refused_rather_than_waited_for(open_engine):
    with pytest.raises(aion.AionError, match="call to itself"):
        open_engine(Careless).entity(Careless, 1).call("itself", timeout=PATIENCE_SECONDS)


def test_a_failure_in_init_ends_it_until_it_is_deleted(open_engine):
    class Picky(Account):
        async def init(self, ctx):
            raise Declined(0)

    engine = open_engine(Picky)
    entity = engine.entity(Picky, 1)
    for _ in range(2):
        with pytest.raises(aion.NotRunning):
            entity.call(1, timeout=PATIENCE_SECONDS)
    entity.delete()
    assert engine.count() == 0


def test_it_takes_a_new_version_at_its_next_snapshot(open_engine):
    class Newer(Account, name="Account", version=2): ...

    open_engine(Account).entity(Account, "ann").call(1)
    engine = open_engine(Account, Newer)
    assert engine.get("Account/ann").version == 1
    flood(engine, "ann", 150)
    assert open_engine(Newer).entity(Newer, "ann").call(0) == Balance(151)
