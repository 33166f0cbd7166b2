"""What the library gives in place of an object of SciPy's or pandas', such as a spline or a data frame."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from gradmend.compiler.errors import NeedsValue, Unsupported

# A package -> the module of the library that has `is_modelled`, `model_of` and `contents_of` for its objects.
_MODELLERS = {
    "pandas.": "pandas.adoption",
    "scipy.sparse.": "scipy.sparse",
    "builtins.SuperLU": "scipy.sparse",
    "scipy.interpolate.": "scipy.interpolation",
}


class MissingAttribute(Unsupported, AttributeError):
    """The real object may have it."""


class Rows(NamedTuple):
    """What a loop over a model meets. `item` also takes a traced position."""

    length: int
    item: Callable[[Any], Any]


class Model:
    """It lives within one call, so no guard watches it. Its methods are library functions."""

    # NumPy's and pandas' operators then leave the work to its reflected ones.
    __array_ufunc__ = None
    __pandas_priority__ = 6000

    @property
    def _is_traced(self) -> bool:
        return True

    def _real(self) -> Any:
        """The object that this stands for."""
        raise NeedsValue(f"a differentiated {type(self).__name__} is passed to code that cannot be followed")

    def _specimen(self) -> Any:
        """A real object of the same class, with the same labels."""
        return self._real()

    def _lifted(self) -> Any:
        """The model whose methods take traced values."""
        return self

    def _assign(self, name: str, value: Any) -> None:
        raise Unsupported(f"`.{name}` of an object of SciPy's or pandas' is assigned")

    def _iterated(self) -> Any:
        """`Rows`, an array or a tuple."""
        return tuple(self._real())

    def _under(self, function: Any, implementation: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """A call of a NumPy function on this object, where that differs from a call on its array."""
        return NotImplemented


class Result(Model):
    """The fields of a solver's result that have a meaning under differentiation."""

    def __init__(self, solver: str, /, **fields: Any) -> None:
        vars(self).update(fields, _solver=solver)

    def __getattr__(self, name: str) -> Any:
        raise MissingAttribute(f"`.{name}` of the result of `{vars(self).get('_solver')}` is not available")

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


@lru_cache(maxsize=512)
def _modeller(kind: type) -> ModuleType | None:
    name = f"{kind.__module__}.{kind.__name__}"
    found = (module for package, module in _MODELLERS.items() if name.startswith(package))
    return next((import_module(f"gradmend.compiler.frontend.library.{module}") for module in found), None)


def modeller_of(value: Any) -> ModuleType | None:
    """The module that knows this real object."""
    modeller = _modeller(type(value))  # type: ignore[arg-type]
    return modeller if modeller is not None and modeller.is_modelled(value) else None


def lifted(value: Any) -> Any:
    """`value` as a model whose methods take traced values, if it has one. Anything else is returned as it is."""
    if isinstance(value, Model):
        return value._lifted()
    return value if (modeller := modeller_of(value)) is None else modeller.model_of(value)


def dispatched(function: Any, implementation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The library's version of `function`, unless one of the arguments has its own."""
    for arg in args:
        has_own = isinstance(arg, Model) or modeller_of(arg) is not None
        if has_own and (result := _own_version(arg, function, implementation, args, kwargs)) is not NotImplemented:
            return result
    return implementation(*args, **kwargs)


def _own_version(arg: Any, function: Any, *others: Any) -> Any:
    is_numpys = getattr(function, "__module__", "numpy") == "numpy" or hasattr(function, "nin")
    model = lifted(arg) if is_numpys else None
    return model._under(function, *others) if isinstance(model, Model) else NotImplemented
