import copy

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.history.chunks import events_of, new_packer, read_page, rows_of
from aion_actors.stores.contract import Append, Chunk, Commit
from aion_actors.stores.memory import MemoryStore

STREAM = bytes(16)

# Stores hold these bytes, so none may change. Keywords make a reordering of fields show.
GOLDEN = {
    "919502090102c40172": events.WorkflowCompleted(turn=1, ordinal=2, result_data=b"r"),
    "919504090102a172": events.WorkflowCancelled(turn=1, ordinal=2, reason="r"),
    "91930509c0": events.WorkflowTerminated(reason=None),
    "91970609a172a174c2c0c0": events.WorkflowStalled(reason="r", traceback="t"),
    "91920709": events.WorkflowRevived(),
    "91961e090102a16ec40169": events.ActivityScheduled(
        turn=1, ordinal=2, name="n", input_data=b"i"
    ),
    "91941f090203": events.ActivityStarted(ordinal=2, attempt=3),
    "919620090203c4016604": events.ActivityAttemptFailed(
        ordinal=2, attempt=3, failure_data=b"f", due_microseconds=4
    ),
    "9194210902c40172": events.ActivityCompleted(ordinal=2, result_data=b"r"),
    "9194220902c40166": events.ActivityFailed(ordinal=2, failure_data=b"f"),
    "91952309010203": events.ActivityCancelled(turn=1, ordinal=2, target=3),
    "9193240901": events.ActivityInterrupted(1),
    "9194250901c3": events.ActivityIsolated(1, True),
    "919832090102a16e04c300": events.TimerStarted(
        turn=1, ordinal=2, name="n", due_microseconds=4, is_timeout=True
    ),
    "9193330902": events.TimerFired(ordinal=2),
    "91953409010203": events.TimerCancelled(turn=1, ordinal=2, target=3),
    "91963509010203c2": events.WithTimeoutCompleted(turn=1, ordinal=2, target=3, timed_out=False),
    "91953c09a16ec40170a173": events.SignalReceived(name="n", payload_data=b"p", sender="s"),
    "91973d090102a16e03a170": events.SignalSkipped(
        turn=1, ordinal=2, name="n", signal_seq=3, problem="p"
    ),
    "91973e090102a177a16ec40170": events.SignalSent(
        turn=1, ordinal=2, target_id="w", name="n", payload_data=b"p"
    ),
    "91933f0902": events.SignalDelivered(ordinal=2),
    "9194400902c40166": events.SignalRefused(ordinal=2, failure_data=b"f"),
    "919551090102a177": events.ChildWorkflowJoined(turn=1, ordinal=2, child_id="w"),
    "9194520902c40166": events.ChildWorkflowRefused(ordinal=2, failure_data=b"f"),
    "9195530902a177c40172": events.ChildWorkflowCompleted(
        ordinal=2, child_id="w", result_data=b"r"
    ),
    "9195540902a177c40166": events.ChildWorkflowFailed(ordinal=2, child_id="w", failure_data=b"f"),
    "9195550902a177c40166": events.ChildWorkflowCancelled(
        ordinal=2, child_id="w", failure_data=b"f"
    ),
    "91dc00110109a17402a172c40173c4016993a170a171"
    "0304a16e059192a163a663616e63656cc391a37768799192a161a162c400c400": events.WorkflowStarted(
        workflow_type="t",
        version=2,
        run_id="r",
        seed=b"s",
        input_data=b"i",
        parent=("p", "q", 3),
        timeout_microseconds=4,
        schedule="n",
        continue_after_events=5,
        children=(("c", "cancel"),),
        has_backlog=True,
        cancel=("why",),
        trace=(("a", "b"),),
    ),
    "919703090102c4016603c3": events.WorkflowFailed(
        turn=1, ordinal=2, failure_data=b"f", cause_seq=3, cleaned_up=True
    ),
    "919c50090102a177a17403c40169a170c2c0c400": events.ChildWorkflowStarted(
        turn=1,
        ordinal=2,
        child_id="w",
        workflow_type="t",
        version=3,
        input_data=b"i",
        on_parent_close="p",
    ),
    "91930809a172": events.WorkflowCancelRequested(reason="r"),
    "919609090102c40169c400": events.WorkflowContinuedAsNew(turn=1, ordinal=2, input_data=b"i"),
    "919612090102a16ec40172": events.ValueRecorded(turn=1, ordinal=2, name="n", result_data=b"r"),
    "919813090102a16ea170a17391a174": events.StateEntered(
        turn=1, ordinal=2, name="n", previous="p", signal="s", states=("t",)
    ),
    "9193570902": events.ChildWorkflowRunning(ordinal=2),
    "919758090102a177a172c3": events.ChildWorkflowStopRequested(
        turn=1, ordinal=2, child_id="w", reason="r", terminate=True
    ),
    "91966e090102c303": events.PromiseCreated(turn=1, ordinal=2, is_typed=True, retry_seq=3),
    "91946f0902c40172": events.PromiseResolved(ordinal=2, result_data=b"r"),
    "9194700902c40166": events.PromiseRejected(ordinal=2, failure_data=b"f"),
    "91957109010203": events.PromiseCancelled(turn=1, ordinal=2, target=3),
    "91930a09c0": events.WorkflowTimedOut(),
    "91971409a171a16701c202": events.WorkflowQueued(
        queue="q", group="g", priority=1, is_delayed=False, deadline_microseconds=2
    ),
    "91941509c302": events.WorkflowAdmitted(is_first=True, deadline_microseconds=2),
    "91931609c40169": events.ArgumentsReplaced(input_data=b"i"),
    "91920b09": events.WorkflowPaused(),
    "91920c09": events.WorkflowResumed(),
    "91980d09a1729192010291920304c29090": events.WorkflowRetried(
        run_id="r", abandoned=((1, 2),), deadlines=((3, 4),)
    ),
    "91981709a1729090c290919501a177a171a170c40173": events.WorkflowForked(
        run_id="r", abandoned=(), deadlines=(), forebears=((1, "w", "q", "p", b"s"),)
    ),
    "91921809": events.EventOmitted(),
    "91950e090100a16e": events.PatchMarked(turn=1, ordinal=0, name="n"),
    "91950f090100c40161": events.SearchAttributesUpdated(turn=1, ordinal=0, attributes_data=b"a"),
    "91965609010203a177": events.ChildWorkflowCancelRequested(
        turn=1, ordinal=2, target=3, child_id="w"
    ),
    "91976409a16ec40169a16b93a170a1710300": events.UpdateRequested(
        name="n", input_data=b"i", key="k", caller=("p", "q", 3)
    ),
    "919a6509010203c3c40164a16bc000": events.UpdateCompleted(
        turn=1, ordinal=2, request_seq=3, failed=True, data=b"d", key="k", caller=None
    ),
    "919966090102a177a174c4016ba16ec40169": events.EntityMessageSent(
        turn=1,
        ordinal=2,
        target_id="w",
        workflow_type="t",
        key_data=b"k",
        name="n",
        input_data=b"i",
    ),
    "9194670902c40172": events.EntityAnswered(ordinal=2, result_data=b"r"),
    "9194680902c40166": events.EntityFailed(ordinal=2, failure_data=b"f"),
    "9195100901009194a16ba16ea17202": events.WorkLeftUnhandled(
        turn=1, ordinal=0, items=(("k", "n", "r", 2),)
    ),
    "919511090302c40166": events.MessageDiscarded(message_seq=3, after_turn=2, failure_data=b"f"),
    "919741090102a16e03a170": events.SignalSetAside(
        turn=1, ordinal=2, name="n", signal_seq=3, problem="p"
    ),
    "919742090102a16e0304": events.SignalRestored(
        turn=1, ordinal=2, name="n", signal_seq=3, receive=4
    ),
    "919626090100a16ec40169": events.UndoValidated(turn=1, ordinal=0, name="n", input_data=b"i"),
    "91924309": events.SignalsOffered(),
    "919644090102a16e03": events.SignalReturned(turn=1, ordinal=2, name="n", signal_seq=3),
    "919745090102a16e03c40170": events.SignalValidated(
        turn=1, ordinal=2, name="n", signal_seq=3, payload_data=b"p"
    ),
    "91937809a16e": events.ScheduleCreated(name="n"),
    "91937909a16e": events.ScheduleUpdated(name="n"),
    "91937a09a16e": events.SchedulePaused(name="n"),
    "91937b09a16e": events.ScheduleResumed(name="n"),
    "91937c09a16e": events.ScheduleDeleted(name="n"),
    "91957d09a16e01a177": events.ScheduleTriggered(name="n", due_microseconds=1, started_id="w"),
}


