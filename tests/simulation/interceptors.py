"""Seeds in which every process has a sound interceptor between two that misbehave.

The other checks then show that those change no outcome.
"""

from __future__ import annotations

import contextlib
import random
import types

import aion_actors as aion
from aion_actors import events
from tests.simulation.record import ENDINGS

ROUND = "an interceptor goes round each body"
TOLD = "an interceptor hears of each end once"
_STATUSES = ENDINGS | {events.WorkflowContinuedAsNew: "continued_as_new"}


def has_interceptors(seed):
    return seed % 13 < 3


class Interceptors:
    def __init__(self, world, seed):
        self._world, self._rng = world, random.Random(f"interceptors {seed}")
        self.is_on = has_interceptors(seed)
        self._witnesses = {}

    def for_host(self, host):
        if not self.is_on:
            return []
        witness = self._witnesses[host] = _Witness(host)
        return [Unruly(self._world, self._rng), witness, Unruly(self._world, self._rng)]

    def headers_of(self, id):
        """Those of a run that a caller has started."""
        return {"root": id} | ({"via": "witness"} if self.is_on else {})

    def body_runs(self, attempt, job):
        """The stand-ins for workers run no code of the engine's."""
        if self.is_on and type(attempt) is not types.SimpleNamespace:
            if (inside := self._witnesses[self._world.working].inside).get(attempt) is not False:
                self._world.fail(ROUND, f"{job} runs outside it")
            inside[attempt] = job

    def written(self, added):
        host = self._world.running[-1] if self.is_on and self._world.running else None
        if host is not None and host.last_fault is None:
            ended = (run.id for _, run, event in added if type(event) in _STATUSES)
            self._witnesses[host].due |= dict.fromkeys(ended, self._world.record.commits)

    def check_at_rest(self):
        for host, witness in self._witnesses.items():
            if witness.due and (host.closed or not host.dead):
                self._world.fail(TOLD, f"{host.name} has not told of {witness.due}")


class _Witness(aion.Interceptor):
    def __init__(self, host):
        self._host, self._world = host, host.world
        # `due` has the runs that it has yet to hear of, each with the number of its commit.
        self.inside, self.due, self._told = {}, {}, set()

    def headers(self):
        return {"via": "witness", "root": "the call's own must win"}

    @contextlib.contextmanager
    def activity(self, context):
        self.inside[context], seen = False, None
        try:
            yield
        except (OSError, aion.Failure) as error:
            seen = error
            raise
        except Exception as error:
            self._world.fail(ROUND, f"it was shown {error!r}, which no body raises")
            raise
        finally:
            job = self.inside.pop(context)
            self._world.reached["interceptor: saw a body raise"] += seen is not None
            if job and job.endswith(("broken", "declined")) and seen is None:
                self._world.fail(ROUND, f"it was not shown the failure of {job}")

    def run_ended(self, info):
        world, history = self._world, self._world.record.histories.get(info.workflow_id)
        if self._host.dead:
            return
        world.reached[f"interceptor: told of {info.status}"] += 1
        run = next((each for each in getattr(history, "runs", ()) if each.id == info.run_id), None)
        if run is None or _STATUSES.get(type(run.end), "retried") != info.status:
            world.fail("nothing leaves before its commit", f"an interceptor was told {info}")
        elif info.headers != run.started.headers:
            world.fail("headers follow a run", f"an interceptor was told {dict(info.headers)}")
        elif info.run_id in self._told:
            world.fail(TOLD, f"it was told {info} again")
        elif run.end and self.due.get(info.run_id) != min(self.due.values(), default=0):
            world.fail(TOLD, f"it was told {info}, in place of {self.due}")
        self.due.pop(info.run_id, None)
        self._told.add(info.run_id)


class Unruly(aion.Interceptor):
    """Each method may raise, return what it should not, or try to change the body's exception."""

    def __init__(self, world, rng):
        self._world, self._rng = world, rng

    def _choose(self, *ways):
        way = self._rng.choice(("behaves", "raises", *ways))
        self._world.reached[f"interceptor: {way}"] += 1
        if way == "raises":
            raise RuntimeError("an unruly interceptor")
        return way

    def headers(self):
        return {"bad": 1} if self._choose("returns nonsense") != "behaves" else None

    def activity(self, context):
        way = self._choose("returns nonsense", "suppresses", "raises on exit")
        if way == "suppresses":
            return contextlib.suppress(Exception)
        if way == "raises on exit":
            stack = contextlib.ExitStack()
            stack.callback(int, "no number")
            return stack
        return contextlib.nullcontext() if way == "behaves" else 7

    def run_ended(self, info):
        self._choose()
