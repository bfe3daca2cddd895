"""Making a function a command that takes the shared options."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple, TypeVar, get_type_hints

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from aion_actors.cli.options import ConfigOption, JsonOption, Options, StoreOption

F = TypeVar("F", bound=Callable[..., None])

_NEGATIVE = re.compile(r"-\.?\d")
# typer has no such options of its own.
_VALUE_MAY_BE_LEFT_OUT = {"--http"}


class MadeBy(NamedTuple):
    """Marks a parameter that stands for several options: those that `make` takes."""

    make: Callable[..., object]


def command(app: typer.Typer, name: str | None = None, *, panel: str = "") -> Callable[[F], F]:
    """Register a function whose first parameter is the `Options`. The help lists it in `panel`."""

    def register(function: F) -> F:
        def invoke(
            context: typer.Context,
            config: ConfigOption = None,
            store: StoreOption = None,
            json: JsonOption = False,
            **own: Any,
        ) -> None:
            function(context.obj.then(config, store, json), **_arguments(function, own))

        shared = list(inspect.signature(invoke, eval_str=True).parameters.values())[:-1]
        own = list(_flattened(function))[1:]
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared)]
        invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke.__annotations__ = {each.name: each.annotation for each in parameters}
        invoke.__name__ = function.__name__
        # typer would keep a docstring's line breaks, whatever the terminal's width.
        invoke.__doc__ = re.sub(r"(?<!\n)\n(?!\n)", " ", inspect.getdoc(function) or "")
        app.command(name, cls=_Command, rich_help_panel=panel or None)(invoke)
        return function

    return register


def _parameters(function: Callable[..., object]) -> Iterator[tuple[inspect.Parameter, Any]]:
    """Each, with the function that makes it if it is `MadeBy` one."""
    hints = get_type_hints(function, include_extras=True)
    for name, each in inspect.signature(function).parameters.items():
        mark = getattr(hints[name], "__metadata__", [None])[0]
        yield each.replace(annotation=hints[name]), mark.make if type(mark) is MadeBy else None


def _flattened(function: Callable[..., object]) -> Iterator[inspect.Parameter]:
    for each, make in _parameters(function):
        yield from _flattened(make) if make else [each]


def _arguments(function: Callable[..., object], given: dict[str, Any]) -> dict[str, Any]:
    return {
        each.name: make(**_arguments(make, given)) if make else given[each.name]
        for each, make in _parameters(function)
        if make or each.name in given
    }


def group(help: str, cls: type[Group] | None = None) -> typer.Typer:
    """A set of commands. The shared options may come before the command's name."""
    app = typer.Typer(
        cls=cls or Group,
        help=help,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    app.callback()(_remember)
    return app


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"aion-actors {version('aion-actors')}")
        raise typer.Exit


def _remember(
    context: typer.Context,
    config: ConfigOption = None,
    store: StoreOption = None,
    json: JsonOption = False,
    version: Annotated[
        bool | None,
        typer.Option("--version", callback=_print_version, help="Print the version, and exit."),
    ] = None,
) -> None:
    context.obj = (context.obj or Options()).then(config, store, json)


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _adapted(self, super().get_params(ctx))


class _Command(TyperCommand):
    """Takes ``-5`` for an argument, and still refuses a mistyped option."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _adapted(self, super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, TyperOption)]
        take_values = {name for each in options if not each.is_flag for name in each.opts}
        named: list[str] = []
        positional: list[str] = []
        words = iter(_with_empty_values(args, take_values & _VALUE_MAY_BE_LEFT_OUT))
        for word in words:
            if word == "--":
                positional += words
            elif word == "-" or not word.startswith("-") or _NEGATIVE.match(word):
                positional.append(word)
            elif word not in take_values:
                named.append(word)
            elif (value := next(words, None)) is None:
                return super().parse_args(ctx, [word])  # Which reports the missing value.
            else:
                named += [word, value]
        return super().parse_args(ctx, [*named, "--", *positional])


def _with_empty_values(args: list[str], options: set[str]) -> list[str]:
    """Give an empty value to each of `options` that has none."""
    return [
        f"{word}=" if word in options and following.startswith("-") else word
        for word, following in zip(args, [*args[1:], "-"], strict=False)
    ]


def _adapted(command: Any, params: list[Any]) -> list[Any]:
    # From Python 3.14 on, typer's wrapper lacks annotations that were set by hand.
    hints = get_type_hints(inspect.unwrap(command.callback))
    for each in params:
        if isinstance(each, TyperOption) and each.is_flag:
            each.metavar = ""  # The help would show it as taking a `<bool>`.
        is_text = hints.get(each.name) in (str, str | None)
        each.process_value = functools.partial(_process_value, each, is_text)
    return params


def _process_value(param: Any, is_text: bool, ctx: Any, value: object) -> object:
    """Pass on text as text, and an option that was left out as None.

    typer converts even those with pydantic, whose import takes longer than most commands do.
    """
    if (value is None and not param.required) or (is_text and type(value) is str):
        return value
    return type(param).process_value(param, ctx, value)