def packed(*chunk_events):
    return new_packer()(rows_of(list(chunk_events)))


def test_every_event_class_has_golden_bytes():
    classes = {getattr(events, name) for name in events.__all__}
    concrete = {kind for kind in classes if hasattr(kind, "family")} - {events.ScheduleEvent}
    assert {type(event) for event in GOLDEN.values()} == concrete


@pytest.mark.parametrize("text", GOLDEN, ids=lambda text: type(GOLDEN[text]).__name__)
def test_an_event_is_written_as_and_read_from_its_golden_bytes(text):
    event = copy.copy(GOLDEN[text])
    event.seq, event.recorded_microseconds = 7, 9
    assert packed(event).hex() == text
    assert events_of(Chunk(7, bytes.fromhex(text))) == [event]


@pytest.mark.parametrize(
    "text",
    [
        "919f0109a17402a172c40173c4016993a170a171"
        "0304a16e059192a163a663616e63656cc391a37768799192a161a162",
        "919950090102a177a17403c40169a170",
        "919509090102c40169",
        "91920a09",
        "919732090102a16e04c3",
    ],
)
def test_an_event_that_has_gained_fields_is_read_from_its_bytes_of_format_1(text):
    assert packed(*events_of(Chunk(7, bytes.fromhex(text)))).hex() in GOLDEN


