"""Decides what runs when the user's code calls something."""

import functools
import itertools
from collections import deque
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend.compiler import trees
from gradmend.compiler.backends.python import foreign, framework_calls, hooks, python, scalars, text, views
from gradmend.compiler.backends.python.array import Recorded
from gradmend.compiler.backends.python.recorder import Recorder, arrays_in
from gradmend.compiler.backends.python.rewrite import is_rewritten, rewritten
from gradmend.compiler.backends.python.surroundings import bindings, names_in, rebound
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend import library, origins
from gradmend.compiler.frontend.models import Model, dispatched, lifted, modeller_of
from gradmend.compiler.journal import generator_behind, journal

Function = Callable[..., Any]
# These treat a traced value as any other object, and can read its number only through `__float__`, which refuses.
_GENERIC = frozenset(
    {"abc", "bisect", "builtins", "collections", "contextlib", "copy", "dataclasses", "enum", "functools", "heapq"}
    | {"itertools", "operator", "random", "typing", "types"}
)
_CONTAINERS = (list, dict, set, tuple, str, deque)
_TAKING_TEXT = ("format", "format_map", "join", "replace")
_LAZY: tuple[type, ...] = (
    GeneratorType,
    map,
    zip,
    filter,
    deque,
    type({}.values()),
    itertools.chain,
    itertools.accumulate,
)
_MAKE_ARRAYS = frozenset(map(id, (np.array, np.asarray, np.zeros_like, np.ones_like, np.empty_like, np.full_like)))
_CACHED = type(functools.cache(len))


def resolve(recorder: Recorder, function: Any) -> Function:
    kind = type(function)
    if kind is FunctionType and is_rewritten(function.__code__, hooks):
        return function
    if kind is BuiltinFunctionType and type(function.__self__) in (str, bytes) and function.__name__ in _TAKING_TEXT:
        return hooks.making_text(function)
    if kind is BuiltinFunctionType and isinstance(function.__self__, _CONTAINERS) and function.__name__ != "sort":
        return function
    if (
        kind is BuiltinFunctionType
        and _holds_objects(function.__self__)
        and function.__name__ == "astype"
        and arrays_in(function.__self__.tolist())
    ):
        return lambda *args, **kwargs: library.asarray(function.__self__.tolist()).astype(*args, **kwargs)
    if kind is MethodType and type(function.__self__) is Recorded:
        return functools.partial(_array_method, recorder, function)
    if kind is MethodType and origins.is_users(function, recorder.surroundings.packages):
        return MethodType(recorder.resolve(function.__func__), function.__self__)
    if function is np.random.seed:
        journal().before_drawing(generator_behind(np.random.rand), True)
    elif (generator := generator_behind(function)) is not None:
        journal().before_drawing(generator, function.__name__ == "seed")
    resolved = _choose(recorder, function) if callable(function) or kind is property else function
    # A bound method is a new object each time that it is looked up.
    if origins.receiver_of(function) is None:
        recorder.callees[id(function)] = (function, resolved)
    return resolved


def _choose(recorder: Recorder, function: Any) -> Function:
    packages = recorder.surroundings.packages
    if origins.is_users(function, packages):
        return _followed(recorder, function)
    if inner := _unwrapped(recorder, function):
        return inner
    if replacement := python.replacement(function):
        return replacement
    if isinstance(function, type) and (made := _constructor(recorder, function)):
        return (
            made
            if issubclass(function, tuple)
            else lambda *args, **kwargs: recorder.surroundings.made(made(*args, **kwargs))
        )
    if origins.is_users(type(function).__call__, packages):
        return MethodType(recorder.resolve(type(function).__call__), function)
    if modeller_of(function) or modeller_of(origins.receiver_of(function)):
        return functools.partial(_modelled_call, recorder, function)
    module, framework = origins.module_of(function), origins.framework_of(function)
    implementation = library.lookup(function)
    if module.startswith("gradmend.compiler") and hasattr(function, "__wrapped__"):
        packages |= origins.followed_with(function.__wrapped__)
    if module.startswith("gradmend.checks"):
        # A hand-written gradient is attached by a framework, so one has to run the call.
        framework = frameworks.first_owner(tensor for tensor, _, _ in recorder.tensors.values())
    if framework:
        return functools.partial(_framework_call, recorder, function, implementation, framework)
    if implementation:
        general = functools.partial(_library_call, recorder, function, implementation)
        return views.with_aliasing(function, scalars.with_shortcut(function, general))
    if module.partition(".")[0].lstrip("_") in _GENERIC or module.startswith("gradmend."):
        return function
    return views.with_aliasing(function, lambda *args, **kwargs: foreign.call(recorder, function, args, kwargs))


