"""What this machine offers: LLVM, of whichever release Numba has pinned, and cores."""

import os
import re
import warnings
from functools import cache

from gradmend._usercode import user_place
from gradmend.compiler.errors import SlowRouteWarning

_OLDEST = (0, 43)
_MOST_THREADS = 64


def _release() -> tuple[int, ...]:
    """Empty if there is none. This does not load LLVM."""
    try:
        import llvmlite
    except ImportError:
        return ()
    return tuple(map(int, re.findall(r"\d+", llvmlite.__version__)[:2]))


@cache
def obstacle() -> str | None:
    """Why there is no machine code, if so. The user is told when the first loop asks."""
    if (release := _release()) >= _OLDEST:
        return None
    found = f"{'.'.join(map(str, release))} is installed" if release else "none is installed"
    reason = f"machine code needs llvmlite {'.'.join(map(str, _OLDEST))} or later, and {found}"
    advice = "Numba pins llvmlite, so upgrade the two together" if release else "pip install llvmlite"
    message = f"{reason}. Loops run as framework ops or as Python, which can be far slower. To mend that: {advice}"
    warnings.warn_explicit(message, SlowRouteWarning, *(user_place() or (__file__, 0)))
    return reason


def thread_count() -> int:
    """The cores that this process may use, or fewer if `OMP_NUM_THREADS` says so."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(cores, _MOST_THREADS, int(asked) if asked.isdecimal() and int(asked) else cores)
