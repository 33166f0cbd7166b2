"""Calls of code that cannot be seen into.

With nothing differentiated in its arguments, such a call just runs. Otherwise it runs on copies: the integers and
booleans that come back are kept, floats are *cut* (an error if a gradient reaches them), and any other object
is *sealed*, so that the same holds for whatever is read from it later.
"""

from __future__ import annotations

import functools
import logging
import os
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from gradmend import frameworks
from gradmend._usercode import user_line
from gradmend.compiler import trees
from gradmend.compiler.backend import backend_for
from gradmend.compiler.backends.python import files, hooks, text
from gradmend.compiler.backends.python.array import WAY_OUT, Recorded
from gradmend.compiler.backends.python.blame import Blind
from gradmend.compiler.backends.python.recorder import Recorder, arrays_in, is_numeric, plain
from gradmend.compiler.backends.python.tape import Home
from gradmend.compiler.errors import NotDifferentiableError
from gradmend.compiler.frontend import library, origins
from gradmend.compiler.frontend.holding import may_hold
from gradmend.compiler.frontend.surface import Surface

# They show or save values, and hand none back.
_SINKS = ("logging", "warnings", "pprint", "matplotlib", "tqdm", "rich", "absl", "IPython", "numpy.testing", "_io")
_SAVERS = ("save", "savez", "savez_compressed", "savetxt")
# Of a float input, these read only which elements are zero.
_OF_A_MASK = ("distance_transform_edt", "distance_transform_cdt", "distance_transform_bf")
# Their objects can be made from text, and give numbers in ways that are no calls.
_PARSERS = ("numpy", "pandas", "decimal", "fractions", "re")
_MOVE_FILES, _MOVES = (
    ("os", "posix", "nt", "shutil", "pathlib"),
    ("copy", "move", "rename", "replace", "link", "symlink"),
)
_DISCRETE = (int, np.integer, np.bool_, str, slice, range, set, np.dtype, type, type(None))
_KEEP_NOTHING = (type, np.ufunc, np.generic, np.random.Generator, np.random.RandomState, random.Random)


