"""The calls that workflow code must not make, and what it should do instead.

They are listed as the built-in functions in which such calls end. So `uuid.uuid4` is found as
`os.urandom`, and `requests.get` as `socket.getaddrinfo`, under whatever name they were imported.
"""

from __future__ import annotations

import dataclasses
import functools
import opcode
import random
from collections.abc import Iterator
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any, NamedTuple


class Hazard(NamedTuple):
    """A kind of unsafe call."""

    problem: str
    advice: str
    library_functions: str
    """A pattern for the names of the library functions that are at fault if they make the call.

    Other functions of a library may read a clock or a data file for ends of their own.
    """


_IN_ACTIVITY = "an activity, with `await ctx.run(activity, ...)`"

CLOCK = Hazard("reads the clock, so a replay would differ", "`ctx.now()`", "(utc)?now|today")
RANDOM = Hazard(
    "draws a random value, so a replay would differ",
    f"`ctx.random` or `ctx.uuid()`, or for a secret {_IN_ACTIVITY}",
    r"\w*(rand|uuid)\w*",
)
SLEEP = Hazard("blocks every workflow", "`await ctx.sleep(duration)`", ".*")
FILES = Hazard(
    "uses the file system, and would again at each replay",
    _IN_ACTIVITY,
    r"(open|read|write|load|save|to)(_\w+)?",
)
IO = Hazard("does I/O, and would again at each replay", _IN_ACTIVITY, ".*")
PROCESS = Hazard("starts a process, and would again at each replay", _IN_ACTIVITY, ".*")
THREAD = Hazard("starts a thread, and would again at each replay", _IN_ACTIVITY, "")
ACTIVITY = Hazard(
    "is an activity called as a plain function, and would run again at each replay",
    "`await ctx.run(activity, ...)`",
    ".*",
)

# By the module or the class that has them.
_BUILTINS = [
    (CLOCK, "time", "time monotonic perf_counter process_time thread_time clock_gettime"),
    (CLOCK, "time", "time_ns monotonic_ns perf_counter_ns process_time_ns thread_time_ns"),
    (CLOCK, "time", "clock_gettime_ns localtime gmtime ctime asctime strftime"),
    (CLOCK, "datetime.date", "now utcnow today"),
    (RANDOM, "posix", "urandom getrandom"),
    (RANDOM, "_uuid", "generate_time_safe"),
    (RANDOM, "_random.Random", "random getrandbits seed"),
    (SLEEP, "time", "sleep"),
    (FILES, "io", "open"),
    (FILES, "_io", "open"),
    (FILES, "posix", "open stat lstat access listdir scandir readlink mkdir rmdir remove unlink"),
    (FILES, "posix", "rename replace link symlink chmod chown truncate utime chdir"),
    (IO, "builtins", "input"),
    (IO, "_socket", "getaddrinfo gethostbyname gethostbyname_ex gethostbyaddr getnameinfo"),
    (IO, "_socket.socket", "connect connect_ex bind _accept send sendall sendto sendmsg"),
    (IO, "_socket.socket", "recv recv_into recvfrom"),
    (IO, "_ssl._SSLSocket", "read write"),
    (IO, "_sqlite3", "connect"),
    (IO, "sqlite3.Connection", "execute executemany executescript"),
    (IO, "sqlite3.Cursor", "execute executemany executescript"),
    (PROCESS, "posix", "system fork forkpty posix_spawn posix_spawnp execv execve"),
    (PROCESS, "_posixsubprocess", "fork_exec"),
    (THREAD, "_thread", "start_new_thread start_joinable_thread"),
]
_HAZARDS = {(owner, name): kind for kind, owner, names in _BUILTINS for name in names.split()}

NAMES = frozenset(name for _, name in _HAZARDS)
"""A built-in function with any other name is safe."""

# With more arguments than this they are given a time, and only convert it.
_READS_CLOCK_WITH = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}


def hazard_of(function: object) -> Hazard | None:
    """What is wrong with calling a built-in function, for some arguments at least."""
    if not isinstance(function, BuiltinFunctionType) or function.__name__ not in NAMES:
        return None
    name, owner = function.__name__, function.__self__
    if isinstance(owner, ModuleType):
        return _HAZARDS.get((owner.__name__, name))
    for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
        if hazard := _HAZARDS.get((f"{cls.__module__}.{cls.__name__}", name)):
            return hazard
    return None


def is_safe_here(function: BuiltinFunctionType, caller: FrameType) -> bool:
    """Whether this call of a function that has a hazard is one of its deterministic uses."""
    name, owner = function.__name__, function.__self__
    if name in _READS_CLOCK_WITH:
        # A profile function is not shown the arguments, but the instruction has their number.
        operation, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        return opcode.opname[operation] != "CALL" or count > _READS_CLOCK_WITH[name]
    if isinstance(owner, random.Random) and not _is_global(owner, caller):
        # A generator of the code's own is as good as its seed.
        is_seeding = caller.f_code is random.Random.seed.__code__
        return not is_seeding or caller.f_locals["a"] is not None
    return False


def _is_global(generator: random.Random, caller: FrameType) -> bool:
    """Whether all runs share it: it is the one behind `random.random`, or the calling module's."""
    while caller.f_globals is vars(random) and caller.f_back is not None:
        caller = caller.f_back
    shared = [vars(random)["_inst"], *caller.f_globals.values()]
    return any(each is generator for each in shared)


def hidden_factories(init: FrameType) -> Iterator[Any]:
    """The default factories that an `__init__`, which is returning, has used.

    Python reports no call that C code makes, and pydantic's core and `partial` are such code.
    """
    if init.f_code.co_filename == "<string>":
        given = init.f_locals
        left_out = dataclasses._HAS_DEFAULT_FACTORY  # type: ignore[attr-defined]
        fields = getattr(type(given.get("self")), "__dataclass_fields__", {})
        used = [field for name, field in fields.items() if given.get(name, left_out) is left_out]
    elif init.f_globals.get("__name__") == "pydantic.main":
        model = init.f_locals.get("self")
        fields = getattr(type(model), "model_fields", {})
        given = getattr(model, "model_fields_set", fields)  # It has none if it was refused.
        used = [field for name, field in fields.items() if name not in given]
    else:
        return
    for field in used:
        factory = field.default_factory
        factory = factory.func if isinstance(factory, functools.partial) else factory
        if hazard_of(factory) is CLOCK and factory.__name__ not in _READS_CLOCK_WITH:
            yield factory
