"""A graph as scalar loops. Chains of elementwise work and views fuse into the loop that consumes them."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gradmend.compiler.backends.cpu.failures import NEGATIVE_POWER, OUT_OF_MEMORY
from gradmend.compiler.backends.cpu.interface import Interface, is_finite, is_literal, progression
from gradmend.compiler.backends.cpu.routines import routine_for
from gradmend.compiler.backends.loops.algorithms import ALGORITHMS
from gradmend.compiler.backends.loops.arrays import (
    ARRAY_RULES,
    Lazy,
    combined,
    held_in,
    lazily_concatenated,
    located,
    reused,
    settled,
    uniform,
)
from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.sorting import argsort, zeros_first
from gradmend.compiler.backends.loops.statements import (
    Block,
    For,
    If,
    Load,
    Memory,
    Position,
    Store,
    flat_position,
    literal,
    use,
)
from gradmend.compiler.backends.loops.traversal import made_in, needs, values_of, walk
from gradmend.compiler.ir import graph as ir
from gradmend.compiler.ir.graph import Branch, Index, Loop, Op, Span, Value, whole
from gradmend.compiler.ir.ops.calls import Routine
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.ops.structural import broadcast_shape, region_shape
from gradmend.compiler.ir.sizes import Dim, Shape, Sym, at_most, product, substitute
from gradmend.compiler.ir.types import BOOL, CASTS, FLOAT64, INT

_RULES = ARRAY_RULES | ALGORITHMS
_OWN_RULES = ("const", "alloc", "load", "store", "gather", "scatter", "require", "argsort", "fft")
_CHEAP = {
    "add",
    "subtract",
    "multiply",
    "strong_multiply",
    "negative",
    "absolute",
    "less",
    "less_equal",
    "equal",
    "where",
    *CASTS.values(),
}
_POLYNOMIAL, _LONGEST_FORMULA = ("add", "subtract", "multiply", "negative"), 12
# An array that costs more than this for each element is stored rather than worked out again for a second use.
_REPEATABLE = 2
_LONGEST_CHAIN = 100
_MOST_LAZY_PARTS = 3


def supports(op: Op) -> bool:
    if (routine := routine_for(op)) is not None:
        return not routine.needs_framework
    return op.name in ELEMENTWISE or op.name in _RULES or op.name in _OWN_RULES


def _returned_buffers(graph: ir.Graph) -> dict[Value, int]:
    """The buffers whose last contents are an output, and so can live in that output's memory."""
    returned: dict[Value, int] = {}
    for node in graph.body:
        for op in ir.ops_in([node]):
            returned.pop(ir.written_by(op), None)  # type: ignore[arg-type]
        if isinstance(node, Op) and node.name == "load" and node.result in graph.outputs:
            source = node.operands[0]
            if source.is_buffer and source.shape and node.params["index"] == whole(source.shape):
                returned[source] = graph.outputs.index(node.result)
    return returned


def _sampled_concatenations(graph: ir.Graph) -> set[Op]:
    """Those of a few parts, one of unknown length, that are only ever read at single positions along their axis."""
    ops = list(ir.ops_in(graph.body))
    found = {
        op.result: op
        for op in ops
        if op.name == "concatenate" and len(op.operands) <= _MOST_LAZY_PARTS and op.result not in graph.outputs
        if isinstance(op.result.shape[op.params["axis"]], Sym)
    }
    for op in ops:
        for operand in found.keys() & op.operands:
            if op.name != "load" or isinstance(op.params["index"][found[operand].params["axis"]], Span):
                del found[operand]
    return set(found.values())


def _stores_beside_loads(block: ir.Block) -> dict[int, Value]:
    """By step, the arrays stored in a buffer whose next use is a load, as in a stencil. They need no other room."""
    found, latest = set(), dict[Value, Op]()
    for op in ir.ops_in(block):
        if op.name in ("load", "store", "scatter", "gather") and op.operands[0].is_buffer:
            earlier = latest.pop(op.operands[0], None)
            if earlier and op.name == "load" and len(op.result.shape) == len(earlier.operands[1].shape):
                found.add(earlier)
            if op.name == "store" and op.operands[1].shape and region_shape(op.params["index"]) == op.operands[1].shape:
                latest[op.operands[0]] = op
    return {step: op.operands[1] for step, op in enumerate(block) if op in found and isinstance(op, Op)}


def _reads_within(block: ir.Block, repeated: set[Value]) -> Iterator[Value]:
    """Each reading of a value, at any depth. Those that a loop repeats are also added to `repeated`."""
    for node in block:
        yield from set(ir.reads(node))
        for inner in ir.blocks_of(node):
            if isinstance(node, Loop):
                repeated.update(free := ir.free_values(inner))
                yield from free
            else:
                yield from _reads_within(inner, repeated)


