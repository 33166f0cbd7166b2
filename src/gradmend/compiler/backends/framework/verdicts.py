"""How well a loop nest suits this route, found by rewriting it."""

from typing import Literal, NamedTuple

from gradmend.compiler.backends.framework import dialect
from gradmend.compiler.backends.framework.plan import plan_for
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.ir.graph import Block, Branch, Graph, Loop, Op, Value, free_values, reads, walk, whole
from gradmend.compiler.ir.sizes import values_in
from gradmend.compiler.transforms.simplify import written_in

# How many times the largest input or output an intermediate may be, as a stack of shifted copies is.
_SLACK = 4
_FEW_TERMS, _MOST_UNROLLED = 3, 300
_COSTLESS = {"const", "size", "iota", "claims", "require", *dialect.MOVES}


class Verdict(NamedTuple):
    grade: Literal["ideal", "parallel", "sequential", "impossible"]
    reason: str
    # For a matrix product: whether its operands have to be gathered first.
    product: Literal["plain", "gathered"] | None = None


def judge(node: Loop | Branch, graph: Graph) -> Verdict:
    """The grade of a loop or branch at the top level of `graph`."""
    part = _alone(node, graph)
    try:
        program = plan_for(part, [None] * len(part.sizes)).program
    except Unsupported as refusal:
        return Verdict("impossible", refusal.reason)
    ops = list(dialect.all_ops(program))
    if loops := [op for op in ops if op.name == "loop"]:
        return Verdict("sequential", loops[0].params["reason"])
    if len(ops) > _MOST_UNROLLED + _SLACK * sum(1 for _ in walk([node])):
        return Verdict("sequential", "its iterations have to be written out one by one")
    names = {op.name for op in ops}
    if "fused" in names:
        return Verdict("parallel", "it is a reduction of a formula of its own, which is no matrix product")
    edges = [*program.inputs, *program.outputs, *(x for op in ops if op.name == "contract" for x in op.operands)]
    room = max((dialect.volume(value.shape) for value in edges), default=1)
    rank = max((_rank(value) for value in edges), default=0)
    computed = [result for op in ops if op.name not in _COSTLESS for result in op.results]
    if _sums_looked_up_rows(ops, program):
        return Verdict("parallel", "it sums rows that it looks up, which together are far larger than its result")
    if any(dialect.volume(x.shape) > room * (1 if _rank(x) > rank else _SLACK) for x in computed):
        return Verdict("parallel", "its iterations are independent, but together far larger than its inputs")
    if any(op.name == "contract" and not _has_few_terms(op) for op in ops):
        if "take" in names:
            return Verdict("ideal", "it is a gather and a matrix product", "gathered")
        return Verdict("ideal", "it is a matrix product", "plain")
    if names <= _COSTLESS:
        return Verdict("ideal", "it only moves elements")
    return Verdict("ideal", "its iterations are independent")


def _alone(node: Loop | Branch, graph: Graph) -> Graph:
    """A graph of `node` and the constants that it reads. Everything else that it needs is an input."""
    before = graph.body[: graph.body.index(node)]
    made = {op.results[0]: op for op in before if isinstance(op, Op) and op.results}
    touched = written_in(before)
    part, head, seen = Graph(), list[Op](), set[Value]()

    def provide(value: Value) -> None:
        if value in seen:
            return
        seen.add(value)
        op = made.get(value)
        for size in (size for dim in value.shape for size in values_in(dim)):
            provide(size)
        if op is not None and op.name in ("const", "size", "alloc", "broadcast") and value not in touched:
            for each in reads(op):
                provide(each)
            head.append(op)
        elif value in graph.sizes or (op is not None and op.name == "call" and _is_integer(value)):
            part.sizes.append(value)
        else:
            part.inputs.append(Value(value.shape, value.dtype) if value.is_buffer else value)
            if value.is_buffer:
                head.append(Op("alloc", (part.inputs[-1],), (value,), {"shape": value.shape}))

    checks: Block = []
    for check in (op for op in before if isinstance(op, Op) and op.name == "require"):
        test = made.get(check.operands[0])
        if test is not None and all(_is_size(value, made, graph) for value in test.operands):
            checks += [test, check]
    for value in free_values([*checks, node]):
        provide(value)
    later = {*graph.outputs, *free_values(graph.body[len(before) + 1 :])}
    buffers = [buffer for buffer in free_values([node]) if buffer in written_in([node]) & later]
    part.outputs = [Value(buffer.shape, buffer.dtype) for buffer in buffers]
    loads = [Op("load", (b,), (out,), {"index": whole(b.shape)}) for b, out in zip(buffers, part.outputs, strict=True)]
    part.body = [*head, *checks, node, *loads]
    return part


def _sums_looked_up_rows(ops: list[Op], program: Graph) -> bool:
    """The table may be larger still, but it is only read, where the rows would be copied."""
    constants = {op.result for op in ops if op.name == "const"}
    lookups = [op for op in ops if op.name == "take" and op.operands[1] not in constants]
    contracted = [x for op in ops if op.name == "contract" for x in op.operands]
    room = max((dialect.volume(x.shape) for x in (*program.outputs, *contracted)), default=1)
    return any(
        dialect.volume(op.result.shape) > _SLACK * max(room, dialect.volume(op.operands[1].shape)) for op in lookups
    )


def _has_few_terms(product: Op) -> bool:
    """A library gains nothing on a rotation or a butterfly."""
    given, wanted = product.params["spec"].split("->")
    sizes = zip(given.split(",")[0], product.operands[0].shape, strict=True)
    return dialect.volume(tuple(size for letter, size in sizes if letter not in wanted)) <= _FEW_TERMS


def _rank(value: Value) -> int:
    return sum(dim != 1 for dim in value.shape)


def _is_integer(value: Value) -> bool:
    return value.kind == "int" and not value.shape


def _is_size(value: Value, made: dict[Value, Op], graph: Graph) -> bool:
    return value in graph.sizes or (_is_integer(value) and value in made and made[value].name in ("const", "size"))
