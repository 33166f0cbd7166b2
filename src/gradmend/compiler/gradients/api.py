"""`grad`, `value_and_grad`, `jacobian` and `hessian`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend._usercode import user_line
from gradmend.compiler import trees
from gradmend.compiler.api import differentiable
from gradmend.compiler.backends.python.record import Invocation
from gradmend.compiler.complex_values import complex_of, joined
from gradmend.compiler.errors import NotDifferentiableError, Unsupported
from gradmend.compiler.frontend import origins
from gradmend.compiler.frontend.engine import running_engine
from gradmend.compiler.frontend.tracing.builder import Builder
from gradmend.compiler.gradients import concrete, staged
from gradmend.compiler.gradients.problem import Problem, Solution, numbers_in
from gradmend.compiler.journal import journaling
from gradmend.compiler.pickling import picklable
from gradmend.compiler.routing.call import Call
from gradmend.compiler.routing.memory import Memory, Options

Function = Callable[..., Any]
Argnums = int | Sequence[int]


def grad(fn: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The function that gives the gradient of `fn`, which is plain Python and NumPy and returns one number.

    `argnums` is the position of the argument to differentiate by, or a tuple of positions. Such an argument is a
    float, an array of floats, or a nest of tuples, lists and dicts of them, and its gradient is nested alike. With
    `has_aux`, `fn` returns `(value, aux)`, and the result is `(gradient, aux)`.
    """
    return _Derivative(grad, _problem("grad", fn, argnums, has_aux, is_scalar=True)).function


def value_and_grad(fn: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `grad`, but the result is `(value, gradient)`, or with `has_aux`, `((value, aux), gradient)`.

    That is what `scipy.optimize.minimize` takes with `jac=True`.
    """
    return _Derivative(value_and_grad, _problem("value_and_grad", fn, argnums, has_aux, is_scalar=True)).function


def jacobian(fn: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `grad`, for a function that returns arrays. A block has the shape of the result, then of the argument.

    It uses forward mode where the arguments have no more elements than the results, and else reverse mode.
    """
    return _Derivative(jacobian, _problem("jacobian", fn, argnums, has_aux)).function


def hessian(fn: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `jacobian`, for second derivatives. A block has the shape of the result, then of two arguments."""
    return _Derivative(hessian, _problem("hessian", fn, argnums, has_aux, order=2)).function


def _problem(name: str, fn: Function, argnums: Any, has_aux: bool, order: int = 1, is_scalar: bool = False) -> Problem:
    if not callable(fn):
        raise TypeError(f"{user_line()}: `{name}` needs a function, not {fn!r}. Write `gradmend.{name}(f)(x)`.")
    places = operator.index(argnums) if isinstance(argnums, Integral) else tuple(map(operator.index, argnums))
    return Problem(name, fn, places, has_aux, order, is_scalar)


def _complex_blocks(real: Any, imag: Any) -> Any:
    parts = iter(trees.leaves(imag))
    return trees.mapped(lambda block: complex_of(block, next(parts)), real)


class _Derivative:
    def __init__(self, maker: Function, problem: Problem) -> None:
        self.problem, self.with_value = problem, maker is value_and_grad
        self.options = Options(problem.function, None, None, None, Memory())

        @functools.wraps(problem.function, updated=())
        def function(*args: Any, **kwargs: Any) -> Any:
            return self._evaluate(args, kwargs)

        function.__dict__["autograph_info__"] = None
        again = functools.partial(maker, argnums=problem.argnums, has_aux=problem.has_aux)
        self.function = picklable(function, problem.function, again)

    @functools.cached_property
    def _as_op(self) -> Function:
        op: Function = differentiable(self.function)
        return op

    def _evaluate(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        problem, engine = self.problem, running_engine()
        if isinstance(engine, Builder):
            engine.packages.add(origins.package_of(problem.function))
            args = list(map(staged.plain, args))
            return self._answer(args, staged.solve(problem, args, kwargs))
        if engine is not None:
            raise Unsupported(f"`{problem.name}` is called inside a function that could not be compiled")
        solution = None
        if not frameworks.first_owner(trees.leaves((tuple(args), kwargs))):
            solution = self._on_numpy(problem.with_varied(args, self._own_array), kwargs)
        return self._as_op(*args, **kwargs) if solution is None else self._answer(args, solution)

    def _own_array(self, leaf: Any) -> np.ndarray:
        """A copy, so that other uses of the same array do not count."""
        is_known = type(leaf) is np.ndarray or isinstance(leaf, (int, float, complex, np.generic))
        array = np.array(leaf if is_known else 0)
        self.problem.require_float(leaf, array.dtype if is_known else None)
        return array

    def _on_numpy(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Solution | None:
        """None if the function turns out to read a framework's tensors."""
        problem, call, captured = self.problem, Call(self.options, args, kwargs), None
        sources = numbers_in(problem.varied(args))
        with journaling() as done:
            try:
                captured = call.capture()
                if call.framework is None:
                    solution = concrete.NativeSolver(problem, call, captured, sources).solve()
                    captured.effects.keep()
                    return solution
            except (Unsupported, ArithmeticError, IndexError, ValueError) as error:
                failure = error
            if captured is not None:
                captured.effects.undo()
            done.rewind()
            return None if call.framework is not None else self._recorded(call, sources, failure)

    def _recorded(self, call: Call, sources: Sequence[np.ndarray], failure: Exception) -> Solution:
        problem = self.problem
        # An error of the function's own is raised again here, with Python's traceback.
        on_run = None
        if isinstance(failure, Unsupported) and not failure.is_passing and problem.order == 1:
            on_run = functools.partial(call.after_python, failure, is_differentiated=True)
        solution = concrete.recorded(problem, Invocation(problem.function, call.args, call.kwargs, on_run), sources)
        if problem.order > 1:
            name = origins.name_of(problem.function)
            raise NotDifferentiableError(
                f"{user_line()}: `{name}` has a first derivative only, because {failure}. Rewrite that line, or take "
                "finite differences of `gradmend.grad`."
            )
        return solution

    def _answer(self, args: Sequence[Any], solution: Solution) -> Any:
        derivative = self.problem.nested(args, solution)
        derivative, solution = joined((derivative, solution), _complex_blocks)
        if self.with_value:
            return (tuple(solution.result) if self.problem.has_aux else solution.result), derivative
        return (derivative, solution.result[1]) if self.problem.has_aux else derivative
