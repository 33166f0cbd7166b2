"""Triton source for a fused reduction that has the shape of a matrix product.

Its axes are merged into four: a batch, rows, columns and the reduced one. Every kernel, forward or backward, holds
a tile of two of the last three in registers and walks the third, reading one strip of each operand for a step.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradmend.compiler.backends.framework import dialect
from gradmend.compiler.backends.framework.fusion import tables_of
from gradmend.compiler.ir.graph import Graph, Op, Value
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.ops.terms import Namespace

BATCH, ROWS, COLUMNS, INNER = range(4)

_SPELLINGS = {
    **{
        name: f"{{0}} {sign} {{1}}"
        for name, sign in zip(("add", "subtract", "multiply", "divide"), "+-*/", strict=True)
    },
    **{name: f"tl.{name}({{0}})" for name in ("sqrt", "exp", "log", "sin", "cos", "erf", "floor", "ceil")},
    "negative": "-{0}",
    "absolute": "tl.abs({0})",
    "sign": "tl.where({0} == {0}, ({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype), {0})",
    "where": "tl.where({0}, {1}, {2})",
    "maximum": "tl.where(({0} < {1}) | ~({1} == {1}), {1}, {0})",
    "minimum": "tl.where(({1} < {0}) | ~({1} == {1}), {1}, {0})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "not_equal": "~({0} == {1})",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_not": "~{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "left_shift": "{0} << {1}",
    "right_shift": "{0} >> {1}",
    "to_bool": "~({0} == 0)",
    "to_int": "{0}.to(tl.int64)",
    "to_float32": "{0}.to(FLOAT)",
    "to_float64": "{0}.to(FLOAT)",
    "stop_gradient": "{0}",
    "straight_through": "{0}",
    "take": "tl.load({0} + {1})",
}


def _log1p(m: Any, x: Any) -> Any:
    # The quotient corrects for what rounding `1 + x` loses.
    u = 1.0 + x
    return m.where(m.equal(u, 1.0), x, m.where(m.less(x, 1.0), m.log(u) * x / (u - 1.0), m.log(u)))


def _expm1(m: Any, x: Any) -> Any:
    u = m.exp(x)
    near = m.where(m.equal(u, 1.0), x, (u - 1.0) * x / m.log(u))
    return m.where(m.less(m.absolute(x), 0.5), near, u - 1.0)


def _tanh(m: Any, x: Any) -> Any:
    e = m.expm1(-2.0 * m.absolute(x))
    return m.sign(x) * (-e / (e + 2.0))


def _power(m: Any, a: Any, b: Any) -> Any:
    size = m.where(m.logical_or(m.equal(b, 0.0), m.equal(a, 1.0)), 1.0, m.exp(b * m.log(m.absolute(a))))
    signed = m.where(m.equal(m.floor(0.5 * b), 0.5 * b), size, -size)
    return m.where(m.less(a, 0.0), m.where(m.equal(m.floor(b), b), signed, float("nan")), size)


def _rint(m: Any, x: Any) -> Any:
    low = m.floor(x)
    is_odd = m.not_equal(m.floor(0.5 * low), 0.5 * low)
    goes_up = m.logical_or(m.less(0.5, x - low), m.logical_and(m.equal(x - low, 0.5), is_odd))
    return m.where(goes_up, low + 1.0, low)


# Triton has these only in a vendor's library, which its interpreter lacks.
_DERIVED: dict[str, Callable[..., Any]] = {
    "log1p": _log1p,
    "expm1": _expm1,
    "tanh": _tanh,
    "power": _power,
    "rint": _rint,
}


class Shape(NamedTuple):
    """The fused op's axes that make each of the four, and those of the four that each operand runs along."""

    groups: tuple[tuple[int, ...], ...]
    # None for a table that is looked up.
    spans: tuple[frozenset[int] | None, ...]


