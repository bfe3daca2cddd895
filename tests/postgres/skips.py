"""A pytest plugin that gives each reason for skipping one line, and so buries no failure.

Without PostgreSQL, pytest's own ``-rs`` would repeat one reason for hundreds of tests.
"""

from collections import Counter


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.line(f"SKIPPED [{count}] {reason}", yellow=True)
