"""Whose code a callable is."""

import logging
import sys
import warnings
from collections.abc import Collection
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from gradmend import frameworks
from gradmend._usercode import is_user_file

_QUERIES = ("executing_eagerly", "get_default_dtype", "floatx", "epsilon", "image_data_format")
LOG_LEVELS = {"debug", "info", "warning", "error", "critical", "log"}
_KERAS = "keras"
_NEVER_FOLLOWED = ("gradmend", "numpy", "scipy", "builtins", "functools", "numba")
# They are plain NumPy under `differentiable`.
_AS_USERS = ("gradmend.layers", "gradmend.surrogates")
_COMPANIONS = {"jaxlib": "jax", "tf_keras": "tensorflow"}
# They act on a framework's own record or state, which the traced operations around them are no part of.
RECORD_CONTROLS = frozenset(
    {"GradientTape", "no_grad", "inference_mode", "set_grad_enabled", "Variable", "Parameter", "add_weight", "add_loss"}
)


def receiver_of(function: Any) -> Any:
    """The object that a method is bound to, else None."""
    receiver = getattr(function, "__self__", None)
    return None if isinstance(receiver, ModuleType) else receiver


def offers(value: Any, name: str) -> bool:
    """Whether it is one of the compiler's own objects, with that attribute. A user's `__getattr__` may do anything."""
    return type(value).__module__.startswith("gradmend.") and hasattr(value, name)


def is_no_grad(function: Any) -> bool:
    return name_of(function) in ("no_grad", "inference_mode") and package_of(function) == "torch"


def is_reporter(function: Any) -> bool:
    is_log = package_of(function) == logging.__name__ and name_of(function) in LOG_LEVELS
    return function is print or function is warnings.warn or is_log


def is_query(function: Any) -> bool:
    """Whether a framework's function of no arguments tells a mode or a setting, such as `torch.is_grad_enabled`."""
    name = name_of(function)
    return receiver_of(function) is None and (name.startswith("is_") or name in _QUERIES)


def module_of(function: Any) -> str:
    """Where the code is defined, which `functools.wraps` does not change."""
    if isinstance(function, MethodType):
        return module_of(function.__func__)
    if isinstance(function, FunctionType):
        return str(function.__globals__.get("__name__", ""))
    receiver = receiver_of(function)
    if receiver is not None and not (isinstance(function, BuiltinFunctionType) and function.__module__):
        function = receiver if isinstance(receiver, type) else type(receiver)
    function = getattr(function, "__objclass__", function)
    return str(getattr(function, "__module__", None) or type(function).__module__)


def package_of(function: Any) -> str:
    return module_of(function).partition(".")[0]


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", None)
    return name if isinstance(name, str) else type(function).__name__


def is_users(function: Any, packages: Collection[str] = ()) -> bool:
    """Whether `function` is Python code of the user's, or of the installed `packages` that are being followed."""
    function = function.__func__ if isinstance(function, MethodType) else function
    if not isinstance(function, FunctionType):
        return False
    filename = function.__code__.co_filename
    # Libraries generate wrappers from text too, and those belong to the module that they were made in.
    if filename.startswith("<"):
        filename = function.__globals__.get("__file__") or filename
    return is_user_file(filename) or package_of(function) in packages or module_of(function).startswith(_AS_USERS)


def is_numbas(function: Any) -> bool:
    """Whether it is what `numba.njit` makes of a function, which is its `py_func`."""
    return type(function).__name__ == "CPUDispatcher"


def numbas_elementwise(function: Any) -> Any:
    """The Python function of what `numba.vectorize` made. None for anything else."""
    return function._dispatcher.py_func if type(function).__name__ == "DUFunc" else None


def followed_with(function: Any) -> set[str]:
    """The installed package that counts as the user's own code because it decorates `function`."""
    package = package_of(function)
    return set() if package in _NEVER_FOLLOWED or framework_of(function) else {package}


def framework_of(function: Any) -> str | None:
    """The framework that a function, or any base of a class or object, belongs to."""
    classes = (function if isinstance(function, type) else type(function)).__mro__
    for package in (package_of(function), *(each.__module__.partition(".")[0] for each in classes)):
        if package == _KERAS:
            package = sys.modules[_KERAS].backend.backend()
        if _COMPANIONS.get(package, package) in frameworks.names():
            return _COMPANIONS.get(package, package)
    return None
