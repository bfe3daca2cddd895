"""A hook that is misspelled, or could never be called, is refused when its class is defined."""

import pytest

import aion_actors as aion

WORKING = {
    "Server": "",
    "Entity": "async def handle_cast(self, ctx, message): ...",
    "Workflow": "async def run(self, ctx): ...",
}


def define(base, *members):
    body = "\n".join([*members, "pass"]).replace("\n", "\n    ")
    exec(f"class Mine(aion.{base}):\n    {body}", {"aion": aion, "__name__": __name__})


@pytest.mark.parametrize(
    ("base", "member", "cause"),
    [
        ("Server", "async def handle_cal(self, ctx, m): ...", "did you mean handle_call"),
        ("Server", "async def handleCast(self, ctx, m): ...", "did you mean handle_cast"),
        ("Server", "async def inti(self, ctx): ...", "did you mean init"),
        ("Server", "async def handle_cal(self, m): return getattr(m, 'x')", "mean handle_call"),
        ("Server", "async def init(self): ...", r"init\(self, ctx, \*args\)"),
        ("Entity", "async def run(self, ctx): await ctx.run(print)", "it has init, handle_call"),
        ("Server", "async def terminate(self, ctx): ...", r"terminate\(self, ctx, reason\)"),
        ("Server", "@aion.query\ndef size(self): ...", "a Server has no @aion.query"),
        ("Entity", "async def handel_call(self, ctx, m): ...", "did you mean handle_call"),
        ("Entity", "async def handle_info(self, ctx, m): ...", "ctx, name, payload"),
        ("Entity", "def handle_info(self, ctx, name, payload): ...", "must be an async def"),
        ("Entity", "async def init(self, ctx, start): ...", r"init\(self, ctx\)"),
        ("Entity", "async def terminate(self, ctx, reason): ...", "an Entity has no such hook"),
        ("Entity", "@aion.on('a', 'b')\nasync def go(self, ctx): ...", "has no @aion.on"),
        ("Workflow", "async def handle_info(self, ctx, n, p): ...", "a Workflow has no such hook"),
        ("Workflow", "async def init(self, ctx): ...", "it has run"),
    ],
)
def test_a_method_that_would_never_be_called_is_refused(base, member, cause):
    with pytest.raises(aion.InvalidValue, match=cause):
        define(base, WORKING[base], member)


@pytest.mark.parametrize(
    ("base", "member"),
    [
        ("Workflow", "async def rnu(self, ctx): ..."),
        ("Entity", "async def handle_cats(self, ctx, m): ..."),
    ],
)
def test_a_class_whose_only_hook_is_misspelled_is_not_taken_for_a_base_class(base, member):
    with pytest.raises(aion.InvalidValue, match="did you mean"):
        define(base, member)


@pytest.mark.parametrize(
    ("base", "members"),
    [
        (
            "Workflow",
            ["async def run(self, ctx): await self.init(ctx)", "async def init(self, ctx): ..."],
        ),
        ("Workflow", [WORKING["Workflow"], "@aion.update\nasync def terminate(self, ctx): ..."]),
        ("Workflow", ["async def init(self, ctx): ..."]),
        ("Workflow", [WORKING["Workflow"], "async def init(self, ctx): ...", "TABLE = [init]"]),
        ("Server", ["async def handle_event(self, ctx, event): ..."]),
        ("Server", ["async def handle_cancel(self, ctx, m): ...", "async def unit(self): ..."]),
        (
            "Server",
            [
                "async def handle_call(self, ctx, m): await getattr(self, m)(ctx)",
                "async def handle_cash(self, ctx): ...",
            ],
        ),
    ],
)
def test_a_helper_with_a_name_like_a_hook_s_is_accepted(base, members):
    assert define(base, *members) is None
