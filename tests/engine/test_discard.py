"""One caller's input cannot hold a run up for good."""

import pytest

import aion_actors as aion
from aion_actors import events
from tests.support import PATIENCE_SECONDS, events_of, wait_for, wait_for_event


@aion.activity
def note(what: str) -> None:
    pass


class Counter(aion.Workflow):
    async def run(self, ctx, seen: list[str]):
        self.seen = seen
        while (word := await ctx.receive("word")) != "stop":
            if word == "continue":
                ctx.continue_as_new(self.seen)
            self.seen.append(str(int(word)))
        return self.seen

    @aion.update
    async def add(self, ctx, text: str) -> int:
        self.seen.append(text)
        return int(text)

    @aion.update
    async def add_in_a_task(self, ctx, text: str) -> int:
        ctx.run(note, "never started")
        return (await ctx.gather(self.add(ctx, text)))[0]

    @aion.update
    async def add_when_due(self, ctx, text: str) -> None:
        self.seen.append(text)
        await ctx.wait_until(lambda: len(self.seen) > int(text))

    @aion.update
    async def add_later(self, ctx, text: str) -> int:
        async def parse():
            await ctx.run(note, "do")
            return int(text)

        async def outer():
            return await ctx.gather(parse())

        async with ctx.saga() as saga:
            saga.undo(note, "undo")
            [[number]] = await ctx.gather(outer())
        self.seen.append(text)
        return number

    @aion.update
    async def add_with_bad_clean_up(self, ctx, text: str) -> int:
        try:
            await ctx.receive("never")
        finally:
            int(text)

    @aion.query
    def look(self):
        return self.seen


class Tally(aion.Entity):
    state: list[int]

    async def init(self, ctx):
        self.state = []

    async def handle_cast(self, ctx, text: str):
        self.state.append(0)
        if text.startswith("later"):
            await ctx.sleep(0)
        self.state[-1] = int(text)

    async def handle_call(self, ctx, _):
        return self.state


def stalled_by(run):
    wait_for(lambda: run.status() == "stalled")
    return run.describe()


@pytest.mark.parametrize("handler", ["add", "add_in_a_task", "add_when_due"])
def test_a_handler_that_crashes_before_its_first_step_fails_that_update_alone(open_engine, handler):
    run = open_engine(Counter).start(Counter, [], id="counter")
    assert run.update("add", "1") == 1
    for _ in range(5):
        with pytest.raises(aion.WorkflowCrashed, match=r"ValueError.*'ten'") as caught:
            run.update(handler, "ten", timeout=PATIENCE_SECONDS)
    assert "int(text)" in caught.value.traceback
    assert run.update("add", "2") == 2
    assert not events_of(run, events.ActivityScheduled)
    run = open_engine(Counter).get("counter")
    run.signal("word", "stop")
    assert (run.result(PATIENCE_SECONDS), run.describe().pending_signals) == (["1", "2"], 0)


def test_the_key_of_an_update_that_crashed_gets_that_failure_again(open_engine):
    run = open_engine(Counter).start(Counter, [])
    for text in ("ten", "10"):
        with pytest.raises(aion.WorkflowCrashed, match="'ten'"):
            run.update("add", text, key="once", timeout=PATIENCE_SECONDS)


def test_a_bad_update_that_was_carried_over_fails_alone(open_engine):
    run = open_engine(Counter).start(Counter, [], id="counter")
    run.pause()
    run.signal("word", "continue")
    for count, text in enumerate(("1", "ten", "eleven", "2"), 1):
        with pytest.raises(TimeoutError):
            run.update("add", text, key=text, timeout=0)
        wait_for_event(run, events.UpdateRequested, count)
    run.resume()
    assert run.update("add", "2", key="2", timeout=PATIENCE_SECONDS) == 2
    run.signal("word", "continue")
    assert open_engine(Counter).get("counter").query("look") == ["1", "2"]


