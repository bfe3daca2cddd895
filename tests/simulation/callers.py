"""Random use of the verbs. A caller runs the moment it is answered, and looks at the disk then."""

from __future__ import annotations

import contextlib
import itertools

import aion_actors as aion
from aion_actors import events
from tests.simulation import internals, programs, trees
from tests.simulation.hosts import TAKEN
from tests.simulation.record import ENDINGS, token_in
from tests.simulation.tasks import Died, Task, sleep
from tests.simulation.workflows import WORKFLOWS, Tally, Unwelcome

VERBS = {
    "start": 3,
    "signal": 10,
    "update": 3,
    "apply": 2,
    "crowd": 1,
    "entity": 3,
    "burst": 0.2,
    "query": 4,
    "result": 1.5,
    "cancel": 1,
    "terminate": 0.4,
    "pause": 1,
    "resume": 1,
    "dial": 2,
    "meddle": 2,
    "rewind": 2,
    "monitor": 1,
    "link": 0.5,
    "keep": 0.3,
}
_EARLY = "nothing leaves before its commit"
_HELD = (events.WorkflowPaused, events.WorkflowQueued)
UNSURE = (Died, aion.Closed, aion.StoreError, aion.NoEngine, TimeoutError)


class Caller:
    def __init__(self, world, name, host=None):
        self._world, self.name, self._rng = world, name, world.rng
        self._host = host
        self._histories = world.record.histories
        self._numbers = itertools.count()

    async def act_at_random(self, count):
        rng, world = self._rng, self._world
        await self.do("start", rng.choice((*programs.ROOT_IDS * 2, *programs.TYPES)))
        for verb in rng.choices(list(VERBS), list(VERBS.values()), k=count):
            if rng.random() < 0.5:
                await sleep(world, rng.choice((0, 0.001, 0.01, 0.1, 0.5, 1)))
            known = [each for each in self._histories.values() if not each.is_entity]
            ids = [each.id for each in known if not each.ended or rng.random() < 0.15]
            if verb == "start" or not ids:
                await self.do("start", rng.choice(list(world.programs.roots)))
            else:
                await self.do(verb, rng.choice(ids))

    async def do(self, verb, id, *args):
        """One use of a verb. Only a refusal that the store bears out is let pass."""
        world = self._world
        world.trace("%s: %s %s", self.name, verb, id)
        seq = len(self._histories[id].events) if id in self._histories else 0
        try:
            await getattr(self, f"_{verb}")(id, *args)
            outcome = "done"
        except (*UNSURE, aion.WorkflowStalled, aion.NotRunning) as error:
            outcome = type(error).__name__
            self._check_refusal(verb, id, error, seq)
        except aion.AionError as error:
            # Only a caller whose node was cut off from the store can be that late.
            if "a snapshot has since" not in str(error) or not world.reached[TAKEN]:
                raise
            outcome = "word that its answer is gone"
        world.trace("%s: %s %s: %s", self.name, verb, id, outcome)
        world.reached[f"verb: {verb}" if outcome == "done" else f"caller got: {outcome}"] += 1

    def _check_refusal(self, verb, id, error, seq):
        history = self._histories.get(id)
        if isinstance(error, aion.NotRunning):
            rolled_over = verb in ("update", "apply") and len(history.runs) > 1
            self._require(history.endings_since(seq) or rolled_over, f"{id} was said to have ended")
        elif isinstance(error, aion.WorkflowStalled):
            stalls = (each.has(events.WorkflowStalled) for each in self._histories.values())
            self._require(any(stalls), f"{id} was said to have stalled")
        elif isinstance(error, aion.StoreError) and not self._world.may_fail(error):
            self._world.fail("no unexpected error", f"{verb} {id} raised {error!r}")

    def _require(self, condition, problem):
        if not condition:
            self._world.fail(_EARLY, f"{self.name}: {problem}, which is not on disk")

    async def verbs(self):
        return (await self._some_host()).machine.verbs

    async def _some_host(self):
        while not (hosts := [each for each in self._world.hosts if each.takes_calls]):
            await sleep(self._world, 0.5)
        host = self._host if self._host in hosts else self._rng.choice(hosts)
        self._world.trace("%s: uses %s", self.name, host.name)
        self._world.reached[f"call from: {host.role}"] += 1
        return host

    async def _run(self, id):
        return await (await self.verbs()).get(id)

    def _timeout(self):
        return self._rng.choice((None, None, 0.5, 30))

    async def _start(self, id):
        rng, options = self._rng, self._world.queues.start_options(id)
        program = self._world.programs.roots[id][rng.random() < 0.15]
        if rng.random() < 0.2:
            options["run_timeout"] = rng.choice((0.5, 2, 100))
        if rng.random() < 0.3:
            options["attributes"] = {"tag": 1}
        options["headers"] = {"root": id}
        name = programs.TYPES.get(id, "Program")
        code = rng.choice((WORKFLOWS[name], name))
        may_be_unknown = "queue" in options and not self._world.queue_checks.knows(options["queue"])
        try:
            run = await (await self.verbs()).start(code, program, id=id, **options)
        except aion.InvalidValue:
            if may_be_unknown:
                return
            raise
        except aion.IdConflict:
            self._world.reached["caller got: IdConflict"] += 1
            run = None
        history = self._histories.get(id)
        self._require(history is not None, f"{id} was said to exist")
        if history is not None:
            if (history.events[0].args == (program,)) != (run is not None):
                self._world.fail("an id starts once", f"{id} has another input than was said")
            known = run is None or any(each.id == run.run_id for each in history.runs)
            self._require(known, f"{id} was said to have the run {run and run.run_id}")

    async def _send(self, id, kind, send):
        """``send(token, key)``, which is repeated if it has a key and its fate is unknown."""
        world, token = self._world, f"<{self.name}.{next(self._numbers)}>"
        key = token if self._rng.random() < 0.5 else None
        if key:
            world.keyed.add(key)
        world.record.note_line(id, [(kind, id, token.encode())])
        world.record.ahead[token] = [each for each in world.record.deferred if each[1] == id]
        before = self._histories.get(id)
        is_held = before is not None and (
            before.is_waiting or before.status in ("paused", "stalled")
        )
        if kind == "Update":
            world.record.updated.add(id)
        for tries in itertools.count(1):
            try:
                await send(token, key)
                break
            except UNSURE as error:
                if not key and world.means_unwritten(error):
                    world.refused.append((id, token, error))
                if not key or tries == 4:
                    raise
                world.reached["key: repeated in doubt"] += 1
                await sleep(world, self._rng.choice((0, 0.1, 1)))
            except aion.NotRunning as error:
                if kind == "Signal":
                    world.refused.append((id, token, error))
                raise
        history = self._histories.get(id)
        if history is None or token not in history.messages:
            # The commit that defers this can also end its run, and so leaves no row of it. A run
            # that waits is cancelled at once, and one that is let go can end in its next turn.
            is_cancelled = history and history.is_waiting and history.status == "cancelled"
            is_in_line = is_held and (world.record.ahead[token] or id in world.record.updated)
            if is_cancelled or (is_in_line and history.ended):
                world.record.too_late.add(token)
            queued = world.record.is_queued(kind, id, token) or token in world.record.too_late
            self._require(queued, f"{token} was acknowledged")
            world.reached["acknowledged as queued"] += 1
        world.acknowledged[self.name, id].append(token)
        if key and self._rng.random() < 0.3:
            world.reached["key: repeated after success"] += 1
            await send(token, key)

    async def _signal(self, id, name=None):
        fits = name is not None or self._rng.random() < 0.9
        name = name or self._rng.choice(programs.SIGNALS)

        async def send(token, key):
            await (await self._run(id)).signal(name, token if fits else [token], key)

        await self._send(id, "Signal", send)

    async def _update(self, id, name="perform"):
        if not self._histories[id].is_interpreted:
            return await self._query(id)
        program = self._world.programs.handler()

        async def send(token, key):
            run = await self._run(id)
            update = run.update(name, token, program, key=key, timeout=self._timeout())
            await self._check_outcome(id, token, update)

        return await self._send(id, "Update", send)

    async def _apply(self, id):
        """Call the update that has a validator."""
        with contextlib.suppress(Unwelcome):
            await self._update(id, "apply")

    async def _crowd(self, id):
        """Have requests pile up behind a validator, perhaps for as long as a pause lasts."""
        rng, world = self._rng, self._world
        verbs = rng.choices(
            ("apply", "signal", "update", "query", "cancel"), (5, 5, 1, 1, 0.3), k=3
        )
        for verb in ["pause"] * rng.randrange(2) + ["apply", *verbs]:
            other = Caller(world, f"{self.name}-{next(self._numbers)}", self._host)
            Task(world, other.do(verb, id))
            await sleep(world, rng.choice((0, 0, 0.001)))

    async def _entity(self, _, key=None, mode=None):
        rng = self._rng
        key, mode = key or rng.choice(programs.ENTITY_KEYS), mode or programs.entity_mode(rng)
        id, calls = f"Tally/{key}", rng.random() < 0.5
        is_signal = id in self._histories and rng.random() < 0.5

        async def send(token, dedup):
            entity, message = (await self.verbs()).entity(Tally, key), f"{token} {mode}"
            if is_signal:
                await (await self._run(id)).signal(programs.SIGNALS[calls], message, dedup)
            elif calls:
                await self._check_outcome(id, token, entity.call(message, dedup, self._timeout()))
            else:
                await entity.cast(message, dedup)

        await self._send(id, "Signal" if is_signal else "Update", send)

    async def _burst(self, id):
        """Enough for an entity to take a snapshot."""
        for _ in range(3):
            await self.do("entity", id, programs.ENTITY_KEYS[0], "long")

    async def _check_outcome(self, id, token, call):
        try:
            value, failed = await call, False
        except Unwelcome as error:
            self._require(self._world.record.was_refused(token), f"{token} was said to be refused")
            self._world.reached["validator: refused"] += 1
            if token not in self._world.keyed:
                self._world.refused.append((id, token, error))
            raise
        except (aion.Failure, aion.WorkflowNotFound, aion.IdConflict) as error:
            value, failed = error, True
        except (TimeoutError, aion.NotRunning) as error:
            # The handler's own outcome, or else the engine's word that there is none yet.
            if not self._outcome_of(id, token):
                raise
            if type(self._outcome_of(id, token).outcome) is not type(error):
                if isinstance(error, aion.NotRunning) and token in self._world.keyed:
                    self._world.fail("a key gives the first outcome", f"{token} got {error!r}")
                raise
            value, failed = error, True
        recorded = self._outcome_of(id, token)
        same = recorded and recorded.failed == failed and (failed or recorded.outcome == value)
        self._require(same and (failed or value[0] == token), f"{token} was answered {value!r}")

    def _outcome_of(self, id, token):
        history = self._histories.get(id)
        request = history and history.messages.get(token)
        return request and history.outcomes.get(request.seq)

    async def _query(self, id):
        world, history = self._world, self._histories[id]
        if not history.is_interpreted:
            await self._query_tree(id)
            return
        was_paused, seq = history.status == "paused", len(history.events)
        arrival = history.last_arrival
        tokens = [t for (_, to), sent in world.acknowledged.items() if to == id for t in sent]
        run, allow_ended = await self._run(id), self._rng.random() < 0.7
        try:
            answer = await run.query("progress", timeout=self._timeout(), allow_ended=allow_ended)
        except aion.QueryFailed:
            self._require(self._histories[id].has(_HELD), f"{id} was said not to have begun")
            return
        run_id, turn, count = answer
        history = self._histories[id]
        known = [each for each in history.runs if each.id == run_id]
        self._require(
            known and (known[0].end or turn <= history.head.watermark), f"a query saw turn {turn}"
        )
        log = world.record.observations.get(run_id, ())
        if count != sum(entry[0] <= turn for entry in log):
            world.fail("replay equals live", f"{id} had seen {count} things by turn {turn}")
        if not (
            was_paused or history.endings_since(seq) or history.has(events.WorkflowPaused, seq)
        ):
            tokens = [token for token in tokens if token not in world.record.too_late]
            numbers = [getattr(history.messages.get(token), "seq", turn + 1) for token in tokens]
            if max([arrival, *numbers]) > turn:
                world.fail("a query sees what was acknowledged", f"{id} answered at turn {turn}")

    async def _query_tree(self, id):
        seq = len(self._histories[id].events)
        try:
            tree = await (await self._run(id)).query("tree", timeout=None, allow_ended=True)
        except aion.QueryFailed:
            self._require(self._histories[id].has(_HELD), f"{id} was said not to have begun")
            return
        history = self._histories[id]
        if history.is_supervisor and len(history.events) == seq:
            trees.check_counts(self._world, history, tree)

    async def _replay(self, id):
        """Have an ended run's code go through its whole history again."""
        history = self._histories[id]
        if not history.is_interpreted:
            await self._query_tree(id)
            return
        run = await self._run(id)
        _, turn, count = await run.query("progress", timeout=None, allow_ended=True)
        log = self._world.record.observations[history.run.id]
        if (turn, count) != (
            history.head.watermark,
            sum(e[0] <= history.head.watermark for e in log),
        ):
            self._world.fail("replay equals live", f"{id} got to turn {turn}, seeing {count}")

    async def _result(self, id):
        seq = len(self._histories[id].events)
        try:
            value, status = await (await self._run(id)).result(self._timeout()), "completed"
        except aion.WorkflowFailed as error:
            value, status = None, error.status
        same = any(
            ENDINGS[type(end)] == status and getattr(end, "result", None) == value
            for end in self._histories[id].endings_since(seq)
        )
        self._require(same, f"{id} was said to be {status} with {value}")

    async def _command(self, id, kind, is_done):
        seq = len(self._histories[id].events)
        await getattr(await self._run(id), kind.lower())()
        history, is_queued = self._histories[id], self._world.record.is_queued(kind, id)
        done = is_done(history) or history.endings_since(seq) or is_queued
        self._require(done, f"{kind} of {id} was acknowledged")

    async def _cancel(self, id):
        await self._command(id, "Cancel", lambda now: now.has(events.WorkflowCancelRequested))

    async def _terminate(self, id):
        await self._command(id, "Terminate", lambda now: False)

    async def _pause(self, id):
        was, seq = self._histories[id].status, len(self._histories[id].events)
        await self._command(
            id, "Pause", lambda now: was == "paused" or now.has(events.WorkflowPaused, seq)
        )
        if self._rng.random() < 0.7:
            await sleep(self._world, programs.seconds(self._rng))
            await self.do("resume", id)

    async def _resume(self, id):
        was, seq = self._histories[id].status, len(self._histories[id].events)
        await self._command(
            id, "Resume", lambda now: was != "paused" or now.has(events.WorkflowResumed, seq)
        )

    async def _retry(self, id):
        await (await self._run(id)).retry()

    async def _settle(self, id, run_id, token, value, resolves):
        verbs, history = await self.verbs(), self._histories[id]
        run = next(each for each in history.runs if each.id == run_id)
        ordinal = internals.Token.read(token).ordinal
        try:
            await (verbs.resolve if resolves else verbs.reject)(token, value)
        except aion.PromiseNotFound:
            self._require(run is not history.run, f"the run of {value} was said to be gone")
        except aion.PromiseClosed:
            self._world.reached["promise: closed"] += 1
            is_settled = run.end or ordinal not in run.open
            self._require(is_settled, f"the promise of {value} was said to be closed")
        else:
            record = self._world.record
            is_queued = record.is_queued("Settle", id)
            self._world.reached["promise: queued"] += is_queued
            done = (
                ordinal in run.answers or is_queued or token_in(value.encode()) in record.too_late
            )
            self._require(done, f"the promise of {value} was said to be settled")

    async def _dial(self, _):
        """Enough for a state machine to postpone signals, and to take a snapshot."""
        await self.do("start", programs.MACHINE_ID)
        for name in self._rng.choices(programs.SIGNALS, k=3):
            if programs.MACHINE_ID in self._histories:
                await self.do("signal", programs.MACHINE_ID, name)

    async def _meddle(self, _):
        """Stop or pause a durable supervisor, its parent, or one of its children."""
        rng, histories = self._rng, self._histories
        await sleep(self._world, rng.choice((0.001, 0.01, 0.1, 0.5, 1)))
        if found := [each for each in histories.values() if each.is_supervisor and not each.ended]:
            tree = rng.choice(found)
            children = [each.id for each in trees.open_children(self._world, tree)]
            id = rng.choice((tree.id, tree.id, tree.run.started.parent[0], *children))
            await self.do(rng.choice(("cancel", "terminate", "terminate", "pause")), id)

    async def _rewind(self, _):
        """Wait for the owner of a tree to end, perhaps by force, and retry it."""
        rng, id = self._rng, programs.OWNER_ID
        if id not in self._histories:
            return
        await sleep(self._world, rng.choice((0.01, 0.1, 0.5, 1, 5)))
        if not self._histories[id].ended:
            await self.do(rng.choice(("cancel", "terminate")), id)
            await sleep(self._world, rng.choice((0, 0, 0.1, 10)))
        if (history := self._histories[id]).ended:
            last = history.events[-1].seq
            seqs = (last, rng.randint(history.run.started.seq + 1, last))
            with contextlib.suppress(aion.RetryRefused):
                from_seq = None if history.status == "failed" else rng.choice(seqs)
                await (await self._run(id)).retry(from_seq)

    async def _monitor(self, id):
        self._world.processes.monitor(await self._some_host(), id)

    async def _link(self, id):
        self._world.processes.link(await self._some_host(), id)

    async def _keep(self, _):
        self._world.processes.supervise(await self._some_host())
