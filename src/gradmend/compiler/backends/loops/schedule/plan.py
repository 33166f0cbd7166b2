"""The order of the scheduling passes."""

from gradmend.compiler.backends.loops.schedule.overlaps import separate_overlaps
from gradmend.compiler.backends.loops.schedule.packing import Packing
from gradmend.compiler.backends.loops.schedule.padding import pad_scratch
from gradmend.compiler.backends.loops.schedule.threads import Threader
from gradmend.compiler.backends.loops.schedule.tiles import tiled
from gradmend.compiler.backends.loops.schedule.vectors import Vectoriser
from gradmend.compiler.backends.loops.statements import Block


def schedule(block: Block, width: int, registers: int, thrift: int = 1) -> Block:
    """`width` floats fill one of the processor's `registers` vector registers.

    Tiles and threads make the code longer. With `thrift`, a nest needs that many times more work to get them.
    """
    vectorised = Vectoriser(width, registers, thrift)
    block = Packing().apply(vectorised(pad_scratch(block)), vectorised)
    block = Threader(width, vectorised, thrift)(block)
    return tiled(separate_overlaps(block, width) if thrift == 1 else block)
