"""Moves squares of numbers between rows of an array and vectors that have an element of each row."""

from __future__ import annotations

from gradmend.compiler.backends.cpu.llvm.access import Access
from gradmend.compiler.backends.cpu.llvm.assembly import BYTES, Function, Module, Reg

# In bytes, for a loop that climbs and for one that descends. A processor follows too few rows at once by itself.
_AHEAD, _BEHIND = 256, -1024


def _transposed(vectors: list[Reg]) -> list[Reg]:
    """Each stage swaps one bit of the vector's number with that bit of the lane's."""
    size, shuffle = len(vectors), vectors[0].code.shuffle
    for bit in (1 << stage for stage in range(size.bit_length() - 1)):
        picks = [[(lane & ~bit | own) + size * bool(lane & bit) for lane in range(size)] for own in (0, bit)]
        vectors = [shuffle(vectors[n & ~bit], vectors[n | bit], picks[bool(n & bit)]) for n in range(size)]
    return vectors


def _define(module: Module, name: str, element: str, side: int, how: str) -> None:
    code = Function(module, name, "void", [("ptr", 1), ("ptr", 1), *[("i64", 1)] * 5])
    code.header += " noinline"
    rows, vectors, stride, width, active, count, ahead = code.parameters
    # Stands in for the row of an idle lane.
    spare = code.variable(code.const(0, element, side)).pointer
    with code.counting(code.const(0), width, side) as (lane, _), code.counting(code.const(0), count, side) as (step, _):
        places = [code.address(rows, element, (lane + n) * stride + step) for n in range(side)]
        for place in places:
            hints = (code.const(hint, "i32") for hint in (int(how != "in"), 3, 1))
            code.call("llvm.prefetch.p0", "void", 1, code.address(place, "i8", ahead), *hints)
        places = [(active >> lane + n & 1).differs(0).pick(place, spare) for n, place in enumerate(places)]
        across = [code.address(vectors, element, (step + n) * width + lane) for n in range(side)]
        sources, targets = (places, across) if how == "in" else (across, places)
        square = _transposed([code.load(source, element, side) for source in sources])
        for target, vector in zip(targets, square, strict=True):
            Access(target, element, "", side, 1).store(vector, how == "adds")
    code.emit("ret void")


def transpose(rows: Access, vectors: Access, count: Reg, how: str, descends: bool, register_bytes: int) -> Reg:
    """Takes whole squares "in" to the vectors, or "out" of them, or "adds" them to the rows. Gives the steps done."""
    code, width = count.code, rows.width
    side = min(width, register_bytes // BYTES[rows.element])
    if (name := f"transpose.{how}.{rows.element}.{side}") not in code.module.functions:
        _define(code.module, name, rows.element, side, how)
    active = code.const(-1) if rows.mask is None else code.bits(code.widen(rows.mask, width))
    stride, done = code.alike(count, rows.stride)[1], count & -side
    ahead = code.const(_BEHIND if descends else _AHEAD)
    code.call(name, "void", 1, rows.pointer, vectors.pointer, stride, code.const(width), active, done, ahead)
    return done
