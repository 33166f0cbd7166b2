"""PyTorch's functions on traced values, in terms of the NumPy library."""

from collections.abc import Callable
from typing import Any

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.library import activations, shapes, translating
from gradmend.compiler.frontend.library.arithmetic import maximum
from gradmend.compiler.frontend.library.creation import arange, eye, full, full_like, iota
from gradmend.compiler.frontend.library.methods import packed
from gradmend.compiler.frontend.library.registry import (
    METHODS,
    PROPERTIES,
    Implementation,
    Namespace,
    method,
    only,
)
from gradmend.compiler.frontend.library.translating import Tensors, converted, giving_tensors, of_numpy, same_as
from gradmend.compiler.frontend.library.values import (
    Traced,
    as_dtype,
    asarray,
    cast,
    copy,
    floats,
    select,
)
from gradmend.frameworks.torch.dialect import Torch
from gradmend.frameworks.torch.methods import BOTH, OWN, flatten, keeps, norm

DIALECT = Torch()


def _constructor(make: Callable[..., Traced]) -> Implementation:
    """Everything is on the op's own device, and a value's gradient is always followed."""

    def call(*args: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False, **kwargs: Any) -> Traced:
        return make(*args, dtype=None if dtype is None else as_dtype(dtype), **kwargs)

    return call


def _filled(value: int) -> Implementation:
    return _constructor(lambda *size, dtype: full(packed(size), value, dtype or float))


def _filled_like(value: int) -> Implementation:
    return _constructor(lambda input, *, dtype: full_like(input, value, dtype))


def _pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Traced:
    x, pairs = asarray(input), list(zip(pad[::2], pad[1::2], strict=True))
    if any(isinstance(width, int) and width < 0 for width in pad):
        raise Unsupported("negative padding is not supported")
    options = {"constant_values": 0 if value is None else value} if mode == "constant" else {}
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return of_numpy("pad")(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1], mode, **options)


def _loss(of_error: Callable[[Traced], Traced]) -> Implementation:
    def call(input: Any, target: Any, *, reduction: str = "mean") -> Traced:
        only("reduction", reduction, "mean", "sum", "none")
        losses = of_error(floats(input) - target)
        return losses if reduction == "none" else of_numpy(reduction)(losses)

    return call


_FUNCTIONS: dict[str, Implementation] = {
    "tensor": _constructor(lambda data, *, dtype: converted(data, dtype)),
    "as_tensor from_numpy": _constructor(lambda data, *, dtype: cast(data, dtype or asarray(data).dtype)),
    "zeros empty": _filled(0),
    "ones": _filled(1),
    "zeros_like empty_like": _filled_like(0),
    "ones_like": _filled_like(1),
    "full": _constructor(lambda size, fill_value, *, dtype: full(size, fill_value, dtype)),
    "full_like": _constructor(lambda input, fill_value, *, dtype: full_like(input, fill_value, dtype)),
    "arange": _constructor(lambda start, end=None, step=None, *, dtype: arange(start, end, step, dtype)),
    "linspace": _constructor(lambda start, end, steps, *, dtype: of_numpy("linspace")(start, end, steps, dtype=dtype)),
    "eye": _constructor(lambda n, m=None, *, dtype: eye(n, m, 0, dtype)),
    "cat concat concatenate": lambda tensors, dim=0: of_numpy("concatenate")(tensors, dim),
    "stack": lambda tensors, dim=0: of_numpy("stack")(tensors, dim),
    "where": lambda condition, input, other: select(condition, input, other),
    "einsum": lambda equation, *operands: of_numpy("einsum")(equation, *operands),
    "tensordot": lambda a, b, dims=2: of_numpy("tensordot")(a, b, dims),
    "linalg.norm": lambda A, ord=None, dim=None, keepdim=False: of_numpy("linalg.norm")(A, ord, dim, keepdim),
    "linalg.vector_norm": lambda x, ord=2, dim=None, keepdim=False: norm(x, ord, dim, keepdim),
    **same_as("hstack vstack linalg.inv linalg.det", 1),
}
_FUNCTIONAL: dict[str, Implementation] = {
    **{name: BOTH[name] for name in ("softmax", "log_softmax", "sigmoid", "tanh")},
    "relu": lambda input: activations.relu(input),
    "relu6": lambda input: activations.relu6(input),
    "silu": lambda input: activations.silu(input),
    "elu": lambda input, alpha=1.0: activations.elu(input, alpha),
    "leaky_relu": lambda input, negative_slope=0.01: activations.leaky_relu(input, negative_slope),
    "gelu": lambda input, approximate="none": activations.gelu(input, approximate == "tanh"),
    "softplus": lambda input: select(floats(input) > 20, input, activations.softplus(input)),
    "logsigmoid": activations.log_sigmoid,
    "linear": lambda input, weight, bias=None: asarray(input) @ asarray(weight).T + (0 if bias is None else bias),
    "normalize": lambda input, p=2, dim=1, eps=1e-12: input / maximum(norm(input, p, dim, True), eps),
    "one_hot": lambda tensor, num_classes: cast(
        of_numpy("take")(iota(num_classes), tensor)[..., None] == iota(num_classes), int
    ),
    "pad": _pad,
    "mse_loss": _loss(lambda error: error * error),
    "l1_loss": _loss(abs),
}
Tensors(lambda: DIALECT, "torch").update(BOTH | _FUNCTIONS)
Tensors(lambda: DIALECT, "torch.nn.functional").update(_FUNCTIONAL)
Namespace("torch").update({"is_tensor": translating.is_tensor})


# An array that is read as NumPy's still takes a call that could only be PyTorch's.
def _by_keywords(ours: Implementation, theirs: Implementation) -> Implementation:
    return lambda x, *args, **kwargs: (theirs if DIALECT.own_keywords & set(kwargs) else ours)(x, *args, **kwargs)


def _transpose(x: Traced, *axes: Any) -> Traced:
    if keeps(x, axes):
        raise TypeError("x.transpose(0, 1) swaps the axes in PyTorch and keeps them in NumPy. Write x.T, or just x.")
    return shapes.swapaxes(x, *axes) if len(axes) == 2 else shapes.transpose(x, packed(axes) if axes else None)


def _ravel(x: Traced, *args: Any, order: str = "C", **kwargs: Any) -> Traced:
    if kwargs or (args and not isinstance(args[0], str)):
        return flatten(x, *args, **kwargs)
    return copy(shapes.ravel(x, *args or [order]))


_METHODS = {name: giving_tensors(lambda: DIALECT, function) for name, function in (BOTH | OWN).items()}
method.update(
    {name: _by_keywords(METHODS[name], theirs) if name in METHODS else theirs for name, theirs in _METHODS.items()}
    | {"transpose": _transpose, "flatten": _ravel}
)
PROPERTIES.setdefault("device", lambda x: "cpu")
PROPERTIES["data"] = lambda x: METHODS["detach"](x)