def _unwrapped(recorder: Recorder, function: Any) -> Function | None:
    """Sees through the wrappers that do not change what a function of the user's computes."""
    if type(function) is functools.partial:
        return functools.partial(recorder.resolve(function.func), *function.args, **function.keywords)
    if type(function) is property:
        is_followed = origins.is_users(function.fget, recorder.surroundings.packages)
        return recorder.resolve(function.fget) if is_followed else function.__get__
    if type(function) is _StandIn:
        return recorder.resolve(function._real)
    if isinstance(function, MethodType) and type(function.__func__) is _CACHED:
        return MethodType(recorder.resolve(function.__func__), function.__self__)
    inner = getattr(function, _COMPILERS.get(type(function).__name__, "\0"), None)
    if inner is None or not origins.is_users(inner, recorder.surroundings.packages):
        return None
    return _cached(recorder, function) if type(function) is _CACHED else recorder.resolve(inner)


_COMPILERS = {
    "CPUDispatcher": "py_func",
    "Function": "python_function",
    "PjitFunction": "__wrapped__",
    _CACHED.__name__: "__wrapped__",
}


def _cached(recorder: Recorder, function: Any) -> Function:
    """A cache that lasts for this run, so that it never holds traced values or hides a variable from a later one."""
    inner = recorder.resolve(function.__wrapped__)
    remembered = functools.lru_cache(maxsize=None, typed=True)(inner)
    return lambda *args, **kwargs: (inner if arrays_in((args, kwargs)) else remembered)(*args, **kwargs)


def _constructor(recorder: Recorder, cls: Any) -> Function | None:
    if issubclass(cls, (tuple, BaseException, SimpleNamespace)):
        return cls
    made_by_user = origins.is_users(cls.__init__, recorder.surroundings.packages) or hasattr(cls, "__match_args__")
    if not made_by_user or origins.framework_of(cls):
        return None
    if type(cls).__call__ is not type.__call__:
        return cls
    if hasattr(cls, "__dataclass_fields__"):
        return _data_class(recorder, cls) if hasattr(cls, "__post_init__") else cls

    def construct(*args: Any, **kwargs: Any) -> Any:
        instance = recorder.surroundings.made(cls.__new__(cls, *args, **kwargs))
        if isinstance(instance, cls):
            recorder.call(instance.__init__, *args, **kwargs)
        return instance

    return construct


def _data_class(recorder: Recorder, cls: Any) -> Function:
    """Its generated `__init__` has no source text, so a passing subclass hands `__post_init__` to the recorder."""

    def post_init(instance: Any, *args: Any) -> None:
        object.__setattr__(instance, "__class__", cls)
        recorder.call(instance.__post_init__, *args)

    return type(cls.__name__, (cls,), {"__post_init__": post_init, "__slots__": ()})


def _followed(recorder: Recorder, function: FunctionType) -> Function:
    code, as_traced = function.__code__, recorder.surroundings.met_function(function)
    if hooked := rewritten(code, code.co_filename, hooks):
        return rebound(function, hooked, as_traced)
    # With no source text, what the function finds in its scope can still be swapped.
    scope = python.BUILTINS | bindings(function) | as_traced
    stored = names_in(code).stored
    swapped = {name: _stand_in(recorder, value) for name, value in scope.items() if name not in stored}
    return rebound(function, code, swapped)


