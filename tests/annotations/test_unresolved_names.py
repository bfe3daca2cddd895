"""Python 3.14's lazy annotations give what ``from __future__ import annotations`` gave before."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest

import aion_actors as aion
from aion_actors.testing import VirtualEngine

FUTURE = "from __future__ import annotations\n"


@pytest.fixture
def shop(tmp_path, monkeypatch):
    source = Path(__file__).with_name("program.py").read_text()
    (tmp_path / "lazy_shop.py").write_text(
        source if sys.version_info >= (3, 14) else FUTURE + source
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("lazy_shop")
    del sys.modules["lazy_shop"]


def test_workflows_activities_and_failures_rebuild_the_names_that_resolve(shop, open_engine):
    engine = open_engine(shop.ship)
    assert engine.start(shop.ship, shop.Item(3), 5).result() == shop.Item(3)
    assert engine.start(shop.ship, shop.Item(7), 5).result() == shop.Item(2)
    with pytest.raises(aion.InvalidValue, match="argument 'item'"):
        engine.start(shop.ship, "an item", 5)


def test_record_classes_rebuild_the_fields_that_resolve(shop, open_engine):
    items = [shop.Item(weight) for weight in range(3)]
    arguments = shop.Line(["red"], items[0]), shop.Pair(1, items[1]), {"item": items[2]}
    assert open_engine(shop.records).start(shop.records, *arguments).result() == items


def test_a_record_is_refused_where_the_annotation_cannot_be_resolved(shop, open_engine):
    with pytest.raises(aion.InvalidValue, match=r"'int \| Real' cannot be resolved"):
        open_engine(shop.unresolved).start(shop.unresolved, shop.Item(1))


def test_updates_and_queries(shop, open_engine):
    run = open_engine(shop.Basket).start(shop.Basket)
    assert [run.update(shop.Basket.add, shop.Item(weight)) for weight in (1, 3)] == [1, 3]
    assert run.query(shop.Basket.over, 2) == [shop.Item(3)]


def test_entities(shop, open_engine):
    scale = open_engine(shop.Scale).entity(shop.Scale, 1)
    assert [scale.call(shop.Item(2)) for _ in range(2)] == [shop.Item(2), shop.Item(4)]


def test_mocks(shop):
    with VirtualEngine([shop.ship], mocks={shop.weigh: lambda item, limit: 0}) as engine:
        assert engine.start(shop.ship, shop.Item(7), 5).result() == shop.Item(7)
    with (
        VirtualEngine([shop.ship], mocks={shop.weigh: mock.Mock()}) as engine,
        pytest.raises(aion.WorkflowFailed, match="give it a return_value"),
    ):
        engine.start(shop.ship, shop.Item(7), 5).result()


def test_functions_that_the_configuration_names(shop, tmp_path):
    (tmp_path / "aion.toml").write_text(
        """
        store = ":memory:"
        modules = ["lazy_shop"]
        engine.lifespan = "lazy_shop:lifespan"
        executors.pool = { factory = "lazy_shop:pool", options = { size = 1 } }
        activities.weigh.executor = "pool"
        supervisors.top.children = [{ id = "idle", start = "lazy_shop:idle" }]
        """
    )
    with aion.Engine.from_config(tmp_path / "aion.toml") as engine:
        assert engine.start(shop.ship, shop.Item(7), 5).result() == shop.Item(2)
