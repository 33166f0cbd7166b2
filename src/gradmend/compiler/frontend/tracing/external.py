"""Framework functions and sub-layers that have no translation. They stay calls, which the tensor route makes."""

from __future__ import annotations

from contextvars import Context
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend.compiler import trees
from gradmend.compiler.backend import Spec, backend_for
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend import origins
from gradmend.compiler.frontend.dialect import dialect_of
from gradmend.compiler.frontend.dtypes import BFLOAT16, HALF_INPUT
from gradmend.compiler.frontend.origins import offers
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import CannotRoll
from gradmend.compiler.frontend.tracing.guards import held
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.objects import up_to_date, watched
from gradmend.compiler.frontend.tracing.sublayers import layers_of, restorer, signature_of, unmarked
from gradmend.compiler.frontend.tracing.values import present
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Op, Value
from gradmend.compiler.ir.ops.calls import Routine
from gradmend.compiler.ir.sizes import Sym
from gradmend.compiler.ir.types import INT, held_as
from gradmend.compiler.journal import journal

_OPERAND = object()
_DESCRIBED = (int, float, str, type(None), np.dtype, type)


def _plain_tree(value: Any) -> Any:
    """`value` in containers that a framework knows, with sizes that are fixed for this call as ints."""
    value = present(value)
    if isinstance(value, Sym):
        return builder().lift(value) if (fixed := sizes.pinned(value)) is None else fixed
    if isinstance(value, (Listed, tuple)) and not hasattr(value, "_make"):
        return (list if isinstance(value, Listed) else tuple)(map(_plain_tree, value))
    if isinstance(value, dict):
        return {key: _plain_tree(item) for key, item in up_to_date(value).items()}
    if (isinstance(value, Surface) and not isinstance(value, StagedArray)) or offers(value, "_is_lazy"):
        raise Unsupported("a complex array, an iterator or a local function is given to the framework")
    return value


class FrameworkCall(Routine):
    is_ordered = is_differentiable = needs_framework = True

    def __init__(self, function: Any, framework: str, given: Any, dtypes: list[Any]) -> None:
        """`given` has `_OPERAND` in the place of each tensor, which is passed with the next of `dtypes`."""
        super().__init__(origins.name_of(function))
        # A remembered graph must keep no model alive.
        self.function = (
            held(function) if layers_of(function) and not origins.receiver_of(function) else lambda: function
        )
        self.backend, self.given, self.dtypes = backend_for(framework), given, dtypes
        self.described: list[Spec] = []

    def returned(self, *tensors: Any) -> Any:
        args, kwargs = trees.refilled(
            self.given, lambda leaf: leaf is _OPERAND, map(self.backend.cast, tensors, self.dtypes)
        )
        # In a context of its own, an op of gradmend's that the call reaches works as it does outside.
        return Context().run(self.function(), *args, **kwargs)

    def on_tensors(self, *operands: Any) -> list[Any]:
        journal().before_changing(self.function(), restorer)
        found, unknown = _tensors_in(self.returned(*operands)), []
        shapes = [self.backend.spec(each).shape for each in found]
        if list(map(len, shapes)) != [len(spec.shape) for spec in self.described]:
            raise Unsupported(f"what `{self.name}` returns has changed")
        for tensor, spec in zip(found, self.described, strict=True):
            for size, known in zip(self.backend.shape(tensor), spec.shape, strict=True):
                if known is None:
                    unknown.append(size)
                elif isinstance(size, int) and size != known:
                    raise Unsupported(f"the shape that `{self.name}` returns has changed")
        return [*found, *unknown]


def _tensors_in(tree: Any) -> list[Any]:
    return [leaf for leaf in trees.leaves(tree) if frameworks.owner(leaf)]


def _answer(function: Any, _: str) -> Any:
    return function()


def _check_place(function: Any, framework: str) -> None:
    """The framework runs the loops around the call, and cannot run it under a mask."""
    b = builder()
    for loop in (region.construct for region in b.regions[1:]):
        is_plain = loop.count is not None and not loop.can_stop and b.inputs.portable(loop.count) is not None
        # JAX's loops cannot carry the state that a Keras layer keeps in its variables.
        if not is_plain or (framework == "jax" and layers_of(function)):
            raise CannotRoll(f"`{origins.name_of(function)}` has no translation, and is called under a condition")


