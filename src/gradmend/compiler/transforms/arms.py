"""Replaces a branch whose two arms do the same with one of them."""

from collections.abc import Hashable, Iterator

from gradmend.compiler.ir.graph import Block, Branch, Loop, Op, Value, blocks_of, written_by
from gradmend.compiler.ir.text import Printer

_EFFECTS = {"store", "scatter", "require", "call"}


class _Describer(Printer):
    """Names a value by how it is computed, so that the order of independent ops does not matter."""

    def __init__(self, numbers: dict[Hashable, str]) -> None:
        super().__init__()
        self.numbers = numbers
        self.definitions: dict[Value, tuple[Op, int]] = {}
        self.moment = 1
        self.buffers = 0

    def name(self, value: Value) -> str:
        if value not in self.names:
            op, step = self.definitions.get(value, (None, 0))
            self.buffers += value.is_buffer and op is not None
            identity = (value,) if op is None else (self.buffers * value.is_buffer, step, op.results.index(value))
            key = (identity, op and self.call(op))
            self.names[value] = self.numbers.setdefault(key, f"#{len(self.numbers)}")
        return self.names[value]

    def call(self, op: Op) -> Hashable:
        return (op.name, *map(self.name, op.operands), *map(self.parameter, op.params.values()))

    def effects(self, block: Block, depth: int = 0) -> Iterator[Hashable]:
        for node in block:
            if isinstance(node, Loop):
                self.names[node.index] = f"index {depth}"
                yield self.parameter(node.count), node.running and self.name(node.running)
            elif isinstance(node, Branch):
                yield self.name(node.condition)
            elif node.name in _EFFECTS:
                yield self.call(node)
            else:
                # What is read from a buffer depends on when.
                moment = self.moment if any(operand.is_buffer for operand in node.operands) else 0
                self.definitions.update(dict.fromkeys(node.results, (node, moment)))
            for inner in blocks_of(node):
                self.moment += 1
                yield tuple(self.effects(inner, depth + 1))
            self.moment += not isinstance(node, Op) or written_by(node) is not None


def _is_redundant(branch: Branch) -> bool:
    numbers: dict[Hashable, str] = {}
    then, otherwise = (_Describer(numbers).effects(block) for block in (branch.then, branch.otherwise))
    return bool(branch.then and branch.otherwise) and tuple(then) == tuple(otherwise)


def merge_arms(block: Block) -> bool:
    """Whether any branch was replaced."""
    changed, kept = False, []
    for node in block:
        for inner in blocks_of(node):
            changed |= merge_arms(inner)
        if isinstance(node, Branch) and _is_redundant(node):
            changed = True
            kept += node.then
        else:
            kept.append(node)
    block[:] = kept
    return changed
