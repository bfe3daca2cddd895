"""What a recording's notes have promised up to some moment, and the check of an image against it.

store PATH        Power cuts begin here, and this is the store to check. It may not exist yet.
opened PATH       It exists.
keys KEYS         These are enough to read it.
copying PATH      A backup or an export has begun. If it is there, it has all that came before.
copied PATH       It is there.
started ID        A start was acknowledged.
item ID ITEM      So was a signal or an update.
closed ID         So was the signal that ends the run.
drawn ID VALUE    An activity began that was given the result of an earlier one.
result ID VALUE   A caller got the run's result.
history ID KINDS  The run had such events before the recording.
"""

import collections
import contextlib
from unittest import mock

import aion_actors as aion
from aion_actors import events
from aion_actors.model.codec import decode
from aion_actors.protocol import requests
from aion_actors.stores import lmdb_survey
from aion_actors.transfer import queued
from tests.power import load
from tests.support import PATIENCE_SECONDS, kinds


class Promises:
    def __init__(self):
        self.store = None
        self.facts = []
        self._opened = set()
        self._keys = None
        self._copying, self._copied = {}, {}
        """How many of the facts each copy has."""

    def add(self, kind, subject, *details):
        match kind:
            case "root":
                pass
            case "store":
                self.store = subject
            case "opened":
                self._opened.add(subject)
            case "keys":
                self._keys = subject
            case "copying":
                self._copying[subject] = len(self.facts)
            case "copied":
                self._copied[subject] = self._copying[subject]
            case _:
                self.facts.append((kind, subject, *details))

    def check(self, image, *, to_the_end):
        """Raise unless the folder `image` keeps them all."""
        with contextlib.nullcontext() if to_the_end else _verifying_in_this_process():
            for name, count in self._copying.items():
                if name != self.store or name not in self._opened:
                    self._check_copy(image, name, count)
            if self.store not in self._opened:
                if self.store in self._copying:
                    return
                aion.Client(image / self.store).close()
            self._check_store(image / self.store, self.facts)
        if to_the_end:
            with load.open_engine(image / self.store, encryption_keys=self._keys) as engine:
                _run_to_the_end(engine, self.facts)
            with _verifying_in_this_process():
                self._check_store(image / self.store, self.facts)

    def _check_copy(self, image, name, count):
        path = image / name
        if name.endswith(".jsonl"):
            if name in self._copied or path.exists():
                with aion.Client(image / "imported") as client:
                    client.import_histories(path)
                    _check_facts(client, self.facts[: self._copied.get(name, count)])
            return
        if name not in self._copied:
            try:
                aion.Client(path, create=False).close()
            except aion.StoreError as error:
                if "has not finished" in str(error) or not any(path.glob("*")):
                    return
                raise
        self._check_store(path, self.facts[:count])

    def _check_store(self, path, facts):
        aion.verify_store(path, encryption_keys=self._keys)
        with aion.Client(path, create=False, encryption_keys=self._keys) as client:
            _check_facts(client, facts)


def _verifying_in_this_process():
    """`verify_store` makes the same checks without its child, whose start costs a dozen images."""

    def survey(folder):
        return mock.Mock(result=lambda: lmdb_survey.read_through(folder, None))

    return mock.patch.object(lmdb_survey, "Survey", survey)


def _by_run(facts):
    runs = collections.defaultdict(lambda: collections.defaultdict(list))
    for kind, id, *value in facts:
        runs[id][kind].append(value[0] if value else None)
    return runs


def _check_facts(client, facts):
    """With no engine, which could make up for a loss."""
    inbox = queued.waiting(client._endpoint.store)
    waiting = [each.request for each in inbox if isinstance(each.request, requests.Signal)]
    for id, known in _by_run(facts).items():
        run = client.get(id)
        for before in known["history"]:
            assert kinds(run)[: len(before)] == before, f"{id} has lost events"
        if not known["history"]:
            _check_basket(run, [each for each in waiting if each.workflow_id == id], known)


def _check_basket(run, waiting, known):
    history = run.history()
    signals = [e.payload for e in history if isinstance(e, events.SignalReceived)]
    signals += [decode(e.payload_data) for e in waiting]
    updates = [e.args[0] for e in history if isinstance(e, events.UpdateRequested)]
    for item in known["item"] + known["closed"]:
        count = (signals + updates).count(item)
        assert count == 1, f"{run.id} has the message {item} {count} times"
    results = [e.result for e in history if isinstance(e, events.ActivityCompleted)]
    for drawn in known["drawn"]:
        assert results[:1] == [drawn], f"{run.id} has lost the activity's result {drawn}"
    for result in known["result"]:
        assert run.status() == "completed", f"{run.id} has lost its end"
        assert run.result() == result, f"{run.id} has another result"


def _run_to_the_end(engine, facts):
    """Those whose starts were not acknowledged too."""
    runs, known = list(engine.list("Basket")), _by_run(facts)
    for run in runs:
        if not known[run.id]["closed"]:
            with contextlib.suppress(aion.NotRunning):
                run.signal("add", None, key="after the cut")
    for run in runs:
        result = run.result(PATIENCE_SECONDS)
        items = collections.Counter(result["items"])
        assert items.keys() >= set(known[run.id]["item"]), f"{run.id} has lost an item"
        assert set(items.values()) <= {1}, f"{run.id} has an item twice"
        assert set(known[run.id]["drawn"]) <= {result["drawn"]}, f"{run.id} has drawn again"
    assert engine.count("receipt") == len(runs), "a child is lost or doubled"
