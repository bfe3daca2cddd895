import os

import pytest

from tests.cli import in_process, support


@pytest.fixture(autouse=True)
def commands_in_process(request, monkeypatch):
    """In this folder's everyday tests, a command that needs no process of its own gets none.

    `started`, `on_terminal` and tests that are marked slow always start one, and so does every
    command if AION_TEST_PROCESSES is set.
    """
    if request.node.get_closest_marker("slow") or os.environ.get("AION_TEST_PROCESSES"):
        return
    in_own_process = support.run_to_end

    def run_to_end(words, **options):
        run = in_process.run if in_process.can_run(words, options["env"]) else in_own_process
        return run(words, **options)

    monkeypatch.setattr(support, "run_to_end", run_to_end)
