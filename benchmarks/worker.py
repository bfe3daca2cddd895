"""Takes one measurement. The runner gives it a `Job` as JSON, in the environment."""

from __future__ import annotations

import asyncio
import importlib
import inspect
import json
import os

from benchmarks import durable
from benchmarks.job import JOB_VARIABLE, Figures, Job


def measure(job: Job) -> Figures:
    module = importlib.import_module(f"benchmarks.sides.{job.module}")
    if hasattr(module, "Driver"):
        with asyncio.Runner(loop_factory=getattr(module, "new_event_loop", None)) as runner:
            return runner.run(getattr(durable, job.function)(job, module.Driver(job)))
    figures = getattr(module, job.function)(job)
    return asyncio.run(figures) if inspect.iscoroutine(figures) else figures


if __name__ == "__main__":
    job = Job(**json.loads(os.environ[JOB_VARIABLE]))
    job.report(measure(job))
    if not job.side.startswith("aion"):
        # Some peers leave threads that take seconds to notice that they should stop.
        os._exit(0)
