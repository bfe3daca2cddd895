import base64
import os
import sys
import traceback

import pytest

import aion_actors as aion
from aion_actors.stores import keyring
from aion_actors.stores.keyring import Keyring
from aion_actors.testing import VirtualEngine, replay

NEW, OLD = aion.generate_key(), aion.generate_key()
IDS = (NEW.split("-")[1], OLD.split("-")[1])


@pytest.mark.parametrize(
    "text", ["{},{}", " {} , {}\n", "{}\r\n{}", '"{},{}"', "'{}' '{}'", '["{}", "{}"]', "{},,{},"]
)
def test_the_variable_is_read_as_it_was_meant(text, monkeypatch):
    monkeypatch.setenv("AION_ENCRYPTION_KEYS", text.format(NEW, OLD))
    assert Keyring.load().ids == IDS
    assert Keyring.load([OLD]).ids == IDS[1:]


def test_a_key_from_elsewhere_is_the_same_in_each_form():
    raw = b"\xfb\xff" + os.urandom(30)
    forms = raw, base64.b64encode(raw).decode(), base64.urlsafe_b64encode(raw)
    assert len({Keyring([each]).ids for each in forms}) == 1


MISTYPED = NEW[:30] + ("A" if NEW[30] != "A" else "B") + NEW[31:]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "is empty"),
        (' "" \n', "is empty"),
        (NEW[:-1], "key 1 of .* cut short"),
        (f"{OLD},{MISTYPED}", "key 2 of .* is mistyped"),
        (f"{NEW};{OLD}", "not a key"),
        ("correct-horse-battery-staple-123", "not a key"),
    ],
    ids=range(6),
)
def test_a_bad_key_is_refused_unshown_and_makes_no_store(text, problem, store_path, monkeypatch):
    monkeypatch.setenv("AION_ENCRYPTION_KEYS", text)
    for opener in (aion.Engine, aion.Client):
        with pytest.raises(aion.InvalidValue, match=problem) as refusal:
            opener(store_path)
        shown = "".join(traceback.format_exception(refusal.value))
        assert not [key for key in (NEW, OLD, "correct-horse-battery") if key[-12:-1] in shown]
    assert not store_path.exists()


def test_the_variable_in_the_singular_makes_no_plain_store(store_path, monkeypatch):
    monkeypatch.setenv("AION_ENCRYPTION_KEY", NEW)
    with pytest.raises(aion.InvalidValue, match="rename it to AION_ENCRYPTION_KEYS"):
        aion.Engine(store_path)
    assert not store_path.exists()


@pytest.mark.parametrize(
    "call",
    [
        lambda **keys: aion.Engine(7, **keys),
        lambda **keys: aion.Engine.from_config("missing.toml", **keys),
        lambda **keys: aion.Client(7, **keys),
        lambda **keys: aion.Worker(7, [], **keys),
        lambda **keys: aion.verify_store(":memory:", **keys),
        lambda **keys: aion.rekey_store(":memory:", **keys),
        lambda **keys: aion.migrate_store(":memory:", ":memory:", **keys),
        lambda **keys: VirtualEngine([7], **keys),
        lambda **keys: replay([], [], **keys),
    ],
    ids=range(9),
)
def test_an_error_report_with_local_variables_shows_no_key(call):
    with pytest.raises(aion.AionError) as refusal:
        call(encryption_keys=[NEW])
    report = traceback.TracebackException.from_exception(refusal.value, capture_locals=True)
    ours = [frame.locals for frame in report.stack if frame.filename != __file__]
    assert ours
    assert NEW[-20:] not in repr(ours)


@pytest.mark.parametrize("keys", [[], [None], 7, {NEW}], ids=range(4))
def test_a_bad_argument_is_refused(keys):
    with pytest.raises(aion.InvalidValue, match="encryption_keys"):
        aion.Engine(":memory:", encryption_keys=keys)


def test_the_extra_is_named_if_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.hashes", None)
    with pytest.raises(aion.EncryptionKeyError, match=r"aion-actors\[encryption\]"):
        Keyring([NEW])


def test_a_subkey_is_replaced_before_it_wears_out(monkeypatch):
    monkeypatch.setattr(keyring, "_SEALS_PER_SUBKEY", 10)
    ring = Keyring([NEW, OLD])
    sealed = [ring.seal(b"same", b"here") for _ in range(50)]
    assert len({each[:20] for each in sealed}) == 5
    assert len({each[20:32] for each in sealed}) == 50
    assert {Keyring([OLD, NEW]).open(each, b"here") for each in sealed} == {b"same"}
    assert repr(ring) == f"<Keyring of {IDS[0]}, {IDS[1]}>"


def test_large_records_have_the_same_form(monkeypatch):
    ring = Keyring([NEW])
    usual = ring.seal(b"data", b"here")
    with monkeypatch.context() as patch:
        patch.setattr(keyring, "_ONE_CALL_BYTES", 1)
        large = ring.seal(b"data", b"here")
        assert ring.open(usual, b"here") == b"data"
        with pytest.raises(aion.StoreDamaged):
            ring.open(usual, b"there")
    assert ring.open(large, b"here") == b"data"


def test_no_changed_byte_goes_unnoticed():
    ring = Keyring([NEW])
    sealed = ring.seal(b"data", b"here")
    for at in range(len(sealed)):
        for changed in (sealed[:at], sealed[:at] + bytes([sealed[at] ^ 1]) + sealed[at + 1 :]):
            with pytest.raises(aion.StoreError):
                ring.open(changed, b"here")


def test_a_record_of_this_format_keeps_opening():
    sealed = bytes.fromhex(
        "c1616531c0c70f2b9ef74e4c03bce4133b178ab32f847cbc3644e5090ea7e225"
        "c1af2878704a89bc89e921585ad2e77e2244ef4a"
    )
    assert Keyring([bytes(range(32))]).open(sealed, b"here") == b"data"
