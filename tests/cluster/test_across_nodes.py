"""Callers and runs reach a run on another node as they reach one on their own."""

from decimal import Decimal

import pytest

import aion_actors as aion
from aion_actors import events
from tests.cluster.neighbours import neighbours
from tests.engine.desk import ending, parked
from tests.engine.helpers import Collector, Declined, echo, waiter
from tests.sharing import shop
from tests.sharing.shop import TEA, Cart, Item, Shelf, refused
from tests.support import PATIENCE_SECONDS, events_of, kinds, wait_for, wait_for_event

mended = set()


@aion.activity
def fragile(name):
    if name not in mended:
        raise Declined(name)
    return name


@aion.workflow
async def chain(ctx, ids, policy="cancel"):
    """Each spawns the next. The last waits for a signal, and then takes a step that may fail."""
    if ids:
        return await ctx.spawn(chain, ids[1:], policy, id=ids[0], on_parent_close=policy)
    return await ctx.run(fragile, await ctx.receive("go"))


@aion.workflow
async def sender(ctx, target, payloads):
    await ctx.gather(*[ctx.signal(target, "add", payload) for payload in payloads])


@aion.workflow
async def joiner(ctx, target):
    return await ctx.join(target)


@aion.workflow
async def hasty(ctx, child_id):
    child = ctx.spawn(Collector, id=child_id)
    await ctx.gather(child.signal("add", 1), child.signal("add", None))
    return await child


@aion.workflow
async def fickle(ctx, child_id):
    child = ctx.spawn(waiter, id=child_id)
    await ctx.receive("go")
    child.cancel()
    await ctx.receive("end")


@aion.workflow
async def customer(ctx, key, name):
    shelf = ctx.entity(Shelf, key)
    shelf.cast(Item(f"{name} cast"))
    return (await shelf.call(name)).name


@pytest.fixture(scope="module")
def group(postgres):
    workflows = [*shop.WORKFLOWS, chain, sender, joiner, hasty, fickle, customer]
    with neighbours(postgres, 3, workflows) as group:
        yield group


@pytest.fixture(params=["owner", "other", "client"])
def caller(request, group):
    """The runs that it is pointed at are on the second node."""
    return {"owner": group.nodes[1], "other": group.nodes[2], "client": group.client}[request.param]


@pytest.fixture
def id(group):
    return group.id_on(group.nodes[1])


@pytest.fixture
def ids(group):
    """One on each node, beginning with the second."""
    return [group.id_on(group.nodes[index]) for index in (1, 2, 0)]


def test_a_run_is_started_once_and_runs_only_on_its_owner(group, caller, id):
    run = caller.start(Cart, TEA, id=id, attributes={"shop": id})
    assert run.query("size") == 1
    for each in [*group.nodes, group.client]:
        assert each.start(Cart, TEA, id=id) == run
        with pytest.raises(aion.IdConflict):
            each.start(Cart, Item("jam"), id=id)
        assert list(each.list(Cart, status="running", attributes={"shop": id})) == [run]
    assert [node.get(id).pid is not None for node in group.nodes] == [False, True, False]


def test_runs_without_ids_spread_and_are_counted_by_all(group, caller):
    before = caller.count(echo)
    runs = caller.start_many(echo, range(60))
    assert [run.result() for run in runs] == list(range(60))
    assert {group.owner(run.id) for run in runs} == set(group.nodes)
    assert {each.count(echo, status="completed") for each in group.nodes} == {before + 60}
    assert {run.id for run in caller.list(echo)} >= {run.id for run in runs}


def test_signals_from_all_sides_come_in_the_order_acknowledged(group, caller, id):
    run = caller.start(Collector, id=id)
    handles = [each.get(id) for each in [*group.nodes, group.client]]
    for number in range(12):
        handles[number % 4].signal("add", number, key=str(number))
        run.signal("add", "repeat", key=str(number))
    assert run.query("seen") == list(range(12))
    run.signal("add")
    assert run.result() == run.query("seen", allow_ended=True)
    with pytest.raises(aion.NotRunning):
        run.signal("add")


def test_updates_and_queries_keep_their_types_keys_and_errors(group, caller, id):
    run, jam = caller.start(Cart, TEA, id=id), Item("jam")
    assert run.update("add", jam, key="k") == group.nodes[0].get(id).update("add", TEA, key="k")
    assert (run.query("item", 1), run.query("size")) == (jam, 2)
    with pytest.raises(Declined):
        run.update("add", Item("air", Decimal(0)))
    with pytest.raises(aion.QueryFailed, match="IndexError"):
        run.query("item", 9)
    with pytest.raises(aion.UnknownUpdate):
        run.update("nothing")


def test_a_run_is_paused_cancelled_and_deleted(caller, id):
    run = parked(caller.start(waiter, id=id), "signal", "go")
    run.pause()
    run.cancel()
    assert (run.status(), run.describe().cancel_requested) == ("paused", True)
    run.resume()
    assert ending(run).status == "cancelled"
    run.delete()
    assert caller.start(echo, 1, id=id).result() == 1


def test_an_entity_is_created_on_its_owner_by_its_first_message(group, caller):
    key = group.key_on(group.nodes[1], Shelf)
    shelf = caller.entity(Shelf, key)
    shelf.cast(TEA, key="k")
    group.nodes[0].entity(Shelf, key).cast(TEA, key="k")
    assert shelf.call("jam") == Item("jam")
    with pytest.raises(Declined):
        shelf.call("missing")
    assert shelf.query("names") == ["tea", "jam"]
    shelf.delete()
    with pytest.raises(aion.WorkflowNotFound):
        shelf.query("names")


