"""Requests and answers wait in stores across upgrades, so their bytes must not change."""

import attrs
import pytest

import aion_actors as aion
from aion_actors.protocol import between, encoding, requests, starting

GOLDEN = [
    (
        starting.StartById(
            "w", "t", 2, b"i", 3, None, b"h", None, ("n", b"p", "k"), "ended", b"c", "r"
        ),
        b"\x9f\x01\xc4\x01a\xa9StartById\xa1w\xa1t\x02\xc4\x01i\x03\xc0\xc4\x01h\xc0"
        b"\x93\xa1n\xc4\x01p\xa1k\xa5ended\xc4\x01c\xa1r",
    ),
    (
        starting.HoldSignal("w", "n", b"p", "k", until=2, run_id="r"),
        b"\x99\x01\xc4\x01a\xaaHoldSignal\xa1w\xa1n\xc4\x01p\xa1k\x02\xa1r",
    ),
    (
        starting.DeliverOnce("w", b"s", (b"i", 2), ((b"k", b"m"),)),
        b"\x97\x01\xc4\x01a\xabDeliverOnce\xa1w\xc4\x01s\x92\xc4\x01i\x02\x91\x92\xc4\x01k\xc4\x01m",
    ),
    (starting.ForgetReceipts((b"k",)), b"\x94\x01\xc4\x01a\xaeForgetReceipts\x91\xc4\x01k"),
    (starting.NoteRefusals(b"s", 2), b"\x95\x01\xc4\x01a\xacNoteRefusals\xc4\x01s\x02"),
    (starting.FindLatest("w"), b"\x94\x01\xc4\x01a\xaaFindLatest\xa1w"),
    (starting.AwaitRun("w", "r"), b"\x95\x01\xc4\x01a\xa8AwaitRun\xa1w\xa1r"),
    (
        between.CallAnswered(workflow_id="w", entity_id="e", event=b"c"),
        b"\x96\x01\xc4\x01a\xacCallAnswered\xa1w\xa1e\xc4\x01c",
    ),
    (
        between.CallNotPending(workflow_id="w", run_id="r", seq=3),
        b"\x96\x01\xc4\x01a\xaeCallNotPending\xa1w\xa1r\x03",
    ),
    (
        between.CallTakenUp(workflow_id="w", caller=("c", "r", 2), seq=3),
        b"\x96\x01\xc4\x01a\xabCallTakenUp\xa1w\x93\xa1c\xa1r\x02\x03",
    ),
    (
        between.Admit(workflow_id="w", queue="q", ticket=b"t", refusal="r"),
        b"\x97\x01\xc4\x01a\xa5Admit\xa1w\xa1q\xc4\x01t\xa1r",
    ),
    (
        between.DeclareQueue(queue="q", limits=(1, "2/s", None, None)),
        b"\x96\x01\xc4\x01a\xacDeclareQueue\xa1q\x94\x01\xa32/s\xc0\xc0\xc2",
    ),
    (
        between.Enqueue(
            queue="q",
            ticket=b"t",
            holder_id="w",
            group="g",
            priority=2,
            parent=b"p",
            is_attempt=True,
        ),
        b"\x9d\x01\xc4\x01a\xa7Enqueue\xa1q\xc4\x01t\xa1w\xa1g\x02\xc4\x01p\xc0\xc3\xc2\xc0",
    ),
    (
        requests.TakeWork(offer=("k", ("q",), ("a",), 4), room=2, wait_seconds=5),
        b"\x96\x01\xc4\x01a\xa8TakeWork\x94\xa1k\x91\xa1q\x91\xa1a\x04\x02\x05",
    ),
    (
        requests.FetchWork(for_shard=3, queues=("q",), tickets=(b"t",)),
        b"\x96\x01\xc4\x01a\xa9FetchWork\x03\x91\xa1q\x91\xc4\x01t",
    ),
    (
        requests.ReportWork(for_shard=3, queues=("q",), reports=(("w", b"t", True),)),
        b"\x96\x01\xc4\x01a\xaaReportWork\x03\x91\xa1q\x91\x93\xa1w\xc4\x01t\xc3",
    ),
    (between.Leave(queue="q", ticket=b"t"), b"\x95\x01\xc4\x01a\xa5Leave\xa1q\xc4\x01t"),
    (
        requests.UpdateQueue(queue="q", limits={"rate": None}, paused=True),
        b"\x96\x01\xc4\x01a\xabUpdateQueue\xa1q\x81\xa4rate\xc0\xc3",
    ),
    (
        between.RestoreQueue(queue="q", declared=None, limits=(1, "2/s", None, None), paused=True),
        b"\x97\x01\xc4\x01a\xacRestoreQueue\xa1q\xc0\x94\x01\xa32/s\xc0\xc0\xc3",
    ),
    (between.Created(workflow_id="w", due=5), b"\x95\x01\xc4\x01a\xa7Created\xa1w\x05"),
    (
        between.Expired(workflow_id="w", run_id="r", key=b"k"),
        b"\x96\x01\xc4\x01a\xa7Expired\xa1w\xa1r\xc4\x01k",
    ),
    (
        between.ParentRetried(workflow_id="w", parent_id="p", awaited=True, strict=False),
        b"\x97\x01\xc4\x01a\xadParentRetried\xa1w\xa1p\xc3\xc2",
    ),
    (between.ScheduledRunEnded(name="s"), b"\x94\x01\xc4\x01a\xb1ScheduledRunEnded\xa1s"),
    (
        between.Step(workflow_id="w", sender_id="s", run_id="r", seq=3, event=b"c", version=2),
        b"\x99\x01\xc4\x01a\xa4Step\xa1w\xa1s\xa1r\x03\xc4\x01c\x02",
    ),
    (
        between.StepAnswered(workflow_id="w", run_id="r", event=b"c", seq=3),
        b"\x97\x01\xc4\x01a\xacStepAnswered\xa1w\xa1r\xc4\x01c\x03",
    ),
    (
        between.StepBlocked(workflow_id="w", run_id="r", seq=3, problem="p"),
        b"\x97\x01\xc4\x01a\xabStepBlocked\xa1w\xa1r\x03\xa1p",
    ),
    (
        between.Stop(workflow_id="w", reason="r", terminate=True, parent_id="p"),
        b"\x97\x01\xc4\x01a\xa4Stop\xa1w\xa1r\xc3\xa1p",
    ),
    (requests.Rerouted(), b"\x93\x01\xc4\x01a\xa8Rerouted"),
    (
        requests.Imported(workflow_ids=("w",), for_shard=2),
        b"\x95\x01\xc4\x01a\xa8Imported\x91\xa1w\x02",
    ),
    (requests.Measure(), b"\x93\x01\xc4\x01a\xa7Measure"),
    (requests.Survey(max_runs=2), b"\x94\x01\xc4\x01a\xa6Survey\x02"),
    (
        requests.AwaitUpdate(workflow_id="w", seq=3, stream=b"k"),
        b"\x96\x01\xc4\x01a\xabAwaitUpdate\xa1w\x03\xc4\x01k",
    ),
    (
        requests.Adopt(workflow_id="w", workflow_type="t", version=2, input_data=b"i"),
        b"\x97\x01\xc4\x01a\xa5Adopt\xa1w\xa1t\x02\xc4\x01i",
    ),
    (
        requests.Settle(proof="p", ordinal=2, retry_seq=3, workflow_id="w", failed=True, data=b"d"),
        b"\x9a\x01\xc4\x01a\xa6Settle\xa1p\x02\x03\xa1w\xc3\xc4\x01d\xc2",
    ),
    (
        between.TimerDue(workflow_id="w", run_id="r", ordinal=2),
        b"\x96\x01\xc4\x01a\xa8TimerDue\xa1w\xa1r\x02",
    ),
    (requests.Cancel(workflow_id="w", reason="r"), b"\x95\x01\xc4\x01a\xa6Cancel\xa1w\xa1r"),
    (
        requests.CheckStart(workflow_type="t", inputs=(b"i",), first=2),
        b"\x96\x01\xc4\x01a\xaaCheckStart\xa1t\x91\xc4\x01i\x02",
    ),
    (requests.Delete(workflow_id="w", terminate=True), b"\x95\x01\xc4\x01a\xa6Delete\xa1w\xc3"),
    (requests.Discard(workflow_id="w", seq=3), b"\x95\x01\xc4\x01a\xa7Discard\xa1w\x03"),
    (requests.Follow(), b"\x93\x01\xc4\x01a\xa6Follow"),
    (requests.Pause(workflow_id="w"), b"\x94\x01\xc4\x01a\xa5Pause\xa1w"),
    (requests.Ping(), b"\x93\x01\xc4\x01a\xa4Ping"),
    (
        requests.Query(workflow_id="w", name="n", input_data=b"i", allow_ended=True),
        b"\x97\x01\xc4\x01a\xa5Query\xa1w\xa1n\xc4\x01i\xc3",
    ),
    (requests.Reserved(workflow_ids=("w",)), b"\x94\x01\xc4\x01a\xa8Reserved\x91\xa1w"),
    (requests.Resume(workflow_id="w"), b"\x94\x01\xc4\x01a\xa6Resume\xa1w"),
    (
        requests.Fork(workflow_id="w", from_seq=3, fork_id="f"),
        b"\x96\x01\xc4\x01a\xa4Fork\xa1w\x03\xa1f",
    ),
    (requests.Retry(workflow_id="w", from_seq=3), b"\x95\x01\xc4\x01a\xa5Retry\xa1w\x03"),
    (requests.Route(workflow_type="t", version=2), b"\x95\x01\xc4\x01a\xa5Route\xa1t\x02"),
    (
        requests.Signal(workflow_id="w", name="n", payload_data=b"p", key="k", admitted=True),
        b"\x98\x01\xc4\x01a\xa6Signal\xa1w\xa1n\xc4\x01p\xa1k\xc3",
    ),
    (requests.Terminate(workflow_id="w", reason="r"), b"\x95\x01\xc4\x01a\xa9Terminate\xa1w\xa1r"),
    (
        requests.Update(
            workflow_id="w",
            name="n",
            input_data=b"i",
            key="k",
            waits=True,
            entity=("t", b"e", 2),
            checked=False,
            admitted=True,
        ),
        b"\x9b\x01\xc4\x01a\xa6Update\xa1w\xa1n\xc4\x01i\xa1k\xc3\x93\xa1t\xc4\x01e\x02\xc2\xc3",
    ),
    (
        requests.CreateSchedule(name="s", spec={"cron": "c"}),
        b"\x95\x01\xc4\x01a\xaeCreateSchedule\xa1s\x81\xa4cron\xa1c",
    ),
    (requests.DeleteSchedule(name="s"), b"\x94\x01\xc4\x01a\xaeDeleteSchedule\xa1s"),
    (
        requests.PauseSchedule(name="s", paused=True),
        b"\x95\x01\xc4\x01a\xadPauseSchedule\xa1s\xc3",
    ),
    (requests.TriggerSchedule(name="s"), b"\x94\x01\xc4\x01a\xafTriggerSchedule\xa1s"),
    (
        requests.UpdateSchedule(name="s", changes={"cron": "c"}),
        b"\x95\x01\xc4\x01a\xaeUpdateSchedule\xa1s\x81\xa4cron\xa1c",
    ),
]


