"""Decides whose rules the tensors that a function meets follow: their framework's, or NumPy's."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Any

from gradmend import frameworks
from gradmend.compiler import trees
from gradmend.compiler.frontend import evidence
from gradmend.compiler.frontend.dialect import Dialect, dialect_of
from gradmend.compiler.frontend.evidence import TOLD, Sign
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.ir.types import DType

NUMPY, TENSORS = "numpy", "tensors"


def told(function: Callable[..., Any], arrays: str | None) -> Callable[..., Any]:
    """`function`, carrying the answer to every route that runs it."""
    if arrays is None:
        return function
    carrier = update_wrapper(partial(function), function, updated=())
    setattr(carrier, TOLD, arrays)
    return carrier


class Reading:
    """That of one call."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._call = function, args, kwargs
        self._dialects: dict[str, Dialect | None] = {}
        # The framework's own dtype for each that a tensor came in with. Half precision may be bfloat16.
        self.dtypes: dict[DType, Any] = {}

    def mark(self, array: Surface, tensor: Any) -> None:
        """Gives the array that stands for `tensor` its dialect."""
        if (framework := frameworks.owner(tensor)) is None:
            return
        if framework not in self._dialects:
            self._dialects[framework] = self._decided(dialect_of(framework))
        array.dialect = self._dialects[framework]
        if not frameworks.is_keras_variable(tensor):
            self.dtypes[array.dtype] = tensor.dtype

    def _decided(self, dialect: Dialect) -> Dialect | None:
        if (arrays := evidence.told_by(self._call[0])) is not None:
            return dialect if arrays == TENSORS else None
        signs = evidence.signs_in(*self._call, dialect)
        if Sign.TENSOR_USE in signs:
            return dialect.undecided if Sign.NUMPY_USE in signs else dialect
        if Sign.NUMPY_USE in signs:
            return None
        if Sign.FORWARD in signs:
            return dialect.undecided if Sign.NUMPY_CALL in signs else dialect
        return None if signs & {Sign.NUMPY_CALL, Sign.NO_FRAMEWORK} else dialect.undecided

    def as_told(self, function: Any, arguments: Any) -> Any:
        """The arguments of an op that another one calls."""
        if (arrays := evidence.told_by(function)) is None or not self._dialects:
            return arguments
        dialect = dialect_of(next(iter(self._dialects))) if arrays == TENSORS else None
        return trees.sparing(lambda x: x._in_dialect(dialect) if isinstance(x, Surface) else x, arguments)
