"""Finds the folder that serves a framework.

Each folder's `__init__` says which values are its tensors, without importing the framework. Its
modules implement the interfaces that `compiler`, `diagnose`, `checks` and `fix` define.
"""

import pkgutil
import sys
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

# The types that have been seen to be tensors. Every call of an op asks many times.
_owners: dict[type, str] = {}


@cache
def names() -> tuple[str, ...]:
    """The supported frameworks, each by the name that it is imported under."""
    return tuple(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


@cache
def load(framework: str, part: str) -> ModuleType:
    """One part of a framework's folder. This imports the framework."""
    return import_module(f"{__name__}.{framework}.{part}")


@cache
def _folder(framework: str) -> ModuleType:
    return import_module(f"{__name__}.{framework}")


def is_keras_variable(value: Any) -> bool:
    keras = sys.modules.get("keras")
    return isinstance(value, getattr(keras, "Variable", ()))


def is_keras_layer(value: Any, or_legacy: bool = False) -> bool:
    """`or_legacy` admits the layers of tf-keras, which have no stateless calls."""
    packages = ("keras", "tf_keras") if or_legacy else ("keras",)
    modules = (getattr(sys.modules.get(package), "layers", None) for package in packages)
    return any(isinstance(value, getattr(layers, "Layer", ())) for layers in modules)


def owner(value: Any) -> str | None:
    """The framework whose tensor or variable `value` is, if any."""
    if (known := _owners.get(type(value))) is not None:
        return known
    if is_keras_variable(value):
        backend: str = sys.modules["keras"].backend.backend()
        return backend if backend in names() else None
    for name in names():
        if name in sys.modules and _folder(name).owns(sys.modules[name], value):
            _owners[type(value)] = name
            return name
    return None


def first_owner(values: Iterable[Any]) -> str | None:
    """The framework of the first tensor among `values`."""
    return next(filter(None, map(owner, values)), None)
