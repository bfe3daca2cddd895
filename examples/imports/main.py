"""Imports two tenants' contacts. Run these in this folder, each in a terminal of its own::

    python main.py
    aion worker loading --queue batches

The quiet tenant's file comes last, and is done first. Kill either program at any moment and run it
again, and every row is still imported once. Delete ``imports.aion`` and ``contacts.db`` to start
over.
"""

import asyncio
from pathlib import Path

from importing import import_file

import aion_actors as aion

HERE = Path(__file__).resolve().parent
# A tenant, the name of its file, and how many rows that has.
UPLOADS = [*(("noisy", f"noisy-{number}", 300) for number in range(4)), ("quiet", "quiet-0", 80)]


def upload(name: str, rows: int) -> Path:
    path = HERE / "uploads" / f"{name}.csv"
    path.parent.mkdir(exist_ok=True)
    lines = [f"Contact {row},{name}.{row}@example.com\n" for row in range(rows)]
    # Renamed into place, so that a worker never sees half a file.
    draft = path.with_suffix(".draft")
    draft.write_text("".join(["name,email\n", *lines]), encoding="utf-8")
    return draft.replace(path)


async def follow(run: aion.AsyncRun[int]) -> None:
    """Prints a run's progress. A batch that runs again takes back what it had reported."""
    loaded = {}
    async for entry in run.stream("progress", type=int):
        if isinstance(entry, aion.StreamReset):
            for offset in entry.discard:
                loaded.pop(offset, None)
        else:
            loaded[entry.offset] = entry.value
            print(f"  {run.id}: {sum(loaded.values())} rows so far")
    print(f"{run.id} imported {await run.result()} rows")


async def main() -> None:
    async with aion.Engine.from_config(HERE / "aion.toml") as engine:
        runs = []
        for tenant, name, rows in UPLOADS:
            path = str(upload(name, rows))
            # With the same ids, a second start of this program imports nothing again.
            run = await engine.aio.start(
                import_file, tenant, path, id=name, queue="imports", group=tenant
            )
            runs.append(run)
        print("The files are queued for: aion worker loading --queue batches")
        await asyncio.gather(*map(follow, runs))


if __name__ == "__main__":
    asyncio.run(main())
