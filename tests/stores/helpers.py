from __future__ import annotations

from aion_actors.stores.contract import Append

PLENTY = 10**9


def stream(number):
    return number.to_bytes(16, "big")


def append(number, expected_seq, last_seq, events=b"events", summary=b"summary"):
    """An append to stream `number`, whose id is ``w<number>``."""
    return Append(f"w{number}", stream(number), expected_seq, last_seq, events, summary)


def all_rows(store):
    return dict(store.scan(b"", b"\xff" * 501, PLENTY))


def output_of(process):
    """The lines printed by a process that must end well."""
    output, _ = process.communicate()
    assert process.returncode == 0
    return output.splitlines()


def overwrite(folder, old, new):
    """Change bytes in the data file in place, stale copies in free space included."""
    with (folder / "data.mdb").open("r+b") as file:
        data = file.read()
        assert old in data
        file.seek(0)
        file.write(data.replace(old, new))
