"""Tools for testing workflows, activities and NIFs. They need no test framework."""

from aion_actors.nif.outcomes import SUSPENDED
from aion_actors.testing.activities import FakeActivityContext, activity_context
from aion_actors.testing.crash_report import Crash, CrashReport, Difference, Outcome, Repeat
from aion_actors.testing.crashes import crash_test
from aion_actors.testing.engine import VirtualEngine
from aion_actors.testing.gateways import hang, sleep
from aion_actors.testing.histories import replay
from aion_actors.testing.nifs import run_nif

__all__ = [
    "SUSPENDED",
    "Crash",
    "CrashReport",
    "Difference",
    "FakeActivityContext",
    "Outcome",
    "Repeat",
    "VirtualEngine",
    "activity_context",
    "crash_test",
    "hang",
    "replay",
    "run_nif",
    "sleep",
]