def shape_of(fused: Op) -> Shape | None:
    """None if an operand runs along rows, columns and the reduced axis, Triton lacks an op, or precisions mix."""
    body, tables = fused.params["body"], tables_of(fused)
    values = (*body.inputs, *(op.result for op in dialect.ops_of(body)))
    if len({value.dtype for value in values if value.kind == "float"}) > 1:
        return None
    for op in dialect.ops_of(body):
        if op.name not in _SPELLINGS and (op.name not in _DERIVED or op.result.kind != "float"):
            return None
        if op.operands[-1].kind == "bool" and not op.name.startswith(("logical", "to_", "where")):
            return None
    along = {x: {n for n, dim in enumerate(x.shape) if dim != 1} for x in body.inputs if x not in tables}
    inner = fused.params["axes"]
    kept = [axis for axis in range(len(body.outputs[0].shape)) if axis not in inner]
    ranked = sorted(along, key=lambda x: (along[x].isdisjoint(inner), -dialect.volume(x.shape)))
    first = along[ranked[0]]
    second = next((along[x] for x in ranked if not along[x] <= first), set())
    batch = tuple(axis for axis in kept if axis in first and axis in second)
    rows = tuple(axis for axis in kept if axis in first and axis not in second)
    groups = batch, rows, tuple(axis for axis in kept if axis not in first), inner
    spans = [
        None if x in tables else frozenset(n for n, group in enumerate(groups) if along[x].intersection(group))
        for x in body.inputs
    ]
    if any(span is not None and span >= {ROWS, COLUMNS, INNER} for span in spans) or not all(groups[1:]):
        return None
    return Shape(groups, tuple(spans))


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.m = Namespace(self.apply, lambda number: self.line(f"tl.full((1, 1), float({str(number)!r}), FLOAT)"))

    def line(self, expression: str) -> str:
        self.lines.append(f"t{len(self.lines)} = {expression}")
        return f"t{len(self.lines) - 1}"

    def apply(self, name: str, *operands: str) -> str:
        if name in _DERIVED:
            return str(self.m.evaluate(_DERIVED[name], *operands))
        return self.line(_SPELLINGS[name].format(*operands))

    def forward(self, body: Graph) -> dict[Value, str]:
        names = {value: f"x{n}" for n, value in enumerate(body.inputs)}
        for op in dialect.ops_of(body):
            names[op.result] = self.apply(op.name, *(names[operand] for operand in op.operands))
        return names

    def backward(self, body: Graph, names: dict[Value, str], cotangent: str, source: Value) -> str:
        active = {source}
        for op in dialect.ops_of(body):
            if op.result.kind == "float" and not active.isdisjoint(op.operands):
                active.add(op.result)
        found = {body.outputs[0]: cotangent}
        for op in reversed(dialect.ops_of(body)):
            if op.result not in found or op.result not in active:
                continue
            for operand, partial in zip(op.operands, ELEMENTWISE[op.name].partials, strict=True):
                if partial is not None and operand in active:
                    term = self.pulled(op, partial, found[op.result], [names[x] for x in (op.result, *op.operands)])
                    found[operand] = self.apply("add", found[operand], term) if operand in found else term
        return found.get(source) or self.m.number(0.0)

    def pulled(self, op: Op, partial: Callable[..., Any], cotangent: str, values: Sequence[str]) -> str:
        if op.name == "absolute":
            return self.line(f"tl.where({values[1]} > 0, {cotangent}, tl.where({values[1]} < 0, -{cotangent}, 0))")
        slope = self.m.evaluate(partial, *values)
        if ELEMENTWISE[op.name].selects:
            return self.line(f"tl.where({slope}, {cotangent}, 0)")
        if op.name in ("add", "subtract", "negative", "straight_through"):
            return self.apply("multiply", cotangent, slope)
        return self.line(f"tl.where({cotangent} == 0, 0, {cotangent} * {slope})")


_TEMPLATE = """\
def kernel(out, {pointers}, size_i, size_j, size_k, share, FLOAT: tl.constexpr, I: tl.constexpr, J: tl.constexpr):
    across = (size_j + J - 1) // J
    tiles = (size_i + I - 1) // I * across
    batch = tl.program_id(0) // tiles
    tile = tl.program_id(0) % tiles
    i = (tile // across * I + tl.arange(0, I))[:, None]
    j = (tile % across * J + tl.arange(0, J))[None, :]
    start = tl.program_id(1) * share
{before}
    for k in tl.range(start, tl.minimum(start + share, size_k), loop_unroll_factor=4):
{step}
    plane = tl.program_id(1) * (tl.num_programs(0) // tiles) + batch
    tl.store(out + (plane * size_i + i) * size_j + j, result, mask=(i < size_i) & (j < size_j))
"""


def tile_axes(walked: int) -> tuple[int, int]:
    first, second = (axis for axis in (ROWS, COLUMNS, INNER) if axis != walked)
    return first, second


def _reading(n: int, span: frozenset[int], walked: int) -> str:
    """An operand is contiguous in the order batch, walked axis, tile axes, less those that it does not run along."""
    place, bounds = "batch" if BATCH in span else "0", []
    for axis, letter in zip((walked, *tile_axes(walked)), "kij", strict=True):
        if axis in span:
            place = f"({place}) * size_{letter} + {letter}"
            bounds += [f"({letter} < size_{letter})"] * (letter != "k")
    if not bounds:
        return f"x{n} = tl.load(p{n} + {place} + tl.full((1, 1), 0, tl.int32))"
    return f"x{n} = tl.load(p{n} + {place}, mask={' & '.join(bounds)}, other=0)"


def source(fused: Op, spans: Sequence[frozenset[int] | None], walked: int, by: int | None = None) -> str:
    """The kernel that gives the sum, or the place of the first extreme.

    With `by`, it gives the sum's gradient by that operand, and takes the cotangent as one operand more.
    """
    body, how, writer = fused.params["body"], fused.params["how"], _Writer()
    names = writer.forward(body)
    value = names[body.outputs[0]]
    if by is not None:
        value = writer.backward(body, names, f"x{len(body.inputs)}", body.inputs[by])
    before, step = list[str](), list[str]()
    for n, span in enumerate(spans):
        (step if span and walked in span else before).append(
            f"x{n} = p{n}" if span is None else _reading(n, span, walked)
        )
    step += writer.lines
    if how == "sum":
        before += ["result = tl.full((I, J), 0, FLOAT)"]
        step += [f"result += {value}"]
    else:
        worst, sign = ("-inf", ">") if how == "max" else ("inf", "<")
        before += ["result = tl.full((I, J), 0, tl.int32)", f"best = tl.full((I, J), float({worst!r}), FLOAT)"]
        step += [
            f"wins = ({value} {sign} best) | (~({value} == {value}) & (best == best))",
            f"best = tl.where(wins, {value}, best)",
            "result = tl.where(wins, k, result)",
        ]
    return _TEMPLATE.format(
        pointers=", ".join(f"p{n}" for n in range(len(spans))),
        before="\n".join("    " + line for line in before),
        step="\n".join("        " + line for line in step),
    )
