"""An engine on a store whose file has been damaged or cut short."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest

import aion_actors as aion
from aion_actors.stores.opening import verify_store
from tests.engine.helpers import echo, waiter
from tests.faults.programs import command, output_of
from tests.stores.helpers import overwrite


@pytest.fixture(scope="module")
def fuzz(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")

    def fuzz(count, *faults):
        lines = output_of(command("damage_fuzz", folder, 0, count, *faults)).splitlines()
        assert len(lines) == count
        return [json.loads(line) for line in lines]

    return fuzz


def test_a_changed_byte_in_any_record_gives_an_error_or_the_right_answer(fuzz):
    cases = fuzz(16, "flip_record_byte", "--large")
    safe = {"refused at open", "clear error", "error in the log", "right answers"}
    assert [case for case in cases if case["outcome"] not in safe] == []
    assert "clear error" in {case["outcome"] for case in cases}


def test_a_small_store_with_damaged_pages_never_gives_a_wrong_answer_or_ends_the_process(fuzz):
    outcomes = {case["outcome"] for case in fuzz(16, "zero_page", "swap_pages")}
    assert outcomes - {"right answers", "clear error"} == {"refused at open"}


def test_the_full_check_finds_all_damage_that_changes_what_an_engine_does(fuzz):
    cases = fuzz(16, "flip_byte", "flip_header_byte", "zero_page", "swap_pages", "--large")
    missed = [case for case in cases if case["verified"] != "damaged"]
    assert len(missed) < len(cases)
    assert {(case["verified"], case["outcome"]) for case in missed} <= {("sound", "right answers")}


def test_a_run_with_a_damaged_history_stalls_and_the_others_go_on(open_engine, store_path):
    @aion.workflow
    async def holder(ctx, value):
        await ctx.receive("go")
        return value

    engine = open_engine(holder, waiter)
    engine.start(holder, "pay 100", id="damaged")
    engine.start(waiter, id="sound")
    engine.close()
    overwrite(store_path, b"pay 100", b"pay 900")

    engine = open_engine(holder, waiter)
    damaged, sound = engine.get("damaged"), engine.get("sound")
    damaged.signal("go")
    sound.signal("go", "fine")
    with pytest.raises(aion.WorkflowStalled, match="checksum"):
        damaged.result()
    with pytest.raises(aion.StoreDamaged):
        damaged.history()
    assert sound.result() == "fine"
    with pytest.raises(aion.StoreDamaged, match="damaged record"):
        verify_store(store_path)


def test_a_run_that_awaits_a_damaged_one_stalls_until_that_is_mended(open_engine, store_path):
    @aion.workflow
    async def joiner(ctx):
        try:
            return await ctx.join("damaged")
        except aion.Failure:
            return "compensated"

    engine = open_engine(echo)
    engine.start(echo, "pay 100", id="damaged").result()
    engine.close()
    overwrite(store_path, b"pay 100", b"pay 900")

    engine = open_engine(joiner, echo)
    run, sound = engine.start(joiner), engine.start(echo, "fine")
    with pytest.raises(aion.WorkflowStalled, match=r"'damaged'.*checksum"):
        run.result()
    assert sound.result() == "fine"
    engine.close()
    overwrite(store_path, b"pay 900", b"pay 100")

    assert open_engine(joiner, echo).get(run.id).result() == "pay 100"


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_file_cut_short_under_an_engine_ends_its_process_and_is_then_refused(store_path, kept):
    script = """
        import os, resource, sys
        import aion_actors as aion
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

        @aion.workflow
        async def echo(ctx, value):
            return value

        with aion.Engine(sys.argv[1], [echo]) as engine:
            runs = engine.start_many(echo, ["x" * 10_000] * 50)
            for run in runs:
                run.result()
            data = os.path.join(sys.argv[1], "data.mdb")
            os.truncate(data, int(os.path.getsize(data) * float(sys.argv[2])) // 65536 * 65536)
            for run in runs:
                assert run.result() == "x" * 10_000
        """
    program = [sys.executable, "-c", textwrap.dedent(script), store_path, str(kept)]
    assert subprocess.run(program, check=False).returncode == -signal.SIGBUS
    with pytest.raises(aion.StoreDamaged, match="cut short"):
        aion.Engine(store_path, [echo])
