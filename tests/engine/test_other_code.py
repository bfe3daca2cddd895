"""Code that is not the loaded code of its name is refused, and not quietly replaced."""

import runpy

import pytest

import aion_actors as aion
from aion_actors.testing import VirtualEngine

SOURCE = """
import aion_actors as aion

@aion.workflow(version={version})
async def sync(ctx, item=None):
    return {answer!r}

class Account(aion.Entity):
    async def handle_call(self, ctx, message):
        return {answer!r}
"""
NAMES_BOTH = r"billing\.{0} \(.*billing\.py:\d+\) is not .* crm\.{0} \(.*crm\.py:\d+\)"


@pytest.fixture
def module(tmp_path):
    def module(name, version=1, run_name=None):
        file = tmp_path / f"{name}.py"
        file.write_text(SOURCE.format(answer=name, version=version))
        return runpy.run_path(str(file), run_name=run_name or name)

    return module


def cell(answer, version=1):
    namespace = {"__name__": "__main__"}
    exec(SOURCE.format(answer=answer, version=version), namespace)
    return namespace["sync"], namespace["Account"]


def test_starting_scheduling_or_messaging_a_namesake_is_refused_naming_both(open_engine, module):
    crm, billing = module("crm"), module("billing")
    engine = open_engine(crm["sync"], crm["Account"])
    engine.schedules.create("nightly", crm["sync"], every="1d")
    for attempt in (
        lambda: engine.start(billing["sync"]),
        lambda: engine.start_many(billing["sync"], [1]),
        lambda: engine.schedules.create("hourly", billing["sync"], every="1h"),
        lambda: engine.schedules.update("nightly", billing["sync"]),
    ):
        with pytest.raises(aion.InvalidValue, match=NAMES_BOTH.format("sync")):
            attempt()
    with pytest.raises(aion.InvalidValue, match=NAMES_BOTH.format("Account")):
        engine.entity(billing["Account"], 1)
    assert engine.count() == 0


@pytest.mark.parametrize("name", ["sync", "Account"])
def test_a_run_that_uses_a_namesake_stalls_until_that_is_loaded(open_engine, module, name):
    crm, billing = module("crm"), module("billing")

    @aion.workflow
    async def parent(ctx):
        code = billing[name]
        return await (ctx.spawn(code) if name == "sync" else ctx.entity(code, 1).call("hello"))

    with pytest.raises(aion.WorkflowStalled, match=NAMES_BOTH.format(name)):
        open_engine(parent, crm[name]).start(parent, id="parent").result(30)
    assert open_engine(parent, billing[name]).get("parent").result(30) == "billing"


def test_a_cell_that_is_run_again_is_refused_until_the_first_engine_is_closed(location):
    old, (sync, account) = cell("old"), cell("new")
    with aion.Engine(location, old) as first, aion.Engine(location, [sync, account]) as second:
        with pytest.raises(aion.InvalidValue, match="defined again"):
            first.start(sync)
        with aion.Client(location) as client:
            for attempt in (
                lambda: second.start(sync),
                lambda: second.start("sync"),
                lambda: second.entity(account, 1),
                lambda: client.start(sync),
            ):
                with pytest.raises(aion.InvalidValue, match="Close that engine first"):
                    attempt()
        first.close()
        assert second.start(sync).result(30) == "new"


def test_a_cell_that_is_run_again_with_a_higher_version_is_refused_too(store_path):
    (old, _), (new, _) = cell("old"), cell("new", version=2)
    with (
        aion.Engine(store_path, [old]),
        aion.Engine(store_path, [new]) as second,
        pytest.raises(aion.InvalidValue, match="Close that engine first"),
    ):
        second.start(new)


def test_engines_on_other_stores_may_have_other_code(tmp_path):
    (old, _), (new, _) = cell("old"), cell("new")
    with (
        aion.Engine(tmp_path / "a", [old]),
        aion.Engine(tmp_path / "b", [new]),
        aion.Client(tmp_path / "b") as client,
    ):
        assert client.start(new).result(30) == "new"


def test_a_file_that_is_imported_twice_is_the_same_code(open_engine, module):
    by_name, as_main = module("crm"), module("crm", run_name="__main__")
    engine = open_engine(as_main["sync"])
    assert engine.start(by_name["sync"]).result(30) == "crm"


def test_a_fake_with_a_higher_version_takes_the_place_of_a_child(module):
    real = module("crm")["sync"]

    @aion.workflow
    async def parent(ctx):
        return await ctx.spawn(real)

    with VirtualEngine([parent, module("fake", 2)["sync"]]) as engine:
        assert engine.start(parent).result() == "fake"


def test_an_older_or_unloaded_version_stands_for_its_type_and_a_newer_one_does_not(
    open_engine, module
):
    first, second, third = (module(f"v{n}", n)["sync"] for n in (1, 2, 3))
    engine = open_engine(second)
    assert engine.start(first).result(30) == "v2"
    with pytest.raises(aion.InvalidValue, match=r"v3\.sync .* not loaded, so v2\.sync"):
        engine.start(third)
    engine.load(third)
    engine.unload("sync", 3)
    assert engine.start(third).result(30) == "v2"
