"""Plain Python and NumPy in, a framework op with an exact gradient out."""

from gradmend.compiler.api import differentiable
from gradmend.compiler.gradients import grad, hessian, jacobian, value_and_grad
from gradmend.compiler.opaque_op import opaque

__all__ = ["differentiable", "grad", "hessian", "jacobian", "opaque", "value_and_grad"]
