"""Reading and writing memory, for one lane or for a vector of them."""

from dataclasses import dataclass

from gradmend.compiler.backends.cpu.llvm.assembly import BYTES, NONTEMPORAL, Reg

# Wider scatters are a loop over the lanes, to keep the code short.
_MOST_UNROLLED = 16


def accumulate(total: Reg, term: Reg) -> Reg:
    return total.code.binary("fadd contract nsz" if total.is_float else "add", total, term)


def masked(value: Reg, mask: Reg | None) -> Reg:
    return value if mask is None else mask.pick(value, 0)


@dataclass(frozen=True)
class Access:
    """Lane `n` is at `pointer + n * stride`, or else at `pointer + offsets[n]`. Idle lanes touch nothing."""

    pointer: Reg
    element: str
    tag: str
    width: int = 1
    stride: Reg | int = 0
    offsets: Reg | None = None
    mask: Reg | None = None

    def _is(self, *strides: int) -> bool:
        return self.offsets is None and isinstance(self.stride, int) and self.stride in strides

    def _offsets(self) -> Reg:
        return self.offsets or self.pointer.code.ramp(self.width) * self.stride

    def _lane(self, lane: int) -> Reg:
        code = self.pointer.code
        offset = self.stride * lane if self.offsets is None else code.lane(self.offsets, lane)
        return code.address(self.pointer, self.element, offset)

    def _in_memory_order(self, vector: Reg) -> Reg:
        return vector if self.stride == 1 else vector.code.shuffle(vector, vector, list(range(self.width))[::-1])

    def _lowest(self) -> Reg:
        return self.pointer if self.stride == 1 else self._lane(self.width - 1)

    def load(self) -> Reg:
        code, element, width = self.pointer.code, self.element, self.width
        if self._is(0):
            return code.load(self.pointer, element, 1, self.tag)
        zeros, alignment = code.const(0, element, width), code.const(BYTES[element], "i32")
        if self._is(1, -1) and self.mask is None:
            return self._in_memory_order(code.load(self._lowest(), element, width, self.tag))
        if self._is(1, -1) and self.mask is not None:
            operands = self._lowest(), alignment, self._in_memory_order(self.mask), zeros
            name = f"llvm.masked.load.{zeros.suffix}.p0"
            return self._in_memory_order(code.call(name, element, width, *operands, tag=self.tag))
        if self.mask is None and self.offsets is None:
            for lane in range(width):
                one = code.load(self._lane(lane), element, 1, self.tag)
                zeros = code.new(element, width, f"insertelement {zeros}, {one}, i64 {lane}")
            return zeros
        pointers = code.address(self.pointer, element, self._offsets())
        operands = pointers, alignment, self.mask or code.const(1, "i1", width), zeros
        return code.call(
            f"llvm.masked.gather.{zeros.suffix}.{pointers.suffix}", element, width, *operands, tag=self.tag
        )

    def store(self, value: Reg, add: bool) -> None:
        code = self.pointer.code
        value = code.widen(value, self.width)
        if self.width == 1 or (add and self._is(0)):
            self._store_one(self.pointer, code.total(masked(value, self.mask)), add)
        elif self._is(1, -1):
            value = self._in_memory_order(accumulate(self.load(), value) if add else value)
            if self.mask is None:
                code.store(self._lowest(), value, self.tag)
            else:
                alignment = code.const(BYTES[self.element], "i32")
                operands = value, self._lowest(), alignment, self._in_memory_order(self.mask)
                code.call(f"llvm.masked.store.{value.suffix}.p0", "void", 1, *operands, tag=self.tag)
        elif self.mask is None and self.width <= _MOST_UNROLLED:
            for lane in range(self.width):
                self._store_one(self._lane(lane), code.lane(value, lane), add)
        else:
            self._store_active_lanes(value, add)

    def stream(self, value: Reg, is_wanted: Reg, register_bytes: int) -> None:
        """A whole vector, past the caches if it is aligned. The threads' atomic steps put such stores in order."""
        code, value = self.pointer.code, self.pointer.code.widen(value, self.width)
        alignment = min(register_bytes, self.width * BYTES[self.element])
        is_direct = is_wanted & (self.pointer.cast("ptrtoint", "i64") & alignment - 1).equals(0)
        with code.when(is_direct):
            # Unless it is volatile, LLVM merges it with the other.
            code.emit(f"store volatile {value}, {self.pointer}, align {alignment}, {self.tag}, {NONTEMPORAL}")
        with code.when(~is_direct):
            self.store(value, add=False)

    def _store_one(self, pointer: Reg, value: Reg, add: bool) -> None:
        code = pointer.code
        code.store(
            pointer, accumulate(code.load(pointer, self.element, 1, self.tag), value) if add else value, self.tag
        )

    def _store_active_lanes(self, value: Reg, add: bool) -> None:
        """One at a time, so that lanes that add to the same element all count."""
        code, offsets = self.pointer.code, self._offsets()
        mask = self.mask or code.const(1, "i1", self.width)
        left = code.variable(code.bits(mask))
        rows = [(code.variable(vector).pointer, vector.element) for vector in (offsets, value)]
        with code.repeat() as go_on_if:
            bits = left.get()
            go_on_if(bits.differs(0))
            lane = code.call("llvm.cttz.i64", "i64", 1, bits, code.const(1, "i1"))
            offset, one = (code.load(code.address(row, element, lane), element) for row, element in rows)
            self._store_one(code.address(self.pointer, self.element, offset), one, add)
            left.set(bits & (bits - 1))