def test_a_retry_takes_up_failed_children_on_other_nodes(caller, ids):
    run = caller.start(chain, ids[1:], id=ids[0])
    wait_for(lambda: ids[2] in {each.id for each in caller.list(chain)})
    caller.get(ids[2]).signal("go", ids[0])
    assert ending(run).failure.code == ids[0]
    with pytest.raises(aion.RetryRefused, match="retry that"):
        caller.get(ids[2]).retry()
    mended.add(ids[0])
    run.retry()
    assert "WorkflowRetried" in kinds(caller.get(ids[1]))
    assert run.result() == ids[0]
    assert [kinds(caller.get(each)).count("WorkflowRetried") for each in ids] == [1, 1, 1]


def test_a_retry_returns_once_the_deepest_descendant_has_followed(group, caller):
    ids = [group.id_on(node) for node in group.nodes * 4]
    run = caller.start(chain, ids[1:], id=ids[0])
    wait_for(lambda: ids[-1] in {each.id for each in caller.list(chain)})
    caller.get(ids[-1]).signal("go", ids[0])
    assert ending(run).failure.code == ids[0]
    mended.add(ids[0])
    run.retry()
    assert caller.get(ids[-1]).result() == ids[0]


@pytest.mark.parametrize(
    ("policy", "status"), [("cancel", "cancelled"), ("terminate", "terminated")]
)
def test_a_parent_close_policy_runs_down_the_nodes(group, caller, ids, policy, status):
    run = caller.start(chain, ids[1:], policy, id=ids[0])
    wait_for(lambda: ids[2] in {each.id for each in caller.list(chain)})
    run.terminate()
    assert [ending(group.client.get(each)).status for each in ids[1:]] == [status, status]


def test_an_abandoned_child_goes_on(group, ids):
    run = group.client.start(chain, ids[1:2], "abandon", id=ids[0])
    wait_for_event(run, events.ChildWorkflowStarted)
    run.terminate()
    mended.add(ids[1])
    group.client.get(ids[1]).signal("go", ids[1])
    assert group.client.get(ids[1]).result() == ids[1]


def test_a_child_gets_what_is_sent_in_the_turn_that_spawns_it(group, ids):
    assert group.client.start(hasty, ids[1], id=ids[0]).result() == [1]


def test_a_parent_cancels_its_child(group, ids):
    run = group.client.start(fickle, ids[1], id=ids[0])
    run.signal("go")
    wait_for_event(run, events.ChildWorkflowCancelRequested)
    assert ending(group.client.get(ids[1])).status == "cancelled"


def test_each_runs_signals_come_once_and_in_order(group, id, ids):
    run = group.client.start(Collector, id=id)
    sent = {each: [[each, number] for number in range(150)] for each in ids}
    senders = [group.client.start(sender, id, sent[each], id=each) for each in ids]
    assert [each.result() for each in senders] == [None] * 3
    seen = run.query("seen")
    assert {each: [item for item in seen if item[0] == each] for each in ids} == sent


@pytest.mark.parametrize(("workflow", "args"), [(sender, [[1]]), (joiner, [])])
def test_a_step_for_an_id_that_nobody_has_is_refused(group, ids, workflow, args):
    run = group.client.start(workflow, ids[1], *args, id=ids[0])
    assert isinstance(ending(run).failure, aion.WorkflowNotFound)


def test_a_join_gets_the_end_whether_it_came_before_or_after(group, ids):
    target = group.client.start(refused, id=ids[0])
    early = group.client.start(joiner, ids[0], id=ids[1])
    wait_for_event(early, events.ChildWorkflowJoined)
    target.signal("code", 7)
    ending(target)
    late = group.client.start(joiner, ids[0], id=ids[2])
    assert [ending(run).failure.code for run in (early, late)] == [7, 7]


def test_runs_on_all_nodes_create_one_entity_between_them(group, ids):
    key = group.key_on(group.nodes[1], Shelf)
    runs = [group.client.start(customer, key, each, id=each) for each in ids]
    assert [run.result() for run in runs] == ids
    shelf = group.client.entity(Shelf, key)
    names = shelf.query("names")
    for each in ids:
        assert [name for name in names if name.split()[0] == each] == [f"{each} cast", each]
    assert len(events_of(group.client.get(shelf.id), events.WorkflowStarted)) == 1


def test_a_subscription_has_every_nodes_events(group, caller, ids):
    with caller.subscribe() as everything, caller.subscribe(ids[2]) as one:
        runs = [group.owner(each).start(echo, 1, id=each) for each in ids]
        seen = {each: [] for each in ids}
        while sum(map(len, seen.values())) < 6:
            event = everything.get(PATIENCE_SECONDS)
            seen.get(event.workflow_id, []).append(event)
        assert seen == {run.id: run.history() for run in runs}
        assert [one.get(PATIENCE_SECONDS) for _ in range(2)] == seen[ids[2]]


def test_a_route_is_in_force_everywhere_when_it_returns(group, caller):
    for version, result in [(1, 1), (None, 2)]:
        caller.route("edition", version)
        for starter in [*group.nodes, group.client]:
            runs = [starter.start("edition", id=group.id_on(node)) for node in group.nodes]
            assert [run.result() for run in runs] == [result] * 3
