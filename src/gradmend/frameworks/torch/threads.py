"""Lends PyTorch's OpenMP threads to machine code."""

import ctypes
import os
import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch

# The elements above which PyTorch's own ops take its threads.
_GRAIN_SIZE = 32768
_AS_USUAL = nullcontext()


@cache
def _team() -> Any:
    # Importing these loads LLVM.
    from gradmend.compiler.backends.cpu import runtime, teams

    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return teams.Team(runtime.address(parallel)) if parallel else None


def _has_threads() -> bool:
    """A forked child has none, and its OpenMP would wait for ever for those of its parent."""
    try:
        return 0 < torch.get_num_threads() - 1 <= len(os.listdir("/proc/self/task")) - threading.active_count()
    except OSError:
        return False


def lent_for(elements: int) -> AbstractContextManager[None]:
    """Around a pass whose largest operand has that many elements."""
    team = _team() if elements > _GRAIN_SIZE and _has_threads() else None
    return team.in_use() if team else _AS_USUAL
