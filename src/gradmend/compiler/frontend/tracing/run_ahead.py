"""Works out now the sizes and trip counts that known numbers settle, as in `while t < end: t += step`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Block, Op, Value, reads, written_by
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.ops.structural import compute
from gradmend.compiler.transforms.simplify import written_in

_MOST_STEPS = 1_000_000
_SCALAR_OPS = {*ELEMENTWISE, "const", "size", "alloc", "load", "store"}


class _Unknown(Exception):
    pass


def _deciding(body: Block, running: Value) -> list[Op]:
    """The ops that `running` depends on, in order."""
    needed, found = {running}, set[Op]()
    while True:
        known = len(found)
        for node in reversed(body):
            if not isinstance(node, Op):
                if written_in([node]) & needed:
                    raise _Unknown
            elif written_by(node) in needed or not needed.isdisjoint(node.results):
                found.add(node)
                needed.update(reads(node))
        if len(found) == known:
            return [node for node in body if isinstance(node, Op) and node in found]


class _Machine:
    def __init__(self, definitions: Mapping[Value, Op], index: Value) -> None:
        self.definitions, self.index = definitions, index
        self.values: dict[Value, Any] = {}

    def get(self, value: Value) -> Any:
        if value not in self.values:
            op = self.definitions.get(value)
            if (fixed := sizes.pinned(sizes.symbol(value))) is not None:
                return np.asarray(fixed)
            # Only a buffer made for this loop still holds what it was made with.
            if op is None or op.name == "load" or (value.is_buffer and value.order < self.index.order):
                raise _Unknown
            self.run(op)
        return self.values[value]

    def run(self, op: Op) -> None:
        if op.name not in _SCALAR_OPS or any(value.shape for value in (*op.operands, *op.results)):
            raise _Unknown
        params = op.params
        if op.name == "size":
            params = {"dim": sizes.evaluate(params["dim"], lambda value: int(self.get(value)), sizes.TERMS)}
        self.values.update(zip(op.results, compute(op.name, list(map(self.get, op.operands)), params), strict=True))


def known_integer(definitions: Mapping[Value, Op], value: Value) -> int | None:
    """For a size that went through floats, as in `int(height / stride)`, when this call's sizes settle it."""
    try:
        with np.errstate(all="ignore"):
            return int(_Machine(definitions, value).get(value))
    except (_Unknown, RecursionError):
        return None


def rounds_of(definitions: Mapping[Value, Op], body: Block, index: Value, running: Value) -> int | None:
    machine = _Machine(definitions, index)
    try:
        ops = _deciding(body, running)
        with np.errstate(all="ignore"):
            for rounds in range(_MOST_STEPS // len(ops)):
                if not machine.get(running):
                    return rounds
                machine.values[index] = np.asarray(rounds)
                for op in ops:
                    machine.run(op)
    except _Unknown:
        pass
    return None
