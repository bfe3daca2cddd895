"""Tools for testing workflows and activities. They need no test framework."""

from aion_actors.testing.activities import FakeActivityContext, activity_context
from aion_actors.testing.crash_report import Crash, CrashReport, Difference, Outcome, Repeat
from aion_actors.testing.crashes import crash_test
from aion_actors.testing.engine import VirtualEngine
from aion_actors.testing.gateways import hang, sleep
from aion_actors.testing.histories import replay

__all__ = [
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
    "sleep",
]
