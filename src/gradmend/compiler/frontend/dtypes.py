"""The dtypes that users' code sees, and NumPy's rules for mixing them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from gradmend.compiler.ir.types import BOOL, FLOAT64, INT, DType

# NumPy has no bfloat16. This passes for float32, and is rounded after each step.
BFLOAT16 = np.dtype(np.float32, metadata={"stands for": "bfloat16"})
# An input of half precision. This passes for float16, but is computed in float32, so that a loop can be a matmul.
HALF_INPUT = np.dtype(np.float16, metadata={"stands for": "an input"})

_KINDS = "buifc"
_OF_PYTHON = {"b": BOOL, "i": INT, "u": INT, "f": FLOAT64, "c": np.dtype(np.complex128)}
_default: ContextVar[DType | None] = ContextVar("gradmend_default_float", default=None)
default_float = _default.get


@contextmanager
def defaulting_to(dtype: DType | None) -> Iterator[None]:
    """Promotes as the frameworks do: an integer never widens a float, and a float made of no other has `dtype`.

    None restores NumPy's rules.
    """
    token = _default.set(dtype)
    try:
        yield
    finally:
        _default.reset(token)


def rounding_for(dtype: DType) -> str | None:
    """The primitive that rounds a float32 to `dtype`, if that is narrower."""
    if dtype is BFLOAT16:
        return "round_bfloat16"
    return "round_float16" if dtype == np.float16 and dtype is not HALF_INPUT else None


def common_type(strong: Sequence[DType], weak: str) -> DType:
    """`weak` has NumPy's letter for the kind of each Python number. Those adopt the others' precision."""
    kind = max(weak, key=_KINDS.index, default="b")
    if (default := default_float()) is not None:
        floats = [each for each in strong if each.kind in "fc"]
        strong = floats or ([default] if kind in "fc" else strong)
    if not strong:
        return _OF_PYTHON[kind]
    dtype = strong[0]
    if any(each is not dtype for each in strong):
        dtype = np.result_type(*(each.str for each in strong))
        alike = [each for each in strong if each == dtype]
        dtype = dtype if not alike or any(each.metadata is None for each in alike) else alike[0]
    if _KINDS.index(kind) <= _KINDS.index(dtype.kind.replace("u", "i")):
        return dtype
    return np.result_type(dtype, np.complex64) if dtype.kind == "f" else _OF_PYTHON[kind]


def name_of(dtype: DType) -> str:
    return "bfloat16" if dtype is BFLOAT16 else dtype.name


def real_type(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype
