"""The order of the scheduling passes."""

from gradmend.compiler.native.loops.statements import Block
from gradmend.compiler.native.schedule.overlaps import separate_overlaps
from gradmend.compiler.native.schedule.packing import Packing
from gradmend.compiler.native.schedule.padding import pad_scratch
from gradmend.compiler.native.schedule.threads import Threader
from gradmend.compiler.native.schedule.tiles import tiled
from gradmend.compiler.native.schedule.vectors import Vectoriser


def schedule(block: Block, width: int, registers: int, thrift: int = 1) -> Block:
    """`width` floats fill one of the processor's `registers` vector registers.

    Tiles and threads make the code longer. With `thrift`, a nest needs that many times more work to get them.
    """
    vectorised = Vectoriser(width, registers, thrift)
    block = Packing().apply(vectorised(pad_scratch(block)), vectorised)
    block = Threader(width, vectorised, thrift)(block)
    return tiled(separate_overlaps(block, width) if thrift == 1 else block)
