"""A step's copy must not make two objects of one, however much data is left uncopied."""

import pytest

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from tests.workflow.test_closures import result_of


class Node:
    def __init__(self, link=None):
        self.link = link


def test_an_item_from_the_middle_of_a_long_collection_is_still_that_item():
    async def body(ctx):
        rows = [{"n": n} for n in range(100)]
        row, by_number = rows[50], dict(enumerate(rows))
        return await ctx.step("find", lambda: (rows[50] is row, by_number[50] is row))

    assert result_of(body) == (True, True)


def test_an_object_equals_itself_where_data_that_is_not_copied_holds_it():
    async def body(ctx):
        customer = Node()
        orders = [{"customer": customer} for _ in range(100)]
        return await ctx.step("count", lambda: sum(o["customer"] == customer for o in orders))

    assert result_of(body) == 100


def test_a_walk_through_more_objects_than_are_copied_meets_each_once():
    async def body(ctx):
        head = tail = Node()
        for _ in range(999):
            head = Node(head)
        tail.link = head

        def count():
            seen, node = set(), head
            while node not in seen:
                seen.add(node)
                node = node.link
            return len(seen)

        return await ctx.step("count", count)

    assert result_of(body) == 1000


def test_the_workflow_is_still_checked_when_its_items_lead_back_to_it():
    class Batch(aion.Workflow):
        async def run(self, ctx):
            self.items = [Node(self) for _ in range(100)]
            await ctx.step("change", lambda: setattr(self.items[0], "link", None))

    refused = pytest.raises(aion.WorkflowFailed, match=r"changed the workflow's self\.items")
    with VirtualEngine([Batch]) as engine, refused:
        engine.start(Batch).result()


def test_a_step_may_use_a_variable_s_name_for_a_variable_of_its_own():
    async def body(ctx):
        row, rows = [5], [[1, 2]]
        return await ctx.step("add", lambda: [*(sum(row[i] for i in (0, 1)) for row in rows), *row])

    assert result_of(body) == [3, 5]
