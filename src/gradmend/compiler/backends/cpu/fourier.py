"""Short FFTs as a few products with constant matrices, which need no trip to Python and no tape."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gradmend.compiler.ir.graph import Block, Branch, Graph, Loop, Op, Span, Value, ops_in
from gradmend.compiler.ir.sizes import at_most, product
from gradmend.compiler.transforms.writer import Writer

# Past these, NumPy's FFT repays the call.
_LARGEST_RADIX, _MOST_STAGES, _MOST_ELEMENTS = 16, 3, 2**14


def _radices(size: int, stages: int) -> list[int] | None:
    """That many factors of `size` with the least sum. The largest comes first, where the lanes run along it."""
    if stages == 1:
        return [size] if 0 < size <= _LARGEST_RADIX else None
    splits = ((p, _radices(size // p, stages - 1)) for p in range(_LARGEST_RADIX, 1, -1) if size % p == 0)
    return min(([p, *rest] for p, rest in splits if rest), key=sum, default=None)


def _stages(op: Op) -> list[int] | None:
    if op.name != "fft" or not isinstance(size := op.result.shape[-1], int):
        return None
    return next(filter(None, (_radices(size, stages) for stages in range(1, _MOST_STAGES + 1))), None)


def _roots(rows: int, columns: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """The real and imaginary parts of `exp(-2j * pi * row * column / order)`, exact on the axes."""
    angles = -2 * np.pi * (np.outer(np.arange(rows), np.arange(columns)) % order) / order
    real, imaginary = (np.where(abs(part) < 1e-15, 0, part) for part in (np.cos(angles), np.sin(angles)))
    return real, imaginary


def _stockham(op: Op, radices: list[int]) -> Block:
    """Each stage takes one digit of the time index to one of the frequency index, so the result is in order."""
    w, (x,) = Writer(op.site), op.operands
    batch, left, done = x.shape[1:-1], int(x.shape[-1]), 1
    rows = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"[: len(batch)]

    def constant(parts: object) -> Value:
        return w("const", value=np.array(parts, x.dtype))

    for radix in radices:
        left //= radix
        real, imaginary = _roots(radix, radix, radix)
        matrix = constant([[real, -imaginary], [imaginary, real]])
        digits = w.reshape(x, (2, *batch, radix, left, done))
        x = w("contract", digits, matrix, spec=f"p{rows}abd,qpak->q{rows}bkd")
        if left > 1:
            real, imaginary = (
                part.reshape(*[1] * len(batch), left, radix, 1) for part in _roots(left, radix, left * radix)
            )
            crossed = w("multiply", w.load(x, 0, Span(1, -1, 2)), constant([-imaginary, imaginary]))
            x = w("add", w("multiply", x, constant(real)), crossed)
        done *= radix
    return [*w.block, Op("reshape", (x,), op.results, {"shape": op.result.shape}, op.site)]


def _is_small(x: Value) -> bool:
    return at_most(product(x.shape), _MOST_ELEMENTS)


def _expanded(block: Block, is_repeated: bool = False) -> Block:
    result: Block = []
    for node in block:
        if isinstance(node, Loop):
            result.append(replace(node, body=_expanded(node.body, is_repeated=True)))
        elif isinstance(node, Branch):
            then, otherwise = (_expanded(arm, is_repeated) for arm in (node.then, node.otherwise))
            result.append(replace(node, then=then, otherwise=otherwise))
        elif (radices := _stages(node)) and (is_repeated or len(radices) == 1 or _is_small(node.result)):
            result += _stockham(node, radices)
        else:
            result.append(node)
    return result


def with_short_ffts_inlined(graph: Graph) -> Graph:
    return replace(graph, body=_expanded(graph.body)) if any(map(_stages, ops_in(graph.body))) else graph
