"""Promises in an export."""

import pytest

import aion_actors as aion
from tests.support import PATIENCE_SECONDS


@aion.workflow
async def offers(ctx):
    resolved, rejected, cancelled, open = promises = [ctx.promise(int) for _ in range(4)]
    ctx.on_query("tokens", lambda: [each.token for each in promises])
    cancelled.cancel()
    try:
        await rejected
    except aion.Failure as failure:
        return await resolved, str(failure), await open


def test_an_open_promise_keeps_its_token_and_its_type_and_the_others_stay_closed(tmp_path):
    file = tmp_path / "export.jsonl"
    with aion.Engine(":memory:", [offers]) as source:
        *closed, token = source.start(offers, id="offers").query("tokens")
        source.resolve(closed[0], 1)
        source.reject(closed[1], "no")
        source.export_histories(file)
    with aion.Engine(":memory:", [offers]) as target:
        target.import_histories(file)
        for each in closed:
            with pytest.raises(aion.PromiseClosed):
                target.resolve(each, 2)
        with pytest.raises(aion.InvalidValue, match="should be int"):
            target.resolve(token, "three")
        target.resolve(token, 3)
        assert target.get("offers").result(PATIENCE_SECONDS) == (1, "no", 3)
