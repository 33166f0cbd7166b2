"""JAX's functions on traced values, in terms of the NumPy library."""

from functools import partial
from typing import Any

from gradmend.compiler.frontend.library import activations, reductions, translating
from gradmend.compiler.frontend.library.decompositions import adjoint, square
from gradmend.compiler.frontend.library.indexing import write
from gradmend.compiler.frontend.library.registry import ENTRIES, PROPERTIES, method
from gradmend.compiler.frontend.library.scipy import special
from gradmend.compiler.frontend.library.sorting import top_k
from gradmend.compiler.frontend.library.tensors import frozen
from gradmend.compiler.frontend.library.translating import Tensors, of_numpy, same_as
from gradmend.compiler.frontend.library.values import Traced, asarray, cast, copy, detached, floats, primitive, select
from gradmend.frameworks.jax.dialect import Jax

DIALECT = Jax()
_functions = partial(Tensors, lambda: DIALECT)

# These change an argument in NumPy, have other defaults in JAX, or are classes.
_DIFFERENT = """put place put_along_axis fill_diagonal nan_to_num vectorize ndarray result_type pinv lstsq matrix_rank
cholesky eigh eigvalsh polyfit roots histogram bincount partition argpartition empty_like take take_along_axis choose
isscalar"""
for _module in ("numpy", "numpy.linalg", "numpy.fft"):
    _functions(f"jax.{_module}").update(
        {name: entry for name, entry in ENTRIES[_module].items() if "." not in name and name not in _DIFFERENT.split()}
    )


def _symmetric(a: Any) -> Traced:
    return (square(a) + adjoint(square(a))) / 2


_functions("jax.numpy").update(
    {
        "take": lambda a, indices, axis=None: of_numpy("take")(a, indices, axis),
        "take_along_axis": lambda arr, indices, axis=-1: of_numpy("take_along_axis")(arr, indices, axis),
        "nan_to_num": lambda x, *, nan=0.0, posinf=None, neginf=None: of_numpy("nan_to_num")(
            x, True, nan, posinf, neginf
        ),
        "linalg.cholesky": lambda a: of_numpy("linalg.cholesky")(_symmetric(a)),
        "linalg.eigh": lambda a: of_numpy("linalg.eigh")(_symmetric(a)),
        "linalg.eigvalsh": lambda a: of_numpy("linalg.eigvalsh")(_symmetric(a)),
    }
)
_functions("jax.nn").update(
    {
        "relu": activations.relu,
        "relu6": activations.relu6,
        "sigmoid": activations.sigmoid,
        "log_sigmoid": activations.log_sigmoid,
        "softplus": activations.softplus,
        "soft_sign": activations.softsign,
        "silu": activations.silu,
        "elu": activations.elu,
        "selu": activations.selu,
        "leaky_relu": lambda x, negative_slope=0.01: select(floats(x) >= 0, x, floats(x) * negative_slope),
        "gelu": lambda x, approximate=True: activations.gelu(x, approximate),
        "softmax": lambda x, axis=-1: activations.softmax(x, axis),
        "log_softmax": lambda x, axis=-1: activations.log_softmax(x, axis),
        "logsumexp": lambda a, axis=None, *, keepdims=False: reductions.logsumexp(a, axis, keepdims),
        "one_hot": lambda x, num_classes, *, dtype=float, axis=-1: cast(
            activations.one_hot(x, num_classes, axis), dtype or float
        ),
    }
)
_functions("jax.lax").update(
    same_as("abs exp log sqrt sin cos tanh floor ceil sign square", 1)
    | same_as("add sub=subtract mul=multiply max=maximum min=minimum", 2)
    | {
        "stop_gradient": lambda x: type(x)(map(detached, x)) if type(x) in (list, tuple) else detached(x),
        "select": select,
        "rsqrt": translating.reciprocal_root,
        "erf": lambda x: primitive("erf", x),
        "top_k": lambda operand, k: top_k(operand, k),
        "fori_loop": translating.fori_loop,
        "while_loop": translating.while_loop,
        "map": translating.map_rows,
        "cond": lambda pred, true_fun, false_fun, *operands: translating.cond(
            pred, *(partial(branch, *operands) for branch in (true_fun, false_fun))
        ),
    }
)
_SPECIAL = "erf erfc erfinv expit logit gammaln digamma ndtr ndtri log_ndtr xlogy xlog1py entr rel_entr betaln"
_functions("jax.scipy.special").update({name: ENTRIES[special.MODULE][name] for name in _SPECIAL.split()})


class At:
    """`x.at`, and `x.at[key]`. A write out of range raises, where JAX would drop it."""

    def __init__(self, x: Traced, key: Any = ...) -> None:
        self.x, self.key = x, key

    def __getitem__(self, key: Any) -> "At":
        return At(self.x, key)

    def _written(self, values: Any, add: bool) -> Traced:
        result = copy(self.x)
        write(result, self.key, values, add)
        return frozen(DIALECT, result)

    def _combined(self, name: str, values: Any) -> Traced:
        result = copy(self.x)
        items = self.key if isinstance(self.key, tuple) else (self.key,)
        if any(getattr(item, "shape", ()) or isinstance(item, list) for item in items):
            of_numpy(f"{name}.at")(result, self.key, values)
        else:
            result[self.key] = of_numpy(name)(result[self.key], values)
        return frozen(DIALECT, result)

    def get(self) -> Traced:
        return frozen(DIALECT, self.x._in_dialect(DIALECT)[self.key])

    def set(self, values: Any) -> Traced:
        return self._written(values, add=False)

    def add(self, values: Any) -> Traced:
        return self._written(values, add=True)

    def subtract(self, values: Any) -> Traced:
        return self._written(-asarray(values), add=True)

    def multiply(self, values: Any) -> Traced:
        return self._combined("multiply", values)

    def divide(self, values: Any) -> Traced:
        return self._combined("divide", values)

    def max(self, values: Any) -> Traced:
        return self._combined("maximum", values)

    def min(self, values: Any) -> Traced:
        return self._combined("minimum", values)


PROPERTIES["at"] = At
method.update({"block_until_ready": lambda x: x})