class _StandIn:
    """A module or a function as code without source text sees it."""

    def __init__(self, recorder: Recorder, real: Any) -> None:
        self._recorder = recorder
        self._real = real

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = trees.mapped(_real, (args, kwargs)) if _has_stand_in(args, kwargs) else (args, kwargs)
        return hooks.see(self._recorder.call(self._real, *args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        if name == "dtype" and isinstance(self._real, type):
            return np.dtype(self._real)
        return _stand_in(self._recorder, getattr(self._real, name))

    def __eq__(self, other: object) -> bool:
        return bool(self._real == _real(other))

    def __hash__(self) -> int:
        return hash(self._real)

    def __or__(self, other: Any) -> Any:
        return self._real | _real(other)

    def __ror__(self, other: Any) -> Any:
        return _real(other) | self._real


def _has_stand_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(type(leaf) is _StandIn for leaf in trees.leaves((args, kwargs)))


def _real(value: Any) -> Any:
    return value._real if type(value) is _StandIn else value


def _stand_in(recorder: Recorder, value: Any) -> Any:
    is_cast = isinstance(value, type) and (issubclass(value, (float, complex, np.number)) or value is map)
    is_function = callable(value) and not isinstance(value, type) and not frameworks.owner(value)
    return _StandIn(recorder, value) if isinstance(value, ModuleType) or is_cast or is_function else hooks.see(value)


def _array_method(recorder: Recorder, method: MethodType, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    except Unsupported as gap:
        general = getattr(np.ndarray, method.__name__, None)
        if general is None:
            raise
        return foreign.call(recorder, general, (method.__self__, *args), kwargs, gap.reason)


def _library_call(recorder: Recorder, function: Any, implementation: Function, /, *args: Any, **kwargs: Any) -> Any:
    """NumPy itself runs a call that nothing differentiated enters."""
    args = tuple([list(arg) if type(arg) in _LAZY else _in_numpy(recorder, arg) for arg in args])
    kwargs = {name: _in_numpy(recorder, value) for name, value in kwargs.items()}
    leaves = trees.leaves((args, kwargs))
    if getattr(implementation, "always_traced", False) and not recorder.float_inputs():
        return foreign.call(recorder, function, args, kwargs)
    if not getattr(implementation, "always_traced", False) and not any(
        _needs_tracing(hooks.see(leaf)) for leaf in leaves
    ):
        parses = recorder.tape.spelt and text.sources(recorder.tape, leaves)
        return (foreign.call if parses else foreign.call_pure)(recorder, function, args, kwargs)
    try:
        result = dispatched(function, implementation, *args, **kwargs)
    except Unsupported as gap:
        return foreign.call(recorder, function, args, kwargs, gap.reason)
    return result._as_ndarray() if type(result) is Recorded and id(function) in _MAKE_ARRAYS else result


def _in_numpy(recorder: Recorder, value: Any) -> Any:
    """A tensor's dtype is its framework's own, which NumPy cannot read."""
    return next((ours for ours, theirs in recorder.reading.dtypes.items() if value is theirs), value)


def _modelled_call(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call of an object of SciPy's or pandas', or of one of its methods."""
    reason = ""
    if any(hooks.is_differentiated(hooks.see(leaf)) for leaf in trees.leaves((args, kwargs))):
        receiver = origins.receiver_of(function)
        try:
            if kwargs.get("inplace") or origins.name_of(function) in ("setdiag", "insert", "update"):
                raise Unsupported("it changes an object that was made from constants")
            return (lifted(function) if receiver is None else getattr(lifted(receiver), function.__name__))(
                *args, **kwargs
            )
        except Unsupported as gap:
            reason = gap.reason
    return foreign.call(recorder, function, args, kwargs, reason)


def _needs_tracing(value: Any) -> bool:
    if type(value) is Recorded:
        return value._differentiated
    if isinstance(value, Model):
        return True
    return _holds_objects(value) or type(value) in (library.Complex, FunctionType, MethodType)


def _holds_objects(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.hasobject


def _framework_call(
    recorder: Recorder, function: Any, implementation: Function | None, framework: str, /, *args: Any, **kwargs: Any
) -> Any:
    if implementation:
        try:
            return implementation(*args, **kwargs)
        except Unsupported:
            pass
    return framework_calls.call(recorder, function, framework, args, kwargs)
