"""The worker's side, which has the database: ``aion worker loading --queue batches``."""

import contextlib
import csv
import itertools
import sqlite3
import time
from pathlib import Path

import aion_actors as aion

DATABASE = Path(__file__).with_name("contacts.db")
TABLES = """
create table if not exists contacts (tenant text, name text, email text);
create table if not exists loaded_batches (key text primary key);
"""


@aion.activity(queue="batches")
def load_batch(tenant: str, path: str, first: int, count: int) -> int:
    """An attempt that a kill cuts off runs again, even if its rows were already committed.

    So the step's idempotency key is committed with the rows, and a repeat that finds it adds none.
    """
    this = aion.current_activity()
    print(f"Loading {Path(path).name} from row {first}", flush=True)
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        batch = itertools.islice(csv.DictReader(file), first, first + count)
        rows = [(tenant, row["name"], row["email"]) for row in batch]
    time.sleep(0.05)  # Stands for real work, and gives you time to kill something.
    with contextlib.closing(sqlite3.connect(DATABASE, timeout=60)) as db, db:
        db.executescript(TABLES)
        noted = db.execute(
            "insert or ignore into loaded_batches values (?)", [this.idempotency_key]
        )
        if noted.rowcount:
            db.executemany("insert into contacts values (?, ?, ?)", rows)
    this.stream("progress").write(len(rows))
    return len(rows)
