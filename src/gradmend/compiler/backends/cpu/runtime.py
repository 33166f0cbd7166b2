"""What kernels need while they run: the code that they share, and the pool of threads."""

import ctypes
import os
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np

from gradmend.compiler.backends.cpu.availability import thread_count
from gradmend.compiler.backends.cpu.cache import cached
from gradmend.compiler.backends.cpu.llvm import products, support
from gradmend.compiler.backends.cpu.llvm.machine import Library, host, object_code
from gradmend.compiler.backends.cpu.workspace import address_of, aligned_empty

_starting = threading.RLock()
# Two threads may both miss a cache and make a module. Each has handed out addresses in its own.
_permanent: list[Library] = []

# Own prototypes, so as not to change those of `ctypes.pythonapi`.
new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
release_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))


def address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def compiled(text: str, imports: Mapping[str, int]) -> Library:
    """A module that is no kernel. It may call Python's functions for locks and memory."""
    code = cached(f"{text} {host()}", lambda: object_code(text, host()))
    api = {name: address(getattr(ctypes.pythonapi, name)) for name in support.PYTHON_API}
    _permanent.append(library := Library(code, {**imports, **api}))
    return library


@cache
def _support() -> Library:
    return compiled(support.support_module(), {})


@cache
def _product(element: str) -> int:
    return compiled(products.routine_module(host(), element), {}).address(products.routine_name(element))


def load(code: bytes, multiplies: Iterable[str]) -> Library:
    """`multiplies` has the element types of the code's large products."""
    with _starting:
        imports = {name: _support().address(name) for name in (support.RESERVE, support.SHARE)}
        return Library(code, imports | {products.routine_name(element): _product(element) for element in multiplies})


class Pool:
    """The caller is the first thread. The others sleep in machine code for the rest of the process."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._rows = aligned_empty((threads, support.ROW_WORDS), np.dtype(np.uint64))
        self._rows[:] = 0
        self.address = address_of(self._rows)
        for worker in range(1, threads):
            for place in (support.WAKE, support.DONE):
                self._rows[worker, place] = lock = new_lock()
                take_lock(lock, 1)
            try:
                threading.Thread(target=self._serve, args=(worker,), name="gradmend", daemon=True).start()
            except RuntimeError:
                # Parts that no worker takes up fall to the caller.
                continue

    def _serve(self, worker: int) -> None:
        library = _support()
        library.function(support.SERVE, ctypes.c_void_p, ctypes.c_int64)(self.address, worker)


_pools: dict[bool, Pool] = {}


def pool(with_workers: bool) -> Pool:
    if with_workers not in _pools:
        with _starting:
            if with_workers not in _pools:
                _pools[with_workers] = Pool(thread_count() if with_workers else 1)
    return _pools[with_workers]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)
