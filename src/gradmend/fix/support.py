"""Finds each framework's `mending` folder.

Its `rules` module gives `DIALECT` and `REPAIRS` without importing the framework, and may give
`LAST_RESORTS`, which come after the common repairs, and `tidy(site, edit)` to finish any patch.
 Its `meter` imports the framework.
"""

from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

from gradmend import frameworks
from gradmend.fix.dialect import KERAS, Dialect

if TYPE_CHECKING:
    from gradmend.fix.trials.meter import Meter


@cache
def names() -> tuple[str, ...]:
    return tuple(name for name in frameworks.names() if find_spec(f"{frameworks.__name__}.{name}.mending"))


def spelling(framework: str) -> ModuleType:
    return frameworks.load(framework, "mending.rules")


@cache
def dialects() -> dict[str, Dialect]:
    return {dialect.package: dialect for dialect in (*(spelling(name).DIALECT for name in names()), KERAS)}


@cache
def modules() -> dict[str, tuple[str, ...]]:
    """Every module that a template may name."""
    own = {"gradmend": ("gradmend",), "np": ("numpy",)}
    return own | {short: ways for dialect in dialects().values() for short, ways in dialect.modules.items()}


def meter(framework: str) -> "type[Meter]":
    found: type[Meter] = frameworks.load(framework, "mending.meter").Meter
    return found
