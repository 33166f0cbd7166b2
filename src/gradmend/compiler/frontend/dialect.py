"""How a framework's tensors behave where NumPy's arrays differ. Each framework's folder has a subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from gradmend import frameworks
from gradmend.compiler.ir.types import FLOAT32, FLOAT64, DType


class Difference(NamedTuple):
    """A method that both NumPy and the framework have."""

    meaning: str
    # Given the array and the call's arguments: whether both accept them, and give different results.
    applies: Callable[..., bool] = lambda *args, **kwargs: True


class Indexing(NamedTuple):
    """`array[key]` by NumPy's rules is what the framework makes of an index."""

    array: Any
    key: Any
    # What the framework does, if NumPy would accept the original and give something else.
    difference: str = ""


class Dialect(ABC):
    """There are two for each framework. The undecided one refuses whatever NumPy would read differently."""

    framework: ClassVar[str]
    # `+=` makes a new tensor. Otherwise an element is a view, and `+=` changes even a tensor with no axes.
    is_immutable: ClassVar[bool] = True
    # These take the place of NumPy's methods and properties of the same name.
    methods: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    differences: ClassVar[Mapping[str, Difference]] = {}
    # The methods that give a view where NumPy's give a copy.
    views: ClassVar[frozenset[str]] = frozenset()
    # Keywords that the methods of only one side take, where both have the method.
    own_keywords: ClassVar[frozenset[str]] = frozenset()
    numpy_keywords: ClassVar[frozenset[str]] = frozenset()
    # What `dtype=float` asks for.
    python_float: ClassVar[DType] = FLOAT64
    # Whether NumPy's functions accept a tensor that is being differentiated.
    converts_to_numpy: ClassVar[bool] = False

    def __init__(self, certain: Dialect | None = None) -> None:
        self.is_certain = certain is None
        self.certain: Dialect = certain or self
        self.undecided: Dialect = self if certain else type(self)(self)

    @abstractmethod
    def tensor_class(self) -> type: ...

    @abstractmethod
    def specimen(self) -> Any:
        """A real tensor, to answer `isinstance` and its like."""

    def has(self, name: str) -> bool:
        return hasattr(self.tensor_class(), name)

    def own_dtype(self, dtype: DType) -> Any:
        return dtype

    def default_float(self, in_operator: bool = False) -> DType:
        """The dtype of a float that is made of integers and Python numbers."""
        return FLOAT32

    def yields(self, value: Any, other: Any) -> bool:
        """Whether an operator gives `value` the dtype of the tensor `other`, which is of the same kind."""
        # A scalar that NumPy sums up stays as exact as it is, so that the sum can still be recognised.
        return value.dialect is None and bool(value.shape or other.shape or value._known() is not None)

    def narrowed(self, result: Any) -> Any:
        """What a function of the library gave, in a dtype that the framework has."""
        return result

    def indexing(self, array: Any, key: Any) -> Indexing:
        return Indexing(array, key)

    def untranslated(self, name: str) -> Callable[..., Any] | None:
        """A method that the framework has to run itself."""
        return None


def dialect_of(framework: str) -> Dialect:
    dialect: Dialect = frameworks.load(framework, "translations").DIALECT
    return dialect


def combined(a: Dialect | None, b: Dialect | None) -> Dialect | None:
    """That of an operator's result: a tensor makes the other operand one."""
    return a if b is None or (a is not None and a.is_certain) else b


def either(a: Dialect | None, b: Dialect | None) -> Dialect | None:
    """That of an array which may be of either."""
    some = a or b
    return a if a is b or some is None else some.undecided


def stays_tensor(scalar: Any) -> bool:
    """Whether a number of NumPy's could not take its place, even where its value is known."""
    return scalar.dialect is not None and (scalar.dialect.is_certain or scalar.dtype.kind == "f")


def is_mutable_scalar(value: Any) -> bool:
    """Whether it is a tensor with no axes that `+=`, or a write to the tensor that it came from, can change."""
    dialect = getattr(value, "dialect", None)
    return isinstance(dialect, Dialect) and not dialect.is_immutable and not value.shape and stays_tensor(value)


def ambiguity(difference: str) -> str:
    return (
        f"{difference}, and nothing in the function shows whether it was written for NumPy arrays or for tensors. "
        'Say which: `differentiable(fn, arrays="numpy")` or `differentiable(fn, arrays="tensors")`'
    )
