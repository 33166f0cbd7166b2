"""Rewrites of `fft`: real transforms as complex ones, and short ones as a few products with constant matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gradmend.compiler.ir.graph import Block, Branch, Graph, Loop, Op, Span, Value, ops_in
from gradmend.compiler.ir.sizes import Dim, at_most, product
from gradmend.compiler.transforms.writer import Writer

# Past these, NumPy's FFT repays the call.
_LARGEST_RADIX, _MOST_STAGES, _MOST_ELEMENTS = 16, 3, 2**14

# From the real and the imaginary part to those of the complex transform.
_Transform = Callable[[Writer, Value, Value], Sequence[Value]]


def _length(op: Op) -> Dim:
    return (op.results if "real_size" in op.params else op.operands)[0].shape[-1]


def _by_way_of(transform: _Transform, op: Op) -> Block:
    w, (real, *rest) = Writer(op.site), op.operands
    imaginary = rest[0] if rest else w.zeros(real.shape, real.dtype)
    if "real_size" in op.params:
        zeros = w.zeros((*real.shape[:-1], _length(op) - real.shape[-1]), real.dtype)
        real, imaginary = (w("concatenate", x, zeros, axis=len(x.shape) - 1) for x in (real, w("negative", imaginary)))
    for part, result in zip(transform(w, real, imaginary), op.results, strict=False):
        w.load(part, -1, Span(0, 1, result.shape[-1]))
        w.block[-1].results = (result,)  # type: ignore[union-attr]
    return w.block


def _radices(size: int, stages: int) -> list[int] | None:
    """That many factors of `size` with the least sum. The largest comes first, where the lanes run along it."""
    if stages == 1:
        return [size] if 0 < size <= _LARGEST_RADIX else None
    splits = ((p, _radices(size // p, stages - 1)) for p in range(_LARGEST_RADIX, 1, -1) if size % p == 0)
    return min(([p, *rest] for p, rest in splits if rest), key=sum, default=None)


def _roots(rows: int, columns: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """The real and imaginary parts of `exp(-2j * pi * row * column / order)`, exact on the axes."""
    angles = -2 * np.pi * (np.outer(np.arange(rows), np.arange(columns)) % order) / order
    real, imaginary = (np.where(abs(part) < 1e-15, 0, part) for part in (np.cos(angles), np.sin(angles)))
    return real, imaginary


def _stockham(radices: list[int], w: Writer, *parts: Value) -> list[Value]:
    """Each stage takes one digit of the time index to one of the frequency index, so the result is in order."""
    shape = parts[0].shape
    x = w("concatenate", *(w.reshape(part, (1, *shape)) for part in parts), axis=0)
    batch, left, done = shape[:-1], int(shape[-1]), 1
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
    return [w.load(w.reshape(x, (2, *shape)), 0, part) for part in range(2)]


def _rewritten(block: Block, choose: Callable[[Op, bool], _Transform | None], is_repeated: bool = False) -> Block:
    result: Block = []
    for node in block:
        if isinstance(node, Loop):
            result.append(replace(node, body=_rewritten(node.body, choose, is_repeated=True)))
        elif isinstance(node, Branch):
            then, otherwise = (_rewritten(arm, choose, is_repeated) for arm in (node.then, node.otherwise))
            result.append(replace(node, then=then, otherwise=otherwise))
        elif node.name == "fft" and (transform := choose(node, is_repeated)):
            result += _by_way_of(transform, node)
        else:
            result.append(node)
    return result


def _with(choose: Callable[[Op, bool], _Transform | None], graph: Graph) -> Graph:
    has_ffts = any(op.name == "fft" for op in ops_in(graph.body))
    return replace(graph, body=_rewritten(graph.body, choose)) if has_ffts else graph


def _if_short(op: Op, is_repeated: bool) -> _Transform | None:
    if not isinstance(size := _length(op), int):
        return None
    radices = next(filter(None, (_radices(size, stages) for stages in range(1, _MOST_STAGES + 1))), None)
    is_small = at_most(2 * size * product(op.results[0].shape[:-1]), _MOST_ELEMENTS)
    return partial(_stockham, radices) if radices and (is_repeated or len(radices) == 1 or is_small) else None


def with_short_ffts_inlined(graph: Graph) -> Graph:
    """For machine code, where they then need no trip to Python."""
    return _with(_if_short, graph)


def with_complex_ffts(graph: Graph) -> Graph:
    """For frameworks, which are asked for that form alone."""
    return _with(lambda *_: lambda w, *parts: w.op("fft", *parts), graph)
