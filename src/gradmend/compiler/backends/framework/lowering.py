"""One call of a captured graph on a framework's tensors."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from gradmend.compiler.backend import backend_for
from gradmend.compiler.backends.framework import dialect
from gradmend.compiler.backends.framework.emitter import Emitter, Outside
from gradmend.compiler.backends.framework.ops import Size, Tensor, ops_for
from gradmend.compiler.backends.framework.plan import outline_of, plan_for
from gradmend.compiler.backends.framework.pointwise import number_like
from gradmend.compiler.backends.framework.widths import LARGEST_INT32
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.graph import Graph, Op, Value
from gradmend.compiler.ir.ops.calls import Arrays, Pullback, Routine
from gradmend.compiler.ir.sizes import values_in
from gradmend.compiler.ir.types import BOOL, FLOAT32, FLOAT64, INT, DType

_TOO_LARGE = "an integer result needs 64 bits, which JAX has only with `jax_enable_x64`"
_FITS = Op("require", (Value((), BOOL),), (), {"error": OverflowError, "message": _TOO_LARGE, "assumed": False})


def lower(graph: Graph, sizes: Sequence[Size], inputs: Sequence[Tensor], framework: str) -> list[Tensor]:
    """The graph's outputs as the framework's own ops. `Unsupported` says that this route cannot take it.

    `sizes` are ints or scalar tensors, in the order of `graph.sizes`.
    """
    return _Lowering(graph, sizes, inputs, framework).outputs()


class _Lowering:
    def __init__(self, graph: Graph, sizes: Sequence[Size], inputs: Sequence[Tensor], framework: str) -> None:
        self.backend = backend_for(framework)
        self.is_narrow = not self.backend.has_64_bits()
        keeps_digits = [self.is_narrow and isinstance(each, np.ndarray) and each.itemsize == 8 for each in inputs]
        self.inputs = [
            each if kept else self.backend.read(each) for each, kept in zip(inputs, keeps_digits, strict=True)
        ]
        self.ops = ops_for(framework, self.inputs)
        self.sizes = [int(size) if isinstance(size, int | np.integer) else self.ops.to_size(size) for size in sizes]
        self.plan = plan_for(graph, list(map(_static, self.sizes)))
        self.is_narrow &= self.plan.needs_64_bits or any(keeps_digits)
        self.routines = outline_of(graph).routines
        # The checks whose outcome is not known until staged code runs.
        self.pending: list[tuple[Tensor, str]] = []

    def outputs(self) -> list[Tensor]:
        ops, plan = self.ops, self.plan
        pairs = zip(self.inputs, plan.program.inputs, strict=True)
        inputs = [x if isinstance(x, np.ndarray) else ops.cast(x, value.dtype) for x, value in pairs]
        if self.is_narrow:
            outputs = self.in_slices(inputs)
        elif plan.is_pure:
            outputs, outcomes = ops.compiled(_pure(self), plan.compiled)(*inputs)
            for check, holds in zip(plan.checks, outcomes, strict=True):
                self.check(check, holds)
        else:
            outputs = self.emitter(self.outside).run(plan.program, inputs)
        floats = [n for n, value in enumerate(plan.program.outputs) if value.kind == "float"]
        outputs = self.connected(list(outputs), inputs, floats)
        if self.pending and (checked := ops.asserted(self.pending, outputs)) is not None:
            outputs = checked
        elif self.pending:
            outputs = self.poisoned(outputs, floats)
        return [ops.handed_over(x, n in plan.guards.shared_outputs) for n, x in enumerate(outputs)]

    def emitter(self, outside: Outside) -> Emitter:
        emitter = Emitter(self.ops, self.plan.guards, outside)
        emitter.sizes.update(zip(self.plan.program.sizes, self.sizes, strict=True))
        return emitter

    def poisoned(self, outputs: list[Tensor], floats: list[int]) -> list[Tensor]:
        """Where compiled code cannot raise, a failed check must not pass for right either."""
        if not floats:
            raise Unsupported(f"compiled code cannot raise {self.pending[0][1]}, and no float result could show it")
        ops = self.ops
        passed = reduce(partial(ops.elementwise, "logical_and"), (holds for holds, _ in self.pending))

        def poison(x: Tensor) -> Tensor:
            factor = ops.elementwise("where", passed, number_like(ops, x, 1), number_like(ops, x, np.nan))
            return ops.elementwise("multiply", x, factor)

        return [poison(x) if n in floats else x for n, x in enumerate(outputs)]

    def in_slices(self, inputs: list[Tensor]) -> list[Tensor]:
        """For a framework of 32 bits. All that leads up to a call is one op, with 64 bits inside."""
        program, emitter = self.plan.program, self.emitter(self.outside)
        known = emitter.tensors
        known.update(zip(program.inputs, inputs, strict=True))
        ops, start = dialect.ops_of(program), 0
        if any(op.name == "call" and op not in ops for op in dialect.all_ops(program)):
            raise Unsupported("a loop with a call in it needs 64 bits, which JAX has only with `jax_enable_x64`")
        for stop in [*(n for n, op in enumerate(ops) if op.name == "call"), len(ops)]:
            checks = [op for op in ops[start:stop] if op.name == "require"]
            handed = list(ops[stop].operands) if stop < len(ops) else program.outputs
            calls_host = stop < len(ops) and not ops[stop].params["needs_framework"]
            if calls_host and any(x.dtype == FLOAT64 for x in (*handed, *ops[stop].results)):
                raise Unsupported("float64 values pass between machine code and a framework that has none")
            later = {*program.outputs, *(value for op in ops[stop:] for value in dialect.needs(op))}
            reused = [x for op in ops[start:stop] for x in op.results if x in later and x.dtype in (BOOL, FLOAT32)]
            wanted = [*handed, *(op.operands[0] for op in checks), *reused]
            found = dict(zip(wanted, self.slice_of(ops[:stop], known, wanted, len(handed)), strict=True))
            known.update((value, found[value]) for value in reused)
            for check in checks:
                self.check(check, found[check.operands[0]])
            if stop < len(ops):
                results = self.outside(emitter, ops[stop], [found[value] for value in handed])
                known.update(zip(ops[stop].results, results, strict=True))
            start = stop + 1
        return [found[value] for value in program.outputs]

    def slice_of(self, ops: list[Op], known: dict[Value, Tensor], wanted: list[Value], handed: int) -> list[Tensor]:
        """The `wanted` values, computed from the `known` ones. The first few are checked to fit in 32 bits."""
        part = Graph(body=[op for op in ops if op.results and known.keys().isdisjoint(op.results)], outputs=wanted)
        dialect.prune(part)
        used = {*wanted, *(value for op in dialect.ops_of(part) for value in dialect.needs(op))}
        part.inputs = [value for value in known if value in used]
        tensor_ops, guards, sizes = self.ops, self.plan.guards, dict(self.emitter(self.outside).sizes)

        def run(*tensors: Tensor) -> list[Tensor]:
            inner = Emitter(tensor_ops, guards, lambda *_: [])
            inner.sizes = sizes
            results = inner.run(part, list(map(tensor_ops.cast, tensors, (value.dtype for value in part.inputs))))
            limit, minus_one = (tensor_ops.constant(np.asarray(each), INT) for each in (LARGEST_INT32, -1))
            fits = []
            for value, x in zip(wanted[:handed], results, strict=False):
                if value.kind == "int":
                    size = tensor_ops.elementwise("maximum", x, tensor_ops.elementwise("subtract", minus_one, x))
                    within = tensor_ops.elementwise("less_equal", size, limit)
                    fits.append(tensor_ops.reduce(within, "all", range(len(value.shape))))
            return [*results, *fits]

        cache = self.plan.compiled.setdefault(len(ops), {}) if None not in map(_static, self.sizes) else {}
        results = list(self.ops.with_64_bits(run, cache)(*(known[value] for value in part.inputs)))
        for holds in results[len(wanted) :]:
            self.check(_FITS, holds)
        return results[: len(wanted)]

    def connected(self, outputs: list[Tensor], inputs: list[Tensor], floats: list[int]) -> list[Tensor]:
        """Adds the sum of none of an input's elements, so that its gradient is zeros and not missing."""
        ops, plan = self.ops, self.plan
        sources = [n for n, x in enumerate(plan.program.inputs) if x.kind == "float" and x not in plan.program.constant]
        for n in floats:
            for source in {*plan.guards.loose_inputs, *sources[: n in plan.guards.loose_outputs]}:
                nothing = ops.slice(ops.reshape(inputs[source], [1, *ops.shape(inputs[source])]), [slice(0, 0, 1)])
                zero = ops.reduce(nothing, "sum", range(len(plan.program.inputs[source].shape) + 1))
                outputs[n] = ops.elementwise("subtract", outputs[n], ops.cast(zero, ops.dtype(outputs[n])))
        return outputs

    def check(self, op: Op, holds: Tensor) -> None:
        known = np.False_ if op.operands[0] in self.plan.constants else self.backend.concrete(holds)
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
        routine = self.routines[op.params["number"]]
        if routine.needs_framework:
            results = routine.on_tensors(*operands)
        else:
            own = set(op.results)
            types = [
                (
                    [emitter.size(dim) if own.isdisjoint(values_in(dim)) else None for dim in result.shape],
                    result.dtype,
                )
                for result in op.results
            ]
            results = self.on_host(routine, operands, types)
        return [self.adopted(x, result.dtype) for x, result in zip(results, op.results, strict=True)]

    def on_host(self, routine: Routine, operands: list[Tensor], types: Sequence[Any]) -> Sequence[Tensor]:
        if routine.is_differentiable:
            return self.backend.host_call(routine.for_frameworks(), operands, types)
        # A staged graph runs a call only for a result, and an input tells where and when to run it.
        anchor = next(x for x in self.inputs if not isinstance(x, np.ndarray))
        given = list(
            map(self.ops.stop_gradient, [*operands, self.ops.slice(self.ops.reshape(anchor, [-1]), [slice(0, 1, 1)])])
        )
        *results, _ = self.backend.host_call(_Anchored(routine), given, [*types, ([], BOOL)])
        return results

    def adopted(self, x: Any, dtype: DType) -> Tensor:
        return (
            self.ops.constant(np.asarray(x), dtype)
            if isinstance(x, int)
            else self.ops.cast(self.backend.read(x), dtype)
        )


class _Anchored(Routine):
    """A routine with one operand more, which it ignores, and one result more."""

    def __init__(self, routine: Routine) -> None:
        super().__init__(routine.name)
        self.routine, self.is_ordered = routine, routine.is_ordered

    def __call__(self, operands: Arrays) -> tuple[Arrays, Pullback]:
        return [*self.routine(operands[:-1])[0], np.asarray(True)], lambda _: [None] * len(operands)


def _static(size: Size) -> int | None:
    return size if isinstance(size, int) else None


def _pure(call: _Lowering) -> Any:
    """The program as a function that hands its checks back. It holds on to none of this call's tensors."""
    ops, plan = call.ops, call.plan
    for check in plan.checks:
        if check.operands[0] in plan.constants:
            call.check(check, None)

    def run(*inputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        emitter = Emitter(ops, plan.guards, lambda *_: [])
        return emitter.run(plan.program, inputs), [emitter.tensors[check.operands[0]] for check in plan.checks]

    return run
