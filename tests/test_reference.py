"""The reference is made from docstrings, help and the OpenAPI schema, so nothing may lack them."""

import contextlib
import inspect
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path

import attrs
import pytest

import aion_actors as aion
from aion_actors.cli.index import root
from aion_actors.testing import VirtualEngine
from aion_actors.web import create_app
from tests.integrations.conftest import PACKAGES
from tests.support import require

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs" / "reference" / "api.rst").read_text()
# The classes that a program makes itself. The others' constructors are not public.
CONSTRUCTED = {
    *("AionDurability", "AionRunner", "Child", "Client", "Contains", "Database", "Engine"),
    *("EventBus", "Exit", "HttpServer", "ManualClock", "Next", "Queue", "Range", "Retry"),
    *("RetryAfter", "Runtime", "Secret", "Stop", "Supervisor", "VirtualEngine", "Worker"),
}


def is_ours(value):
    return value.__module__.startswith("aion_actors")


def is_named(name, text):
    """In backticks, or at the head of an entry, as under ``Args:``, which may be for several."""
    return re.search(rf"`\**{name}`|^ +[\w *,]*\b{name}\b[\w *,]*:", text, re.MULTILINE)


def gaps_of_errors(name, function, text):
    """Those that it raises itself. The page says once that a bad argument raises InvalidValue."""
    raised = set(re.findall(r"raise ([A-Z]\w+)\(", inspect.getsource(function))) - {"InvalidValue"}
    yield from (f"{name} does not name {each}" for each in sorted(raised) if each not in text)


def gaps_of_function(name, function, text):
    if not text:
        yield f"{name} has no docstring"
    elif ":meta private:" in text:
        return
    # One that links to a method of its own name, such as its async twin, shares that one's text.
    elif not re.search(rf"`[\w.~]+\.{function.__name__}`", text):
        for each in inspect.signature(function).parameters:
            if each not in ("self", "cls") and each[0] != "_" and not is_named(each, text):
                yield f"{name} does not name {each}"
        # attrs and dataclasses write constructors that have no source.
        with contextlib.suppress(OSError):
            yield from gaps_of_errors(name, function, text)


def gaps_of_fields(name, cls, described):
    """A record's field is named in the class's docstring, or has a docstring of its own."""
    fields = [*getattr(cls, "_fields", ()), *getattr(cls, "__dataclass_fields__", ())]
    fields += attrs.fields_dict(cls) if attrs.has(cls) else ()
    own = {name for each in cls.__mro__ if is_ours(each) for name in inspect.get_annotations(each)}
    for each in sorted(own.intersection(fields)):
        is_described = each[0] == "_" or is_named(each, described)
        if not is_described and not re.search(rf' {each}: .*\n +"""', inspect.getsource(cls)):
            yield f"{name} does not describe {each}"


def gaps_of_class(name, cls):
    # `dataclass` and `NamedTuple` make one up.
    if not cls.__doc__ or cls.__doc__.startswith(f"{cls.__name__}("):
        yield f"{name} has no docstring"
    elif cls.__name__ in CONSTRUCTED:
        yield from gaps_of_function(name, cls.__init__, cls.__doc__)
    described = "\n".join(each.__doc__ or "" for each in cls.__mro__)
    if issubclass(cls, aion.events.Event):
        described += aion.events.__doc__
    elif cls.__name__ not in CONSTRUCTED:
        yield from gaps_of_fields(name, cls, described)
    for member, value in inspect.getmembers_static(cls):
        is_property = isinstance(value, property)
        function = value.fget if is_property else getattr(value, "__func__", value)
        # A framework's hook is described by that framework.
        is_hook = any(member in vars(each) for each in cls.__mro__ if not is_ours(each))
        if member[0] == "_" or is_hook or (is_property and is_named(member, described)):
            continue
        if inspect.isfunction(function) and is_ours(function):
            text = inspect.getdoc(getattr(cls, member))
            yield from gaps_of_function(f"{name}.{member}", function, text)


