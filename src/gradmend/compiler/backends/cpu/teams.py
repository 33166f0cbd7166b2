"""Runs a pass on a framework's OpenMP threads.

After each of PyTorch's large ops they spin for milliseconds, on the very cores that the pool's workers would need.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gradmend.compiler.backends.cpu import runtime
from gradmend.compiler.backends.cpu.llvm import support

_PARALLEL = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_current: ContextVar["Team | None"] = ContextVar("gradmend_team", default=None)
current = _current.get


class Team:
    def __init__(self, parallel: int) -> None:
        """`parallel` is the address of the library's `GOMP_parallel`."""
        self._parallel, self._join = _PARALLEL(parallel), runtime.support_library().address(support.JOIN)
        self.pool, self._lock = runtime.Pool(runtime.pool(True).threads), threading.Lock()
        if hasattr(os, "register_at_fork"):
            # A child has the team's bookkeeping but not its threads, and would wait for them for ever.
            os.register_at_fork(after_in_child=lambda: self._lock.acquire(blocking=False))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Passes within take the team, unless another thread has it."""
        if not self._lock.acquire(blocking=False):
            yield
            return
        reset = _current.set(self)
        try:
            yield
        finally:
            _current.reset(reset)
            self._lock.release()

    def run(self, function: int, record: bytes) -> int:
        """The record must name this team's pool. Gives what the function returns."""
        self.pool.rows[0, support.OVER] = 0
        start = ctypes.cast(ctypes.c_char_p(record), ctypes.c_void_p).value or 0
        visit = (ctypes.c_int64 * support.VISIT_WORDS)(function, start, self.pool.address, self.pool.threads)
        # With no count, the library keeps its team as it is.
        self._parallel(self._join, visit, 0, 0)
        result: int = visit[support.RESULT]
        return result
