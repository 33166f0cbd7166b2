"""Why machine code ended early. Zero is success, and a positive code is the number of a `require`."""

import itertools
from collections.abc import Sequence

import numpy as np

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.graph import Op

OUT_OF_MEMORY, EMPTY_REDUCTION, SINGULAR, NOT_POSITIVE_DEFINITE, NEGATIVE_POWER, NO_PIVOT = range(-1, -7, -1)
INTERRUPTED, UNPREPARED = -7, -8
# No exception can pass through machine code, so those of callouts wait here under codes of their own.
_deferred: dict[int, BaseException] = {}
_codes = itertools.count()

_BUILT_IN: dict[int, tuple[type[BaseException], str]] = {
    INTERRUPTED: (KeyboardInterrupt, ""),
    OUT_OF_MEMORY: (MemoryError, "a differentiable function could not get memory for its arrays or for its gradient"),
    EMPTY_REDUCTION: (ValueError, "an empty array has no maximum or minimum"),
    SINGULAR: (np.linalg.LinAlgError, "Singular matrix"),
    NOT_POSITIVE_DEFINITE: (np.linalg.LinAlgError, "Matrix is not positive definite"),
    NEGATIVE_POWER: (ValueError, "Integers to negative integer powers are not allowed."),
    NO_PIVOT: (Unsupported, "a determinant is zero"),
}


def deferred(error: BaseException) -> int:
    code = -1024 - next(_codes) % 1024
    _deferred[code] = error
    return code


def failure(code: int, requirements: Sequence[Op]) -> BaseException:
    if code in _deferred:
        return _deferred.pop(code)
    if code < 0:
        error, message = _BUILT_IN[code]
        return error(message)
    op = requirements[code - 1]
    error, message = op.params["error"], op.params["message"]
    if op.params["assumed"]:
        return Unsupported(message, op.site)
    return error(f"{message} at {op.site.quoted()}" if op.site else message)
