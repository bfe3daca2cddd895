import pytest

import aion_actors as aion
from aion_actors.history import rows
from aion_actors.history.chunks import new_packer
from aion_actors.history.queueing import Queueing
from aion_actors.history.stream import Stream, read_stream
from aion_actors.stores.contract import Append, Commit
from aion_actors.stores.memory import MemoryStore

A = b"a" * 16


def test_keys_have_their_stored_layout():
    assert rows.timer_key(1, 2, A, 3) == b"T\0\1" + bytes(7) + b"\2" + A + b"\0\0\0\3"
    assert rows.work_key(1, A) == b"W\0\1" + A
    assert rows.joiner_key(A, "r", 2) == b"J" + A + b"r\0\0\0\2"
    assert rows.owned_key(A, rows.BACKLOG, 3) == b"O" + A + b"b" + bytes(7) + b"\3"
    order = bytes.fromhex("441e63c444a179dd")
    assert rows.type_key("order", A) == b"L" + order + A
    assert (
        rows.ended_key("order", 1, A, 2) == b"E" + order + bytes(7) + b"\1" + A + bytes(7) + b"\2"
    )
    assert (
        rows.index_prefix("order", 2, aion.Status.STALLED).hex() == "49441e63c444a179dd0000000202"
    )
    assert " ".join(rows.STATUSES) == (
        "running paused stalled completed failed cancelled terminated timed_out queued"
    )


def test_timer_keys_sort_by_due_time():
    dues = [0, 255, 256, 2**40, 2**60]
    keys = [rows.timer_key(0, due, bytes([9 - index]) * 16, 7) for index, due in enumerate(dues)]
    assert [rows.read_timer_key(key) for key in sorted(keys)] == [(due, 7) for due in dues]


def test_a_scan_by_prefix_crosses_pages_and_stops_at_the_prefix():
    inside = {b"J\xff" + number.to_bytes(2, "big"): b"in" for number in range(1200)}
    store = MemoryStore()
    store.commit(Commit(rows={b"J\xfe": b"out", **inside, b"K": b"out"}))
    assert list(rows.each_with_prefix(store, b"J\xff")) == list(inside.items())


def head_with(summary):
    store = MemoryStore()
    store.commit(Commit(appends=[Append("id", A, 0, 20, b"events", summary)]))
    return read_stream(store, "id")


def test_a_head_is_written_as_and_read_from_its_golden_bytes():
    golden = bytes.fromhex(
        "dc001602a17401a172030405060708c3c293a170a17109a1730ac3c2c3c20b0c9ba171a1670d0e92a16fc401700fc3c40174101112"
    )
    stream = Stream(
        "id",
        A,
        20,
        status=aion.Status.STALLED,
        workflow_type="t",
        version=1,
        run_id="r",
        run_start=3,
        status_seq=4,
        watermark=5,
        last_arrival=6,
        last_microseconds=7,
        pending_signals=8,
        busy=True,
        joined=False,
        parent=("p", "q", 9),
        schedule="s",
        retry_seq=10,
        cancel_requested=True,
        parent_told=False,
        heartbeats=True,
        output_writes=11,
        output_bytes=12,
        queueing=Queueing("q", "g", 13, 14, ("o", b"p"), 15, True, b"t", 16, 17, 18),
    )
    assert new_packer()(stream.summary()) == golden
    assert head_with(golden).summary() == stream.summary()


@pytest.mark.parametrize("text", ["c1", "01", "90", "9100", "957fa17401a17201"])
def test_a_head_that_cannot_be_decoded_is_reported_as_damage(text):
    with pytest.raises(aion.StoreDamaged):
        head_with(bytes.fromhex(text))
