"""The scalar form as text, for reading what a pass did."""

from collections.abc import Iterator
from typing import Any

from gradmend.compiler.backends.loops.statements import (
    Alloc,
    Block,
    Call,
    Check,
    For,
    Grow,
    If,
    Let,
    Load,
    Memory,
    Product,
    Store,
)
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Sym, spell


def show(block: Block) -> str:
    names: dict[Value | Memory, str] = {}

    def name(item: Any) -> str:
        if isinstance(item, (Value, Memory)):
            return names.setdefault(item, f"{'m' if isinstance(item, Memory) else 'v'}{len(names)}")
        if isinstance(item, tuple):
            return ", ".join(map(name, item))
        return spell(item, name) if isinstance(item, Sym) else str(item)

    def lines(statements: Block, indent: str) -> Iterator[str]:
        for s in statements:
            match s:
                case Let(out, op, args):
                    yield f"{indent}{name(out)} = {op}({name(args)})"
                case Alloc(m):
                    role = f" argument {m.argument}" if m.argument is not None else " kept" * (m.kept is not None)
                    yield f"{indent}{name(m)}: {m.dtype}[{name(m.shape)}]{role}"
                case Grow(memory, rows):
                    yield f"{indent}grow {name(memory)} to {name(rows)}"
                case Load(out, memory, at):
                    yield f"{indent}{name(out)} = {name(memory)}[{name(at)}]"
                case Store(memory, at, value, add):
                    sign = "+=" if add else "<<" if s.is_streamed else "="
                    yield f"{indent}{name(memory)}[{name(at)}] {sign} {name(value)}"
                case Check(holds):
                    yield f"{indent}check {name(holds)}"
                case Call(number, operands, results):
                    yield f"{indent}{name(results)} = callout {number}({name(operands)})"
                case Product(target, left, right, sizes):
                    yield f"{indent}({name(target)}) {'+' * s.adds}= ({name(left)}) @ ({name(right)}) of {name(sizes)}"
                case For():
                    notes = [f"while {name(s.running)}"] if s.running else []
                    notes += [flag for flag in ("backwards", "threaded", "is_transposing") if getattr(s, flag)]
                    notes += [f"{field}={size}" for field in ("lanes", "rows") if (size := getattr(s, field)) > 1]
                    yield " ".join([f"{indent}for {name(s.index)} < {name(s.count)}", *notes]) + ":"
                    yield from lines(s.body, indent + "  ")
                case If(condition, then, otherwise):
                    yield f"{indent}if {name(condition)}:"
                    yield from lines(then, indent + "  ")
                    yield from [f"{indent}else:", *lines(otherwise, indent + "  ")] if otherwise else []

    return "\n".join(lines(block, ""))
