"""Whether a foreign object has kept an array's memory, or only a copy of it."""

import gc
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_MOST_OBJECTS = 500
_HOLD_NOTHING = (int, float, complex, str, type(None), type, np.generic, np.dtype, np.ufunc, np.random.RandomState)


def may_hold(holder: Any, memory: np.ndarray) -> bool:
    """False only if all of `holder` can be seen, which an object written in C cannot."""
    seen, waiting = {id(holder): holder}, [holder]
    while waiting and len(seen) < _MOST_OBJECTS:
        value = waiting.pop()
        if type(value) is np.ndarray and not value.dtype.hasobject:
            if np.may_share_memory(value, memory):
                return True
        elif (parts := _parts(value)) is None:
            return True
        else:
            waiting += [seen.setdefault(id(part), part) for part in parts if id(part) not in seen]
    return bool(waiting)


def _parts(value: Any) -> Iterator[Any] | None:
    if isinstance(value, (*_HOLD_NOTHING, ModuleType)):
        return iter(())
    if type(value) in (tuple, list, set, dict):
        return iter(value.values() if isinstance(value, dict) else value)
    if isinstance(value, (MethodType, BuiltinFunctionType)):
        return iter([value.__self__])
    if isinstance(value, FunctionType):
        return None if value.__closure__ else iter(value.__defaults__ or ())
    # An instance of a class that is all Python has room for nothing but its dictionary and its slots.
    slots = sum(len(vars(kind).get("__slots__", ())) for kind in type(value).__mro__)
    is_python = type(value).__basicsize__ <= _Plain.__basicsize__ + slots * tuple.__itemsize__
    return iter(gc.get_referents(value)) if is_python and hasattr(value, "__dict__") else None


class _Plain:
    pass
