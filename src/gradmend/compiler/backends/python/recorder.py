"""The engine that runs primitives on real values and notes them on a tape."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gradmend import frameworks
from gradmend._usercode import user_line
from gradmend.compiler import trees
from gradmend.compiler.backends.python.array import UNWRITTEN, Recorded, offset_in
from gradmend.compiler.backends.python.blame import Blame
from gradmend.compiler.backends.python.callbacks import RecordedCallback
from gradmend.compiler.backends.python.files import Files
from gradmend.compiler.backends.python.surroundings import Surroundings
from gradmend.compiler.backends.python.tape import (
    Block,
    Home,
    Loan,
    Tape,
    may_overlap,
    reverse_assign,
    reverse_call,
    reverse_gather,
    reverse_move,
)
from gradmend.compiler.backends.python.text import Spelt
from gradmend.compiler.errors import NotDifferentiableError
from gradmend.compiler.frontend import library
from gradmend.compiler.frontend.array import Array
from gradmend.compiler.frontend.dialect import stays_tensor
from gradmend.compiler.frontend.dtypes import HALF_INPUT
from gradmend.compiler.frontend.engine import Engine, engine
from gradmend.compiler.frontend.library.values import weakly
from gradmend.compiler.frontend.models import Model
from gradmend.compiler.ir.ops import pullbacks
from gradmend.compiler.ir.ops.calls import Routine
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.ops.structural import compute
from gradmend.compiler.ir.sizes import Dim
from gradmend.compiler.ir.types import BOOL, FLOAT64, INT
from gradmend.compiler.state import Number, root_of, shadow_of

Pullback = Callable[[list[np.ndarray]], Sequence[np.ndarray | None]]
_FLAT = frozenset(name for name, rule in ELEMENTWISE.items() if not any(rule.partials))
_NUMBERS = {bool: BOOL, int: INT, float: FLOAT64}


def is_numeric(value: Any) -> bool:
    """Whether `value` is a real array of numbers with NumPy's own meaning (not masked, not a matrix)."""
    return type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biufc"


