"""A bound on the iterations of a `while`, which XLA needs in order to differentiate it.

The loop's scalars are followed with the data unknown, down every path, until none can go on. That finds
the limit in `while error > tolerance and tries < 50` however it is spelt.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gradmend.compiler.backends.framework.environment import Environment
from gradmend.compiler.backends.framework.reductions import COMBINERS
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Block, Branch, Loop, Op, Value, free_values
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.transforms.simplify import written_in

_MOST_OPS = 500_000
_MOST_PATHS = 64
# The scalars, and the contents of the 0-d buffers, that are known on one path.
State = dict[Value, Any]


class _GiveUp(Exception):
    pass


def most_trips(v: Environment, loop: Loop) -> int | None:
    outer = [value for value in free_values([loop]) if not value.shape and (value in v.values or value in v.dims)]
    start = {value: known for value in outer if (known := v.builder.filling(v.get(value).value)) is not None}
    changed = written_in(loop.body)
    fixed = {value: known for value, known in start.items() if value not in changed}
    paths, follower = [{value: known for value, known in start.items() if value in changed}], _Follower()
    counts = loop.index in free_values(loop.body)
    try:
        for trip in range(_MOST_OPS):
            going = [{**fixed, **path, loop.index: trip} for path in paths if path.get(loop.running, True)]  # type: ignore[arg-type]
            if not going:
                return trip
            ends = follower.block(loop.body, [{**path, loop.running: True} for path in going])  # type: ignore[dict-item]
            alive = [{b: end[b] for b in changed if b in end} for end in ends if end.get(loop.running, True)]  # type: ignore[arg-type]
            after = [_common(alive)] if alive else []
            if after == paths and not counts:
                return None
            paths = after
    except _GiveUp:
        pass
    return None


def _common(states: list[State]) -> State:
    return {key: known for key, known in states[0].items() if all(other.get(key) == known for other in states[1:])}


class _Follower:
    def __init__(self) -> None:
        self.fuel = _MOST_OPS

    def block(self, block: Block, states: list[State]) -> list[State]:
        for node in block:
            self.fuel -= len(states)
            if self.fuel < 0:
                raise _GiveUp
            if isinstance(node, Branch):
                arms = ((node.then, True), (node.otherwise, False))
                states = [
                    end
                    for arm, taken in arms
                    for end in self.block(
                        arm, [{**s, node.condition: taken} for s in states if s.get(node.condition, taken) == taken]
                    )
                ]
                states = states if len(states) <= _MOST_PATHS else [_common(states)]
                continue
            for state in states:
                if isinstance(node, Op):
                    _step(node, state)
                else:
                    for buffer in written_in(node.body):
                        state.pop(buffer, None)
        return states


def _step(op: Op, state: State) -> None:
    operands = [state.get(operand) for operand in op.operands]
    target = op.operands[0] if op.name in ("store", "scatter") else op.results[0] if op.results else None
    if target is None or target.shape:
        return
    known = None
    if op.name == "const":
        known = op.params["value"].item()
    elif op.name == "size" and all(value in state for value in sizes.values_in(op.params["dim"])):
        known = sizes.evaluate(op.params["dim"], state.__getitem__, sizes.TERMS)
    elif op.name == "store":
        known = _computed(COMBINERS[op.params["how"]], operands) if "how" in op.params else operands[1]
    elif op.name in ("load", "alloc"):
        known = operands[0]
    elif op.name in ELEMENTWISE:
        known = _computed(op.name, operands)
    if known is None:
        state.pop(target, None)
    else:
        state[target] = known


def _computed(name: str, operands: list[Any]) -> Any:
    if name in ("logical_and", "logical_or") and (deciding := name == "logical_or") in operands:
        return deciding
    if name == "where" and (operands[0] is not None or operands[1] == operands[2]):
        return operands[1 if operands[0] else 2]
    if None in operands:
        return None
    with np.errstate(all="ignore"):
        result = np.asarray(ELEMENTWISE[name].numpy(*operands)).item()
    # Rounding differs between precisions, so a float that the loop changes decides nothing.
    return None if isinstance(result, float) and not result.is_integer() else result