def test_an_operator_can_discard_an_update_that_crashes_after_a_step(open_engine):
    run = open_engine(Counter).start(Counter, [], id="counter")
    with pytest.raises(aion.WorkflowStalled):
        run.update("add_later", "ten", key="bad", timeout=PATIENCE_SECONDS)
    told = stalled_by(run)
    [item] = told.unhandled
    assert (item.kind, item.name) == ("update", "add_later")
    assert f"discard event {item.seq}" in told.traceback
    run.discard(item.seq)
    with pytest.raises(aion.Failure, match="update 'add_later' was discarded"):
        run.update("add_later", "ten", key="bad", timeout=PATIENCE_SECONDS)
    assert [each.args for each in events_of(run, events.ActivityScheduled)] == [("do",), ("undo",)]
    run = open_engine(Counter).get("counter")
    assert run.update("add_later", "10", timeout=PATIENCE_SECONDS) == 10
    assert (run.query("look"), run.describe().unhandled) == (["10"], [])


def test_a_discarded_update_whose_clean_up_crashes_does_not_stall_the_run(open_engine, threads):
    run = open_engine(Counter).start(Counter, [])
    call = threads.submit(run.update, "add_with_bad_clean_up", "ten", timeout=PATIENCE_SECONDS)
    seq = wait_for_event(run, events.UpdateRequested).seq
    run.query("look")
    run.discard(seq)
    assert "was discarded" in str(call.exception())
    assert run.update("add", "1") == 1


def test_an_operator_can_discard_a_signal_that_crashes_the_run(open_engine):
    run = open_engine(Counter).start(Counter, [])
    for word in ("ten", "continue", "eleven", "1", "stop"):
        run.signal("word", word)
    ten, _, eleven, *_ = stalled_by(run).unhandled
    run.pause()
    run.discard(eleven.seq)
    run.discard(ten.seq)
    run.resume()
    assert (run.result(PATIENCE_SECONDS), run.describe().pending_signals) == (["1"], 0)


@pytest.mark.parametrize("text", ["ten", "later ten"])
def test_an_entity_keeps_a_message_that_crashes_it_until_that_is_discarded(open_engine, text):
    engine = open_engine(Tally)
    tally = engine.entity(Tally, "a")
    for each in ("1", text, "2"):
        tally.cast(each)
    run = engine.get(tally.id)
    bad, good = stalled_by(run).unhandled
    assert bad.seq < good.seq
    run.discard(bad.seq)
    assert tally.call(None, timeout=PATIENCE_SECONDS) == [1, 2]
    assert open_engine(Tally).entity(Tally, "a").call(None) == [1, 2]


def test_only_an_unhandled_message_of_an_open_run_can_be_discarded(open_engine):
    run = open_engine(Counter).start(Counter, [])
    run.signal("word", "1")
    run.update("add", "2")
    history = run.history()
    for seq in (*(each.seq for each in history), 99, 0, "2"):
        with pytest.raises(aion.InvalidValue):
            run.discard(seq)
    assert run.history() == history
    run.terminate()
    with pytest.raises(aion.NotRunning):
        run.discard(2)


@pytest.mark.parametrize("in_a_race", [False, True])
def test_a_signal_that_came_early_and_crashes_the_run_can_be_discarded(open_engine, in_a_race):
    @aion.workflow
    async def late_reader(ctx):
        await ctx.receive("begin")
        word = ctx.receive("word")
        return int((await ctx.race(word))[1] if in_a_race else await word)

    run = open_engine(late_reader).start(late_reader)
    for name, payload in (("word", "ten"), ("word", "10"), ("begin", None)):
        run.signal(name, payload)
    culprit = stalled_by(run).unhandled[0]
    assert (culprit.kind, culprit.name, culprit.seq) == ("signal", "word", 2)
    run.discard(culprit.seq)
    assert run.result(PATIENCE_SECONDS) == 10


def test_the_message_that_crashed_is_listed_first_however_many_wait_with_it(open_engine):
    engine = open_engine(Tally)
    tally = engine.entity(Tally, "a")
    tally.call(None, timeout=PATIENCE_SECONDS)
    run = engine.get(tally.id)
    run.pause()
    # The entity takes a snapshot part of the way through, and then handles the rest in one turn.
    for number in range(260):
        tally.cast("ten" if number == 250 else "1")
    run.resume()
    culprit = stalled_by(run).unhandled[0]
    assert "crashed" in culprit.reason
    run.discard(culprit.seq)
    assert tally.call(None, timeout=PATIENCE_SECONDS) == [1] * 259
