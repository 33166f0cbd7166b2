"""The shared table of derivatives, evaluated on scalars."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.statements import Let, Scalar, dtype_of, typed
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.types import CASTS


def _operator(name: str, swapped: bool = False) -> Callable[[_Term, Any], _Term]:
    return lambda self, other: getattr(self.m, name)(*((other, self) if swapped else (self, other)))


class _Term:
    def __init__(self, m: _Primitives, scalar: Scalar) -> None:
        self.m = m
        self.scalar = scalar

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)

    def __neg__(self) -> _Term:
        return self.m.negative(self)


def _plain(term: Any) -> Scalar:
    return term.scalar if isinstance(term, _Term) else float(term)


class _Primitives:
    def __init__(self, b: Builder) -> None:
        self._b = b

    def __getattr__(self, name: str) -> Callable[..., _Term]:
        return lambda *terms: _Term(self, self._b.op(name, *map(_plain, terms)))


def pulled_back(b: Builder, let: Let, operand: int, cotangent: Scalar, finite: Container[Scalar]) -> Any:
    """The share of `cotangent` that goes to one operand. A zero cotangent gives zero, whatever the partial."""
    if let.op in CASTS.values():
        return b.op(CASTS[dtype_of(let.args[0])], cotangent)
    if let.op == "absolute":
        return b.op("times_sign", cotangent, let.args[0])
    m, primitive = _Primitives(b), ELEMENTWISE[let.op]
    rule = primitive.partials[operand]
    assert rule is not None
    partial = typed(_plain(rule(m, *(_Term(m, scalar) for scalar in (let.out, *let.args)))), let.out.dtype)
    if primitive.selects:
        return b.op("where", partial, cotangent, 0.0)
    return b.op("multiply" if partial in finite else "scale", cotangent, partial)
