"""Derivatives of plain Python and NumPy, with no framework."""

from gradmend.compiler.gradients.api import grad, hessian, jacobian, value_and_grad

__all__ = ["grad", "hessian", "jacobian", "value_and_grad"]
