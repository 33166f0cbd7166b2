"""The recorded route as an op: tensors in and out, eager or staged."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from gradmend import frameworks
from gradmend._usercode import user_line
from gradmend.compiler import state, trees
from gradmend.compiler.backend import Backend, HostFunction, Pullback, Spec, backend_for
from gradmend.compiler.backends.python import probe
from gradmend.compiler.backends.python.record import Invocation, Record, is_gap
from gradmend.compiler.backends.python.recorder import current, is_numeric
from gradmend.compiler.backends.python.stores import Found
from gradmend.compiler.backends.python.surroundings import Pinned, own_attribute
from gradmend.compiler.errors import NotDifferentiableError, Unsupported
from gradmend.compiler.frontend import origins
from gradmend.compiler.frontend.tracing.inputs import is_array, result_model, spec_of
from gradmend.compiler.ir.types import FLOAT64, held_as

_MOST_PASSES = 8
# For each graph that is being staged, the objects on which calls so far have left differentiated values.
_carried: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()


class _Staged(BaseException):
    """A tensor has no values yet. Not an `Exception`, so that the user's own `except` lets it pass."""


def run(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    output_shape: Any = None,
    reads_only_arguments: bool = False,
    on_run: Callable[[int], None] | None = None,
) -> Any:
    """What `function` returns, as tensors with a gradient; as NumPy arrays if it meets no tensor.

    With `reads_only_arguments` and `output_shape`, a staged graph needs no probe. Raises `Unsupported` where the
    host cannot be called.
    """
    invocation = Invocation(function, args, kwargs, on_run)
    if tensors := invocation.tensors():
        _backend(tensors)
    record = Record(invocation, _concrete)
    try:
        for tensor in tensors:
            record.recorder.tensor(tensor)
        record.run()
    except _Staged:
        pass
    else:
        return _eager(record, output_shape)
    return _staged(invocation, output_shape, reads_only_arguments)


def host_function(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Any]
) -> HostFunction:
    """`function`, with inputs that stand for `tensors` wherever it meets them. NumPy arrays can be among them."""
    return _Host(Invocation(function, args, kwargs), tensors, user_line())


def _concrete(tensor: Any) -> np.ndarray:
    values = backend_for(frameworks.owner(tensor) or "").concrete(tensor)
    if values is None:
        raise _Staged
    return values


def _backend(tensors: Sequence[Any]) -> Backend:
    owners = sorted({frameworks.owner(tensor) or "" for tensor in tensors})
    if len(owners) > 1:
        raise NotDifferentiableError(f"{user_line()}: no gradient can pass between tensors of {' and '.join(owners)}")
    backend = backend_for(owners[0])
    if barrier := backend.host_barrier(tensors):
        raise Unsupported(barrier)
    return backend


def _model(invocation: Invocation, tensors: Sequence[Any]) -> Any:
    """An array with the dtype that float results take."""
    return result_model(list(filter(is_array, trees.leaves((tuple(invocation.args), invocation.kwargs)))), tensors)


def _result_dtype(invocation: Invocation, tensors: Sequence[Any]) -> tuple[np.dtype[Any], Any]:
    """The dtype that the host returns, and the framework's own, which may be bfloat16."""
    model = _model(invocation, tensors)
    return held_as(spec_of(model).dtype), model.dtype


def _eager(record: Record, output_shape: Any) -> Any:
    invocation, tensors = record.invocation, record.tensors
    if output_shape is not None:
        _verify(record, probe.declared_shapes(invocation, output_shape)[1], user_line(), True, record.result_count)
    if not tensors:
        results = record.results(_model(invocation, []).dtype)
        return trees.refilled(record.structure, is_gap, [result[()] for result in results])
    host_dtype, dtype = _result_dtype(invocation, tensors)
    results = record.results(host_dtype)
    specs = [Spec(result.shape, result.dtype) for result in results]

    def already_run(inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], Pullback]:
        return results, lambda cotangents: record.gradients(cotangents, tensors)

    return _op(already_run, probe.Plan(record.structure, specs, tensors, {}, record.spoilt, record), dtype)