def call(function: Any, framework: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    b, name, receiver = builder(), origins.name_of(function), origins.receiver_of(function)
    if name == "get_weights" and frameworks.is_keras_layer(receiver, or_legacy=True):
        return Listed(b.inputs.take(weight)._copied() for weight in watched(getattr, receiver, "weights"))
    if origins.is_query(function) and not args and not kwargs:
        return watched(_answer, function, name)
    if name in origins.RECORD_CONTROLS or (frameworks.is_keras_layer(function, or_legacy=True) and not function.built):
        raise Unsupported(f"`{name}` changes the framework's own state")
    _check_place(function, framework)
    b.layers_called.update(map(id, layers_of(function)))
    if any(id(place.owner) in b.layers_called for place in b.changes.places.values()):
        raise Unsupported(f"`{name}` may read an attribute that the function assigns")
    given = _plain_tree((args, kwargs))
    arrays = [leaf for leaf in trees.leaves(given) if isinstance(leaf, StagedArray)]
    given = trees.mapped(lambda leaf: _OPERAND if isinstance(leaf, StagedArray) else leaf, given)
    if (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace") or "out" in kwargs:
        raise Unsupported(f"`{name}` changes its argument in place")
    routine = FrameworkCall(function, framework, given, [_framework_dtype(array.dtype) for array in arrays])
    returned: list[Any] = []

    def of_tensors(*tensors: Any) -> list[Any]:
        returned[:] = [routine.returned(*tensors)]
        return _tensors_in(returned[0])

    specs = [Spec(tuple(map(sizes.pinned, array.shape)), array.dtype) for array in arrays]
    watched(signature_of, function, framework)
    beside = [each.source for each in b.inputs.taken.values() if frameworks.owner(each.source)]
    with unmarked(function):
        routine.described = routine.backend.describe_call(of_tensors, specs, beside)
    others = [leaf for leaf in trees.leaves(returned[0]) if not frameworks.owner(leaf)]
    if not routine.described or not all(isinstance(leaf, _DESCRIBED) for leaf in others):
        raise Unsupported(f"`{name}` returns something other than tensors")
    for tensor, spec in zip(_tensors_in(returned[0]), routine.described, strict=True):
        b.inputs.note_half(tensor, spec)
    results = _emitted(routine, tuple(array.read() for array in arrays))
    b.frameworks.add(framework)
    for result in results:
        result.dialect = dialect_of(framework)
    return trees.refilled(returned[0], lambda leaf: frameworks.owner(leaf) is not None, results)


def _framework_dtype(dtype: np.dtype[Any]) -> Any:
    return "bfloat16" if dtype is BFLOAT16 else builder().inputs.half if dtype is HALF_INPUT else dtype


def _emitted(routine: FrameworkCall, operands: tuple[Value, ...]) -> list[Any]:
    b, unknown, tensors = builder(), [], []
    for spec in routine.described:
        if spec.dtype.kind not in "biuf":
            raise Unsupported(f"tensors of type {spec.dtype} are not compiled")
        fresh = [Value((), INT, 0) for size in spec.shape if size is None]
        unknown += fresh
        symbols = map(sizes.symbol, fresh)
        tensors.append(
            Value(tuple(next(symbols) if size is None else size for size in spec.shape), held_as(spec.dtype))
        )
    if unknown and len(b.regions) > 1:
        raise CannotRoll(f"the shape that `{routine.name}` returns inside a loop is not known")
    b.note_effect()
    b.add(Op("call", operands, (*tensors, *unknown), {"routine": routine, "types": ()}, b.site))
    arrays = [b.from_value(value) for value in tensors]
    for array, spec in zip(arrays, routine.described, strict=True):
        array.dtype = HALF_INPUT if spec.dtype == HALF_INPUT else spec.dtype
    return arrays
