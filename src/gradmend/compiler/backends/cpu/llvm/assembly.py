"""LLVM IR as text. A register holds one number or a vector of them, and mixes freely with Python numbers."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

FLOATS = ("float", "double")
BYTES = {"i1": 1, "i8": 1, "i32": 4, "i64": 8, "float": 4, "double": 8, "ptr": 8}
NONTEMPORAL = "!nontemporal !{i32 1}"
_SUFFIXES = {"float": "f32", "double": "f64", "ptr": "p0"}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INTEGER_TESTS = {"lt": "slt", "le": "sle", "eq": "eq", "ne": "ne"}


def type_name(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def _operator(on_floats: str, on_integers: str, swapped: bool = False) -> Callable[[Reg, Any], Reg]:
    def method(self: Reg, other: Any) -> Reg:
        operands = (other, self) if swapped else (self, other)
        return self.code.binary(on_floats if self.is_float else on_integers, *operands)

    return method


@dataclass(frozen=True, eq=False)
class Reg:
    code: Function
    name: str
    element: str
    width: int = 1

    @property
    def type(self) -> str:
        return type_name(self.element, self.width)

    @property
    def suffix(self) -> str:
        """The type as it is spelled in the names of intrinsics."""
        return (f"v{self.width}" if self.width > 1 else "") + _SUFFIXES.get(self.element, self.element)

    @property
    def is_float(self) -> bool:
        return self.element in FLOATS

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__, __radd__ = _operator("fadd", "add"), _operator("fadd", "add", True)
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", True)
    __mul__, __rmul__ = _operator("fmul", "mul"), _operator("fmul", "mul", True)
    __truediv__, __rtruediv__ = _operator("fdiv", "sdiv"), _operator("fdiv", "sdiv", True)
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")

    def __neg__(self) -> Reg:
        return self.code.new(self.element, self.width, f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Reg:
        return self ^ -1

    def __lt__(self, other: Any) -> Reg:
        return self.code.compare("lt", self, other)

    def __le__(self, other: Any) -> Reg:
        return self.code.compare("le", self, other)

    def __gt__(self, other: Any) -> Reg:
        return self.code.compare("lt", other, self)

    def __ge__(self, other: Any) -> Reg:
        return self.code.compare("le", other, self)

    def equals(self, other: Any) -> Reg:
        return self.code.compare("eq", self, other)

    def differs(self, other: Any) -> Reg:
        return self.code.compare("ne", self, other)

    def cast(self, how: str, element: str) -> Reg:
        if element == self.element:
            return self
        return self.code.new(element, self.width, f"{how} {self} to {type_name(element, self.width)}")

    def apply(self, intrinsic: str, *others: Any) -> Reg:
        """An LLVM intrinsic whose operands and result all have one type."""
        operands = self.code.alike(self, *others)
        return self.code.call(f"llvm.{intrinsic}.{operands[0].suffix}", self.element, operands[0].width, *operands)

    def pick(self, then: Any, otherwise: Any) -> Reg:
        a, b = self.code.alike(then, otherwise, width=self.width)
        return self.code.new(a.element, a.width, f"select {self}, {a}, {b}")


class Module:
    def __init__(self, attributes: str) -> None:
        self.attributes = attributes
        self.declarations: dict[str, str] = {}
        self.functions: dict[str, Function] = {}
        self.long_calls = 0
        self._tags: dict[object, int] = {}

    def alias_tag(self, owner: object) -> str:
        """Metadata that tells LLVM that accesses with different owners never overlap."""
        return f"!tbaa !{self._tags.setdefault(owner, 2 * len(self._tags) + 2)}"

    def __str__(self) -> str:
        declared = [text for name, text in self.declarations.items() if name not in self.functions]
        tags = [
            f'!{n - 1} = !{{!"m{n}", !0, i64 0}}\n!{n} = !{{!{n - 1}, !{n - 1}, i64 0}}' for n in self._tags.values()
        ]
        attributes = f"attributes #0 = {{ nounwind {self.attributes} }}"
        return "\n".join([*declared, *map(str, self.functions.values()), attributes, '!0 = !{!"memory"}', *tags])


class Function:
    def __init__(
        self, module: Module, name: str, returns: str, parameters: list[tuple[str, int]], linkage: str = "internal"
    ) -> None:
        self.module = module
        module.functions[name] = self
        self.parameters = [Reg(self, f"%p{n}", *parameter) for n, parameter in enumerate(parameters)]
        self.header = f"define {linkage} {returns} @{name}({', '.join(map(str, self.parameters))}) #0"
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._serial = 0

    def __str__(self) -> str:
        return "\n".join([self.header + " {", *self._allocas, *self._lines, "}"])

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def label(self) -> str:
        self._serial += 1
        return f"v{self._serial}"

    def new(self, element: str, width: int, instruction: str) -> Reg:
        result = Reg(self, f"%{self.label()}", element, width)
        self.emit(f"{result.name} = {instruction}")
        return result

    def const(self, number: float, element: str = "i64", width: int = 1) -> Reg:
        if element in FLOATS:
            with np.errstate(over="ignore"):
                text = "0x" + struct.pack(">d", np.float32(number) if element == "float" else number).hex()
        else:
            bits = 1 if element == "i1" else 8 * BYTES[element]
            text = str((int(number) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1))
        # LLVM 15 has no `splat`.
        return Reg(self, text if width == 1 else f"<{', '.join([f'{element} {text}'] * width)}>", element, width)

    def ramp(self, width: int, element: str = "i64", start: int = 0, step: int = 1) -> Reg:
        return Reg(self, f"<{', '.join(f'{element} {start + n * step}' for n in range(width))}>", element, width)

    def shuffle(self, first: Reg, second: Reg, picks: list[int]) -> Reg:
        order = f"<{len(picks)} x i32> <{', '.join(f'i32 {n}' for n in picks)}>"
        return self.new(first.element, len(picks), f"shufflevector {first}, {second}, {order}")

    def lane(self, vector: Reg, lane: int) -> Reg:
        return self.new(vector.element, 1, f"extractelement {vector}, i64 {lane}")

    def widen(self, reg: Reg, width: int) -> Reg:
        if reg.width >= width:
            return reg
        vector = type_name(reg.element, width)
        one = self.new(reg.element, width, f"insertelement {vector} poison, {reg}, i64 0")
        return self.new(reg.element, width, f"shufflevector {one}, {vector} poison, <{width} x i32> zeroinitializer")

    def alike(self, *operands: Any, width: int = 1) -> list[Reg]:
        regs = [operand for operand in operands if isinstance(operand, Reg)]
        width = max(width, *(reg.width for reg in regs))
        return [self.widen(x, width) if isinstance(x, Reg) else self.const(x, regs[0].element, width) for x in operands]

    def binary(self, instruction: str, left: Any, right: Any) -> Reg:
        a, b = self.alike(left, right)
        return self.new(a.element, a.width, f"{instruction} {a}, {b.name}")

    def compare(self, test: str, left: Any, right: Any) -> Reg:
        a, b = self.alike(left, right)
        instruction = f"fcmp {_FLOAT_TESTS[test]}" if a.is_float else f"icmp {_INTEGER_TESTS[test]}"
        return self.new("i1", a.width, f"{instruction} {a}, {b.name}")

    def call(
        self, name: str, element: str, width: int, *operands: Reg, flags: str = "", attributes: str = "", tag: str = ""
    ) -> Reg:
        returns = type_name(element, width)
        self.module.declarations.setdefault(name, f"declare {returns} @{name}({', '.join(x.type for x in operands)})")
        instruction = (
            f"call {flags} {returns} @{name}({', '.join(map(str, operands))}) {attributes}{tag and ', ' + tag}"
        )
        if element != "void":
            return self.new(element, width, instruction)
        self.emit(instruction)
        return self.const(0)

    def alloca(self, element: str, count: int = 1) -> Reg:
        pointer = Reg(self, f"%{self.label()}", "ptr")
        self._allocas.append(f"{pointer.name} = alloca {element if count == 1 else f'[{count} x {element}]'}")
        return pointer

    def address(self, pointer: Reg, element: str, offset: Reg | int) -> Reg:
        offset = offset if isinstance(offset, Reg) else self.const(offset)
        return self.new("ptr", max(pointer.width, offset.width), f"getelementptr {element}, {pointer}, {offset}")

    def load(self, pointer: Reg, element: str, width: int = 1, tag: str = "") -> Reg:
        suffix = f"align {BYTES[element]}{tag and ', ' + tag}"
        return self.new(element, width, f"load {type_name(element, width)}, {pointer}, {suffix}")

    def store(self, pointer: Reg, value: Reg, tag: str = "") -> None:
        self.emit(f"store {value}, {pointer}, align {BYTES[value.element]}{tag and ', ' + tag}")

    def variable(self, value: Reg) -> Variable:
        variable = Variable(self.alloca(value.type), value.element, value.width)
        variable.set(value)
        return variable

    def jump(self, target: str, then: str) -> None:
        """Ends the block, and opens the one labelled `then`."""
        self.emit(f"br label %{target}\n{then}:")

    def leave_unless(self, condition: Reg, target: str) -> None:
        onward = self.label()
        self.emit(f"br {condition}, label %{onward}, label %{target}\n{onward}:")

    def return_if(self, condition: Reg, result: Reg) -> None:
        failed, onward = self.label(), self.label()
        rarely = self.call("llvm.expect.i1", "i1", 1, condition, self.const(0, "i1"))
        self.emit(f"br {rarely}, label %{failed}, label %{onward}\n{failed}:\nret {result}\n{onward}:")

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        end = self.label()
        self.leave_unless(condition, end)
        yield
        self.jump(end, end)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Reg], None]]:
        """An endless loop. It gives a function that leaves the loop unless a condition holds."""
        head, end = self.label(), self.label()
        self.jump(head, head)
        yield lambda condition: self.leave_unless(condition, end)
        self.jump(head, end)

    @contextmanager
    def counting(self, start: Reg, stop: Reg | int, step: int = 1) -> Iterator[tuple[Reg, Callable[[Reg], None]]]:
        counter = self.variable(start)
        with self.repeat() as go_on_if:
            index = counter.get()
            go_on_if(index < stop if step > 0 else index > stop)
            yield index, go_on_if
            counter.set(self.binary("add nsw", index, step))

    def any(self, mask: Reg) -> Reg:
        return mask if mask.width == 1 else self.call(f"llvm.vector.reduce.or.{mask.suffix}", "i1", 1, mask)

    def bits(self, mask: Reg) -> Reg:
        """An integer with a bit for each lane."""
        return self.new(f"i{mask.width}", 1, f"bitcast {mask} to i{mask.width}").cast("zext", "i64")

    def total(self, x: Reg) -> Reg:
        if x.width == 1:
            return x
        if not x.is_float:
            return self.call(f"llvm.vector.reduce.add.{x.suffix}", x.element, 1, x)
        return self.call(
            f"llvm.vector.reduce.fadd.{x.suffix}", x.element, 1, self.const(-0.0, x.element), x, flags="reassoc"
        )


@dataclass(frozen=True)
class Variable:
    """A place on the stack that LLVM turns into registers."""

    pointer: Reg
    element: str
    width: int

    def get(self) -> Reg:
        return self.pointer.code.load(self.pointer, self.element, self.width)

    def set(self, value: Reg) -> None:
        self.pointer.code.store(self.pointer, self.pointer.code.widen(value, self.width))