def gaps(path):
    value, name = pkgutil.resolve_name(path), path.removeprefix("aion_actors").lstrip(".:")
    if inspect.isclass(value):
        yield from gaps_of_class(name, value)
    elif inspect.isfunction(value):
        yield from gaps_of_function(name, value, value.__doc__)


@pytest.mark.parametrize(
    "module",
    [
        "aion_actors",
        *(f"aion_actors.{name}" for name in ("events", "sql", "testing", "web")),
        *(pytest.param(f"aion_actors.integrations.{x}", marks=pytest.mark.slow) for x in PACKAGES),
    ],
)
def test_every_public_name_and_method_has_a_docstring_that_names_its_arguments(module):
    if package := PACKAGES.get(module.rpartition(".")[2]):
        require("agents", find_spec(package) is None and f"{module} needs {package}")
    names = pkgutil.resolve_name(module).__all__
    assert [gap for name in names for gap in gaps(f"{module}:{name}")] == []


def test_the_classes_that_public_methods_return_have_such_docstrings_too():
    paths = re.findall(r"^\.\. autoclass:: ([\w.]+)\(\)\n(?! +:no-members:)", PAGE, re.MULTILINE)
    assert paths
    assert [gap for path in paths for gap in gaps(path)] == []


@aion.workflow
async def idle(ctx: aion.Context) -> None:
    pass


@pytest.mark.parametrize(
    "call",
    [
        *((verb, "name") for verb in ("signal", "update", "query")),
        *((verb,) for verb in ("cancel", "terminate", "pause", "resume", "retry")),
        ("discard", 1),
    ],
    ids=lambda call: call[0],
)
def test_a_verb_names_the_errors_that_it_raises_for_an_ended_or_deleted_run(call):
    with VirtualEngine([idle]) as engine:
        run = engine.start(idle)
        verb = getattr(run, call[0])
        for step in (run.result, run.delete):
            step()
            with pytest.raises(aion.AionError) as raised:
                verb(*call[1:])
            assert raised.type.__name__ in verb.__doc__ + aion.Run.__doc__


def test_the_reference_lists_every_public_name_once():
    listed = " ".join(re.findall(r"^\.\. public:: (.*(?:\n +\w.*)*)", PAGE, re.MULTILINE)).split()
    assert sorted([*listed, "events"]) == sorted(aion.__all__)


def test_the_reference_lists_every_public_module():
    """Those are the ones that say what they export. Each is listed with all of that."""
    package = ROOT / "aion_actors"
    files = [*package.glob("[a-z]*.py"), *package.glob("*/__init__.py")]
    files += package.glob("integrations/*.py")
    public = {
        ".".join(each.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for each in files
        if "\n__all__ = " in each.read_text()
    }
    assert "aion_actors.events" in public
    assert public <= set(re.findall(r"^\.\. automodule:: (\S+)\n(?! +:no-members:)", PAGE, re.M))


def test_every_event_is_public_and_so_documented():
    def below(cls):
        # attrs leaves behind the class that it was given, which no module holds.
        return {cls.__name__}.union(*map(below, cls.__subclasses__()))

    assert below(aion.events.Event) == set(aion.events.__all__) - {"Family"}


def test_every_command_and_option_has_help():
    def without_help(name, command):
        if not command.help:
            yield name
        for each in command.params:
            if not each.help and not each.hidden:
                yield f"{name} {each.name}"
        if hasattr(command, "list_commands"):
            for each in command.list_commands(None):
                yield from without_help(f"{name} {each}", command.get_command(None, each))

    assert list(without_help("aion", root())) == []


def test_every_route_has_a_description():
    paths = create_app(lambda: None).openapi()["paths"]
    routes = [route for methods in paths.values() for route in methods.values()]
    assert [each["operationId"] for each in routes if not each.get("description")] == []
