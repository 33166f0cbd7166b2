"""Where the values and the arrays of one machine function are."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gradmend.compiler.backends.cpu.failures import OUT_OF_MEMORY
from gradmend.compiler.backends.cpu.llvm.access import Access, accumulate, masked
from gradmend.compiler.backends.cpu.llvm.arithmetic import compute
from gradmend.compiler.backends.cpu.llvm.assembly import BYTES, Function, Module, Reg, Variable
from gradmend.compiler.backends.cpu.llvm.machine import Target
from gradmend.compiler.backends.cpu.llvm.support import CAPACITY, RESERVE, SLOT_WORDS, START, word
from gradmend.compiler.backends.loops.schedule import streams
from gradmend.compiler.backends.loops.schedule.lanes import Lanes
from gradmend.compiler.backends.loops.statements import Memory, Position, Scalar, dtype_of, flat_position
from gradmend.compiler.backends.loops.traversal import values_of
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import TERMS, Dim, Shape, Sym, evaluate, product
from gradmend.compiler.ir.types import BOOL, FLOAT32, FLOAT64, INT

_LARGEST_ON_STACK, _STACK_ALLOWANCE = 2048, 65536
_MOST_BYTES = 2.0**47
ELEMENTS = {BOOL: "i1", INT: "i64", FLOAT32: "float", FLOAT64: "double"}


@dataclass
class Unit:
    """What the functions of one kernel share."""

    module: Module
    target: Target
    # The lanes of one vector register.
    width: int
    # Slots in a row of the workspace. Those of the arrays that are kept for the backward pass come first.
    slots: int
    # Whether short code matters more than fast code.
    optimises_for_size: bool
    growing: set[Memory] = field(default_factory=set)

    def element(self, memory: Memory) -> str:
        if memory.kind == "bool":
            return "i1" if memory.is_cell else "i8"
        return "i32" if memory.narrow else ELEMENTS[memory.dtype]


@dataclass
class Place:
    # A local cell's contents, or else the address of the first element.
    variable: Variable
    # Memory that is made in a vector loop has an element for each lane, side by side.
    width: int = 1
    # The lanes that were active then. The others' elements may be overwritten freely.
    mask: Reg | None = None
    slot: Reg | None = None


class Frame:
    def __init__(self, unit: Unit, code: Function, slots: Reg) -> None:
        self.unit, self.code, self.slots = unit, code, slots
        self.values: dict[Value, Reg] = {}
        self.places: dict[Memory, Place] = {}
        # Inside a vector loop: what is known of it, its width, its index in the first lane, and the active lanes.
        self.lanes: Lanes | None = None
        self.width = 1
        self.first: Reg = code.const(0)
        self.mask: Reg | None = None
        self._stack_bytes = 0

    def _term(self, name: str, a: Any, b: Any) -> Reg:
        if isinstance(b, int) and b > 0 and b.bit_count() == 1 and name in ("floor_divide", "remainder"):
            result: Reg = a >> b.bit_length() - 1 if name == "floor_divide" else a & b - 1
            return result
        return compute(name, self.code.alike(a, b))

    def reg(self, scalar: Scalar) -> Reg:
        if isinstance(scalar, Sym):
            result: Reg = evaluate(scalar, self.values.__getitem__, {name: partial(self._term, name) for name in TERMS})
            return result
        if isinstance(scalar, Value):
            return self.values[scalar]
        return self.code.const(scalar, ELEMENTS[dtype_of(scalar)])

    def largest(self, count: Dim) -> Reg:
        """Among the active lanes."""
        reg = self.reg(count)
        if reg.width == 1:
            return reg
        return self.code.call(f"llvm.vector.reduce.smax.{reg.suffix}", "i64", 1, masked(reg, self.mask))

    def fail_if(self, condition: Reg, code: int) -> None:
        self.code.return_if(condition, self.code.const(code, "i32"))

    def adopt(self, memory: Memory, pointer: Reg) -> None:
        self.places[memory] = Place(self.code.variable(pointer))

    def allocate(self, memory: Memory) -> None:
        code, element = self.code, self.unit.element(memory)
        width = self.width if self.lanes and memory in self.lanes.varying else 1
        if memory.is_cell:
            self.places[memory] = Place(code.variable(code.const(0, element, width)), width, self.mask)
            return
        is_fixed = memory.is_local and not values_of(*memory.shape) and memory not in self.unit.growing
        count = width * math.prod(max(int(size), 1) for size in memory.shape) if is_fixed else math.inf
        if (size := count * BYTES[element]) <= _LARGEST_ON_STACK and self._stack_bytes < _STACK_ALLOWANCE:
            self._stack_bytes += int(size)
            self.places[memory] = Place(code.variable(code.alloca(element, int(count))), width, self.mask)
            return
        self.unit.slots += memory.kept is None
        slot = word(self.slots, SLOT_WORDS * (self.unit.slots - 1 if memory.kept is None else memory.kept))
        self.places[memory] = Place(code.variable(code.load(word(slot, START), "ptr")), width, self.mask, slot)
        self.reserve(memory, memory.shape, keeps=False)

    def reserve(self, memory: Memory, shape: Shape, keeps: bool) -> None:
        code, place = self.code, self.places[memory]
        assert place.slot is not None
        # In floating point, where a product of sizes cannot wrap round.
        size = code.const(place.width * BYTES[self.unit.element(memory)], "double")
        for dim in shape:
            size = size * self.largest(dim).apply("smax", 0).cast("sitofp", "double")
        with code.when(size > code.load(word(place.slot, CAPACITY), "i64").cast("sitofp", "double")):
            self.fail_if(size > _MOST_BYTES, OUT_OF_MEMORY)
            pointer = code.call(RESERVE, "ptr", 1, place.slot, size.cast("fptosi", "i64"), code.const(keeps))
            self.fail_if(pointer.cast("ptrtoint", "i64").equals(0), OUT_OF_MEMORY)
            place.variable.set(pointer)

    def _access(self, memory: Memory, at: Position, add: bool = False) -> Access:
        code, place, element = self.code, self.places[memory], self.unit.element(memory)
        flat = flat_position(memory, at) * place.width
        shared = self.lanes is not None and memory not in self.lanes.inside
        parts = self.lanes.split(flat) if self.lanes else (0, flat)
        access = partial(Access, element=element, tag=code.module.alias_tag(memory))
        if parts is None or (place.width > 1 and parts[0] != 0):
            offsets = self.reg(flat) + code.ramp(self.width) if place.width > 1 else self.reg(flat)
            if _is_small(memory.shape, place.width):
                offsets = offsets.cast("trunc", "i32")
            return access(place.variable.get(), width=self.width, offsets=offsets, mask=self.mask)
        slope, rest = parts
        offset = self.reg(rest) if slope == 0 else self.reg(rest) + self.reg(slope) * self.first
        pointer = code.address(place.variable.get(), element, offset)
        if place.width > 1:
            return access(pointer, width=place.width, stride=1)
        if slope == 0 and not (add and shared):
            return access(pointer)
        stride = slope if isinstance(slope, int) else self.reg(slope)
        return access(pointer, width=self.width, stride=stride, mask=self.mask)

    def load(self, memory: Memory, at: Position = ()) -> Reg:
        value = self.places[memory].variable.get() if memory.is_cell else self._access(memory, at).load()
        if memory.kind == "bool":
            return value if memory.is_cell else value.differs(0)
        return value.cast("sext", "i64") if memory.kind == "int" else value

    def store(self, memory: Memory, at: Position, value: Reg, add: bool) -> None:
        place = self.places[memory]
        value = value.cast("zext" if memory.kind == "bool" else "trunc", self.unit.element(memory))
        mask = None if self.mask is place.mask or place.width == 1 else self.mask
        if memory.is_cell:
            old = place.variable.get()
            value = accumulate(old, value) if add else value
            place.variable.set(value if mask is None else mask.pick(value, old))
            return
        access = self._access(memory, at, add or self.lanes is not None)
        if mask is not None and access.offsets is None:
            old = access.load()
            value, add = mask.pick(accumulate(old, value) if add else value, old), False
        access.store(value, add)

    def stream(self, memory: Memory, at: Position, value: Reg) -> None:
        is_large = self.reg(product(memory.shape) * memory.dtype.itemsize) >= streams.LEAST_STREAMED
        self._access(memory, at, True).stream(value, is_large, self.unit.target.vector_bytes)


def _is_small(shape: Shape, width: int) -> bool:
    """Whether 32 bits hold every offset, which halves the work of a gather. A tape that grows states no rows."""
    return not values_of(*shape) and 0 < width * math.prod(map(int, shape)) < 2**31