class Recorder(Engine):
    """`fetch` gives a tensor's values. `resolve` gives what to call in place of a function."""

    def __init__(
        self,
        fetch: Callable[[Any], np.ndarray],
        resolve: Callable[[Recorder, Any], Callable[..., Any]],
        surroundings: Surroundings,
    ) -> None:
        self.tape = Tape()
        self.surroundings = surroundings
        # Each tensor that was met, by identity, with its array and where its gradient is read.
        self.tensors: dict[int, tuple[Any, Recorded, Home]] = {}
        # Real arrays and foreign objects, by identity, with what the user's code sees of them.
        self.stand_ins: dict[int, tuple[Any, Any]] = {}
        # Foreign objects that may hold traced memory, by identity, with a function that gives what is seen of them.
        self.holders: dict[int, Callable[[], Any]] = {}
        self.callees: dict[Any, tuple[Any, Callable[..., Any]]] = {}
        self.plain_types: set[type] = set()
        # The NumPy arrays from outside that differentiated values were written into, by identity.
        self.arrays_written: dict[int, np.ndarray] = {}
        self.blame = Blame(self.tape)
        self.files = Files()
        # Seals a foreign object once differentiated values are written to its arrays. The record fills it in.
        self.watch: Callable[[Recorder, Any, Any, list[Recorded]], None]
        # Likewise, once text that spells such values is assigned into it.
        self.given_text: Callable[[Recorder, Any], None]
        self._fetch = fetch
        self._resolve = resolve
        self._blocks: WeakValueDictionary[int, Block] = WeakValueDictionary()

    def resolve(self, function: Any) -> Callable[..., Any]:
        known = self.callees.get(id(function))
        return known[1] if known else self._resolve(self, function)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.resolve(function)(*args, **kwargs)

    def callback(self, function: Callable[..., Any], examples: Sequence[Array]) -> RecordedCallback:
        return RecordedCallback(self.tape, function, examples)

    def float_inputs(self) -> list[Array]:
        return [array for _, array, home in self.tensors.values() if home]

    def place(self) -> str:
        return user_line()

    def forget_surroundings(self) -> None:
        """Lets go of what the reverse pass does not need, and of the cycles that would keep the tape alive."""
        self.callees.clear()
        self.stand_ins.clear()
        self.holders.clear()
        self.files = Files()
        self.tape.pinned.clear()

    def refuse(self, problem: str, line: str | None = None) -> Exception:
        return self.tape.refuse(NotDifferentiableError(f"{line or user_line()}: {problem}"))

    def lift(self, value: Any) -> Recorded:
        kind = type(value)
        if kind is Recorded:
            return value if value._tape is self.tape else Recorded._fresh(self.tape, np.array(value._leaving()))
        if kind in _NUMBERS:
            return Recorded(self.tape, value, 0, _NUMBERS[kind], True)
        if kind is Number:
            return self.lift(float(value)) if value.history.is_spent else weakly(self.tensor(value.tensor)._copied())
        if is_numeric(value) and id(root_of(value)) in self._blocks:
            return self._adopt(value, self._block_of(value))
        if is_numeric(value) or isinstance(value, (np.generic, int, float)):
            return Recorded._fresh(self.tape, np.array(value))
        if frameworks.owner(value):
            return self.tensor(value)
        raise self.refuse(f"a {kind.__name__} cannot take part in differentiated arithmetic. Convert it to an ndarray.")

    def tensor(self, tensor: Any) -> Recorded:
        if id(tensor) not in self.tensors:
            values = np.array(self._fetch(tensor))
            if values.dtype.kind not in "biuf":
                raise self.refuse(f"a tensor of dtype {values.dtype} cannot enter a differentiable function.")
            array = Recorded._fresh(self.tape, values, values.dtype.kind == "f")
            array.dtype = HALF_INPUT if values.dtype == HALF_INPUT else values.dtype
            self.reading.mark(array, tensor)
            self.tensors[id(tensor)] = (tensor, array, array._home())
            if array.shape or stays_tensor(array):
                # Even a scalar is written under other names.
                array._in_memory()
                array._block.written = UNWRITTEN
        return self.tensors[id(tensor)][1]

    def adopt(self, real: np.ndarray, outside: bool = True) -> Any:
        """A traced array on the memory of a real one, so that writes through either reach both.

        `outside` says that the memory may outlive the call or be changed by foreign code.
        """
        if not root_of(real).flags.forc:
            real = real.copy()
        block = self._block_of(real)
        if outside and not block.shared:
            self._share(block)
            self.surroundings.met_memory(block.memory)
            block.is_outside = True
            if (shadow := shadow_of(block.memory)) is not None and frameworks.owner(shadow):
                self._join_shadow(self._adopt(block.memory, block), shadow)
        if real.dtype.kind == "c":
            return library.Complex(self._adopt(real.real, block), self._adopt(real.imag, block))
        return self._adopt(real, block)

    def _join_shadow(self, array: Recorded, shadow: Any) -> None:
        """Gives memory that an earlier call filled the gradient that it had then."""
        array._block.slot = self.tape.new_slot()
        self.tape.pinned.append(array._block)
        self.tape.steps.append((reverse_assign, array._place(), self.tensor(shadow).reshape(array.shape)._home()))

    @contextmanager
    def detaching(self) -> Iterator[None]:
        tape = self.tape
        start, before, tape.is_detaching = len(tape.steps), tape.is_detaching, True
        try:
            yield
        finally:
            tape.is_detaching = before
            tape.steps[start:] = [step for step in tape.steps[start:] if step[0] is reverse_move]

    def is_differentiated_memory(self, real: np.ndarray) -> bool:
        block = self._blocks.get(id(root_of(real)))
        return block is not None and bool(block.slot)

    def _block_of(self, real: np.ndarray) -> Block:
        root = root_of(real)
        block = self._blocks.get(id(root))
        if block is None:
            block = self._blocks[id(root)] = Block(root)
        block.overlaps = block.overlaps or (real.base is not None and not real.flags.forc and may_overlap(real))
        return block

    def _adopt(self, real: np.ndarray, block: Block) -> Recorded:
        offset = 0 if real is block.memory else offset_in(block.memory, real)
        array = Recorded._over(self.tape, block, np.asarray(real), offset, real.dtype)
        array._is_ndarray, array.is_boxed = True, not real.shape
        return array

    def _share(self, block: Block) -> None:
        block.recall_loans()
        block.shared = True
        if block.slot:
            self.tape.pinned.append(block)

    def expose(self, array: Recorded, kept: bool) -> Any:
        """The real memory of an array that is not differentiated. `kept` says that the receiver may hold on to it."""
        if array._view is None or array._view.dtype != array.dtype:
            return array._plain()
        array._check()
        block = array._block
        if block.loans:
            block.recall_loans()
        if kept:
            self._share(block)
        root = root_of(block.memory)
        if root is not block.memory and root.nbytes != block.memory.nbytes:
            return array._view.copy()
        self._blocks[id(root)] = block
        return array._view

    def apply(self, name: str, operands: tuple[Array, ...], params: dict[str, Any]) -> list[Array]:
        arrays = [self.lift(operand) for operand in operands]
        values = [array._values() for array in arrays]
        if name == "call":
            return list(self._called(params["routine"], arrays, values))
        computed = [result.copy() if name == "const" else result for result in compute(name, values, params)]
        homes = [] if name in _FLAT else [array._home() for array in arrays]
        if name == "straight_through":
            homes[0] = 0
        if not any(homes) or computed[0].dtype.kind != "f":
            return [Recorded._fresh(self.tape, result) for result in computed]
        if name == "gather":
            return [self._gathered(computed[0], homes[0], values[1:])]
        results = [Recorded._fresh(self.tape, result, True) for result in computed]
        if pullbacks.reads_values(name, params):
            held = [array._loan() for array in arrays + results]
        else:
            held = [[_shape_only(array.shape)] for array in arrays + results]
        step = (reverse_call, _pullback(name, held, homes, params), [result._home() for result in results], homes)
        self.tape.steps.append(step)
        return list(results)

    def _called(self, routine: Routine, arrays: list[Recorded], values: list[np.ndarray]) -> list[Recorded]:
        outputs, pullback = routine([each.copy() for each in values])
        if not routine.is_differentiable:
            return [Recorded._fresh(self.tape, np.array(output)) for output in outputs]
        return self.custom(arrays, outputs, pullback)

    def _gathered(self, values: np.ndarray, source: Home, indices: list[np.ndarray]) -> Recorded:
        result = Recorded._fresh(self.tape, values, True)
        self.tape.steps.append((reverse_gather, result._home(), source, [index.copy() for index in indices]))
        return result

    def custom(self, operands: Sequence[Recorded], values: Sequence[Any], pullback: Pullback) -> list[Recorded]:
        """Results computed elsewhere. `pullback` takes a cotangent for each; it gives a gradient for each operand."""
        homes = [operand._home() for operand in operands]
        arrays = [np.array(value) for value in values]
        results = [Recorded._fresh(self.tape, array, any(homes) and array.dtype.kind == "f") for array in arrays]
        shapes = [array.shape for array in arrays]

        def full(cotangents: list[np.ndarray]) -> Sequence[np.ndarray | None]:
            return pullback([np.broadcast_to(g, shape).copy() for g, shape in zip(cotangents, shapes, strict=True)])

        if any(homes):
            self.tape.steps.append((reverse_call, full, [result._home() for result in results], homes))
        return results

    def size_of(self, scalar: Array) -> Dim:
        return int(self.lift(scalar))

    def truncated(self, scalar: Array) -> Array:
        return self.lift(int(self.lift(scalar)))

    def require(self, holds: Array, error: type[Exception], message: str) -> None:
        if not self.lift(holds)._values().all():
            raise error(message)

    def same_size(self, a: Dim, b: Dim, message: str) -> Dim:
        if a != b:
            raise ValueError(message)
        return a