def test_text_with_a_lone_surrogate_comes_back():
    (event,) = events_of(Chunk(1, packed(events.WorkflowTerminated("\udcff"))))
    assert event.reason == "\udcff"


@pytest.mark.parametrize(
    "text",
    ["", "c1", "9193", "01", "9101", "91927f00", "91923300"],
    ids=["empty", "no msgpack", "cut short", "no list", "no row", "unknown code", "field missing"],
)
def test_a_chunk_that_cannot_be_decoded_is_reported_as_damage(text):
    with pytest.raises(aion.StoreDamaged):
        events_of(Chunk(1, bytes.fromhex(text)))


def store_with(*chunks):
    """A store whose one stream has a chunk for each ``(last_seq, ordinals)``."""
    store, expected = MemoryStore(), 0
    for last_seq, ordinals in chunks:
        data = packed(*map(events.TimerFired, ordinals))
        store.commit(Commit(appends=[Append("id", STREAM, expected, last_seq, data, b"")]))
        expected = last_seq
    return store


def test_a_page_begins_at_the_event_asked_for_and_ends_with_a_chunk():
    store = store_with((3, [1, 2, 3]), (5, [4, 5]))
    page = read_page(store, STREAM, 2)
    assert [(event.seq, event.ordinal) for event in page] == [(2, 2), (3, 3), (4, 4), (5, 5)]
    assert [event.seq for event in read_page(store, STREAM, 2, max_bytes=1)] == [2, 3]


@pytest.mark.parametrize("from_seq", [1, 3, 6])
def test_missing_events_are_reported_as_damage(from_seq):
    with pytest.raises(aion.StoreDamaged, match="lacks events"):
        read_page(store_with((2, [1, 2]), (5, [4, 5])), STREAM, from_seq)
