"""Takes one measurement. `run_job` gives it a `Job` as JSON, in the environment."""

from __future__ import annotations

import asyncio
import importlib
import inspect
import json
import os
from typing import Any

from aion_actors.bench import durable
from aion_actors.bench.job import JOB_VARIABLE, Job


def measure(job: Job) -> Any:
    module = importlib.import_module(job.module)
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