@pytest.mark.parametrize(("sent", "data"), GOLDEN, ids=[type(each).__name__ for each, _ in GOLDEN])
def test_a_request_keeps_its_bytes(sent, data):
    message = encoding.Message(1, b"a", sent)
    assert encoding.read_message(data) == message
    if hasattr(sent, "run_id") and type(sent).__module__ == requests.__name__:
        # Format 1 has no run id. It is written as one more item of the array.
        message = message._replace(request=attrs.evolve(sent, run_id="r"))
        data = bytes([data[0] + 1]) + data[1:] + b"\xa1r"
        assert encoding.read_message(data) == message
    if hasattr(sent, "only_if"):
        message = message._replace(request=attrs.evolve(message.request, only_if=b"o"))
        data = bytes([data[0] + 1]) + data[1:] + b"\xc4\x01o"
        assert encoding.read_message(data) == message
    assert encoding.write_message(message) == data


def test_every_stored_request_has_golden_bytes():
    assert {type(each) for each, _ in GOLDEN} == set(encoding.REQUESTS.values())


def test_an_answer_keeps_its_bytes():
    data = b"\x93\x01\xc2\x92\xc2\xc4\x01v"
    assert encoding.write_answer(1, (False, b"v"), None) == data
    assert encoding.read_answer(data) == ((False, b"v"), None)


def test_a_refusal_keeps_its_bytes():
    data = b"\x93\x01\xc3\x93\xafWorkflowStalled\xa1m\x82\xa6reason\xa1r\xa9traceback\xa1t"
    assert encoding.write_answer(1, None, aion.WorkflowStalled("m", "r", "t")) == data
    _, error = encoding.read_answer(data)
    assert (type(error), str(error)) == (aion.WorkflowStalled, "m")
    assert (error.reason, error.traceback) == ("r", "t")
