"""The recorded route as an op: tensors in and out, eager or staged."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import numpy as np

from gradmend import frameworks
from gradmend._usercode import user_line
from gradmend.compiler import trees
from gradmend.compiler.backend import Backend, HostFunction, Pullback, Spec, backend_for
from gradmend.compiler.backends.python import probe
from gradmend.compiler.backends.python.record import Invocation, Record, is_gap
from gradmend.compiler.backends.python.recorder import current, is_numeric
from gradmend.compiler.backends.python.surroundings import Pinned
from gradmend.compiler.errors import NotDifferentiableError, Unsupported
from gradmend.compiler.frontend import origins
from gradmend.compiler.frontend.tracing.inputs import is_array, result_model, spec_of
from gradmend.compiler.ir.types import FLOAT64, held_as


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
        _verify(record, probe.declared_shapes(invocation, output_shape)[1], user_line(), declared=True)
    if not tensors:
        results = record.results(_model(invocation, []).dtype)
        return trees.refilled(record.structure, is_gap, [result[()] for result in results])
    host_dtype, dtype = _result_dtype(invocation, tensors)
    results = record.results(host_dtype)
    specs = [Spec(result.shape, result.dtype) for result in results]

    def already_run(inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], Pullback]:
        return results, lambda cotangents: record.gradients(cotangents, tensors)

    return _op(already_run, probe.Plan(record.structure, specs, tensors, {}, record.spoilt), dtype)


def _staged(invocation: Invocation, output_shape: Any, reads_only_arguments: bool) -> Any:
    # The graph must not see what is done to the arguments after it was traced.
    copies: dict[int, np.ndarray] = {}
    given = (tuple(invocation.args), invocation.kwargs)
    args, kwargs = trees.mapped(lambda a: copies.setdefault(id(a), a.copy("K")) if is_numeric(a) else a, given)
    invocation = invocation._replace(args=args, kwargs=kwargs)
    if reads_only_arguments and output_shape is not None:
        tensors = list({id(tensor): tensor for tensor in invocation.tensors()}.values())
        plan = probe.Plan(*probe.declared(invocation, output_shape, None), tensors, {}, {})
    else:
        plan = probe.plan(invocation, output_shape)
    host_dtype, dtype = _result_dtype(invocation, plan.tensors)
    specs = [Spec(shape, host_dtype if kind.kind == "f" else kind) for shape, kind in plan.outputs]
    host = _Host(invocation, plan.tensors, user_line(), plan.pinned, plan.spoilt)
    host.promise(specs, declared=output_shape is not None)
    return _op(host, plan._replace(outputs=specs), dtype)


def _op(host: HostFunction, plan: probe.Plan, dtype: Any) -> Any:
    backend = _backend(plan.tensors)
    if not plan.outputs:
        return plan.structure
    inputs = [_guarded(backend, backend.read(tensor), plan.spoilt.get(id(tensor))) for tensor in plan.tensors]
    results = backend.host_call(host, inputs, plan.outputs)
    pairs = zip(results, plan.outputs, strict=True)
    cast = [backend.cast(result, dtype) if spec.dtype.kind == "f" else result for result, spec in pairs]
    return trees.refilled(plan.structure, is_gap, cast)


def _guarded(backend: Backend, tensor: Any, error: Exception | None) -> Any:
    """`tensor`, through an op that raises `error` if the framework asks for its gradient."""
    if error is None:
        return tensor

    def refuse(cotangents: Sequence[np.ndarray]) -> NoReturn:
        raise error

    shape, dtype = backend.spec(tensor)
    outputs = [(shape, np.promote_types(dtype, np.float32))]
    return backend.host_call(lambda inputs: ([np.array(inputs[0], outputs[0][1])], refuse), [tensor], outputs)[0]


def _verify(record: Record, shapes: Sequence[Sequence[int | None]], line: str, declared: bool) -> None:
    got = [output.shape for output in record.outputs]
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
    ) -> None:
        self._invocation = invocation
        self._tensors = list(tensors)
        self._line = line
        self._pinned = pinned
        self._guarded = guarded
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
        record = Record(self._invocation, fetch, sources=sources, pinned=self._pinned)
        record.run()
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
