"""Callers and subscribers carry on while shards move from node to node."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.host import feed_writer
from tests.cluster.neighbours import open_nodes_fixture  # noqa: F401
from tests.engine.helpers import Collector, echo, waiter
from tests.sharing.shop import TEA, WORKFLOWS, Cart, Item, Shelf
from tests.support import PATIENCE_SECONDS, events_of, wait_for, wait_for_event


@pytest.fixture
def threads():
    with ThreadPoolExecutor(40) as pool:
        yield pool


@pytest.fixture
def group(threads, open_nodes):
    """It closes before `threads` is joined, which frees any thread that still waits."""
    return open_nodes(2, *WORKFLOWS)


def shuffle(group, between=lambda: None):
    """Have the second node lose shards to a newcomer, and then gain the first's and those."""
    for move in (group.join, *[lambda i=i: group.close(group.nodes[i]) for i in (0, 1)]):
        between()
        move()
    between()


def test_those_who_wait_are_answered_by_whichever_node_has_the_run_by_then(group, threads):
    callers = [group.nodes[1], group.client]
    carts = [group.client.start(Cart, TEA, id=id) for id in group.ids_on_every_shard()]
    handles = [caller.get(cart.id) for cart in carts for caller in callers]
    results = [threads.submit(each.result) for each in handles]
    updates = [threads.submit(each.update, "add_when_released", "jam") for each in handles]
    supplier = group.client.start(waiter, id="supplier")
    shelves = [group.client.entity(Shelf, group.key_on(node, Shelf)) for node in group.nodes]
    calls = [threads.submit(shelf.call, "slow") for shelf in shelves]
    for cart in carts:
        wait_for_event(cart, events.UpdateRequested, 2)
    shuffle(group)
    supplier.signal("go")
    for cart in carts:
        cart.signal("release")
    assert sorted(each.result(PATIENCE_SECONDS) for each in updates) == [2] * 6 + [3] * 6
    assert [each.result(PATIENCE_SECONDS) for each in calls] == [Item("slow")] * 2
    for cart in carts:
        cart.signal("close")
    assert [len(each.result(PATIENCE_SECONDS)) for each in results] == [3] * 12


def test_a_reader_on_one_node_goes_on_while_the_writer_moves_to_it(threads, open_nodes):
    calls, done = itertools.count(), threading.Event()

    def talk():
        aion.current_activity().stream("out").write(next(calls))
        done.wait(PATIENCE_SECONDS)

    @aion.workflow
    async def talker(ctx):
        await ctx.step("talk", talk)
        ctx.stream("out").write("last")

    group = open_nodes(2, talker)
    run = group.nodes[1].start(talker, id=group.id_on(group.nodes[0]))
    reader = run.stream("out", timeout=PATIENCE_SECONDS)
    assert next(reader) == aion.StreamItem(1, 0)
    waiting = threads.submit(next, reader)
    group.close(group.nodes[0])
    assert [waiting.result(), next(reader)] == [aion.StreamReset(2, (1,)), aion.StreamItem(3, 1)]
    waiting = threads.submit(list, reader)
    done.set()
    assert waiting.result() == [aion.StreamItem(4, "last")]


def test_signals_queries_and_subscriptions_miss_and_repeat_nothing(group, threads):
    callers, done = [group.nodes[1], group.client], threading.Event()
    subscriptions = [caller.subscribe(capacity=100_000) for caller in callers]
    runs = [group.client.start(Collector, id=id) for id in group.ids_on_every_shard()]
    sent = dict.fromkeys(runs, 0)

    def keep_sending(run):
        for caller in itertools.cycle(callers):
            if done.is_set():
                return
            handle = caller.get(run.id)
            handle.signal("add", sent[run])
            sent[run] += 1
            assert handle.query("seen", timeout=PATIENCE_SECONDS) == list(range(sent[run]))

    def let_all_advance():
        before = dict(sent)
        wait_for(
            lambda: (
                all(sent[run] > before[run] + 1 for run in runs)
                or any(each.done() for each in senders)
            )
        )

    senders = [threads.submit(keep_sending, run) for run in runs]
    try:
        shuffle(group, let_all_advance)
    finally:
        done.set()
    for run, sender in zip(runs, senders, strict=True):
        sender.result(PATIENCE_SECONDS)
        run.signal("add")
        assert run.result() == list(range(sent[run]))
        assert len(events_of(run, events.SignalReceived)) == sent[run] + 1
    histories = {run.id: run.history() for run in runs}
    for subscription in subscriptions:
        seen = {run.id: [] for run in runs}
        for _ in range(sum(map(len, histories.values()))):
            event = subscription.get(PATIENCE_SECONDS)
            seen[event.workflow_id].append(event)
        assert seen == histories


def test_a_feed_that_was_swept_up_as_abandoned_begins_again_without_a_gap(open_nodes, monkeypatch):
    group = open_nodes(1, echo)
    (node,) = group.nodes
    id = group.ids_on_every_shard()[0]
    old = group.client.subscribe(id)
    node.start(echo, 1).result()
    # A new subscription begins by reading the feed to its end.
    group.client.subscribe().close()
    with monkeypatch.context() as patch:
        patch.setattr(feed_writer, "ABANDONED_SECONDS", -60)
        newcomer = group.join()
        newcomer.start(echo, 1, id=group.id_on(newcomer)).result()
    assert group.owner(id) is node
    new = node.subscribe(id)
    run = node.start(echo, 2, id=id)
    run.result()
    for subscription in (old, new):
        assert [subscription.get(PATIENCE_SECONDS) for _ in range(2)] == run.history()


def test_a_node_that_closes_first_gives_its_subscribers_what_is_committed(group):
    node = group.nodes[0]
    subscription = node.subscribe()
    node._endpoint.remote.poll = lambda: False
    runs = [node.start(echo, 1, id=group.id_on(node)) for _ in range(3)]
    assert [run.result() for run in runs] == [1] * 3
    node.close()
    assert len(list(subscription)) == 6


def test_a_node_that_missed_a_followers_word_feeds_it_all_the_same(group):
    deaf = group.nodes[1]
    subscription = group.client.subscribe()
    writer = deaf._endpoint.node.feed
    writer.extend = lambda: None
    group.client.subscribe()
    writer._until = 0
    run = deaf.start(echo, 1, id=group.id_on(deaf))
    run.result()
    assert [subscription.get(PATIENCE_SECONDS) for _ in range(2)] == run.history()
