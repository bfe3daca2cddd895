"""Starting a user's `Server`, `Entity` or pykka actor, and sending it messages in its own way."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import attrs
import pykka
from pykka.messages import ProxyGetAttr

import aion_actors as aion
from aion_actors.bench.job import Figures, in_flight
from aion_actors.cli.bench.sending import Sender
from aion_actors.cli.project.user_code import open_engine
from aion_actors.config.config import Config
from aion_actors.config.imports import workflows_in
from aion_actors.model.signatures import Signature
from aion_actors.runtime.messages import Invoke
from aion_actors.workflow.definition import definition_of

_POLL_SECONDS = 0.001


class Unsuitable(Exception):
    """The class cannot take this message in this way, though it may in another."""


class Host(abc.ABC):
    """Runs one instance of `cls`, until `stack` is closed."""

    KIND: ClassVar[str]
    BASE: ClassVar[type]

    def __init__(self, cls: Any, args: list[Any], config: Config, stack: contextlib.ExitStack):
        self._cls, self._args, self._config, self._stack = cls, args, config, stack

    @abc.abstractmethod
    def open(self, handler: str, message: Any) -> None:
        """Check the arguments, and the message for ``handle_call`` or ``handle_cast``."""

    @abc.abstractmethod
    def calls(self, sender: Sender) -> Figures: ...

    @abc.abstractmethod
    def casts(self, sender: Sender) -> Figures: ...

    def _built(self, method: str, values: list[Any], skip: int) -> list[Any]:
        """The values as the method's annotations ask for them."""
        signature = Signature(getattr(self._cls, method), f"{self._cls.__name__}.{method}", skip)
        return signature.unpack(signature.pack(values, {}))[0]

    def _built_message(self, method: str, message: Any, skip: int) -> Any:
        if getattr(self._cls, method) is getattr(self.BASE, method):
            raise Unsuitable(f"{self._cls.__name__} has no {method}")
        try:
            return self._built(method, [message], skip)[0]
        except aion.InvalidValue as error:
            raise Unsuitable(str(error)) from None


class ServerHost(Host):
    KIND, BASE = "Server", aion.Server

    def open(self, handler: str, message: Any) -> None:
        self._message = self._built_message(handler, message, skip=2)
        self._args = self._built("init", self._args, skip=2)
        self._runtime = self._stack.enter_context(aion.Runtime())

    def calls(self, sender: Sender) -> Figures:
        async def send(ctx: aion.Process, server: aion.Pid) -> Figures:
            return await sender.calls(functools.partial(ctx.call, server, self._message, None))

        return self._in_a_process(send)

    def casts(self, sender: Sender) -> Figures:
        async def nothing(server: aion.Server) -> None:
            """Runs in the server after the casts before it, even if it has no `handle_call`."""

        async def send(ctx: aion.Process, server: aion.Pid) -> Figures:
            async def cast_batch(count: int) -> None:
                for _ in range(count):
                    ctx.cast(server, self._message)
                await ctx.call(server, Invoke(nothing), None)

            return await sender.casts(cast_batch)

        return self._in_a_process(send)

    def _in_a_process(self, send: Callable[..., Any]) -> Figures:
        server = self._runtime.spawn(self._cls, *self._args)
        try:
            figures: Figures = self._runtime.join(self._runtime.spawn(send, server))
        except aion.ProcessExited as error:
            if self._runtime.alive(server):
                raise
            self._runtime.join(server)  # Raises with the reason, unless that was "normal".
            raise aion.AionError("it has stopped itself") from error
        return figures


class EntityHost(Host):
    KIND, BASE = "Entity", aion.Entity

    def open(self, handler: str, message: Any) -> None:
        if len(self._args) > 1:
            raise aion.InvalidValue("an entity takes one --arg at most, which is its key")
        if getattr(self._cls, handler) is getattr(self.BASE, handler):
            raise Unsuitable(f"{self._cls.__name__} has no {handler}")
        definition, registry = definition_of(self._cls, entity=True), self._config.registry
        try:
            definition.update(handler).pack([message], {}, registry.limits)
        except aion.InvalidValue as error:
            raise Unsuitable(str(error)) from None
        for each in [self._cls, *workflows_in([sys.modules[self._cls.__module__]])]:
            registry.load(definition_of(each, entity=True))
        # Nothing else of the project's is to run, or to hear of this.
        settings = attrs.evolve(self._config.settings, tracing=False)
        config = attrs.evolve(self._config, settings=settings, trees={}, schedules=None)
        self._engine = self._stack.enter_context(open_engine(config))
        self._entity = self._engine.aio.entity(self._cls, *(self._args or ["bench"]))
        self._message = message

    def calls(self, sender: Sender) -> Figures:
        async def send() -> Figures:
            call = functools.partial(self._entity.call, self._message)
            try:
                return await sender.calls(call) | await sender.concurrent_calls(call)
            except aion.NotRunning:
                await self._is_idle()  # Raises with the reason.
                raise

        return asyncio.run(send())

    def casts(self, sender: Sender) -> Figures:
        async def cast_batch(count: int) -> None:
            await in_flight(self._entity.cast, [self._message] * count)
            while not await self._is_idle():
                await asyncio.sleep(_POLL_SECONDS)

        return asyncio.run(sender.casts(cast_batch))

    async def _is_idle(self) -> bool:
        """Whether it has handled every message. Raises if it never will."""
        run = await (await self._engine.aio.get(self._entity.id)).describe()
        if run.status is aion.Status.STALLED:
            raise aion.WorkflowStalled(f"it has stalled:\n{run.traceback}", run.reason or "")
        if run.status.ended:
            raise aion.AionError(f"it has ended: {run.reason or run.status.value}")
        return not run.pending_signals and any(each.kind == "message" for each in run.waiting_for)


class PykkaHost(Host):
    KIND, BASE = "pykka actor", pykka.Actor

    def open(self, handler: str, message: Any) -> None:
        self._message = self._built_message("on_receive", message, skip=1)
        self._args = self._built("__init__", self._args, skip=1)
        self._stack.callback(pykka.ActorRegistry.stop_all)

    def calls(self, sender: Sender) -> Figures:
        actor = self._cls.start(*self._args)

        async def call() -> Any:
            return actor.ask(self._message)

        return asyncio.run(sender.calls(call))

    def casts(self, sender: Sender) -> Figures:
        actor = self._cls.start(*self._args)

        async def cast_batch(count: int) -> None:
            for _ in range(count):
                actor.tell(self._message)
            actor.ask(ProxyGetAttr(attr_path=("actor_urn",)))

        return asyncio.run(sender.casts(cast_batch))


HOSTS: tuple[type[Host], ...] = (ServerHost, EntityHost, PykkaHost)
