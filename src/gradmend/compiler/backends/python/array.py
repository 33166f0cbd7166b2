"""The recorder's array: a real NumPy view of a block, or a bare Python number for a scalar."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gradmend._usercode import user_line
from gradmend.compiler.backends.python import scalars, sharing, text
from gradmend.compiler.backends.python.tape import (
    Block,
    Home,
    Loan,
    Place,
    Tape,
    reverse_assign,
    reverse_move,
    reverse_read,
    reverse_scatter,
    reverse_write,
)
from gradmend.compiler.errors import NotDifferentiableError
from gradmend.compiler.frontend.array import Array
from gradmend.compiler.frontend.dialect import is_mutable_scalar
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.ir.ops.structural import STRUCTURAL
from gradmend.compiler.ir.sizes import Dim, Shape
from gradmend.compiler.ir.types import held_as

WAY_OUT = (
    "Write the step in NumPy, or wrap the function: gradmend.opaque(fn, gradient=...), with a rule of your own, "
    '"finite-difference", "straight-through" or "zero".'
)
# What `Block.written` is at first, for the memory of a tensor.
UNWRITTEN = (False, "")
_POSITIONS = frozenset({int, np.int64, np.int32, np.intp})


def held(values: np.ndarray) -> np.ndarray:
    """In the dtype that primitives compute in. Not a copy if it has that already."""
    return values.astype(held_as(values.dtype), copy=False)


def offset_in(memory: np.ndarray, view: np.ndarray) -> int:
    offset: int = (view.ctypes.data - memory.ctypes.data) // view.itemsize if view.size else 0
    return offset


class Recorded(scalars.Arithmetic):
    _view: Any = None
    _block: Block
    _offset: int
    # With no axes it is an array all the same, which in-place operators change and do not rebind.
    _is_ndarray = False
    # For an element: the slot of its block, and its position there.
    _origin: tuple[int, int] | None = None
    # For an element that may be a view or a copy: its value when it was taken.
    _taken: float | None = None

    @classmethod
    def _over(cls, tape: Tape, block: Block, view: np.ndarray, offset: int, dtype: np.dtype[Any]) -> Recorded:
        array = cls.__new__(cls)
        array._tape, array._block, array._view, array._offset = tape, block, view, offset
        array.shape, array.dtype = view.shape, dtype
        return array

    @classmethod
    def _fresh(cls, tape: Tape, values: np.ndarray, differentiated: bool = False) -> Recorded:
        """An array that takes `values` for its own memory."""
        dtype = values.dtype
        slot = tape.new_slot() if differentiated else 0
        values = held(values)
        if not values.shape:
            return cls(tape, values.item(), slot, dtype, False)
        if not (values.flags.forc and values.flags.writeable):
            values = values.copy("K")
        block = Block(values)
        block.slot = slot
        return cls._over(tape, block, values, 0, dtype)

    @property
    def _differentiated(self) -> bool:
        return bool(self._slot if self._view is None else self._block.slot)

    @property
    def strides(self) -> tuple[int, ...]:
        steps: tuple[int, ...] = self._view.strides if self.shape else ()
        return tuple(step // self._view.itemsize * self.dtype.itemsize for step in steps)

    def _in_place(self, name: str, other: Any) -> Any:
        result = getattr(Array, name)(self, other)
        if result is not NotImplemented and is_mutable_scalar(self):
            return self._updated(result)
        if self.shape or self.immutable or not self._is_ndarray or result is NotImplemented:
            return result
        self[...] = result
        return self

    _updated, _as_element, _superseded = sharing.updated, sharing.as_element, sharing.supersede
    _stands_for_view_of, _check = sharing.pair, sharing.check

    def _as_ndarray(self) -> Recorded:
        """For what `np.array` and its like return: a scalar becomes an array with no axes."""
        if self.shape or self._is_ndarray:
            return self
        array = self._copied()
        array._in_memory()
        array._is_ndarray = True
        return array

    def _is_outside(self) -> bool:
        """Whether the memory is that of a real array, which the user may hold too."""
        return self._view is not None and self._block.shared and self._view.dtype == self._block.memory.dtype

    def _boxed(self) -> np.ndarray:
        return np.array(self._number, held_as(self.dtype) if type(self._number) is float else None)

    def _values(self) -> np.ndarray:
        """The present values, not to be changed."""
        if self._view is None:
            return self._boxed()
        self._check()
        return held(self._view)

    def _plain(self) -> Any:
        """The values as the undecorated function would hold them. It takes no account of the gradient."""
        if self._view is None:
            return self._number if self.weak else np.asarray(self._number).astype(self.dtype)[()]
        values = self._view.astype(self.dtype)
        return values if self.dialect is None else values[()]

    def _home(self) -> Home:
        if self._view is None:
            return self._slot
        return self._place() if self._block.slot else 0

    def _place(self) -> Place:
        block, size = self._block, self._view.itemsize
        strides = tuple([step // size for step in self._view.strides])
        return Place(block.slot, block.memory.nbytes // size, self._offset, self._view.shape, strides, block.overlaps)

    def _loan(self) -> Loan:
        if self._view is None:
            return [self._boxed()]
        return self._block.lend(self._view, self._offset, self._tape.epoch)

    def _in_memory(self) -> np.ndarray:
        """The view. A scalar moves into a block of its own when it is first viewed or written."""
        if self._view is None:
            self._view, self._offset = self._boxed(), 0
            self._block = Block(self._view)
            self._block.written = UNWRITTEN
            if self._slot:
                self._block.slot = self._tape.new_slot()
                self._tape.steps.append((reverse_move, self._slot, self._block.slot))
            self._number, self._slot = None, 0
        view: np.ndarray = self._view
        return view

    def _before_write(self, differentiated: bool) -> int:
        """The block's slot, which it gets when a differentiated value first enters it."""
        block = self._block
        if block.loans:
            block.recall_loans()
        if block.written == UNWRITTEN or block.aliases or (block.written and not block.written[0]):
            self._note_write()
        if block.stand_ins is not None:
            sharing.spoil_twins(self)
        if differentiated and not block.slot:
            if block.memory.dtype.kind not in "fc":
                message = "a structured array, or a view of another dtype, cannot hold a differentiated value."
                raise self._tape.refuse(NotDifferentiableError(f"{user_line()}: {message} Use an array of floats."))
            block.slot = self._tape.new_slot()
            if block.shared:
                self._tape.pinned.append(block)
        return block.slot

    def _note_write(self) -> None:
        block = self._block
        if block.written is not None:
            block.written = (block.written[0] or not self._tape.is_detaching, user_line())
        for alias in block.aliases:
            alias.recall_loans()
            alias.written = (False, user_line()) if alias.written == UNWRITTEN else alias.written

    def _detached(self) -> Recorded:
        view = self._in_memory()
        if block := next((each for each in self._block.aliases if not each.slot and each.written is None), None):
            return self._over(self._tape, block, view, self._offset, self.dtype)
        block = Block(self._block.memory)
        block.overlaps, block.shared = self._block.overlaps, self._block.shared
        block.aliases = (self._block, *self._block.aliases)
        for alias in block.aliases:
            alias.aliases = (*alias.aliases, block)
        return self._over(self._tape, block, view, self._offset, self.dtype)

    def _viewed(self, view: np.ndarray, offset: int | None = None) -> Recorded:
        offset = offset_in(self._block.memory, view) if offset is None else offset
        return self._over(self._tape, self._block, view, offset, self.dtype)

    def _known(self) -> np.ndarray | None:
        return None if self._differentiated else self._values()

    def _sliced(self, items: tuple[Dim | slice | None, ...]) -> Array:
        index: Any = (*items, ...)
        return self._viewed(self._in_memory()[index])

    def _transposed(self, axes: tuple[int, ...]) -> Array:
        return self._viewed(self._in_memory().transpose(axes), self._offset)

    def _reshaped(self, shape: Shape) -> Array:
        view = self._in_memory().reshape(shape)
        if not view.size or np.may_share_memory(view, self._view):
            return self._viewed(view, self._offset)
        return self._copied()._reshaped(shape)

    def _packed(self) -> Recorded:
        return self if self._view is None or self._view.flags.c_contiguous else self._copied()

    def _copied(self) -> Recorded:
        if self._view is None:
            scalar = Recorded(self._tape, self._number, self._slot, self.dtype, False)
            scalar._origin = self._origin
            return scalar
        self._check()
        if not self.shape:
            return self._element((), self._offset)
        copy = self._fresh(self._tape, self._view.copy(), self._differentiated)
        copy.dtype = self.dtype
        if self._differentiated:
            self._tape.steps.append((reverse_assign, copy._place(), self._place()))
        return copy

    def _assign(self, value: Array) -> None:
        source, view = own(value), self._in_memory()
        home = source._home()
        slot = self._before_write(bool(home))
        view[...] = source._values()
        if slot:
            self._tape.steps.append((reverse_assign, self._place(), home))

    def _scatter(self, indices: tuple[Array, ...], value: Array, add: bool) -> None:
        source, view = own(value), self._in_memory()
        home, positions = source._home(), [own(index)._values().copy() for index in indices]
        slot = self._before_write(bool(home))
        STRUCTURAL["scatter"].numpy(view, source._values().copy(), *positions, add=add)
        if slot:
            self._tape.steps.append((reverse_scatter, self._place(), positions, home, add))

    def _position(self, index: tuple[Any, ...]) -> int | None:
        """Where `self[index]` starts in the block, if `index` is nothing but integers within range."""
        view = self._view
        if view is None or len(index) > view.ndim or self._tape.finished:
            return None
        distance = 0
        for at, size, step in zip(index, view.shape, view.strides, strict=False):
            if type(at) not in _POSITIONS or not -size <= at < size:
                return None
            distance += int(at) % size * step
        position: int = self._offset + distance // view.itemsize
        return position

    def _element(self, index: tuple[Any, ...], position: int) -> Recorded:
        tape, block, slot = self._tape, self._block, 0
        if block.stale is not None:
            self._check(index)
        if block.slot:
            slot = tape.slots = tape.slots + 1
            tape.steps.append((reverse_read, slot, block.slot, block.memory.nbytes // self._view.itemsize, position))
        element = Recorded(tape, self._view.item(index), slot, self.dtype, False)
        element._origin = (block.slot, position)
        return element

    def __getitem__(self, key: Any) -> Any:
        index = key if type(key) is tuple else (key,)
        position = self._position(index)
        if position is None:
            return super().__getitem__(key)
        dialect = self.dialect
        if len(index) == len(self.shape) and (dialect is None or dialect.is_immutable):
            part = self._element(index, position)
        else:
            part = self._viewed(self._view[(*index, ...)], position)
        if dialect is None:
            return part
        part.dialect = dialect
        return part if part.shape or dialect.is_immutable else part._as_element()

    def __setitem__(self, key: Any, value: Any) -> None:
        index = key if type(key) is tuple else (key,)
        position = self._position(index) if len(index) == len(self.shape) and scalars.is_native(self.dtype) else None
        number, source, _ = scalars.operand(scalars.unviewed(value), self._tape)
        if position is None or number is None:
            return super().__setitem__(key, value)
        slot = self._before_write(bool(source))
        self._view[index] = number
        if slot:
            self._tape.steps.append((reverse_write, source, slot, position))

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise TypeError("iteration over a 0-d array")
        return map(self.__getitem__, range(len(self)))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return len(self._view)

    def __bool__(self) -> bool:
        return bool(self._number if self._view is None else self._view)

    def __int__(self) -> int:
        return int(self._number if self._view is None else self._view)

    def __index__(self) -> int:
        index: int = self._plain().__index__() if self.kind == "int" or self.weak else self._values().__index__()
        return index

    def __hash__(self) -> int:
        if self._view is not None and self.dialect is not None and not self.shape:
            return hash(self._copied())
        key = self._plain()
        if self._slot and not self._tape.finished:
            origin = self._origin or self._slot
            if self._tape.keys.setdefault(float(key), origin) != origin:
                self._tape.equal_keys.setdefault(user_line(), self._slot)
        return hash(key)

    def __repr__(self) -> str:
        return self._shown(repr(self._plain()))

    def __str__(self) -> str:
        return self._shown(str(self._plain()))

    def __format__(self, spec: str) -> str:
        return self._shown(format(self._plain(), spec)) if spec else str(self)

    def _shown(self, spelling: str) -> str:
        marked: str = text.spelt(self._tape, [self._home()], spelling)
        return marked

    def __copy__(self) -> Recorded:
        return self if self._view is None and self.dialect is None else self._copied()._in_dialect(self.dialect)

    def __deepcopy__(self, memo: Any) -> Recorded:
        return self.__copy__()

    def _leaving(self) -> Any:
        """The values, for code that is not traced."""
        if self._differentiated and not self._tape.finished:
            message = f"{user_line()}: a differentiated value is handed to code that gradmend cannot see into."
            raise self._tape.refuse(NotDifferentiableError(f"{message} {WAY_OUT}"))
        return self._plain()

    def __float__(self) -> float:
        return float(self._leaving())

    def __complex__(self) -> complex:
        return complex(self._leaving())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._leaving(), dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._leaving().__reduce_ex__(protocol)


def own(array: Array) -> Recorded:
    """`array` on the running tape. One that an earlier call left behind is a constant now."""
    lifted = engine().lift(array)
    assert isinstance(lifted, Recorded)
    return lifted
