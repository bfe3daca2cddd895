"""Collects these tests in environments that have no agent framework, as that of `make test`.

A file's name says which framework it needs: ``test_langgraph.py``, ``test_langgraph_kills.py``.
"""

from importlib.util import find_spec

import pytest

from tests.support import require

PACKAGES = {"pydantic_ai": "pydantic_ai", "openai_agents": "agents", "langgraph": "langgraph"}


def pytest_ignore_collect(config):
    # All these tests are slow, and each worker would spend seconds on importing them.
    return config.option.markexpr == "not slow" or None


def pytest_pycollect_makemodule(module_path, parent):
    for name, package in PACKAGES.items():
        if module_path.name.startswith(f"test_{name}") and find_spec(package) is None:
            return WithoutItsFramework.from_parent(parent, path=module_path)
    return None


class WithoutItsFramework(pytest.Module):
    """Stands for a file that cannot be imported. Its one test is skipped, or fails in CI."""

    obj = None

    def collect(self):
        def test():
            require("agents", f"{self.path.name} needs `pip install -e '.[agents]'`")

        yield pytest.Function.from_parent(self, name="test_its_framework_is_there", callobj=test)
