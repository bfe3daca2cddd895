"""Feeds the pipeline 500 orders, and kills a worker at every turn: ``python main.py``."""

import json
import logging
import random
import time
import uuid
from pathlib import Path

import aion_actors as aion

HERE = Path(__file__).parent
INBOX = HERE / "inbox"


def drop_files(files: int, orders_each: int) -> list[str]:
    INBOX.mkdir(exist_ok=True)
    ids = []
    for _ in range(files):
        batch = [str(uuid.uuid4()) for _ in range(orders_each)]
        lines = [json.dumps({"id": id, "item": "teapot", "quantity": 2}) for id in batch]
        # Renamed into place, so that the reader never sees half a file.
        draft = INBOX / f"{batch[0]}.draft"
        draft.write_text("\n".join(lines))
        draft.rename(draft.with_suffix(".jsonl"))
        ids += batch
    return ids


def main() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    ids = drop_files(files=50, orders_each=10)
    kills = 0
    with aion.Engine.from_config(HERE / "aion.toml") as engine:
        while True:
            if workers := engine.runtime.members("pool.worker"):
                engine.runtime.exit(random.choice(workers), "kill")
                kills += 1
            time.sleep(0.05)
            if not any(path.is_file() for path in INBOX.glob("*.jsonl")):
                break
            if engine.runtime.whereis("ingest") is None:
                raise SystemExit("The pipeline has given up; its files are still in the inbox")
        results = [engine.get(f"order-{id}").result() for id in ids]
    print(f"{len(results)} orders fulfilled, through {kills} kills")


if __name__ == "__main__":
    main()
