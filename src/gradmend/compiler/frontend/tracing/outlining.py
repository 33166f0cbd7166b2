"""A call that cannot be traced runs on the recorded route by itself, so that the loops around it stay compiled."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any

import numpy as np

from gradmend.compiler import trees
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend import origins
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library import Complex
from gradmend.compiler.frontend.library.values import called, weakly
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.cells import note_aliases, storages_in
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.operands import parted
from gradmend.compiler.frontend.tracing.values import settled

# They depend on where an array lies in memory, or change one.
_NEVER = {"as_strided", "nditer", "shares_memory", "may_share_memory", "frombuffer", "view", "resize", "at"}


class _Leaf:
    def __init__(self, value: Any) -> None:
        self.is_weak = getattr(value, "weak", type(value) in (bool, int, float, complex))
        array = value if isinstance(value, Surface) else np.asarray(value)
        self.shape, self.dtype = array.shape, array.dtype

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Leaf) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.shape)

    def types(self) -> list[Any]:
        return [(self.shape, np.finfo(self.dtype).dtype)] * 2 if self.dtype.kind == "c" else [(self.shape, self.dtype)]


def _is_number(leaf: Any) -> bool:
    is_numpys = isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "biufc"
    return is_numpys or isinstance(leaf, (Surface, int, float, complex))


def outline_of(tree: Any) -> Any:
    """`tree` with the type of each array or number in its place."""
    return trees.mapped(lambda leaf: _Leaf(leaf) if _is_number(leaf) else leaf, tree)


def _flat(function: Any, arguments: Callable[[Sequence[Any]], Any], seen: list[Any]) -> Callable[..., list[Any]]:
    """`function`, from real arrays to a list of them. `seen` gets the outline of its first result."""

    def flat(*operands: Any) -> list[Any]:
        args, kwargs = arguments(operands)
        result = engine().call(function, *args, **kwargs)
        if not seen:
            seen.append(outline_of(result))
        elif seen[0] != outline_of(result):
            raise _Varies(f"what `{origins.name_of(function)}` returns depends on the data")
        numbers = filter(_is_number, trees.leaves(result))
        return [part for x in numbers for part in ((x.real, x.imag) if _Leaf(x).dtype.kind == "c" else (x,))]

    return flat


class _Varies(ValueError):
    pass


def _made_up(operands: list[Any], trial: int) -> list[np.ndarray]:
    """The last trial is all ties, which shortens a result such as that of `np.unique`."""
    rng, values = np.random.default_rng(trial), []
    for operand in operands:
        shape = tuple(map(operator.index, operand.shape))
        drawn = rng.uniform(0.1, 0.9, shape) if trial < 2 else np.full(shape, 0.5)
        values.append(
            np.asarray(drawn if operand.kind == "float" else np.rint(drawn + trial % 2), operand.storage.dtype)
        )
    return values


def _emitted(routine: Any, operands: list[Any], outline: Any) -> Any:
    leaves = trees.leaves(outline)
    if not all(leaf is None or isinstance(leaf, _Leaf) for leaf in leaves) or not any(leaves):
        raise Unsupported(f"`{routine.name}` returns something other than arrays")
    results = iter(called(routine, operands, *(each for leaf in leaves if leaf for each in leaf.types())))

    def taken(part: Any) -> Any:
        if isinstance(part, _Leaf):
            array = Complex(next(results), next(results)) if part.dtype.kind == "c" else next(results)
            return settled(weakly(array, part.is_weak))
        if isinstance(part, (list, tuple)):
            items = list(map(taken, part))
            return Listed(items) if isinstance(part, list) else getattr(part, "_make", tuple)(items)
        return {key: taken(item) for key, item in part.items()} if isinstance(part, dict) else part

    return taken(outline)


def pure_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reason: Unsupported) -> Any:
    """For a function of NumPy's or SciPy's, whose result is found by trying it. Raises `reason` where that fails."""
    b, name, seen = builder(), origins.name_of(function), list[Any]()
    given = trees.leaves((args, kwargs))
    if b.outliner is None or not b.can_call_host or name in _NEVER or "out" in kwargs or any(map(callable, given)):
        raise reason
    try:
        operands, arguments = parted((args, kwargs))
        routine = b.outliner(name, _flat(function, arguments, seen), False)
        for trial in range(3):
            try:
                with warnings.catch_warnings(action="ignore"):
                    Context().run(routine, _made_up(operands, trial))
            except np.linalg.LinAlgError:
                if not seen:
                    raise
        result = _emitted(routine, operands, seen[0])
    except (Unsupported, TypeError, ValueError, IndexError, ArithmeticError):
        raise reason from None
    if not isinstance(function, np.ufunc):
        # It may be a view.
        note_aliases(result, list(storages_in(args)))
    return result


def opaque_call(op: Any, outlines: dict[Any, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`outlines` has what the op returned, by `key_for` its arguments. It is never run just to find that out."""
    b, name = builder(), origins.name_of(op)
    failure = Unsupported(f"the opaque function `{name}` needs real values")
    if b.outliner is None or not b.can_call_host:
        raise failure
    operands, arguments = parted((args, kwargs))
    key = key_for(arguments([np.zeros(tuple(map(operator.index, x.shape)), x.storage.dtype) for x in operands]))
    if key not in outlines:
        failure.is_passing = True
        raise failure
    return _emitted(b.outliner(name, _flat(op, arguments, [outlines[key]]), True), operands, outlines[key])


def key_for(arguments: Any) -> tuple[Any, ...]:
    return tuple(_Leaf(leaf).shape for leaf in trees.leaves(arguments) if _is_number(leaf))
