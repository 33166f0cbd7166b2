"""Rewrites a captured graph in the dialect: independent loops become axes, and branches become masks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from gradmend.compiler.backends.framework import access, dialect, idioms, lifting, recurrences, reductions, writes
from gradmend.compiler.backends.framework.builder import Builder
from gradmend.compiler.backends.framework.lanes import Lane, Lanes, Lifted, Space
from gradmend.compiler.backends.framework.lengths import Lengths
from gradmend.compiler.backends.framework.schedule import Schedule
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Block, Branch, Graph, Loop, Op, Value, ops_in, whole, written_by
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, symbol, values_in
from gradmend.compiler.ir.types import BOOL, INT


def vectorised(graph: Graph, known: Sequence[int | None]) -> Graph:
    """`known` has each of the graph's sizes, or None where it must stay symbolic."""
    v = Vectoriser(graph)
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


class Vectoriser:
    def __init__(self, graph: Graph) -> None:
        self.builder: Builder = Builder()
        self.space: Space = Space(self.builder)
        # A buffer's entry is its present contents.
        self.values: dict[Value, Lifted] = {}
        self.dims: dict[Value, Dim] = {}
        self.lanes: Lanes = ()
        self.mask: Lifted | None = None
        # The lanes and the mask under which each buffer was made.
        self.homes: dict[Value, tuple[Lanes, Lifted | None]] = {}
        # The comparisons that the sizes' bounds come from, and which those bounds therefore must not settle.
        self.premises: set[Op] = set()
        self.calls = [op for op in ops_in(graph.body) if op.name == "call"]
        self.fixed = {*graph.sizes, *(size for op in self.calls for size in _sizes_given_by(op))}
        self.lengths = Lengths(self.fixed.__contains__)
        self.schedule = Schedule(self.lengths.most)

    def bind(self, value: Value, dim: Dim) -> None:
        self.dims[value] = dim
        self.values.pop(value, None)

    def name_integer(self, value: Value) -> None:
        """Lets an integer scalar that has just been computed stand in sizes and positions."""
        x = self.values[value]
        known = self.builder.filling(x.value)
        if known is not None:
            self.dims[value] = known
        else:
            atom = Value((), INT)
            self.dims[value], self.space.atoms[atom] = symbol(atom), x

    def get(self, value: Value) -> Lifted:
        return self.values.get(value) or self.space.integer(self.dims[value])

    def dim(self, dim: Dim) -> Dim:
        try:
            return sizes.substitute(dim, self.dims)
        except ZeroDivisionError:
            # Only code that is not reached divides by zero.
            return 0

    def bound(self, dim: Dim) -> Dim | None:
        """The most that `dim` is in any iteration."""
        if self.space.is_fixed(exact := self.dim(dim)):
            return exact
        most = self.lengths.most(dim)
        return None if most is None else self.dim(most)

    def physical(self, dim: Dim) -> Dim:
        most = self.bound(dim)
        if most is not None:
            return most if most == self.dim(dim) and not isinstance(most, int) else sizes.maximum(most, 0)
        if self.space.lanes_in(self.dim(dim)) or len(self.builder.scopes) > 1:
            raise Unsupported("an array's length depends on the data and has no bound", self.builder.site)
        return self.run_time_size(dim)

    def run_time_size(self, dim: Dim) -> Dim:
        return sizes.maximum(symbol(self.space.integer(self.dim(dim)).value), 0)

    def is_ragged(self, dim: Dim) -> bool:
        return isinstance(dim, Sym) and not self.space.is_fixed(self.dim(dim)) and self.bound(dim) is not None

    def shape(self, value: Value) -> Shape:
        return tuple(map(self.physical, value.shape))

    def axes(self, value: Value) -> Lanes:
        return tuple(map(Lane, self.shape(value)))

    def fitted(self, value: Value, shape: Shape) -> Lifted:
        """`value`, which broadcasts to `shape`, with the same padding as an array of that shape."""
        x = self.get(value)
        pairs = list(zip(value.shape, shape[max(len(shape) - len(value.shape), 0) :], strict=False))
        if not any(own not in (1, other) and (self.is_ragged(own) or self.is_ragged(other)) for own, other in pairs):
            return x
        axes = tuple(Lane(1 if own == 1 else self.physical(other)) for own, other in pairs)
        return self.space.as_array(access.read(self.space, x, [*map(symbol, axes)]), axes)

    def exact(self, value: Value) -> Value:
        """A value outside all loops, with no padding."""
        x = self.get(value).value
        if any(map(self.is_ragged, value.shape)):
            true = (self.run_time_size(dim) if self.is_ragged(dim) else self.physical(dim) for dim in value.shape)
            x = self.builder.load(x, whole(tuple(true)))
        return self.builder.gathered(x)

    @contextmanager
    def within(self, mask: Lifted | None, *lanes: Lane) -> Iterator[bool]:
        """Gives whether anything inside can run."""
        saved = self.mask, self.lanes
        self.mask, self.lanes = self.space.both(self.mask, mask), self.lanes + lanes
        try:
            yield self.mask is None or self.builder.filling(self.mask.value) is not False
        finally:
            self.mask, self.lanes = saved

    @contextmanager
    def all_iterations(self, loop: Loop, lane: Lane) -> Iterator[bool]:
        assert loop.count is not None
        self.bind(loop.index, symbol(lane))
        count = self.dim(loop.count)
        with self.within(None if count == lane.size else self.space.below(symbol(lane), count), lane) as runs:
            yield runs and lane.size != 0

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
        given = {size: Value((), INT, 0) for size in _sizes_given_by(op)}
        for size, new in given.items():
            self.bind(size, symbol(new))
        results = tuple(given.get(result) or Value(self.shape(result), result.dtype) for result in op.results)
        number = [each.params["routine"] for each in self.calls].index(routine)
        params = {"number": number, "is_ordered": routine.is_ordered, "needs_framework": routine.needs_framework}
        self.builder.add(Op(op.name, operands, results, params, op.site))
        for old, new in zip(op.results, results, strict=True):
            if old not in given:
                self.values[old] = Lifted(new)
                if old.kind == "int" and not old.shape:
                    self.name_integer(old)


def _sizes_given_by(call: Op) -> list[Value]:
    used = {value for result in call.results for dim in result.shape for value in values_in(dim)}
    return [result for result in call.results if result in used]
