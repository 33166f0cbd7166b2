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
from gradmend.compiler.frontend.dtypes import HALF_INPUT
from gradmend.compiler.frontend.library.registry import DIALECTS
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import CannotRoll
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.objects import up_to_date, watched
from gradmend.compiler.frontend.tracing.values import present
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Op, Value
from gradmend.compiler.ir.sizes import Sym
from gradmend.compiler.ir.types import INT, held_as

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
    if (isinstance(value, Surface) and not isinstance(value, StagedArray)) or hasattr(value, "_is_lazy"):
        raise Unsupported("a complex array, an iterator or a local function is given to the framework")
    return value


def call(function: Any, framework: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    b, name, receiver = builder(), origins.name_of(function), origins.receiver_of(function)
    if name == "get_weights" and frameworks.is_keras_layer(receiver, or_legacy=True):
        return Listed(b.inputs.take(weight)._copied() for weight in watched(getattr, receiver, "weights"))
    if name in origins.RECORD_CONTROLS or (frameworks.is_keras_layer(function, or_legacy=True) and not function.built):
        raise Unsupported(f"`{name}` changes the framework's own state")
    if len(b.regions) > 1:
        raise CannotRoll(f"`{name}` is called inside a loop or branch, and has no translation")
    given = _plain_tree((args, kwargs))
    arrays = [leaf for leaf in trees.leaves(given) if isinstance(leaf, StagedArray)]
    backend, returned = backend_for(framework), list[Any]()
    dtypes = [array.dtype for array in arrays]

    def of_tensors(*tensors: Any) -> list[Any]:
        cast = [backend.cast(each, dtype) for each, dtype in zip(tensors, dtypes, strict=True)]
        args, kwargs = trees.refilled(given, lambda leaf: isinstance(leaf, StagedArray), cast)
        returned[:] = [function(*args, **kwargs)]
        return [leaf for leaf in trees.leaves(returned[0]) if frameworks.owner(leaf)]

    operands = tuple(array.read() for array in arrays)
    specs = [Spec(tuple(map(sizes.pinned, array.shape)), array.dtype) for array in arrays]
    # In a context of its own, an op of gradmend's that the call reaches works as it does outside.
    described = Context().run(backend.describe_call, of_tensors, specs)
    structure = returned[0]
    others = [leaf for leaf in trees.leaves(structure) if not frameworks.owner(leaf)]
    if not described or not all(isinstance(leaf, _DESCRIBED) for leaf in others):
        raise Unsupported(f"`{name}` returns something other than tensors")

    def with_sizes(*tensors: Any) -> list[Any]:
        found = Context().run(of_tensors, *tensors)
        shapes = (
            zip(backend.shape(each), spec.shape, strict=True) for each, spec in zip(found, described, strict=True)
        )
        return [*found, *(size for shape in shapes for size, known in shape if known is None)]

    results = _emitted(with_sizes, operands, described)
    b.frameworks.add(framework)
    for result in results:
        if framework in DIALECTS and origins.package_of(function) != "keras":
            result.dialect = framework if result.shape else ""
        else:
            result.immutable = True
    return trees.refilled(structure, lambda leaf: frameworks.owner(leaf) is not None, results)


def _emitted(run: Any, operands: tuple[Value, ...], described: list[Spec]) -> list[Any]:
    b, unknown, tensors = builder(), [], []
    for spec in described:
        if spec.dtype.kind not in "biuf":
            raise Unsupported(f"tensors of type {spec.dtype} are not compiled")
        fresh = [Value((), INT, 0) for size in spec.shape if size is None]
        unknown += fresh
        symbols = map(sizes.symbol, fresh)
        tensors.append(
            Value(tuple(next(symbols) if size is None else size for size in spec.shape), held_as(spec.dtype))
        )
    b.add(Op("external", operands, (*tensors, *unknown), {"call": run}, b.site))
    arrays = [b.from_value(value) for value in tensors]
    for array, spec in zip(arrays, described, strict=True):
        array.dtype = HALF_INPUT if spec.dtype == HALF_INPUT else spec.dtype
    return arrays
