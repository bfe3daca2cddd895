"""The kit as a new project meets it, and on the examples."""

import subprocess
import sys
from datetime import UTC, datetime
from unittest import mock

import pytest

import aion_actors as aion
from aion_actors.testing import crash_test
from examples import order_saga, subscription

PROJECT = """
import itertools, sys

def test_the_plugin_alone_loads_no_engine():
    assert "aion_actors" not in sys.modules

def test_a_year(aion_engine):
    import aion_actors as aion
    numbers = itertools.count()

    @aion.workflow
    async def fickle(ctx):
        await ctx.timer("365d", name=str(next(numbers)))

    engine = aion_engine([fickle])
    engine.start(fickle).result()
    assert engine.now.year == 2031
"""


def python(folder, *arguments):
    command = [sys.executable, "-W", "error", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_a_fresh_project_has_the_fixture_and_its_closing_check(tmp_path):
    (tmp_path / "test_project.py").write_text(PROJECT)
    output = python(tmp_path, "-m", "pytest").stdout
    assert "2 passed, 1 error" in output and "NonDeterminism" in output, output


def test_the_kit_needs_no_pytest(tmp_path):
    done = python(
        tmp_path, "-c", "import sys; sys.modules['pytest'] = None; import aion_actors.testing"
    )
    assert done.returncode == 0, done.stderr


def test_a_subscription_is_charged_each_month_for_ten_years(aion_engine):
    workflow, charge = subscription.Subscription, mock.Mock()
    engine = aion_engine([workflow], {subscription.charge: charge})
    run = engine.start(workflow, "ann", "basic")
    engine.advance(datetime(2039, 12, 31, tzinfo=UTC))
    run.signal("unsubscribe")
    assert run.result() == charge.call_count == 120


def test_an_order_that_nobody_approves_is_refunded(aion_engine, capsys):
    engine = aion_engine([order_saga.Checkout])
    with pytest.raises(aion.WorkflowFailed):
        engine.start(order_saga.Checkout, order_saga.Order("lamp", 40)).result()
    assert capsys.readouterr().out.splitlines()[-2:] == ["refunded 40", "released lamp"]


@pytest.mark.parametrize(("signals", "last"), [(["approve"], "ship"), ([], "release")])
def test_an_order_survives_every_crash(signals, last):
    report = crash_test(order_saga.Checkout, order_saga.Order("lamp", 40), signals=signals)
    assert report.ok, report
    assert {"reserve", "charge", last} <= report.repeated
