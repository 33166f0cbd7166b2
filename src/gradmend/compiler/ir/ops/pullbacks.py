"""The pullback of each primitive that computes, on NumPy arrays of float64.

`PULLBACKS[name](cotangents, results, *operands, **params)` gives one gradient for each operand. As with
the elementwise primitives, a zero cotangent gives a zero gradient even beside an infinity or a NaN.
The primitives that touch a buffer in place are reversed by whoever owns the memory.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from types import SimpleNamespace
from typing import Any

import numpy as np

from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.ops.fourier import on_parts

Arrays = Sequence[np.ndarray]
Rule = Callable[..., Arrays]

# The namespace that the elementwise partials are written against.
NUMPY = SimpleNamespace(**{name: rule.numpy for name, rule in ELEMENTWISE.items()})


def scaled(cotangent: np.ndarray, partial: Any) -> np.ndarray:
    """`cotangent * partial`, which is zero wherever the cotangent is."""
    product: np.ndarray = cotangent * partial
    return np.where(cotangent == 0, 0.0, product) if np.isnan(product).any() else product


def unbroadcast(gradient: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The sum over the axes that broadcasting from `shape` added or stretched."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(gradient.shape) if padded[axis - gradient.ndim] != size)
    return np.reshape(gradient.sum(axes), shape)


def _first_extreme(g: np.ndarray, rows: np.ndarray, how: str) -> np.ndarray:
    gradient = np.zeros(rows.shape)
    first = (np.argmax if how == "max" else np.argmin)(rows, -1, keepdims=True)
    np.put_along_axis(gradient, first, g, -1)
    return gradient


def _products_before(rows: np.ndarray) -> np.ndarray:
    before = np.ones(rows.shape)
    before[..., 1:] = np.cumprod(rows[..., :-1], -1)
    return before


def _reduce(gs: Arrays, ys: Arrays, x: np.ndarray, *, how: str, axes: tuple[int, ...]) -> Arrays:
    if how == "sum" or not x.size:
        return [np.broadcast_to(np.expand_dims(gs[0], axes), x.shape)]
    order = [axis for axis in range(x.ndim) if axis not in axes] + sorted(axes)
    moved = x.transpose(order)
    rows, g = moved.reshape(*gs[0].shape, -1), gs[0][..., None]
    if how == "prod":
        gradient = scaled(g, _products_before(rows) * _products_before(rows[..., ::-1])[..., ::-1])
    else:
        gradient = _first_extreme(g, rows, how)
    return [gradient.reshape(moved.shape).transpose(np.argsort(order))]


def _sums_after(rows: np.ndarray) -> np.ndarray:
    return np.cumsum(rows[..., ::-1], -1)[..., ::-1]


def _running_product(g: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    if np.isfinite(y).all() and y.all():
        gradient: np.ndarray = _sums_after(g * y) / x
        return gradient
    carried = g.copy()
    for at in reversed(range(x.shape[-1] - 1)):
        carried[..., at] += scaled(carried[..., at + 1], x[..., at + 1])
    return scaled(carried, _products_before(x))


def _running_extreme(g: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    record = np.ones(x.shape, bool)
    record[..., 1:] = y[..., 1:] != y[..., :-1]
    holder = np.maximum.accumulate(np.where(record, np.arange(x.shape[-1]), 0), -1)
    gradient = np.zeros(x.shape)
    np.add.at(gradient, (*np.indices(x.shape, sparse=True)[:-1], holder), g)
    return gradient


def _scan(gs: Arrays, ys: Arrays, x: np.ndarray, *, how: str, axis: int) -> Arrays:
    g, y, x = (np.moveaxis(each, axis, -1) for each in (gs[0], ys[0], x))
    gradient = _sums_after(g) if how == "sum" else (_running_product if how == "prod" else _running_extreme)(g, y, x)
    return [np.moveaxis(gradient, -1, axis)]


def _contracted(spec: str, g: np.ndarray, other: np.ndarray) -> np.ndarray:
    def contract(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.asarray(np.einsum(spec, a, b, optimize=min(a.size, b.size) > 512))

    gradient = contract(g, other)
    if not np.isnan(gradient).any():
        return gradient
    # Each kind of non-finite factor counts only where a cotangent that is not zero meets it.
    gradient = contract(g, np.where(np.isfinite(other), other, 0.0))
    for special, found in ((np.inf, other == np.inf), (-np.inf, other == -np.inf), (np.nan, np.isnan(other))):
        for sign in (1.0, -1.0):
            gradient = gradient + np.where(contract(sign * g > 0, found), sign * special, 0.0)
    return gradient


def _contract(gs: Arrays, ys: Arrays, a: np.ndarray, b: np.ndarray, *, spec: str) -> Arrays:
    left, right, result = spec.replace("->", ",").split(",")
    return [_contracted(f"{result},{right}->{left}", gs[0], b), _contracted(f"{result},{left}->{right}", gs[0], a)]


def _concatenate(gs: Arrays, ys: Arrays, *parts: np.ndarray, axis: int) -> Arrays:
    return np.split(gs[0], np.cumsum([part.shape[axis] for part in parts[:-1]], dtype=int), axis)


def _fft(gs: Arrays, ys: Arrays, *parts: np.ndarray, real_size: int | None = None) -> Arrays:
    return on_parts(gs, parts[0].shape[-1], len(parts) == 1, is_transposed=True)


def _t(x: np.ndarray) -> np.ndarray:
    return np.swapaxes(x, -1, -2)


def _symmetric(x: np.ndarray) -> np.ndarray:
    return (x + _t(x)) / 2


def _diagonal(values: np.ndarray) -> np.ndarray:
    return np.where(np.eye(values.shape[-1], dtype=bool), values[..., None], 0.0)


def _off_diagonal(x: np.ndarray) -> np.ndarray:
    return np.where(np.eye(x.shape[-1], dtype=bool), 0.0, x)


def _inverse(x: np.ndarray) -> np.ndarray:
    """NaN for each singular matrix, so that one of a batch does not spoil the others."""
    singular = (np.linalg.slogdet(x)[0] == 0)[..., None, None]
    return np.where(singular, np.nan, np.linalg.inv(np.where(singular, np.eye(x.shape[-1]), x)))


def _per_matrix(rule: Rule) -> Rule:
    """A matrix of the batch that no cotangent reaches gets zeros, whatever it holds."""

    @wraps(rule)
    def guarded(gs: Arrays, ys: Arrays, *operands: np.ndarray) -> Arrays:
        batch = operands[0].ndim - 2
        reached = np.any([(g != 0).any(tuple(range(batch, g.ndim))) for g in gs], axis=0)
        return [np.where(reached[..., None, None], gradient, 0.0) for gradient in rule(gs, ys, *operands)]

    return guarded


def _solve(gs: Arrays, ys: Arrays, a: np.ndarray, b: np.ndarray) -> Arrays:
    gradient = np.linalg.solve(_t(a), gs[0])
    return [-gradient @ _t(ys[0]), gradient]


def _det(gs: Arrays, ys: Arrays, x: np.ndarray) -> Arrays:
    if ys[0].all() or not np.isfinite(x).all():
        return [(gs[0] * ys[0])[..., None, None] * _t(_inverse(x))]
    # The cofactors, which a singular matrix has too.
    u, s, vh = np.linalg.svd(x)
    others = _products_before(s) * _products_before(s[..., ::-1])[..., ::-1]
    return [(gs[0] * np.linalg.det(u @ vh))[..., None, None] * (u * others[..., None, :]) @ vh]


def _slogdet(gs: Arrays, ys: Arrays, x: np.ndarray) -> Arrays:
    return [scaled(gs[1][..., None, None], _t(_inverse(x)))]


def _cholesky(gs: Arrays, ys: Arrays, x: np.ndarray) -> Arrays:
    inverse = _inverse(ys[0])
    inner = np.tril(_t(ys[0]) @ np.tril(gs[0])) * (1 - np.eye(x.shape[-1]) / 2)
    return [_symmetric(_t(inverse) @ inner @ inverse)]


def _eigh(gs: Arrays, ys: Arrays, x: np.ndarray) -> Arrays:
    values, vectors = ys
    turn = _t(vectors) @ gs[1]
    inner = scaled(_off_diagonal(turn - _t(turn)) / 2, 1 / (values[..., None, :] - values[..., None]))
    return [vectors @ (inner + _diagonal(gs[0])) @ _t(vectors)]


def _svd(gs: Arrays, ys: Arrays, x: np.ndarray) -> Arrays:
    u, s, v = ys[0], ys[1], _t(ys[2])
    gu, gv, across, down = gs[0], _t(gs[2]), s[..., None, :], s[..., None]
    left, right = (_off_diagonal(turn - _t(turn)) / 2 for turn in (_t(u) @ gu, _t(v) @ gv))
    inner = scaled(left + right, 1 / (across - down)) + scaled(left - right, 1 / (across + down))
    gradient = u @ (inner + _diagonal(gs[1])) @ _t(v)
    if x.shape[-2] > x.shape[-1]:
        gradient += scaled(gu - u @ (_t(u) @ gu), 1 / across) @ _t(v)
    if x.shape[-2] < x.shape[-1]:
        gradient += u @ _t(scaled(gv - v @ (_t(v) @ gv), 1 / across))
    return [gradient]


def _qr(gs: Arrays, ys: Arrays, x: np.ndarray) -> Arrays:
    (q, r), gq, gr = ys, gs[0], np.triu(gs[1])
    inner = r.shape[-2]
    # The columns past the square part of a wide matrix are `q.T @ x`.
    gq = gq + x[..., inner:] @ _t(gr[..., inner:])
    mixed = r[..., :inner] @ _t(gr[..., :inner]) - _t(gq) @ q
    square = (gq + q @ (np.tril(mixed) + _t(np.tril(mixed, -1)))) @ _t(_inverse(r[..., :inner]))
    return [np.concatenate([square, q @ gr[..., inner:]], -1)]


PULLBACKS: dict[str, Rule] = {
    "alloc": lambda gs, ys, x, shape: [unbroadcast(gs[0], x.shape)],
    "broadcast": lambda gs, ys, x, shape: [unbroadcast(gs[0], x.shape)],
    "reshape": lambda gs, ys, x, shape: [gs[0].reshape(x.shape)],
    "transpose": lambda gs, ys, x, axes: [gs[0].transpose(np.argsort(axes))],
    "concatenate": _concatenate,
    "reduce": _reduce,
    "scan": _scan,
    "contract": _contract,
    "solve": _per_matrix(_solve),
    "det": _per_matrix(_det),
    "slogdet": _per_matrix(_slogdet),
    "cholesky": _per_matrix(_cholesky),
    "eigh": _per_matrix(_eigh),
    "svd": _per_matrix(_svd),
    "qr": _per_matrix(_qr),
    "fft": _fft,
}


def reads_values(name: str, params: dict[str, Any]) -> bool:
    """Whether the pullback needs more of the operands and results than their shapes."""
    linear = ("add", "subtract", "negative", "alloc", "broadcast", "reshape", "transpose", "concatenate", "fft")
    return name not in (*linear, "to_float32", "to_float64") and params.get("how") != "sum"


def pullback(
    name: str, cotangents: Arrays, results: Arrays, operands: Arrays, params: dict[str, Any], wanted: Sequence[bool]
) -> Sequence[np.ndarray | None]:
    """The gradient of any primitive's operands. Those that are not `wanted` may be None."""
    if name in PULLBACKS:
        return PULLBACKS[name](cotangents, results, *operands, **params)
    rule, (g,), (y,) = ELEMENTWISE[name], cotangents, results
    gradients: list[np.ndarray | None] = []
    for operand, partial, is_wanted in zip(operands, rule.partials, wanted, strict=True):
        if partial is None or not is_wanted:
            gradients.append(None)
            continue
        slope = partial(NUMPY, y, *operands)
        gradient = np.where(slope, g, 0.0) if rule.selects else g * slope if type(slope) is float else scaled(g, slope)
        gradients.append(unbroadcast(np.asarray(gradient), operand.shape))
    return gradients
