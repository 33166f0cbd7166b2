"""What kernels need while they run: the code that they share, and the pool of threads."""

import ctypes
import os
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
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
def support_library() -> Library:
    return compiled(support.support_module(), {})


@cache
def _product(element: str) -> int:
    return compiled(products.routine_module(host(), element), {}).address(products.routine_name(element))


def load(code: bytes, multiplies: Iterable[str]) -> Library:
    """`multiplies` has the element types of the code's large products."""
    with _starting:
        imports = {name: support_library().address(name) for name in (support.RESERVE, support.SHARE)}
        return Library(code, imports | {products.routine_name(element): _product(element) for element in multiplies})


class Pool:
    """What the threads of a pass share. The caller is the first of them."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.rows = aligned_empty((threads, support.ROW_WORDS), np.dtype(np.uint64))
        self.rows[:] = 0
        self.rows[1:, support.SIGNALLED] = 1
        self.address = address_of(self.rows)
        for worker in range(1, threads):
            for place in (support.WAKE, support.DONE):
                self.rows[worker, place] = lock = new_lock()
                take_lock(lock, 1)

    def started(self) -> "Pool":
        """With workers that sleep in machine code for the rest of the process."""
        serve = support_library().function(support.SERVE, ctypes.c_void_p, ctypes.c_int64)
        for worker in range(1, self.threads):
            # Parts that no worker takes up fall to the caller.
            with suppress(RuntimeError):
                threading.Thread(target=serve, args=(self.address, worker), name="gradmend", daemon=True).start()
        return self


_pools: dict[bool, Pool] = {}


def pool(with_workers: bool) -> Pool:
    if with_workers not in _pools:
        with _starting:
            if with_workers not in _pools:
                _pools[with_workers] = Pool(thread_count() if with_workers else 1).started()
    return _pools[with_workers]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)
