"""Telling the code of a user's project from that of installed libraries."""

from __future__ import annotations

import sys
from collections.abc import Container, Iterable, Mapping
from typing import Any


def package_of(module_name: object) -> str:
    """The top-level package of a module."""
    return str(module_name).partition(".")[0]


def packages_of(code: Iterable[object]) -> frozenset[str]:
    """The packages that define a workflow. They are its project even if pip has installed them."""
    packages = {package_of(getattr(each, "__module__", None)) for each in code}
    return frozenset(packages - {"aion_actors"})


def globals_of(cls: type) -> Mapping[str, Any]:
    """The namespace of the module that defines a class."""
    return getattr(sys.modules.get(cls.__module__), "__dict__", {"__name__": cls.__module__})


def is_library(module: Mapping[str, Any], own_packages: Container[str]) -> bool:
    """Whether a module, given as its namespace, is an installed library's."""
    file = str(module.get("__file__"))
    is_installed = "site-packages" in file or "dist-packages" in file
    return is_installed and package_of(module.get("__name__")) not in own_packages
