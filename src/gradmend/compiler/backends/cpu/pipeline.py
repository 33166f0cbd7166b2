"""The passes from a graph to object code, in order."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from gradmend.compiler.backends.cpu.interface import Interface
from gradmend.compiler.backends.cpu.kernel import Compiled
from gradmend.compiler.backends.cpu.llvm.emit import emit
from gradmend.compiler.backends.cpu.llvm.frame import ELEMENTS
from gradmend.compiler.backends.cpu.llvm.machine import LONG_MODULE, Target, object_code
from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.checks import hoist_checks
from gradmend.compiler.backends.loops.counters import solve_counters
from gradmend.compiler.backends.loops.fills import privatise, without_needless_fills
from gradmend.compiler.backends.loops.fusion import fuse
from gradmend.compiler.backends.loops.interchange import interchange
from gradmend.compiler.backends.loops.reverse.replays import with_checkpointed_rows, with_exact_replays
from gradmend.compiler.backends.loops.reverse.sweep import differentiate
from gradmend.compiler.backends.loops.scalarise import scalarise
from gradmend.compiler.backends.loops.schedule.plan import lane_dtype, schedule
from gradmend.compiler.backends.loops.simplify import simplify
from gradmend.compiler.backends.loops.statements import Alloc, Block, For, Product
from gradmend.compiler.backends.loops.sums import find_updates, promote, select_without_branches
from gradmend.compiler.backends.loops.traversal import blocks_of, loaded_in, walk, written_in
from gradmend.compiler.backends.loops.winners import separate_winners

# Tried in turn, until the code is short enough to optimise in full.
_SIZE_PENALTIES = (1, 20, 400)
# About the least that they come to in LLVM IR.
_LINES_A_LOOP, _LINES_A_STATEMENT = 40, 5
# Joining loops shows more fills to be needless.
_FUSING = (without_needless_fills, fuse, without_needless_fills)


def _with_cleared_gradients(backward: Block, first_gradient: int) -> Block:
    b = Builder()
    for statement in backward:
        b.emit(statement)
        if isinstance(statement, Alloc) and (statement.memory.argument or 0) >= first_gradient:
            b.clear(statement.memory)
    return b.block


def _through(block: Block, *steps: Callable[[Block], Block]) -> Block:
    """After each step in turn, simplified wherever the step changed something."""

    def outline(statements: Block) -> list[object]:
        return [tuple(map(len, blocks_of(s))) or s for s in walk(statements)]

    for step in steps:
        changed = step(block)
        block = block if outline(changed) == outline(block) else simplify(changed)
    return block


def passes(interface: Interface) -> tuple[Block, Block]:
    """The forward and the backward pass as plain loops."""
    assumed = {code for code, op in enumerate(interface.requirements, 1) if op.params["assumed"]}
    block = simplify(scalarise(interface), unroll=True)
    block = _through(block, select_without_branches, find_updates, solve_counters, privatise, promote, find_updates)
    block = _through(block, partial(hoist_checks, assumed=assumed), separate_winners, without_needless_fills, fuse)
    sources = {place: interface.first_gradient + place for place in interface.differentiated}
    results = {interface.first_output + n: interface.first_cotangent + n for n in range(len(interface.graph.outputs))}
    forward, backward = differentiate(with_exact_replays(with_checkpointed_rows(block)), sources, results)
    backward = simplify(_with_cleared_gradients(backward, interface.first_gradient), unroll=True)
    backward = _through(backward, find_updates, interchange, promote)
    needed = {s.memory.kept for s in backward if isinstance(s, Alloc)}
    for statement in forward:
        if isinstance(statement, Alloc) and statement.memory.kept not in needed:
            statement.memory.kept = None
    forward, backward = (_through(block, *_FUSING) for block in (simplify(forward), backward))
    return forward, backward


@contextmanager
def _without_collection() -> Iterator[None]:
    """The passes make millions of objects, and each full collection walks all of a framework's too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def build(interface: Interface, target: Target) -> Compiled:
    plain = passes(interface)
    width = target.vector_bytes // lane_dtype([*plain[0], *plain[1]]).itemsize
    length = sum(_LINES_A_LOOP if isinstance(s, For) else _LINES_A_STATEMENT for block in plain for s in walk(block))
    penalties = list(_SIZE_PENALTIES if length <= LONG_MODULE else _SIZE_PENALTIES[-1:])
    while penalties:
        size_penalty = penalties.pop(0)
        forward, backward = (schedule(block, width, target.registers, size_penalty) for block in plain)
        text, slots = emit(forward, backward, width, target, size_penalty > 1)
        if (lines := text.count("\n")) <= LONG_MODULE:
            break
        if lines > 2 * LONG_MODULE:
            del penalties[:-1]
    statements = walk([*forward, *backward])
    multiplies = sorted({ELEMENTS[s.target.memory.dtype] for s in statements if isinstance(s, Product)})
    uses_threads = bool(multiplies) or any(isinstance(s, For) and s.threaded for s in statements)
    reads, writes = (
        sorted(memory.argument for memory in touched(backward) if memory.argument is not None)
        for touched in (loaded_in, written_in)
    )
    return Compiled(object_code(text, target), slots, uses_threads, reads, writes, multiplies)
