"""Rewrites a captured graph in the dialect: independent loops become axes, and branches become masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradmend.compiler.backends.framework import dialect, idioms, lifting, recurrences, reductions, writes
from gradmend.compiler.backends.framework.environment import Environment, sizes_given_by
from gradmend.compiler.backends.framework.lanes import Lane, Lifted
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Block, Branch, Graph, Op, Value, written_by
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.sizes import Dim, symbol
from gradmend.compiler.ir.types import BOOL, INT
from gradmend.compiler.transforms.fourier import with_complex_ffts


def vectorised(graph: Graph, known: Sequence[int | None]) -> Graph:
    """`known` has each of the graph's sizes, or None where it must stay symbolic."""
    v = Vectoriser(graph := with_complex_ffts(graph))
    program = v.builder.scopes[0]
    least, v.premises = _least_sizes(graph)
    for size, number in zip(graph.sizes, known, strict=True):
        program.sizes.append(Value((), INT, least[size]))
        v.bind(size, symbol(program.sizes[-1]) if number is None else number)
    for value in graph.inputs:
        program.inputs.append(Value(v.shape(value), value.dtype))
        v.values[value] = Lifted(program.inputs[-1])
        if value.kind == "int" and not value.shape:
            v.name_integer(value)
    v.block(idioms.prepared(v.lengths.checked(graph)))
    program.outputs = [v.exact(output) for output in graph.outputs]
    program.constant = {new for old, new in zip(graph.inputs, program.inputs, strict=True) if old in graph.constant}
    dialect.prune(program)
    return program


def _least_sizes(graph: Graph) -> tuple[dict[Value, int], set[Op]]:
    """The lower bounds that the graph checks, such as that a batch has a first row, and the tests behind them."""
    made = {op.results[0]: op for op in graph.body if isinstance(op, Op) and op.results}

    def dim_of(value: Value) -> Dim:
        op = made.get(value)
        if op is not None and op.name in ("size", "const"):
            return op.params["dim"] if op.name == "size" else int(op.params["value"])
        return symbol(value)

    least = dict.fromkeys(graph.sizes, 0)
    tests: dict[Value, Op] = {}
    for check in graph.body:
        test = made.get(check.operands[0]) if isinstance(check, Op) and check.name == "require" else None
        if test and test.name in ("less", "less_equal") and not test.result.shape and test.operands[0].kind == "int":
            gap = dim_of(test.operands[1]) - dim_of(test.operands[0]) - (test.name == "less")
            for size in graph.sizes:
                if isinstance(bound := symbol(size) - gap, int) and bound > least[size]:
                    least[size], tests[size] = bound, test
    return least, set(tests.values())


class Vectoriser(Environment):
    def block(self, block: Block) -> None:
        for node in block:
            self.builder.site = node.site or self.builder.site
            if isinstance(node, Op):
                self.op(node)
            elif isinstance(node, Branch):
                self.branch(node)
            elif reason := self.schedule.why_in_order(node):
                recurrences.run(self, node, reason)
            else:
                assert node.count is not None
                with self.all_iterations(node, Lane(self.physical(node.count))) as runs:
                    self.block(node.body if runs else [])

    def branch(self, branch: Branch) -> None:
        # A contest under a guard leaves its result to the code after it.
        self.values.update(
            {
                r: self.space.number(False, BOOL)
                for op in branch.then
                if isinstance(op, Op) and op.name == "store"
                for r in op.results
            }
        )
        condition = self.get(branch.condition)
        for arm, mask in ((branch.then, condition), (branch.otherwise, self.space.each("logical_not", condition))):
            with self.within(mask) as runs:
                self.block(arm if runs else [])

    def op(self, op: Op) -> None:
        if written_by(op):
            writes.perform(self, op)
        elif op.name == "require":
            holds = self.get(op.operands[0])
            holds = lifting.cleared(self, holds, op.operands[0].shape, tuple(range(len(holds.shape))), True)
            everywhere = reductions.reduced(self.builder, holds.value, "all", tuple(range(len(holds.value.shape))))
            if self.builder.filling(everywhere) is not True:
                self.builder.add(replace(op, operands=(everywhere,), site=op.site or self.builder.site))
        elif op.name == "call":
            self.call(op)
        elif self.is_proven(op):
            self.values[op.result] = self.space.number(True, BOOL)
        else:
            results = (lifting.elementwise if op.name in ELEMENTWISE else lifting.RULES[op.name])(self, op)
            self.values.update(zip(op.results, results if isinstance(results, list) else [results], strict=True))
            if op.name == "alloc":
                self.homes[op.result] = self.lanes, self.mask
            elif op.name == "size":
                self.dims[op.result] = self.dim(op.params["dim"])
            elif op.results[0].kind == "int" and not op.results[0].shape:
                self.name_integer(op.result)

    def is_proven(self, op: Op) -> bool:
        if op.name not in ("less", "less_equal", "equal") or op in self.premises:
            return False
        a, b = (self.dims.get(operand) for operand in op.operands)
        if a is None or b is None:
            return False
        return a == b if op.name == "equal" else sizes.at_most(a + (op.name == "less"), b)

    def call(self, op: Op) -> None:
        """A call keeps its number in place of its routine, so that the program can serve other captures."""
        if self.lanes or self.mask is not None:
            raise Unsupported(
                f"`{op.params['routine'].name}` is called under a condition that depends on the data", op.site
            )
        operands, routine = tuple(map(self.exact, op.operands)), op.params["routine"]
        given = {size: Value((), INT, 0) for size in sizes_given_by(op)}
        for size, new in given.items():
            self.bind(size, symbol(new))
        results = tuple(given.get(result) or Value(self.shape(result), result.dtype) for result in op.results)
        number = [each.params["routine"] for each in self.calls].index(routine)
        params = {"number": number, "is_ordered": routine.is_ordered, "needs_framework": routine.needs_framework}
        self.builder.add(Op(op.name, operands, results, params | {"may_drop": routine.may_drop}, op.site))
        for old, new in zip(op.results, results, strict=True):
            if old not in given:
                self.values[old] = Lifted(new)
                if old.kind == "int" and not old.shape:
                    self.name_integer(old)
