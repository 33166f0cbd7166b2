"""Rewrites a module for LLVM 14, which llvmlite 0.43 holds, and which has no opaque pointers.

Every `ptr` becomes `i8*`, and is cast to the type that an instruction needs just before that instruction.
"""

import re
from itertools import count

_OPAQUE = re.compile(r"(?<![%@\w.])ptr\b")
_SIGNATURE = re.compile(r"(?:define|declare)(?: internal| external)? (.+?) (@[\w.]+)\((.*?)\)", re.DOTALL)
_INSTRUCTION = re.compile(
    r"\s*(?:(%\S+) = )?((?:alloca|load|store|getelementptr|atomicrmw \w+|call)(?: volatile| inbounds)?) +(.*)"
)
_CALL = re.compile(r"(.+?) ([%@][\w.]+)\((.*)\)([^()]*)")
_TYPE = re.compile(r"<\d+ x [^>]+>|\S+")
# The place of the pointer among the operands of each intrinsic that reads or writes a vector.
_MASKED = {"@llvm.masked.load": 0, "@llvm.masked.gather": 0, "@llvm.masked.store": 1, "@llvm.masked.scatter": 1}


def rewritten(text: str) -> str:
    text = _OPAQUE.sub("i8*", text)
    for returns, name, parameters in _SIGNATURE.findall(text):
        if (address := f"i8* {name}") in text:
            kind = _function_type(returns, _split(parameters))
            text = re.sub(rf"{re.escape(address)}(?![\w.(])", f"i8* bitcast ({kind}* {name} to i8*)", text)
    writer = _Writer()
    for line in text.split("\n"):
        writer.take(line)
    return "\n".join(writer.lines)


def _split(operands: str) -> list[str]:
    """At the commas outside brackets."""
    parts: list[str] = []
    depth = 0
    for piece in operands.split(",") if operands.strip() else ():
        parts += [f"{parts.pop()},{piece}"] if depth else [piece.strip()]
        depth += sum(map(piece.count, "<[({")) - sum(map(piece.count, ">])}"))
    return parts


def _type_of(operand: str) -> str:
    return _TYPE.findall(operand)[0]


def _function_type(returns: str, operands: list[str]) -> str:
    return f"{returns} ({', '.join(map(_type_of, operands))})"


def _member(aggregate: str, index: str) -> str:
    if aggregate.startswith("{"):
        return _split(aggregate[1:-1])[int(index.split()[-1])]
    return aggregate[1:-1].partition(" x ")[2]


def _pointer_to(target: str, like: list[str]) -> str:
    """A vector of pointers if any of the operands `like` is a vector."""
    vector = next((operand for operand in like if operand.startswith("<")), None)
    return f"{vector.split()[0]} x {target}*>" if vector else f"{target}*"


def _masked_target(name: str, returns: str, operands: list[str]) -> tuple[int, str] | None:
    """Which operand is the pointer, and what it points at."""
    place = _MASKED.get(".".join(name.split(".")[:3]))
    if place is None:
        return None
    vector = _type_of(operands[0]) if place else returns
    return place, _member(vector, "") if operands[place].startswith("<") else vector


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names = (f"%typed.{number}" for number in count())

    def take(self, line: str) -> None:
        if line.startswith("declare") and (signature := _SIGNATURE.match(line)):
            returns, name, types = signature[1], signature[2], _split(signature[3])
            if masked := _masked_target(name, returns, types):
                types[masked[0]] = _pointer_to(masked[1], [types[masked[0]]])
                line = f"declare {returns} {name}({', '.join(types)})"
        elif instruction := _INSTRUCTION.fullmatch(line):
            result, kind, rest = instruction.groups()
            line = f"{result} = " * bool(result) + self._instruction(kind, rest)
        self.lines.append(line)

    def _instruction(self, kind: str, rest: str) -> str:
        if kind == "call":
            return self._call(rest)
        operands = _split(rest)
        match kind.split()[0]:
            case "alloca":
                return f"bitcast {operands[0]}* {self._define(f'alloca {rest}')} to i8*"
            case "load":
                operands[1] = self._cast(operands[1], operands[0])
            case "store":
                operands[1] = self._cast(operands[1], _type_of(operands[0]))
            case "atomicrmw":
                operands[0] = self._cast(operands[0], _type_of(operands[1]))
            case _:
                target, base, *indices = operands
                address = self._define(f"{kind} {', '.join([target, self._cast(base, target), *indices])}")
                for index in indices[1:]:
                    target = _member(target, index)
                return f"bitcast {_pointer_to(target, operands[1:])} {address} to {_pointer_to('i8', operands[1:])}"
        return f"{kind} {', '.join(operands)}"

    def _call(self, rest: str) -> str:
        returns, callee, listed, suffix = _CALL.findall(rest)[0]
        operands = _split(listed)
        if callee.startswith("%"):
            callee = self._define(f"bitcast i8* {callee} to {_function_type(returns, operands)}*")
        elif masked := _masked_target(callee, returns, operands):
            operands[masked[0]] = self._cast(operands[masked[0]], masked[1])
        return f"call {returns} {callee}({', '.join(operands)}){suffix}"

    def _cast(self, pointer: str, target: str) -> str:
        kind = _pointer_to(target, [pointer])
        return f"{kind} {self._define(f'bitcast {pointer} to {kind}')}"

    def _define(self, instruction: str) -> str:
        self.lines.append(f"{(name := next(self._names))} = {instruction}")
        return name
