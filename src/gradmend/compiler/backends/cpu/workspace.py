"""Memory that a kernel uses again from call to call, because touching a fresh page costs more than computing on it."""

import ctypes
import math
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmend.compiler.backends.cpu.llvm import support


def _memory_size() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return 0


_MOST_IDLE, _MOST_IDLE_BYTES = 32, 512 * 2**20
# Training asks for the same tapes at every step, so the last forward and backward pass may keep more.
_MOST_LATEST_BYTES = max(_memory_size() // 8, _MOST_IDLE_BYTES)
# The allocator recycles smaller results by itself.
_LEAST_REUSED = 2**16
# A training loop still holds one step's result when it asks for the next.
_MOST_RESULT_BUFFERS = 2

# Own prototype, so as not to change that of `ctypes.pythonapi`.
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_RawFree", ctypes.pythonapi))
_word_at = ctypes.c_size_t.from_address


def address_of(array: np.ndarray) -> int:
    """The first field of NumPy's public struct. `array.ctypes.data` takes five times as long."""
    return _word_at(id(array) + object.__basicsize__).value


def view(address: int, shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
    """Memory that machine code or a framework owns."""
    size = math.prod(shape) * dtype.itemsize
    room: Any = (ctypes.c_char * size).from_address(address) if size else None
    return np.ndarray(shape, dtype, room)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Aligned for whole vectors. Frameworks also adopt such memory in place of copying it."""
    room = np.empty(math.prod(shape) * dtype.itemsize + support.ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -address_of(room) % support.ALIGNMENT)


class _ResultBuffer:
    """Room for a result, which is free again once the caller has let go of every view of it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._array = aligned_empty((size,), np.dtype(np.uint8))
        # NumPy's views name as their base the last array before an owner of another type, such as this.
        self._room: Any = (ctypes.c_char * size).from_buffer(self._array.data)
        self._lent: weakref.ref[np.ndarray] | None = None

    @property
    def is_free(self) -> bool:
        return self._lent is None or self._lent() is None

    def lend(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        array = np.ndarray(shape, dtype, self._room)
        self._lent = weakref.ref(array)
        return array


class Workspace:
    """The arrays that one pass of a kernel makes, in a row of slots for each thread.

    Machine code only ever enlarges them, so it has nothing to release when it ends early, and the next
    call finds them ready.
    """

    def __init__(self, owner: object, slots: int, threads: int) -> None:
        self.owner, self.threads = owner, threads
        self.row_length = slots * support.SLOT_WORDS
        self._table = (ctypes.c_uint64 * (threads * self.row_length))()
        self.address = ctypes.addressof(self._table)
        self._copies: dict[int, np.ndarray] = {}
        self._results: dict[int, list[_ResultBuffer]] = {}
        # When the interpreter exits, a module's names may be None by the time that this is freed.
        self._free, self._allocations = _free, slice(support.ALLOCATION, None, support.SLOT_WORDS)

    def copy(self, place: int, array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
        copy = self._copies.get(place)
        if copy is None or copy.shape != array.shape:
            copy = self._copies[place] = aligned_empty(array.shape, dtype)
        copy[...] = array
        return copy

    def result(self, place: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """An array for the caller to keep."""
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_REUSED:
            return aligned_empty(shape, dtype)
        buffers = self._results.setdefault(place, [])
        for buffer in buffers:
            if buffer.size == size and buffer.is_free:
                return buffer.lend(shape, dtype)
        buffers.append(_ResultBuffer(size))
        del buffers[:-_MOST_RESULT_BUFFERS]
        return buffers[-1].lend(shape, dtype)

    def size(self) -> int:
        total: int = sum(self._table[support.CAPACITY :: support.SLOT_WORDS])
        for copy in self._copies.values():
            total += copy.nbytes
        for buffers in self._results.values():
            for buffer in buffers:
                total += buffer.size
        return total

    def __del__(self) -> None:
        for allocation in self._table[self._allocations]:
            self._free(allocation)


# The idle workspaces of all kernels with their sizes, oldest first. Finalisers come here too, so there is
# no lock: each use is one step of the dictionary's own.
_idle: dict[Workspace, int] = {}
_lent: dict[int, tuple[weakref.ref[object], Workspace]] = {}


def take(owner: object, slots: int, threads: int) -> Workspace:
    for workspace in reversed(_idle.copy()):
        if workspace.owner is owner and workspace.threads == threads and _idle.pop(workspace, None) is not None:
            return workspace
    return Workspace(owner, slots, threads)


def give_back(workspace: Workspace) -> None:
    if (size := workspace.size()) > _MOST_LATEST_BYTES:
        return
    _idle[workspace] = size
    idle = _idle.copy()
    count, total = len(idle), sum(idle.values())
    for oldest, size in idle.items():
        if count <= _MOST_IDLE and total <= (_MOST_IDLE_BYTES if count > 2 else _MOST_LATEST_BYTES):
            break
        _idle.pop(oldest, None)
        count, total = count - 1, total - size


def give_back_after(user: object, workspace: Workspace) -> None:
    """A `__del__` of the user's would not do: in a cycle, the collector frees the workspace's memory along with it."""
    reference = weakref.ref(user, _returned)
    _lent[id(reference)] = reference, workspace


def _returned(reference: weakref.ref[object], is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    # When the interpreter exits, a module's names may be None.
    if not is_finalizing():
        give_back(_lent.pop(id(reference))[1])


def drop_all(owner: object) -> None:
    for workspace in _idle.copy():
        if workspace.owner is owner:
            _idle.pop(workspace, None)
