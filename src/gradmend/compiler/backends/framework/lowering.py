"""One call of a captured graph on a framework's tensors."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from gradmend.compiler.backend import backend_for
from gradmend.compiler.backends.framework.builder import DTYPES
from gradmend.compiler.backends.framework.emitter import Emitter
from gradmend.compiler.backends.framework.ops import Size, Tensor, ops_for
from gradmend.compiler.backends.framework.plan import plan_for
from gradmend.compiler.backends.framework.vectoriser import CALLS
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.graph import Graph, Op, ops_in
from gradmend.compiler.ir.sizes import values_in


def lower(
    graph: Graph, sizes: Sequence[Size], inputs: Sequence[Tensor], framework: str, float_dtype: np.dtype[Any]
) -> list[Tensor]:
    """The graph's outputs as the framework's own ops. `Unsupported` says that this route cannot take it.

    `sizes` are ints or scalar tensors, in the order of `graph.sizes`. Half precision is computed in float32.
    """
    return _Lowering(graph, sizes, inputs, framework, np.dtype(float_dtype)).outputs()


class _Lowering:
    def __init__(
        self, graph: Graph, sizes: Sequence[Size], inputs: Sequence[Tensor], framework: str, dtype: np.dtype[Any]
    ) -> None:
        self.backend = backend_for(framework)
        self.inputs = [self.backend.read(tensor) for tensor in inputs]
        self.working = np.promote_types(dtype, np.float32)
        # bfloat16 is reported as float16, so the inputs have to say which it is.
        halves = (x.dtype for x in self.inputs if self.backend.spec(x).dtype == dtype)
        self.half = next(halves, dtype) if dtype != self.working else None
        self.ops = ops_for(framework, self.inputs, self.working)
        self.sizes = [int(size) if isinstance(size, int | np.integer) else self.ops.to_size(size) for size in sizes]
        self.plan = plan_for(graph, [size if isinstance(size, int) else None for size in self.sizes])
        self.calls = [op for op in ops_in(graph.body) if op.name in CALLS]
        self.never = {op.result for op in ops_in(self.plan.program.body) if op.name == "const"}
        # The checks whose outcome is not known until staged code runs.
        self.pending: list[tuple[Tensor, str]] = []

    def outputs(self) -> list[Tensor]:
        ops, plan = self.ops, self.plan
        inputs = [ops.cast(x, value.kind) for x, value in zip(self.inputs, plan.program.inputs, strict=True)]
        if plan.is_pure:
            outputs, outcomes = ops.compiled(_pure(self), plan.compiled)(*inputs)
            for check, holds in zip(plan.checks, outcomes, strict=True):
                self.check(check, holds)
        else:
            emitter = Emitter(ops, plan.guards, self.outside)
            emitter.sizes.update(zip(plan.program.sizes, self.sizes, strict=True))
            outputs = emitter.run(plan.program, inputs)
        floats = [n for n, value in enumerate(plan.program.outputs) if value.kind == "float"]
        outputs = self.connected(list(outputs), inputs, floats)
        if self.pending and (checked := ops.asserted(self.pending, outputs)) is not None:
            outputs = checked
        elif self.pending:
            # Compiled code cannot raise, and must not pass for right either.
            passed = reduce(lambda a, b: ops.elementwise("logical_and", a, b), (holds for holds, _ in self.pending))
            poison = ops.elementwise("where", passed, *(ops.constant(np.asarray(x), "float") for x in (1, np.nan)))
            outputs = [ops.elementwise("multiply", x, poison) if n in floats else x for n, x in enumerate(outputs)]
        outputs = [ops.handed_over(x, n in plan.guards.shared_outputs) for n, x in enumerate(outputs)]
        return [self.narrowed(x) if n in floats else x for n, x in enumerate(outputs)]

    def narrowed(self, x: Tensor) -> Tensor:
        return x if self.half is None else self.backend.cast(x, self.half)

    def connected(self, outputs: list[Tensor], inputs: list[Tensor], floats: list[int]) -> list[Tensor]:
        """Adds the sum of none of an input's elements, so that its gradient is zeros and not missing."""
        ops, plan = self.ops, self.plan
        sources = [n for n, x in enumerate(plan.program.inputs) if x.kind == "float" and x not in plan.program.constant]
        for n in floats:
            for source in {*plan.guards.loose_inputs, *sources[: n in plan.guards.loose_outputs]}:
                nothing = ops.slice(ops.reshape(inputs[source], [1, *ops.shape(inputs[source])]), [slice(0, 0, 1)])
                zero = ops.reduce(nothing, "sum", range(len(plan.program.inputs[source].shape) + 1))
                outputs[n] = ops.elementwise("subtract", outputs[n], zero)
        return outputs

    def check(self, op: Op, holds: Tensor) -> None:
        known = np.False_ if op.operands[0] in self.never else self.backend.concrete(holds)
        message = op.params["message"]
        located = f"{message} at {op.site.quoted()}" if op.site else message
        if known is None:
            self.pending.append((holds, f"{op.params['error'].__name__}: {located}"))
        elif not known:
            raise Unsupported(message, op.site) if op.params["assumed"] else op.params["error"](located)

    def outside(self, emitter: Emitter, op: Op, operands: list[Tensor]) -> Sequence[Tensor]:
        if op.name == "require":
            self.check(op, operands[0])
            return []
        params = self.calls[op.params["number"]].params
        if op.name == "external":
            given = [self.narrowed(x) if v.kind == "float" else x for x, v in zip(operands, op.operands, strict=True)]
            results = params["call"](*given)
        else:
            own = set(op.results)
            types = [
                (
                    [emitter.size(dim) if own.isdisjoint(values_in(dim)) else None for dim in result.shape],
                    self.working if result.kind == "float" else np.dtype(DTYPES[result.kind]),
                )
                for result in op.results
            ]
            results = self.backend.host_call(params["function"], operands, types)
        return [self.adopted(x, result.kind) for x, result in zip(results, op.results, strict=True)]

    def adopted(self, x: Any, kind: Any) -> Tensor:
        return (
            self.ops.constant(np.asarray(x), kind) if isinstance(x, int) else self.ops.cast(self.backend.read(x), kind)
        )


def _pure(call: _Lowering) -> Any:
    """The program as a function that hands its checks back. It holds on to none of this call's tensors."""
    ops, plan, never = call.ops, call.plan, call.never
    for check in plan.checks:
        if check.operands[0] in never:
            call.check(check, None)

    def run(*inputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        emitter = Emitter(ops, plan.guards, lambda *_: [])
        return emitter.run(plan.program, inputs), [emitter.tensors[check.operands[0]] for check in plan.checks]

    return run
