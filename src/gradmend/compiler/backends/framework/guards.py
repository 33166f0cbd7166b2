"""Where a framework's own ways would break the contract: by leaking NaN, a missing gradient or shared memory."""

from gradmend.compiler.backends.framework import dialect
from gradmend.compiler.backends.framework.drops import droppable
from gradmend.compiler.ir.graph import Graph, Op, Value
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE

# These never turn a cotangent into zero, as a selection or an underflow does.
_PASSING = {"add", "subtract", "negative", "multiply", "contract", "reshape", "transpose", "broadcast", "concatenate"}


class Guards:
    def __init__(self, program: Graph) -> None:
        self.plain_products = _plain_products(program)
        self.droppable = droppable(program)
        self.shared_outputs = _shared_outputs(program)
        self.loose_inputs, self.loose_outputs = _unconnected(program)


def _shared_outputs(program: Graph) -> set[int]:
    """The outputs that may be views of an input, a constant or one another. Changing one must change nothing else."""
    bases = {value: value for value in program.inputs}
    taken = set(program.inputs)
    for op in dialect.ops_of(program):
        is_view = op.name in ("reshape", "transpose", "load", "broadcast", "stop_gradient")
        bases.update({r: bases.get(op.operands[0], r) if is_view else r for r in op.results})
        if op.name in ("const", "loop"):
            taken.update(bases[result] for result in op.results)
    found = [bases.get(output, output) for output in program.outputs]
    return {n for n, base in enumerate(found) if base in taken or base in found[:n]}


def _plain_products(program: Graph) -> set[Op]:
    """The products that need no guard: by a constant, or with a cotangent that nothing here can turn to zero."""
    finite = {
        op.result for op in dialect.ops_of(program) if op.name == "const" and abs(op.params["value"]).max() < 1e30
    }
    plain = {op for op in dialect.all_ops(program) if op.name == "multiply" and not finite.isdisjoint(op.operands)}
    exposed: set[Value] = set()
    for op in reversed(dialect.ops_of(program)):
        is_sum = op.name in ("reduce", "scan") and op.params["how"] == "sum"
        if not exposed.isdisjoint(op.results) or not (op.name in _PASSING or is_sum):
            exposed.update(dialect.needs(op))
        elif op.name == "multiply":
            plain.add(op)
    return plain


def _unconnected(program: Graph) -> tuple[list[int], list[int]]:
    """The float inputs that may reach no output, and the float outputs that no input may reach.

    A framework calls their gradient missing, where the contract says zero.
    """
    sources = [value for value in program.inputs if value.kind == "float" and value not in program.constant]
    reach = {value: {value} for value in sources}
    for op in dialect.ops_of(program):
        if op.name in ELEMENTWISE:
            carriers = [x for x, slope in zip(op.operands, ELEMENTWISE[op.name].partials, strict=True) if slope]
        else:
            carriers = [] if op.name in ("loop", "fused") or op.params.get("needs_framework") else list(op.operands)
        found = set().union(*(reach.get(operand, ()) for operand in carriers))
        reach.update({result: found for result in op.results if result.kind == "float"})
    reached = set().union(*(reach.get(output, ()) for output in program.outputs))
    inputs = [n for n, value in enumerate(program.inputs) if value in sources and value not in reached]
    return inputs, [n for n, value in enumerate(program.outputs) if value.kind == "float" and not reach.get(value)]