def _staged(invocation: Invocation, output_shape: Any, reads_only_arguments: bool) -> Any:
    # The graph must not see what is done to the arguments after it was traced.
    copies: dict[int, np.ndarray] = {}
    given = (tuple(invocation.args), invocation.kwargs)
    args, kwargs = trees.mapped(lambda a: copies.setdefault(id(a), a.copy("K")) if is_numeric(a) else a, given)
    invocation = invocation._replace(args=args, kwargs=kwargs)
    if reads_only_arguments and output_shape is not None:
        tensors = list({id(tensor): tensor for tensor in invocation.tensors()}.values())
        plan = probe.Plan(*probe.declared(invocation, output_shape, None), tensors, {}, {}, None)
    else:
        plan = probe.plan(invocation, output_shape)
    host_dtype, dtype = _result_dtype(invocation, plan.tensors)
    count = sum(map(is_gap, trees.leaves(plan.structure)))
    specs = [Spec(shape, host_dtype if kind.kind == "f" else kind) for shape, kind in plan.outputs[:count]]
    specs += plan.outputs[count:]
    stores = plan.record.stores if plan.record else []
    _refuse_carrying_twice(plan)
    host = _Host(invocation, plan.tensors, user_line(), plan.pinned, plan.spoilt, stores)
    host.promise(specs, declared=output_shape is not None)
    return _op(host, plan._replace(outputs=specs), dtype)


def _refuse_carrying_twice(plan: probe.Plan) -> None:
    """On the host, state passes from one call to the next as plain numbers."""
    if plan.record is None or not plan.record.carried:
        return
    trace = next((found for each in plan.tensors if (found := state.keeper_of(each).trace_of(each))), None)
    earlier = set() if trace is None else _carried.setdefault(trace, set())
    if earlier & plan.record.carried:
        raise NotDifferentiableError(
            f"{user_line()}: the function keeps differentiated values in a NumPy array or a Python number from one "
            "call to the next, and in a staged graph no gradient can pass that way. Pass the state in and return it."
        )
    earlier |= plan.record.carried


def _op(host: HostFunction, plan: probe.Plan, dtype: Any) -> Any:
    backend, record = _backend(plan.tensors), plan.record
    stores = stores_of(record) if record is not None else []
    written, count = state.written_by(stores), sum(map(is_gap, trees.leaves(plan.structure)))

    def given(tensor: Any) -> Any:
        tensor_in = state.as_input(
            tensor, id(tensor) in written, lambda: record is None or id(tensor) in record.reached_by(range(count))
        )
        return _guarded(backend, backend.read(tensor_in), plan.spoilt.get(id(tensor)))

    outputs = backend.host_call(host, list(map(given, plan.tensors)), plan.outputs) if plan.outputs else []
    pairs = zip(outputs[:count], plan.outputs, strict=False)
    results = [backend.cast(result, dtype) if spec.dtype.kind == "f" else result for result, spec in pairs]
    if record is not None and stores:
        sources: dict[Hashable, Any] = {id(each): each for each in plan.tensors}
        sources.update(record.recorder.arrays_written.items())
        state.put_in_place(stores, outputs[count:], sources, results)
    return trees.refilled(plan.structure, is_gap, results)


def stores_of(record: Record) -> list[state.Store]:
    """The stores, with what each value has a derivative by. Many share one answer, since each costs a pass."""
    places = range(record.result_count, len(record.outputs))
    shared = record.reached_by(places) if len(places) > _MOST_PASSES else None
    remaining = iter(places)

    def completed(leaf: Any) -> Any:
        if not isinstance(leaf, state.Stored):
            return leaf
        place = next(remaining)
        return replace(leaf, reaches=record.reached_by([place]) if shared is None else shared)

    return [each.store._replace(structure=trees.mapped(completed, each.store.structure)) for each in record.stores]


