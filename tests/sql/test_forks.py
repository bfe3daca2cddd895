"""Transaction steps in a fork."""

import aion_actors as aion
from tests.engine.test_fork import result, scheduled
from tests.sql.conftest import ADD, on_both


@on_both
def test_a_fork_writes_only_the_steps_that_it_has_not_inherited(app, open_engine):
    @app.step()
    def write(session, note: str) -> int:
        session.execute(ADD, {"note": note})
        return len(app.notes)

    @aion.workflow
    async def flow(ctx):
        return [await ctx.run(write, note) for note in "ab"]

    run = open_engine(flow).start(flow)
    assert result(run) == result(run.fork()) == [0, 1]
    assert result(run.fork(scheduled(run, 1))) == [0, 2]
    assert app.notes == ["a", "b", "b"]
