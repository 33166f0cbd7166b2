"""The order of the scheduling passes."""

from collections import Counter

from gradmend.compiler.backends.loops.estimates import trips
from gradmend.compiler.backends.loops.products import with_products
from gradmend.compiler.backends.loops.schedule.columns import with_rows_outside
from gradmend.compiler.backends.loops.schedule.overlaps import separate_overlaps
from gradmend.compiler.backends.loops.schedule.packing import Packing
from gradmend.compiler.backends.loops.schedule.padding import pad_scratch
from gradmend.compiler.backends.loops.schedule.streams import with_streams
from gradmend.compiler.backends.loops.schedule.strips import with_strips
from gradmend.compiler.backends.loops.schedule.threads import Threader
from gradmend.compiler.backends.loops.schedule.tiles import tiled
from gradmend.compiler.backends.loops.schedule.vectors import Vectoriser
from gradmend.compiler.backends.loops.statements import Block, For, Let, Load
from gradmend.compiler.backends.loops.traversal import blocks_of
from gradmend.compiler.ir.types import FLOAT32, FLOAT64, DType

# Where at least this share of the float work is in float32, a vector gets as many lanes as that allows.
_LEAST_SINGLE = 0.25


def _work_by_dtype(block: Block, runs: float, work: Counter[DType]) -> Counter[DType]:
    for statement in block:
        if isinstance(statement, (Let, Load)):
            work[statement.out.dtype] += round(runs)
        for inner in blocks_of(statement):
            _work_by_dtype(inner, runs * (trips(statement) if isinstance(statement, For) else 1), work)
    return work


def lane_dtype(block: Block) -> DType:
    """The dtype that decides how many lanes a vector has. Wider values then take two registers."""
    work = _work_by_dtype(block, 1, Counter())
    return FLOAT32 if work[FLOAT32] > _LEAST_SINGLE * (work[FLOAT32] + work[FLOAT64]) else FLOAT64


def schedule(block: Block, width: int, registers: int, size_penalty: int = 1) -> Block:
    """`width` floats fill one of the processor's `registers` vector registers.

    Tiles and threads make the code longer. With `size_penalty`, a nest needs that many times more work to get them.
    """
    vectorised = Vectoriser(width, registers, size_penalty)
    block = Packing().apply(vectorised(pad_scratch(with_rows_outside(with_products(block)))), vectorised)
    block = Threader(width, vectorised, size_penalty)(block)
    return with_strips(with_streams(tiled(separate_overlaps(block, width) if size_penalty == 1 else block)))