def _guarded(backend: Backend, tensor: Any, error: Exception | None) -> Any:
    """`tensor`, through an op that raises `error` if the framework asks for its gradient."""
    if error is None:
        return tensor

    def refuse(cotangents: Sequence[np.ndarray]) -> NoReturn:
        raise error

    shape, dtype = backend.spec(tensor)
    outputs = [(shape, np.promote_types(dtype, np.float32))]
    return backend.host_call(lambda inputs: ([np.array(inputs[0], outputs[0][1])], refuse), [tensor], outputs)[0]


def _verify(
    record: Record, shapes: Sequence[Sequence[int | None]], line: str, declared: bool, count: int | None = None
) -> None:
    got = [output.shape for output in record.outputs[:count]]
    if list(map(len, got)) == list(map(len, shapes)) and all(
        promised in (None, size) for pair in zip(shapes, got, strict=True) for promised, size in zip(*pair, strict=True)
    ):
        return
    source = "`output_shape` says" if declared else "the staged graph was built for"
    raise ValueError(
        f"{line}: `{origins.name_of(record.invocation.function)}` returned {', '.join(map(str, got)) or 'nothing'}, "
        f"but {source} {', '.join(map(str, shapes))}. Give `output_shape=` with None for each size that varies."
    )


class _Host:
    def __init__(
        self,
        invocation: Invocation,
        tensors: Sequence[Any],
        line: str,
        pinned: Pinned | None = None,
        guarded: Collection[int] = (),
        stores: Sequence[Found] = (),
    ) -> None:
        self._invocation = invocation
        self._tensors = list(tensors)
        self._line = line
        self._pinned = pinned
        self._guarded = guarded
        self._keys = [each.key for each in stores]
        self._places = [each.place for each in stores if each.place is not None]
        self._promised: list[Spec] | None = None
        self._declared = False

    def promise(self, outputs: list[Spec], declared: bool) -> None:
        self._promised, self._declared = outputs, declared

    def __call__(self, inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], Pullback]:
        values = {id(tensor): np.asarray(array) for tensor, array in zip(self._tensors, inputs, strict=True)}

        def fetch(tensor: Any) -> np.ndarray:
            if id(tensor) not in values:
                raise current().refuse(
                    "this line reads a tensor that was not there when the graph was traced, so it would get no "
                    "gradient. Pass it to the function as an argument."
                )
            return values[id(tensor)]

        sources = [tensor for tensor in self._tensors if isinstance(tensor, np.ndarray)]
        record = Record(self._invocation, fetch, sources=sources, pinned=self._pinned, staged_stores=self._keys)
        # The graph has made those stores already, so the function must find what it found then, and leave no mark.
        now = [own_attribute(place.owner, place.name) for place in self._places]
        try:
            for place in self._places:
                place.put(place.old)
            record.run()
        finally:
            for place, value in zip(self._places, now, strict=True):
                place.put(value)
        for key in record.spoilt.keys() - self._guarded:
            raise record.spoilt[key]
        results = record.results(FLOAT64) if self._promised is None else self._as_promised(record, self._promised)
        return results, lambda cotangents: record.gradients(cotangents, self._tensors)

    def _as_promised(self, record: Record, specs: list[Spec]) -> list[np.ndarray]:
        _verify(record, [spec.shape for spec in specs], self._line, self._declared)
        pairs = list(zip(record.outputs, specs, strict=True))
        if not all(np.can_cast(output.dtype, spec.dtype, "same_kind") for output, spec in pairs):
            raise ValueError(
                f"{self._line}: `{origins.name_of(self._invocation.function)}` returned a float where it returned "
                "an integer while the graph was traced. Return a float on every path."
            )
        with np.errstate(over="ignore"):
            return [output.astype(spec.dtype) for output, spec in pairs]