def current() -> Recorder:
    running = engine()
    assert isinstance(running, Recorder)
    return running


def arrays_in(tree: Any) -> list[Recorded]:
    parts = ((leaf.real, leaf.imag) if type(leaf) is library.Complex else (leaf,) for leaf in trees.leaves(tree))
    return [part for pair in parts for part in pair if type(part) is Recorded]


def plain(value: Any) -> Any:
    """A copy of any traced value as the undecorated function would hold it, whatever its gradient."""
    if type(value) is library.Complex:
        joined = np.empty(value.shape, np.result_type(value.real.dtype, np.complex64))
        joined.real, joined.imag = plain(value.real), plain(value.imag)
        return joined[()]
    if isinstance(value, Model):
        return value._real()
    if isinstance(value, Spelt):
        return value.plain()
    return value._plain() if type(value) is Recorded else value


def _pullback(name: str, held: list[Loan], homes: list[Home], params: dict[str, Any]) -> Pullback:
    def pullback(cotangents: list[np.ndarray]) -> Sequence[np.ndarray | None]:
        values, wanted = [_widened(loan[0]) for loan in held], [bool(home) for home in homes]
        return pullbacks.pullback(name, cotangents, values[len(homes) :], values[: len(homes)], params, wanted)

    return pullback


def _widened(values: np.ndarray) -> np.ndarray:
    """Gradients are computed in double precision."""
    return values.astype(FLOAT64, copy=False) if values.dtype.kind == "f" else values


_NOTHING = np.zeros(1)


def _shape_only(shape: Any) -> np.ndarray:
    return np.ndarray(shape, np.float64, _NOTHING, 0, (0,) * len(shape)) if math.prod(shape) else np.empty(shape)
