"""What runs the primitives while a user's function runs: a graph builder, or a recorder of real values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.array import Array
from gradmend.compiler.frontend.callback import Callback
from gradmend.compiler.frontend.dtypes import common_type, rounding_for
from gradmend.compiler.frontend.reading import Reading
from gradmend.compiler.ir.sizes import Dim
from gradmend.compiler.ir.types import CASTS, FLOAT32, FLOAT64, DType, held_as


class Engine(ABC):
    reading: Reading
    # False under XLA and in an export.
    can_call_host = True
    # The op is to run as machine code on the CPU, where a loop or a routine of SciPy's is cheap.
    is_on_host = False

    @property
    def scope(self) -> object:
        """Stands for the block that is being traced. A change to a Python object is sound only within its own."""
        return self

    def refuse(self, problem: str) -> Exception:
        """What to raise where the function's result cannot be given."""
        return Unsupported(problem)

    @abstractmethod
    def lift(self, value: Any) -> Array:
        """A real NumPy array, a number, a `Sym` or a framework's tensor as an `Array`."""

    @abstractmethod
    def apply(self, name: str, operands: tuple[Array, ...], params: dict[str, Any]) -> list[Array]:
        """The results of a primitive, as fresh, writable arrays. Buffers and `require` have their own methods."""

    @abstractmethod
    def size_of(self, scalar: Array) -> Dim:
        """An integer scalar, for use as a size or a position."""

    @abstractmethod
    def truncated(self, scalar: Array) -> Array:
        """A float without its fraction, as an integer. Like `int`, it raises for NaN and infinity."""

    @abstractmethod
    def require(self, holds: Array, error: type[Exception], message: str) -> None:
        """Raise `error`, now or when the op runs, unless every element of `holds` is true."""

    @abstractmethod
    def same_size(self, a: Dim, b: Dim, message: str) -> Dim:
        """The size that both must be; else a `ValueError`, now or when the op runs."""

    @abstractmethod
    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` as the user's own helpers are called: its loops and branches may depend on data."""

    @abstractmethod
    def detaching(self) -> AbstractContextManager[None]:
        """As `torch.no_grad`: new values have no gradient, and a write changes the values alone."""

    @abstractmethod
    def callback(self, function: Callable[..., Any], examples: Sequence[Array]) -> Callback:
        """`function`, of arrays like `examples`, in the form that a solver needs."""

    @abstractmethod
    def float_inputs(self) -> list[Array]:
        """All that a gradient may be asked for, of what has been met so far."""

    def steering_inputs(self, others: Sequence[Array] = ()) -> list[Array]:
        """Those of the float inputs that may decide what the innermost loop has done so far, or what `others` are."""
        return self.float_inputs()

    @abstractmethod
    def place(self) -> str:
        """The user's line that is being run."""

    @property
    def may_assign_variables(self) -> bool:
        """If so, a view of an immutable tensor has to be a copy."""
        return True

    def unless_types_are_exact(self, holds: Callable[[], Array], message: str) -> None:  # noqa: B027
        """Where a float may stand for what is an integer in Python, the call runs as Python unless this holds."""

    def before_assigning_variable(self) -> None:  # noqa: B027
        pass

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Engine | None] = ContextVar("gradmend_engine", default=None)


def running_engine() -> Engine | None:
    return _current.get()


def engine() -> Engine:
    current = _current.get()
    if current is None:
        raise RuntimeError("a traced array was used after the differentiable function that made it had returned")
    return current


# Their results are among their operands' values, or are whole numbers that those can hold.
_NEVER_ROUNDED = {"broadcast", "reshape", "transpose", "concatenate", "gather", "where", "maximum", "minimum"} | {
    *("negative", "absolute", "sign", "floor", "ceil", "rint", "stop_gradient", "straight_through")
}


def to_float(x: Array, dtype: DType) -> Array:
    """The values of `x` as floats of `dtype`, in fresh memory."""
    apply, held, rounding = engine().apply, held_as(dtype), rounding_for(dtype)
    result = x
    if rounding is not None and x.kind == "float":
        # Before narrowing, since rounding twice is not the same.
        result, rounding = apply(rounding, (result,), {})[0], None
    if held_as(x.dtype) != held:
        result = apply(CASTS[held], (result,), {})[0]
    if rounding is not None:
        result = apply(rounding, (result,), {})[0]
    result = x._copied() if result is x else result
    result.dtype, result.weak = dtype, False
    return result


def bind(name: str, *operands: Array, **params: Any) -> Any:
    """Run a primitive on operands that are already checked. Several results come as a list.

    Floats of different precisions are promoted by NumPy's rule.
    """
    floats = [x for x in operands if x.dtype.kind == "f"]
    dtype = common_type([x.dtype for x in floats if not x.weak], "f")
    if any(x.dtype is not dtype for x in floats):
        operands = tuple(to_float(x, dtype) if x.dtype.kind == "f" and x.dtype is not dtype else x for x in operands)
    results = engine().apply(name, operands, params)
    if dtype is not FLOAT32 and dtype is not FLOAT64:
        results = [_labelled(each, dtype, name) if each.kind == "float" else each for each in results]
    return results[0] if len(results) == 1 else results


def _labelled(fresh: Array, dtype: DType, name: str) -> Array:
    if name not in _NEVER_ROUNDED and (rounding := rounding_for(dtype)):
        (fresh,) = engine().apply(rounding, (fresh,), {})
    fresh.dtype = dtype
    return fresh
