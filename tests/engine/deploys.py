"""Changing the code under an open run."""

import contextlib

import pytest

import aion_actors as aion
from aion_actors.model.settings import check_settings
from aion_actors.operations.checking import check_runs
from aion_actors.stores.opening import open_store
from aion_actors.workflow.registry import Registry


def problem_of(location, *workflows, id="one", **settings):
    """What ``aion check`` would say of that run, if anything."""
    checked = check_settings(settings)
    with contextlib.closing(open_store(location)) as store:
        report = check_runs(store, Registry(workflows, checked.limits), checked, [id])
    assert report.checked == 1
    return report.findings[0].problem.message if report.findings else None


def stall_of(run):
    with pytest.raises(aion.WorkflowStalled) as stalled:
        run.result()
    return str(stalled.value)
