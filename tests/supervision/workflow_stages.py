"""Stages whose children are workflows: under a supervisor process, and under `ctx.supervise`."""

import contextlib
import logging

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from tests.supervision.stage import Stage

_ORDERLY = ("normal", "shutdown", ("shutdown", "done"), ("shutdown", 1))
_trees = []


@aion.workflow
async def worker(ctx, id):
    ctx.log.info("+%s %s", id, ctx.workflow_id)
    try:
        reason = await ctx.receive("end")
    finally:
        ctx.log.info("-%s %s", id, ctx.workflow_id)
    if reason not in _ORDERLY:
        raise aion.Failure(reason)
    return id


@aion.workflow
async def top(ctx, number):
    with contextlib.suppress(aion.SupervisorGaveUp):
        return await ctx.supervise(_trees[number])
    return "gave up"


class _WorkflowStage(Stage, logging.Handler):
    """`ctx.log` is silent on replay, so the log has each start and stop once."""

    def __init__(self, **settings):
        self.engine = VirtualEngine([worker, top], **settings)
        self.workflow_ids = {}
        Stage.__init__(self, self.engine.runtime, None)
        logging.Handler.__init__(self)

    def __enter__(self):
        self._logger = logging.getLogger("aion_actors.workflow")
        self._logger.addHandler(self)
        self._logger.setLevel("INFO")
        return self

    def __exit__(self, *exception):
        self._logger.removeHandler(self)
        self._logger.setLevel("NOTSET")
        self.engine.__exit__(*exception)

    def emit(self, record):
        event, workflow_id = record.getMessage().split()
        self.log.append(event)
        if event[0] == "+":
            self.pids[event[1:]], self.workflow_ids[event[1:]] = record.run_id, workflow_id

    def child(self, id, start=worker, **options):
        return aion.Child(id, start, (id,), **options)

    def events(self):
        self.engine.settle()
        events, self.log = self.log, []
        return " ".join(events)

    def end(self, id, reason="boom"):
        self.engine.get(self.workflow_ids[id]).signal("end", reason)
        return self.events()

    def advance(self, seconds):
        self.engine.advance(seconds)
        return self.events()

    def run_id(self, id):
        return self.engine.get(self.workflow_ids[id]).run_id


class RunStage(_WorkflowStage):
    def supervise(self, *children, **options):
        return _ProcessTree(self, super().supervise(*children, **options))


class _ProcessTree:
    def __init__(self, stage, tree):
        self._stage, self._tree, self.pid, self.stop = stage, tree, tree.pid, tree.stop

    def children(self):
        return {id: pid and self._stage.run_id(id) for id, pid in self._tree.children().items()}


class DurableStage(_WorkflowStage):
    def supervise(self, *children, **options):
        tree = self.start(self.spec(*children, **options))
        self.events()
        return tree

    def start(self, spec):
        _trees.append(spec)
        return _DurableTree(self, self.engine.start(top, len(_trees) - 1))

    def exit_reason(self, tree):
        """A process would exit with "shutdown" whether it gave up or finished."""
        tree.run.result()
        return "shutdown"


class _DurableTree:
    def __init__(self, stage, run):
        self._stage, self.run = stage, run

    def state(self):
        supervisor = self._stage.engine.get(f"{self.run.id}:supervisor")
        return supervisor.query("tree", allow_ended=True)

    def children(self):
        return {
            each["id"]: self._stage.run_id(each["id"]) if each["status"] == "running" else None
            for each in self.state()["children"]
        }

    def stop(self, timeout=None):
        self.run.cancel()
        self._stage.engine.settle()
