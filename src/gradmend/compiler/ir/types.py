"""The element types of a graph.

There are four. NumPy's narrower types are held in these: the library wraps a narrow integer and rounds a half
precision float after each step.
"""

from typing import Any, Literal, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Kind: TypeAlias = Literal["bool", "int", "float"]

BOOL, INT, FLOAT32, FLOAT64 = map(np.dtype[Any], (bool, np.int64, np.float32, np.float64))
# The primitive that converts to each.
CASTS = {BOOL: "to_bool", INT: "to_int", FLOAT32: "to_float32", FLOAT64: "to_float64"}


def kind_of(dtype: DType) -> Kind:
    return "bool" if dtype.kind == "b" else "int" if dtype.kind in "iu" else "float"


def held_as(dtype: DType) -> DType:
    """The type in which a graph holds the values of any real NumPy dtype."""
    if dtype.kind == "f":
        return FLOAT32 if dtype.itemsize <= 4 else FLOAT64
    return BOOL if dtype.kind == "b" else INT
