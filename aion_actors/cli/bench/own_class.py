"""The process that measures a user's class. However that behaves, this reports once and ends."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from aion_actors.bench.job import Job
from aion_actors.cli.bench.hosts import HOSTS, Host, Unsuitable
from aion_actors.cli.bench.sending import Sender
from aion_actors.cli.bench.subject import Subject
from aion_actors.cli.exits import ExitCode
from aion_actors.cli.project.user_code import import_target, naming_the_line, place_of
from aion_actors.config.config import Config
from aion_actors.config.loading import load_config
from aion_actors.model.choices import nearest
from aion_actors.model.errors import AionError, InvalidValue, ProcessExited, WorkflowStalled
from aion_actors.model.settings import Settings
from aion_actors.operations.json_values import from_json
from aion_actors.operations.runs import arguments
from aion_actors.workflow.entity import FAILED_UNHEARD
from aion_actors.workflow.registry import Registry

_LEAST_LOADING_SECONDS = 10
_LOOK_SECONDS = 0.05


def calls(job: Job) -> NoReturn:
    _Measurement(job, "call").take()


def casts(job: Job) -> NoReturn:
    _Measurement(job, "cast").take()


class _Measurement:
    def __init__(self, job: Job, verb: str) -> None:
        self._job, self._verb = job, verb
        self._subject, self._sender = Subject.load(Path(job.shared)), Sender(job)
        self._loading, self._last_warning = True, ""
        self._ending = threading.Lock()
        self._figures: dict[str, Any] | None = None

    def take(self) -> NoReturn:
        threading.Thread(target=self._watch_for_silence, daemon=True).start()
        stack, sender = contextlib.ExitStack(), self._sender
        try:
            with naming_the_line():
                host = self._open(stack)
        except BaseException as error:
            self._fail(
                str(error) if isinstance(error, AionError) else repr(error), ExitCode.ERROR, error
            )
        sender.answered_at, self._loading = time.perf_counter(), False
        logging.disable(logging.NOTSET)  # The user's code may have configured logging.
        for name in ("pykka", "aion_actors"):
            logger = logging.getLogger(name)
            logger.disabled = False
            logger.setLevel(logging.WARNING)
            logger.addFilter(self._notice_failure)
        try:
            figures = host.calls(sender) if self._verb == "call" else host.casts(sender)
        except BaseException as error:
            self._handler_failed(error)
        self._figures = figures | {"about": sender.about | {"kind": host.KIND}}
        with contextlib.suppress(Exception):  # The figures stand, however it stops.
            stack.close()
        self._end(self._figures)

    def _open(self, stack: contextlib.ExitStack) -> Host:
        subject, store = self._subject, Path(self._job.folder, "bench.aion")
        if subject.config is None:
            config = Config(store, Registry((), Settings().limits), Settings())
        else:
            config = load_config(subject.config, store)
        cls, kind = _find_class(subject.target)
        host = kind(cls, arguments(subject.args), config, stack)
        try:
            host.open(f"handle_{self._verb}", from_json(subject.message, "--message"))
        except Unsuitable as reason:
            self._end({"skipped": str(reason)})
        return host

    def _watch_for_silence(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            limit, problem = self._subject.timeout_seconds, f"did not handle a {self._verb}"
            if self._loading:
                limit, problem = max(limit, _LEAST_LOADING_SECONDS), "did not load"
            if time.perf_counter() - self._sender.answered_at > limit:
                hint = self._last_warning or "--timeout allows longer"
                message = f"{self._subject.target} {problem} in {limit:g} s; {hint}"
                self._fail(message, ExitCode.TIMEOUT)

    def _notice_failure(self, record: logging.LogRecord) -> bool:
        """A failed cast, and a pykka actor's failed start, have no caller and are only logged."""
        if record.name == "pykka" and record.exc_info and record.exc_info[1]:
            self._handler_failed(record.exc_info[1])
        if record.msg == FAILED_UNHEARD and isinstance(record.args, tuple):
            self._handler_failed(AionError(record.args[-1]))
        self._last_warning = f"the last warning was: {record.getMessage()}"
        return True

    def _handler_failed(self, error: BaseException) -> NoReturn:
        while isinstance(error, ProcessExited) and isinstance(error.reason, BaseException):
            error = error.reason
        code, cause = ExitCode.FAILED, f"{type(error).__name__}: {error}".removesuffix(": ")
        if isinstance(error, WorkflowStalled):
            # The reason ends with advice for a run that is worth keeping.
            code, cause = ExitCode.STALLED, error.reason.partition(". Nothing is lost")[0]
        elif type(error) in (AionError, ProcessExited):
            cause = str(error)
        elif place := place_of(error):
            cause += f" (at {place})"
        hint = "; --only calls sends no casts" if self._verb == "cast" else ""
        self._fail(f"a {self._verb} to {self._subject.target} failed: {cause}{hint}", code, error)

    def _fail(self, message: str, code: int, error: BaseException | None = None) -> NoReturn:
        trace = "" if error is None else "".join(traceback.format_exception(error))
        problem = {"message": message, "code": code, "traceback": trace}
        self._end(self._figures or {"problem": problem})

    def _end(self, report: dict[str, Any]) -> NoReturn:
        """Any thread may call this, and the first wins. It ends what the class has started too."""
        with self._ending:
            self._job.report(report)
            os.killpg(os.getpid(), signal.SIGKILL)
            os._exit(0)


def _find_class(target: str) -> tuple[type, type[Host]]:
    place, _, name = target.rpartition(":")
    members = vars(import_target(place))
    hosts = {
        key: host
        for key, value in members.items()
        for host in HOSTS
        if issubclass(type(value), type) and issubclass(value, host.BASE)
    }
    if name in hosts:
        return members[name], hosts[name]
    if name in members:
        raise InvalidValue(
            f"{target} is not a subclass of aion.Server, aion.Entity or a pykka actor"
        )
    raise InvalidValue(f"{place} has no class {name!r}; {nearest(name, hosts)}")
