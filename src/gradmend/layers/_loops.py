"""A user's functions of scalars or matrices, as compiled products of two matrices."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmend._usercode import is_user_file
from gradmend.checks import custom_gradient
from gradmend.compiler import differentiable
from gradmend.compiler.frontend.engine import running_engine
from gradmend.compiler.frontend.library.values import detached

Function = Callable[..., Any]


def summed(multiply: Function) -> Function:
    """The matrix product whose every multiplication is `multiply(input, weight)`."""
    multiply = _followed(multiply)

    def matmul(inputs: Any, kernel: Any) -> Any:
        outputs = np.zeros((inputs.shape[0], kernel.shape[1]), inputs.dtype)
        for row in range(inputs.shape[0]):
            for column in range(kernel.shape[1]):
                for term in range(kernel.shape[0]):
                    outputs[row, column] += multiply(inputs[row, term], kernel[term, column])
        return outputs

    return matmul


def compiled(matmul: Function, with_gradient: bool) -> Function:
    """Without a gradient, `matmul` may also do what has none, such as reading the bits of a float."""
    inner = differentiable(matmul)

    @differentiable(arrays="numpy")
    def product(inputs: Any, kernel: Any) -> Any:
        if not with_gradient and running_engine() is not None:
            inputs, kernel = detached(inputs), detached(kernel)
        return np.asarray(inner(inputs, kernel)).astype(inputs.dtype)

    return product


def takes(function: Function, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # A built-in without a signature.
        return getattr(function, "nin", count) == count
    return True


def with_rule(product: Function, backward: Function) -> Function:
    """`product`, whose gradient is `backward(input, weight)` on scalars or `backward(inputs, kernel, upstream)`."""
    gradients = differentiable(_chained(backward) if takes(backward, 2) else backward, arrays="numpy")

    def ruled(inputs: Any, kernel: Any) -> tuple[Any, Function]:
        return product(inputs, kernel), lambda upstream: gradients(inputs, kernel, upstream)

    ruled.__name__ = getattr(backward, "__name__", "backward")
    return custom_gradient(ruled)


def _followed(function: Function) -> Function:
    """The compiler looks into a function of an installed package only if it is marked."""
    is_installed = inspect.isfunction(function) and not is_user_file(function.__code__.co_filename)
    return differentiable(function) if is_installed else function


def _chained(slopes: Function) -> Function:
    slopes = _followed(slopes)

    def gradients(inputs: Any, kernel: Any, upstream: Any) -> tuple[Any, Any]:
        of_inputs, of_kernel = np.zeros_like(inputs), np.zeros_like(kernel)
        for row in range(inputs.shape[0]):
            for term in range(kernel.shape[0]):
                for column in range(kernel.shape[1]):
                    by_input, by_weight = slopes(inputs[row, term], kernel[term, column])
                    of_inputs[row, term] += upstream[row, column] * by_input
                    of_kernel[term, column] += upstream[row, column] * by_weight
        return of_inputs, of_kernel

    return gradients
