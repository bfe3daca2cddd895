"""The engine's side: it splits a file into batches, and has none of the code that loads them."""

import csv
from pathlib import Path

import aion_actors as aion

BATCH_ROWS = 50

load_batch = aion.remote_activity("load_batch", queue="batches", returns=int, retry=aion.Retry(5))


@aion.activity
def count_rows(path: str) -> int:
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return sum(1 for _ in csv.DictReader(file))


@aion.workflow
async def import_file(ctx: aion.Context, tenant: str, path: str) -> int:
    """Returns how many rows it imported. Each batch waits in the group that this run was given."""
    rows = await ctx.run(count_rows, path)
    batches = [
        ctx.run(load_batch, tenant, path, first, BATCH_ROWS) for first in range(0, rows, BATCH_ROWS)
    ]
    return sum(await ctx.gather(*batches))
