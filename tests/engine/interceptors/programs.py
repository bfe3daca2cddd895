"""Interceptors and activities that another process can import, and what holds on any executor."""

import asyncio
import contextlib
import contextvars
import functools
import os
import threading

import aion_actors as aion

HEADERS = {"request_id": "r1", "tenant": "naïve <b>", "empty": ""}
request_id = contextvars.ContextVar("request_id", default=None)


def place():
    return f"{os.getpid()} {threading.get_ident()}"


class Notes(aion.Interceptor):
    """It writes to the attempt's stream, which reaches the test from any process."""

    @contextlib.contextmanager
    def activity(self, context):
        write = context.stream("notes").write
        write(["enter", context.name, request_id.get()])
        token = request_id.set(context.headers.get("request_id"))
        try:
            yield
        except BaseException as error:
            write(["raised", repr(error)])
            raise
        finally:
            request_id.reset(token)
            write(["exit"])


class Leaky(aion.Interceptor):
    def activity(self, context):
        where.set([*where.get(), place()])


where = contextvars.ContextVar("where", default=())


class Unruly(aion.Interceptor):
    def __init__(self, fault):
        self.fault = fault

    def activity(self, context):
        if self.fault == "call":
            raise SystemExit(3)
        return 7 if self.fault == "rubbish" else self

    def __enter__(self):
        if self.fault == "enter":
            raise KeyboardInterrupt

    def __exit__(self, *exception):
        if self.fault == "exit":
            raise asyncio.CancelledError
        return True


FAULTS = ("call", "rubbish", "enter", "exit", "swallow")


def all_kinds():
    return [Notes(), Leaky(), *map(Unruly, FAULTS)]


def observe(fails):
    if fails:
        raise KeyError("real")
    return dict(aion.current_activity().headers), request_id.get(), where.get() == [place()]


@aion.activity
def plain(fails):
    return observe(fails)


@aion.activity
async def awaited(fails):
    await asyncio.sleep(0)
    return observe(fails)


def passing_on(function):
    return functools.wraps(function)(lambda *args: function(*args))


@aion.activity
@passing_on
async def wrapped(fails):
    await asyncio.sleep(0)
    return observe(fails)


BODIES = {each.name: each for each in (plain, awaited, wrapped)}


@aion.workflow
async def call(ctx, name, options, fails):
    try:
        return await ctx.run(BODIES[name].options(**options), fails)
    except aion.ActivityFailed as error:
        return error.type


def check_attempts_are_intercepted(engine, **options):
    """For an engine that has `call`, whose attempts get `all_kinds` of interceptor."""
    for name in BODIES:
        for fails in (False, True):
            run = engine.start(call, name, options, fails, headers=HEADERS)
            result, notes = run.result(), [item.value for item in run.stream("notes")]
            raised = [["raised", "KeyError('real')"]] * fails
            assert notes == [["enter", name, None], *raised, ["exit"]]
            if fails:
                assert result == "KeyError"
            else:
                assert tuple(result[:2]) == (HEADERS, "r1")
                # What a plain wrapper returns may be awaited on another thread.
                assert result[2] or name == "wrapped"