class _Scalariser:
    def __init__(self, interface: Interface) -> None:
        self.b = Builder()
        self.interface = interface
        self.arrays: dict[Value, Lazy] = {}
        self.buffers: dict[Value, Memory] = {}
        self.integers: dict[Value, Dim] = {}
        self.codes = {op: code for code, op in enumerate(interface.requirements, 1)}
        self.returned = _returned_buffers(interface.graph)
        self.sampled = _sampled_concatenations(interface.graph)
        ops = ir.ops_in(interface.graph.body)
        self.flags = {op.result for op in ops if op.name == "to_int" and op.operands[0].kind == "bool"}

    def run(self) -> Block:
        interface, graph = self.interface, self.interface.graph
        for place, value in sorted(enumerate(interface.given), key=lambda pair: bool(pair[1].shape)):
            self._receive(value, place)
        for place, op in enumerate(interface.arrays, len(interface.given)):
            self._receive(op.result, place).is_finite = is_finite(op.params["value"])
        numbers = self.b.alloc(Memory(FLOAT64, (len(interface.numbers),), interface.first_output - 1))
        numbers.is_finite = all(is_finite(op.params["value"]) for op in interface.numbers)
        for place, op in enumerate(interface.numbers):
            self._define(
                op.result, uniform(self.b.op(CASTS[op.result.dtype], self.b.load(numbers, (place,))), op.result.dtype)
            )
        self.token = self.b.cell(0)
        self._block(graph.body, [out for n, out in enumerate(graph.outputs) if n not in self.returned.values()])
        # It always holds, and keeps the calls that have effects alive.
        self.b.check(self.b.op("less_equal", 0, self.b.load(self.token)), OUT_OF_MEMORY)
        for n, out in enumerate(graph.outputs):
            if n not in self.returned.values():
                self._give(self.arrays[out], Memory(out.dtype, self._sized(out.shape), interface.first_output + n))
        return self.b.block

    def _give(self, x: Lazy, output: Memory) -> None:
        """An array that was made only to be copied to the output, such as a product, is made there."""
        with self.b.aside() as copying, self.b.loops(output.shape) as at:
            self.b.store(output, at, x.at(at))
        match [s for s in walk(copying) if not isinstance(s, For)]:
            case [Load(out, source, place), Store(value=value)] if value == use(out) and source.shape:
                layouts = {(flat_position(m, p), product(m.shape)) for m, p in ((source, place), (output, at))}
                uses = [s for s in walk(self.b.block) if source in needs(s)]
                is_free = source.is_local and not source.narrow and all(isinstance(s, Store) for s in uses)
                if is_free and len(layouts) == 1:
                    source.argument = output.argument
                    return
        self.b.alloc(output)
        self.b.block += copying

    def _receive(self, value: Value, place: int) -> Memory:
        memory = self.b.alloc(Memory(value.dtype, self._sized(value.shape), place))
        if value.shape:
            self._define(value, held_in(self.b, memory))
        else:
            low = 0 if value in self.interface.graph.sizes and value.low is not None and at_most(0, value.low) else None
            low = self.interface.floors.get(value, low)
            self._define(value, uniform(self.b.load(memory, (), low), value.dtype))
        return memory

    def _define(self, value: Value, array: Lazy) -> None:
        self.arrays[value] = array
        if value.kind == "int" and not value.shape:
            self.integers[value] = array.at(())

    def _sized(self, parameter: Any) -> Any:
        """A parameter with its sizes written in the scalar program's own integers."""
        if isinstance(parameter, Sym):
            return substitute(parameter, self.integers)
        if isinstance(parameter, tuple):
            parts = map(self._sized, parameter)
            return Span(*parts) if isinstance(parameter, Span) else tuple(parts)
        return parameter

    def _block(self, block: ir.Block, results: list[Value]) -> None:
        # The steps of this block at which each value is read, and the values that are read in a loop.
        steps: dict[Value, list[int]] = defaultdict(list)
        nested: set[Value] = set()
        for step, node in enumerate(block):
            for value in _reads_within([node], nested):
                steps[value].append(step)
        for value in results:
            steps[value].append(len(block))
        unsettled: list[Value] = []
        mirrors = _stores_beside_loads(block)
        for step, node in enumerate(block):
            unsettled = [value for value in unsettled if steps[value][-1] >= step]
            self._protect(node, unsettled, {value for value in unsettled if steps[value][-1] == step})
            made = self._node(node)
            if (stored := mirrors.get(step)) and isinstance(node, Op) and steps[stored][-1] > step:
                self._define(stored, self._load(node, self.arrays[node.operands[0]], self._sized(node.params["index"])))
                unsettled.append(stored)
            if made is None or not isinstance(node, Op):
                continue
            for value, array in zip(node.results, made if isinstance(made, tuple) else (made,), strict=True):
                if steps[value]:
                    is_repeated = len(steps[value]) > 1 and mirrors.get(steps[value][0]) is not value
                    most = 0 if value in nested else _REPEATABLE if is_repeated else _LONGEST_CHAIN
                    self._define(value, settled(self.b, array) if array.cost > most or not array.shape else array)
                    unsettled += [value] if self.arrays[value].reads else []

    def _protect(self, node: ir.Node, unsettled: list[Value], last_used: set[Value]) -> None:
        """Settles the arrays that `node` would change under their later readers."""
        changed = {self.buffers.get(buffer) for op in ir.ops_in([node]) if (buffer := ir.written_by(op))}
        for value in unsettled if changed else ():
            stores_it = isinstance(node, Op) and node.name == "store" and value in last_used
            if self.arrays[value].reads & changed and not stores_it:
                self.arrays[value] = settled(self.b, self.arrays[value])

    def _node(self, node: ir.Node) -> Lazy | tuple[Lazy, ...] | None:
        if isinstance(node, Loop):
            with self.b.loop(self._sized(node.count), self.buffers[node.running] if node.running else None) as index:
                self._define(node.index, uniform(index, INT))
                self._block(node.body, [])
            if node.is_checkpointed and isinstance(made := self.b.block[-1], For):
                made.is_checkpointed = True
            return None
        if isinstance(node, Branch):
            with self.b.aside() as then:
                self._block(node.then, [])
            with self.b.aside() as otherwise:
                self._block(node.otherwise, [])
            self.b.emit(If(self.arrays[node.condition].at(()), then, otherwise))
            return None
        operands = [self.arrays[operand] for operand in node.operands]
        params = {name: self._sized(parameter) for name, parameter in node.params.items()}
        if node.name in ELEMENTWISE:
            return self._elementwise(node, operands)
        if node in self.sampled:
            return lazily_concatenated(self.b, *operands, **params)
        if node.name not in _OWN_RULES and (routine := routine_for(node)) is not None:
            return self._call(node, routine, operands)
        if node.name in _RULES:
            return _RULES[node.name](self.b, *operands, **params)
        array: Lazy | tuple[Lazy, ...] | None = getattr(self, f"_{node.name}")(node, *operands, **params)
        return array

    def _elementwise(self, op: Op, operands: list[Lazy]) -> Lazy:
        shape = broadcast_shape(*(x.shape for x in operands))
        sources = [x.source if x.shape == shape else None if x.shape else x for x in operands]
        if all(sources) and len({x.shape for x in sources if x and x.shape}) == 1:
            # In the shape that they all came from, no position has to be found by division.
            return ARRAY_RULES["reshape"](self.b, self._elementwise(op, list(filter(None, sources))), shape)
        if op.name == "power" and op.result.kind == "int":
            with self.b.loops(operands[1].shape) as at:
                self.b.check(self.b.op("less_equal", 0, operands[1].at(at)), NEGATIVE_POWER)
        distinct = {id(x): reused(self.b, x, shape) for x in operands}

        def element(at: Position) -> Any:
            scalars = {key: x.spread(at) for key, x in distinct.items()}
            return self.b.op(op.name, *(scalars[id(x)] for x in operands))

        lengths = [x.formula_length if x.shape else 1 for x in operands]
        if op.name in _POLYNOMIAL and op.result.kind == "int" and all(lengths) and sum(lengths) <= _LONGEST_FORMULA:
            return replace(combined(shape, INT, element, operands, 0), formula_length=sum(lengths))
        return combined(shape, op.result.dtype, element, list(distinct.values()), 1 if op.name in _CHEAP else 3)

    def _const(self, op: Op, value: Any) -> Lazy | None:
        if found := progression(value):
            first, *steps = found
            return Lazy(value.shape, INT, lambda at: sum(map(operator.mul, steps, at), first), formula_length=1)
        return uniform(literal(value.item(), op.result.dtype), op.result.dtype) if is_literal(value) else None

    def _alloc(self, op: Op, x: Lazy, shape: Shape) -> None:
        x = reused(self.b, x, shape)
        argument = self.interface.first_output + self.returned[op.result] if op.result in self.returned else None
        memory = self.buffers[op.result] = self.b.alloc(Memory(x.dtype, shape, argument))
        self.b.fill(memory, x.spread)
        self.arrays[op.result] = replace(held_in(self.b, memory), reads=frozenset([memory]))

    def _load(self, op: Op, x: Lazy, index: Index) -> Lazy:
        return x.view(region_shape(index), lambda at: x.at(located(index, at)))

    def _store(self, op: Op, _: Lazy, x: Lazy, index: Index) -> None:
        memory, shape = self.buffers[op.operands[0]], region_shape(index)

        def attempt(source: Lazy) -> tuple[Block, Position]:
            with self.b.aside() as block, self.b.loops(shape) as at:
                self.b.store(memory, located(index, at), source.spread(at))
            return block, located(index, at)

        x = reused(self.b, x, shape)
        block, target = attempt(x)
        if memory in x.reads and shape and _reads_what_it_wrote(block, memory, target):
            block, target = attempt(settled(self.b, x))
        self.b.block.extend(block)

    def _gather(self, op: Op, x: Lazy, *indices: Lazy) -> Lazy:
        picked = broadcast_shape(*(index.shape for index in indices))
        shape = picked + x.shape[len(indices) :]
        source = settled(self.b, x) if x.cost and shape else x
        picks = [reused(self.b, index, shape) for index in indices]

        def element(at: Position) -> Any:
            return source.at((*(index.spread(at[: len(picked)]) for index in picks), *at[len(picked) :]))

        return combined(shape, x.dtype, element, [source, *picks], 1)

    def _scatter(self, op: Op, target: Lazy, x: Lazy, *indices: Lazy, add: bool) -> None:
        memory = self.buffers[op.operands[0]]
        with self.b.loops(broadcast_shape(*(index.shape for index in indices))) as outer:
            picked = tuple(index.spread(outer) for index in indices)
            with self.b.loops(target.shape[len(indices) :]) as inner:
                value = x.spread(outer + inner)
                if add and x.dtype == BOOL:
                    value = self.b.op("logical_or", self.b.load(memory, picked + inner), value)
                self.b.store(memory, picked + inner, value, add and x.dtype != BOOL)

    def _call(self, op: Op, routine: Routine, operands: list[Lazy]) -> tuple[Lazy, ...]:
        b, has_token = self.b, routine.is_ordered or routine.is_differentiable
        given = [b.array(x.shape, x.dtype, x.at) for x in operands]
        types = [(self._sized(result.shape), result.dtype) for result in op.results]
        number = self.interface.callouts.index(op)
        if has_token:
            given.insert(0, b.array((), INT, lambda _: b.load(self.token)))
            traits = {"has_token": True, "is_differentiable": routine.is_differentiable}
            token, *results = b.call(number, given, [((), INT), *types], **traits)
            b.store(self.token, (), b.load(token, (0,)))
        else:
            results = list(b.call(number, given, types))
        pairs = zip(results, op.results, strict=True)
        return tuple(
            held_in(b, each) if value.shape else uniform(b.load(each, (0,)), each.dtype) for each, value in pairs
        )

    def _argsort(self, op: Op, x: Lazy) -> Lazy:
        if op.operands[0] in self.flags:
            return zeros_first(self.b, x)
        return argsort(self.b, x, self.interface.callouts.index(op))

    def _fft(self, op: Op, *parts: Lazy, **_: Any) -> tuple[Lazy, ...]:
        """The parts lie side by side along a further axis, as in NumPy's complex numbers."""
        b, shape, dtype = self.b, self._sized(op.results[0].shape), parts[0].dtype
        given = b.alloc(Memory(dtype, (*parts[0].shape, len(parts))))
        with b.loops(parts[0].shape) as at:
            for n, part in enumerate(parts):
                b.store(given, (*at, n), part.at(at))
        types = [((*shape, len(op.results)), dtype)]
        (found,) = b.call(self.interface.callouts.index(op), [given], types, is_differentiable=True)

        def one_part(n: int) -> Lazy:
            return Lazy(shape, dtype, lambda at: b.load(found, (*at, n)))

        return tuple(map(one_part, range(len(op.results))))

    def _require(self, op: Op, holds: Lazy, **_: Any) -> None:
        with self.b.loops(holds.shape) as at:
            self.b.check(holds.at(at), self.codes[op])


def _reads_what_it_wrote(block: Block, memory: Memory, target: Position) -> bool:
    """Whether the loops of one array assignment may load an element that an earlier iteration stored."""
    inside = made_in(block)

    def elsewhere(p: Dim, q: Dim) -> bool:
        return not inside.intersection(values_of(p, q)) and (at_most(p + 1, q) or at_most(q + 1, p))

    loads = (s for s in walk(block) if isinstance(s, Load) and s.memory is memory)
    return any(load.at != target and not any(map(elsewhere, load.at, target)) for load in loads)


def scalarise(interface: Interface) -> Block:
    return _Scalariser(interface).run()
