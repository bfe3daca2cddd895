"""pydantic-ai's own suite for durable engines."""

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import aion_actors as aion
from aion_actors import events
from aion_actors.integrations.pydantic_ai import AionDurability
from tests.support import PATIENCE_SECONDS, events_of


class Answered(aion.Failure):
    """A run ends with this, since only one that has failed can be taken up again from history."""


class Aion:
    name = "Aion"

    def __init__(self, open_engine):
        @aion.workflow
        async def converse(ctx: aion.Context, prompt: str) -> None:
            raise Answered((await self.agent.run(prompt)).output)

        self.engine = open_engine(converse)

    def durability(self):
        return AionDurability()

    async def run(self, agent, prompt):
        self.agent = agent
        return self.outcome(self.engine.start("converse", prompt))

    async def recover(self, run, *, after=None):
        handle = self.engine.get(run.id)
        if after is None:
            return self.outcome(handle.retry())
        last_kept = events_of(handle, events.ActivityCompleted)[after - 1]
        return self.outcome(handle.retry(from_seq=last_kept.seq + 1))

    def outcome(self, run):
        with pytest.raises(aion.WorkflowFailed) as failed:
            run.result(PATIENCE_SECONDS)
        failure = failed.value.failure
        names = {
            each.ordinal: each.name.removeprefix(f"{self.agent.name}__")
            for each in events_of(run, events.ActivityScheduled)
        }
        return EngineRun(
            run.id,
            str(failure) if isinstance(failure, Answered) else failure,
            units=[names[each.ordinal] for each in events_of(run, events.ActivityCompleted)],
            failed=[names[each.ordinal] for each in events_of(run, events.ActivityFailed)],
        )


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, open_engine):
        return Aion(open_engine)
