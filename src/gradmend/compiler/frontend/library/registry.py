"""Which implementation stands for which function.

Entries are made by name and matched to the real objects once their module has been imported by the
user, so that nothing here imports SciPy or a framework.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial, wraps
from importlib import import_module
from importlib.util import find_spec
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any, Self, TypeVar

from gradmend import frameworks
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.surface import in_dialect

Implementation = Callable[..., Any]
Policy = Callable[[Implementation], Implementation]
F = TypeVar("F", bound=Implementation)

# Module name -> dotted name within it -> implementation, under no policy.
ENTRIES: dict[str, dict[str, Implementation]] = {}
METHODS: dict[str, Implementation] = {}
PROPERTIES: dict[str, Implementation] = {}

_unmatched: dict[str, dict[str, Implementation]] = {}
# The original is kept so that its id stays its own.
_matched: dict[Any, tuple[Any, Implementation]] = {}
# A package of the user's -> the module whose entries stand for it, imported only once that package is.
_untranslated = {name: f"{frameworks.__name__}.{name}.translations" for name in frameworks.names()} | {
    name: f"{__package__}.{name.removeprefix('tf_')}" for name in ("scipy", "pandas", "keras", "tf_keras")
}
_lock = threading.RLock()


def guarded(function: Implementation, name: str) -> Implementation:
    """Adds `out=`, and makes an option that `function` lacks a reason rather than a TypeError."""
    count, trailing = getattr(function, "trailing", (0, ()))

    @wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if trailing and 0 < len(args) - count <= len(trailing):
            args, kwargs = args[:count], dict(zip(trailing, args[count:], strict=False), **kwargs)
        out = kwargs.pop("out", None)
        # The library itself calls methods, and means NumPy's.
        args, kwargs = in_dialect(None, args), kwargs and in_dialect(None, kwargs)
        try:
            result = function(*args, **kwargs)
        except TypeError:
            try:
                inspect.signature(function).bind(*args, **kwargs)
            except TypeError as mismatch:
                raise Unsupported(f"this form of {name} is not supported ({mismatch})") from None
            raise
        if out is None:
            return result
        (out,) = out if isinstance(out, tuple) else (out,)
        ENTRIES["numpy"]["copyto"](out, result)
        return out

    call.always_traced = getattr(function, "always_traced", False)  # type: ignore[attr-defined]
    return function if getattr(function, "checks_options", False) else call


def always_traced(function: F) -> F:
    """It may meet traced values though no argument shows any: through a callback, or in what it makes."""
    function.always_traced = True  # type: ignore[attr-defined]
    return function


def followed_by(names: str) -> Callable[[F], F]:
    """NumPy takes these by position too, after the function's own positional arguments."""

    def mark(function: F) -> F:
        function.trailing = (function.__code__.co_argcount, names.split())  # type: ignore[attr-defined]
        return function

    return mark


class Namespace:
    """Registers implementations of the functions of one or more modules."""

    def __init__(self, *modules: str) -> None:
        self.modules = modules
        self.policy: Policy | None = None

    def under(self, policy: Policy | None) -> Self:
        """The same modules, for functions whose precision follows one of the policies in `precision`."""
        other = copy(self)
        other.policy = policy
        return other

    def __call__(self, names: str = "") -> Callable[[F], F]:
        """A decorator. The names are separated by spaces; the default is the function's own."""

        def register(function: F) -> F:
            self.update({names or function.__name__.rstrip("_"): function})
            return function

        return register

    def update(self, table: Mapping[str, Any]) -> None:
        for names, function in table.items():
            for name in names.split():
                self._add(name, function)

    def _add(self, name: str, function: Implementation) -> None:
        for module in self.modules:
            entry = ENTRIES.setdefault(module, {})[name] = guarded(function, f"{module}.{name}")
            if self.policy is not None:
                entry = guarded(self.policy(function), f"{module}.{name}")
            _unmatched.setdefault(module, {})[name] = entry


class _Methods(Namespace):
    def _add(self, name: str, function: Implementation) -> None:
        METHODS[name] = guarded(function, f".{name}()")
        METHODS[name].__name__ = name


numpy = Namespace("numpy")
method = _Methods()


def _key(function: Any) -> Any:
    """A bound method is a new object each time it is read."""
    if isinstance(function, (MethodType, BuiltinMethodType)):
        owner = function.__self__
        if owner is not None and not isinstance(owner, ModuleType):
            return id(owner), getattr(function, "__name__", None)
    return id(function)


def _imported(name: str) -> ModuleType | None:
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def _load_translations() -> None:
    for name in [name for name in _untranslated if _imported(name)]:
        if find_spec(translations := _untranslated.pop(name)):
            import_module(translations)


def _match_imported() -> None:
    with _lock:
        _load_translations()
        for name in [name for name in _unmatched if _imported(name)]:
            for path, implementation in _unmatched.pop(name).items():
                original: Any = sys.modules[name]
                for attribute in path.split("."):
                    original = getattr(original, attribute, None)
                if original is not None:
                    _matched.setdefault(_key(original), (original, implementation))


_modules_seen = -1


def lookup(function: Any) -> Implementation | None:
    """The library's version of `function`, if it has one."""
    global _modules_seen
    key = _key(function)
    if key not in _matched and (count := len(sys.modules)) != _modules_seen:
        _match_imported()
        # A module that is half imported must be looked at again, though it adds no other.
        if not any(name in sys.modules for name in (*_unmatched, *_untranslated)):
            _modules_seen = count
    return _matched[key][1] if key in _matched else _of_instance(function)


def _of_instance(function: Any) -> Implementation | None:
    """A method that is registered on its class takes the object first. So does a callable object."""
    if isinstance(function, MethodType):
        unbound, receiver = function.__func__, function.__self__
    else:
        unbound, receiver = type(function).__call__, function
    return partial(_matched[id(unbound)][1], receiver) if id(unbound) in _matched else None


def property_named(name: str) -> Implementation | None:
    """A framework's translations add properties and methods, and widen some of NumPy's."""
    if any(package in sys.modules for package in _untranslated):
        _match_imported()
    return PROPERTIES.get(name)


def only(what: str, value: Any, *supported: Any) -> None:
    """Refuse an option unless it has one of the `supported` values."""
    if not any(value is each or (isinstance(value, (str, int, float)) and value == each) for each in supported):
        shown = f"={value!r}" if isinstance(value, (str, int, float, type(None))) else ""
        raise Unsupported(f"{what}{shown} is not supported")
