"""Plain Python and NumPy in, a framework op with an exact gradient out."""

from gradmend.compiler.api import differentiable
from gradmend.compiler.opaque_op import opaque

__all__ = ["differentiable", "opaque"]