def call_pure(recorder: Recorder, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A function of the library, on arguments that are not differentiated. Its results may be views of them."""
    traced: list[Recorded] = []

    def hand(leaf: Any) -> Any:
        value = hooks.see(leaf)
        real = recorder.expose(value, kept=False) if type(value) is Recorded else value
        if type(real) is np.ndarray:
            traced.extend(arrays_in(value))
        return real

    def take(result: Any) -> Any:
        if not is_numeric(result):
            watch(recorder, function, result, traced)
            return result
        return recorder.adopt(result, outside=False)

    args, kwargs = trees.mapped(hand, (args, kwargs))
    return trees.mapped(take, function(*args, **kwargs))


def call(
    recorder: Recorder,
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    reason: str = "",
    error: Exception | None = None,
) -> Any:
    """`reason` says why a known function was not differentiated. `error` is that of a sealed receiver."""
    seen = [hooks.see(leaf) for leaf in trees.leaves((args, kwargs))]
    error = error or next((leaf._error for leaf in seen if type(leaf) is Sealed), None)
    operands = [array._home() for array in arrays_in(seen) if array._differentiated]
    if _runs_a_program(function):
        operands += [*recorder.files.given_away(), *recorder.tape.spelt]
    elif origins.package_of(function) in _MOVE_FILES and origins.name_of(function).startswith(_MOVES):
        recorder.files.given_away()
    blind = bool(error or operands)
    handover = _Handover(recorder, blind)
    result = function(*map(handover.given, args), **{name: handover.given(value) for name, value in kwargs.items()})
    recorder.tape.epoch += 1
    # A temporary file wraps the methods of its stream.
    touched = [*map(origins.receiver_of, (function, getattr(function, "__wrapped__", None))), *map(_unsealed, seen)]
    recorder.files.made(name := origins.name_of(function), result, touched)
    # Text that names a file only chooses among constants.
    spelling = [leaf for leaf in seen if isinstance(leaf, text.Spelt) and not files.is_file_name(leaf)]
    operands += text.sources(recorder.tape, spelling)
    if (target := recorder.files.target(name, touched)) is not None:
        recorder.files.wrote(target, text.joined(recorder.tape, [*operands, _unknown(recorder, error)]))
    else:
        operands += recorder.files.held_in(touched)
        if spelling or (blind and _hands_nothing_back(function)):
            _note_keepers(recorder, function, operands)
    if not blind or _hands_nothing_back(function):
        handover.take_back(lambda values: values)
        for holder in (origins.receiver_of(function), result):
            watch(recorder, function, holder, handover.exposed)
        if not (operands or error) or name in _OF_A_MASK:
            return result
        return _read_back(recorder, function, [*operands, _unknown(recorder, error)], result)
    this = recorder.blame.call(_no_derivative(function, reason), operands)
    calls = recorder.blame.calls if error else [this]
    changed = handover.take_back(lambda values: _sealed(recorder, this.error, values, calls))
    if not _seal_receiver(recorder, function, this.error) and result is None and not changed and target is None:
        # All that such a call can do is to put the value somewhere out of sight.
        raise recorder.tape.refuse(this.error)
    return _sealed(recorder, this.error, result, calls)


def _note_keepers(recorder: Recorder, function: Any, operands: list[Home]) -> None:
    """What is logged ends up in the handlers' files, and an object may keep the text that its method was given."""
    receiver = origins.receiver_of(function)
    if origins.package_of(function) == logging.__name__:
        recorder.files.logged(receiver, text.joined(recorder.tape, operands))
    elif hasattr(receiver, "__dict__") and not isinstance(receiver, (type, text.Spelt, os.PathLike)):
        recorder.files.kept_by(receiver, text.joined(recorder.tape, operands))


def _runs_a_program(function: Any) -> bool:
    package, name = origins.package_of(function), origins.name_of(function)
    return package == "subprocess" or (package in _MOVE_FILES and name.startswith(("system", "popen", "spawn")))


def _unsealed(value: Any) -> Any:
    return value._sealed if type(value) is Sealed else value


def _unknown(recorder: Recorder, error: Exception | None) -> Home:
    """What stands for the contents of a sealed object, if there is one."""
    home: Home = recorder.blame.cut(0.0, recorder.blame.calls)._home() if error else 0
    return home


def _read_back(recorder: Recorder, function: Any, sources: list[Home], result: Any) -> Any:
    """The result of a call that was given differentiated values only as text, in a file, or to show them.

    Most such calls just log, so nothing is blamed or sealed unless it can hold a number that was parsed.
    """

    @functools.cache
    def parsing() -> Blind:
        return recorder.blame.call(NotDifferentiableError(f"{user_line()}: {text.PARSED}. {WAY_OUT}"), sources)

    def taken(value: Any) -> Any:
        if isinstance(value, (str, bytes)):
            return text.spelt(recorder.tape, sources, value)
        if files.is_stream(value):
            holds_numbers = not value.closed and value.readable()
        else:
            is_data = origins.package_of(type(value)) in _PARSERS or isinstance(value, (float, complex, Iterator))
            holds_numbers = is_data and not isinstance(value, _DISCRETE) and not _hands_nothing_back(function)
        return _sealed(recorder, parsing().error, value, [parsing()]) if holds_numbers else value

    if origins.name_of(function) == "seek":
        # Its lines may be iterated over next, which no hook sees.
        _seal_receiver(recorder, function, parsing().error)
    return trees.sparing(taken, result)


def watch(recorder: Recorder, function: Any, holder: Any, arrays: list[Recorded]) -> None:
    """An object may have kept the memory of `arrays`. It is sealed once differentiated values are written there."""
    if isinstance(holder, (*_DISCRETE, *_KEEP_NOTHING, float, tuple, list, dict, np.ndarray, Surface)):
        return
    if not (arrays := [array for array in arrays if array.shape and array.kind == "float"]):
        return

    def seen() -> Any:
        if operands := [array._home() for array in arrays if array._differentiated and may_hold(holder, array._view)]:
            return Sealed(recorder, holder, recorder.blame.call(_no_derivative(function, ""), operands).error)
        return holder

    recorder.holders[id(holder)] = seen
    recorder.stand_ins.setdefault(id(holder), (holder, holder))
    recorder.plain_types.discard(type(holder))


def given_text(recorder: Recorder, holder: Any) -> None:
    """A library's mapping may parse what is assigned into it, and so may the object that it is a view of."""
    package = origins.package_of(type(holder))
    is_generic = isinstance(holder, (list, dict, Surface, Sealed)) or package in ("collections", "weakref", "os")
    if is_generic or origins.is_users(getattr(type(holder), "__setitem__", None), recorder.surroundings.packages):
        return
    if isinstance(holder, np.ndarray) and holder.dtype.hasobject:
        return
    error = NotDifferentiableError(f"{user_line()}: {text.PARSED}. {WAY_OUT}")
    recorder.blame.call(error, recorder.tape.spelt)
    kin = [each for each in getattr(holder, "__dict__", {}).values() if origins.package_of(type(each)) == package]
    for each in (holder, *kin):
        recorder.stand_ins[id(each)] = (each, Sealed(recorder, each, error))
        recorder.plain_types.discard(type(each))


def _hands_nothing_back(function: Any) -> bool:
    module, name = origins.module_of(function), origins.name_of(function)
    if module.startswith(("numpy", "scipy")) and name in _SAVERS + _OF_A_MASK:
        return True
    return any(module == sink or module.startswith(f"{sink}.") for sink in _SINKS)


def _no_derivative(function: Any, reason: str) -> Exception:
    why = f"cannot be differentiated as it is called here ({reason})" if reason else "has no derivative in gradmend"
    return NotDifferentiableError(
        f"{user_line()}: `{origins.name_of(function)}` is given a differentiated value, and {why}. {WAY_OUT}"
    )


class _Handover:
    """The real arguments of one call, and what the call changed in those that are copies."""

    def __init__(self, recorder: Recorder, blind: bool) -> None:
        self._recorder = recorder
        self._blind = blind
        self._copies: list[tuple[Any, np.ndarray, np.ndarray]] = []
        self.exposed: list[Recorded] = []
        self._lists: list[tuple[list[Any], list[Any], list[Any]]] = []

    def given(self, argument: Any) -> Any:
        real = trees.sparing(self._real, argument)
        if type(argument) is list and real is not argument:
            self._lists.append((argument, real, list(real)))
        return real

    def _real(self, leaf: Any) -> Any:
        value = hooks.see(leaf)
        if type(value) is Sealed:
            return value._sealed
        if origins.is_users(value, self._recorder.surroundings.packages):
            return self._callback(value)
        if type(value) not in (Recorded, library.Complex):
            return plain(value)
        if type(value) is Recorded and not self._blind and not _is_widened(value):
            self.exposed.append(value)
            return self._recorder.expose(value, kept=True)
        copy = plain(value)
        if isinstance(copy, np.ndarray):
            self._copies.append((value, copy, copy.copy()))
        return copy

    def _callback(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """It is followed, so that it cannot read a variable unseen, and it may hand back nothing differentiated."""

        def leaving(value: Any) -> Any:
            for part in arrays_in(value):
                part._leaving()
            return plain(value)

        @functools.wraps(function)
        def callback(*args: Any, **kwargs: Any) -> Any:
            return trees.sparing(leaving, hooks.callee(function)(*args, **kwargs))

        return callback

    def take_back(self, returned: Callable[[np.ndarray], Any]) -> bool:
        """Repeats on the traced arguments what the call did to their copies. Says whether it did anything."""
        changed = False
        for traced, copy, handed in self._copies:
            if copy.tobytes() != handed.tobytes():
                traced[...], changed = returned(copy), True
        for original, real, before in self._lists:
            if list(map(id, real)) != list(map(id, before)):
                known = {id(given): item for given, item in zip(before, original, strict=True)}
                original[:] = [known[id(item)] if id(item) in known else returned(item) for item in real]
                changed = True
        return changed


def _is_widened(array: Recorded) -> bool:
    return array._view is not None and array._view.itemsize > array.dtype.itemsize


def _seal_receiver(recorder: Recorder, function: Any, error: Exception) -> bool:
    """An object whose method was given a differentiated value may have kept it."""
    receiver = origins.receiver_of(function)
    if receiver is None or isinstance(receiver, _KEEP_NOTHING) or origins.module_of(function).startswith("scipy.stats"):
        return False
    recorder.stand_ins[id(receiver)] = (receiver, Sealed(recorder, receiver, error))
    recorder.plain_types.discard(type(receiver))
    return True


def _sealed(recorder: Recorder, error: Exception, result: Any, calls: Sequence[Blind] = ()) -> Any:
    """Without `calls`, it was read from a sealed object, which any foreign call so far may have changed."""

    def seal(value: Any) -> Any:
        if framework := frameworks.owner(value):
            value = backend_for(framework).concrete(value)
            if value is None:
                raise recorder.tape.refuse(error)
        if isinstance(value, str):
            return text.spelt(recorder.tape, [recorder.blame.cut(0.0, calls or recorder.blame.calls)._home()], value)
        if isinstance(value, _DISCRETE) or (is_numeric(value) and value.dtype.kind in "biu"):
            return value
        if is_numeric(value) or isinstance(value, (float, complex, np.inexact)):
            return recorder.blame.cut(value, calls or recorder.blame.calls)
        return Sealed(recorder, value, error)

    return trees.mapped(seal, result)


class Sealed:
    """A foreign object that was made from differentiated values, such as a k-d tree."""

    __slots__ = ("_error", "_recorder", "_sealed")
    __array_ufunc__ = None

    def __init__(self, recorder: Recorder, sealed: Any, error: Exception) -> None:
        self._recorder = recorder
        self._sealed = sealed
        self._error = error

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _sealed(self._recorder, self._error, getattr(self._sealed, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call(self._recorder, self._sealed, args, kwargs, error=self._error)

    def __getitem__(self, key: Any) -> Any:
        return _sealed(self._recorder, self._error, self._sealed[trees.mapped(plain, key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        call(self._recorder, self._sealed.__setitem__, (key, value), {}, error=self._error)

    def __contains__(self, key: Any) -> bool:
        return trees.mapped(plain, key) in self._sealed

    def __iter__(self) -> Iterator[Any]:
        return (_sealed(self._recorder, self._error, item) for item in self._sealed)

    def __len__(self) -> int:
        return len(self._sealed)

    def __bool__(self) -> bool:
        return bool(self._sealed)

    def __next__(self) -> Any:
        return _sealed(self._recorder, self._error, next(self._sealed))

    def __enter__(self) -> Any:
        return _sealed(self._recorder, self._error, self._sealed.__enter__())

    def __exit__(self, *failure: Any) -> Any:
        return self._sealed.__exit__(*failure)

    def __repr__(self) -> Any:
        return _sealed(self._recorder, self._error, repr(self._sealed))

    def __str__(self) -> Any:
        return _sealed(self._recorder, self._error, str(self._sealed))

    def __format__(self, spec: str) -> Any:
        return _sealed(self._recorder, self._error, format(self._sealed, spec))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise self._recorder.tape.refuse(self._error)

    __array__ = __float__ = __neg__ = __abs__ = __pow__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse
