"""What the frameworks' translations share.

A translation lets a framework's function be compiled with the code around it. One that is missing, or that refuses
an option, costs only speed: the framework then runs the call itself.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend.dialect import Dialect
from gradmend.compiler.frontend.engine import engine
from gradmend.compiler.frontend.library import prelude, reductions
from gradmend.compiler.frontend.library.applying import mapped
from gradmend.compiler.frontend.library.arithmetic import maximum
from gradmend.compiler.frontend.library.axes import as_int, size_vector
from gradmend.compiler.frontend.library.creation import array
from gradmend.compiler.frontend.library.registry import ENTRIES, Implementation, Namespace
from gradmend.compiler.frontend.library.tensors import translated
from gradmend.compiler.frontend.library.transcendental import sqrt
from gradmend.compiler.frontend.library.values import Traced, as_dtype, asarray, floats
from gradmend.compiler.frontend.surface import Surface


def of_numpy(name: str) -> Implementation:
    """The library's version of a function such as "sum" or "linalg.norm"."""
    module, _, last = f"numpy.{name}".rpartition(".")
    return ENTRIES["numpy"].get(name) or ENTRIES[module][last]


def same_as(names: str, arity: int) -> dict[str, Implementation]:
    """Functions whose first `arity` arguments mean what NumPy's do. `theirs=ours` renames one."""

    def limited(function: Implementation) -> Implementation:
        def call(*args: Any) -> Any:
            if len(args) > arity:
                raise Unsupported(f"more than {arity} arguments are not supported here")
            return function(*args)

        return call

    return {name.partition("=")[0]: limited(of_numpy(name.rpartition("=")[2])) for name in names.split()}


class Tensors(Namespace):
    """The functions of a framework. They may be given a `name`, which only labels."""

    def __init__(self, dialect: Callable[[], Dialect], *modules: str) -> None:
        super().__init__(*modules)
        self.dialect = dialect

    def _add(self, name: str, function: Implementation) -> None:
        super()._add(name, giving_tensors(self.dialect, function))


def giving_tensors(dialect: Callable[[], Dialect], function: Implementation) -> Implementation:
    @wraps(function)
    def call(*args: Any, name: Any = None, **kwargs: Any) -> Any:
        return translated(dialect(), function, *args, **kwargs)

    return call


def is_tensor(x: Any) -> bool:
    return isinstance(x, Surface) and x.dialect is not None


# It must see the dialect, which the registry takes off what it passes on.
is_tensor.checks_options = True  # type: ignore[attr-defined]


def converted(value: Any, dtype: Any = None) -> Traced:
    """A framework's constructor. Strings and the like are left to the framework."""
    return array(asarray(value), None if dtype is None else as_dtype(dtype))


def shape_of(input: Any) -> Traced:
    return size_vector(asarray(input).shape)


def reduction(function: Callable[..., Traced]) -> Implementation:
    """With `keepdims` third, where NumPy has `dtype` or `out`."""
    return lambda x, axis=None, keepdims=False: function(x, axis, keepdims=keepdims)


def reciprocal_root(x: Any) -> Traced:
    return 1 / sqrt(floats(x))


def unit_length(x: Any, axis: Any, least_square: Any) -> Traced:
    x = floats(x)
    return x / sqrt(maximum(reductions.sum_(x * x, axis, keepdims=True), least_square))


def followed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The user's callback, to be run as their other helpers are."""
    return partial(engine().call, function)


def cond(pred: Any, true_fn: Any, false_fn: Any) -> Any:
    return engine().call(prelude.branch, pred, followed(true_fn), followed(false_fn))


def fori_loop(lower: Any, upper: Any, body_fun: Any, init_val: Any) -> Any:
    return engine().call(prelude.counted, lower, upper, followed(body_fun), init_val)


def while_loop(cond_fun: Any, body_fun: Any, init_val: Any) -> Any:
    return engine().call(prelude.repeated, followed(cond_fun), followed(body_fun), init_val)


def spread_while_loop(cond: Any, body: Any, loop_vars: Any) -> Any:
    """A loop whose callbacks take each variable as an argument of its own."""
    if not isinstance(loop_vars, (list, tuple)) or len(loop_vars) < 2:
        raise Unsupported("a while_loop of one variable is not supported")
    condition, step = followed(cond), followed(body)
    final = engine().call(
        prelude.repeated, lambda state: condition(*state), lambda state: tuple(step(*state)), (*loop_vars,)
    )
    return type(loop_vars)(final)


def map_rows(function: Any, elements: Any) -> Traced:
    """`function` of each row of one array, or of a tuple of rows of several."""
    is_several = isinstance(elements, (list, tuple))
    arrays = [asarray(each) for each in (elements if is_several else [elements])]

    def row(place: Any) -> Traced:
        rows = tuple(each[place] for each in arrays)
        result = engine().call(function, rows if is_several else rows[0])
        if isinstance(result, (list, tuple, dict)):
            raise Unsupported("a mapped function with several results is not supported")
        return asarray(result)

    return mapped(row, arrays[0].shape[0])


def chunks(x: Any, sizes: Any, axis: Any) -> list[Traced]:
    """Pieces of the given sizes, one of which may be -1."""
    x, sizes = asarray(x), [as_int(size) for size in sizes]
    spare = x.shape[axis] - sum(size for size in sizes if size != -1)
    if -1 not in sizes and spare != 0:
        raise Unsupported("the sizes of the pieces are not known to add up")
    sizes = [spare if size == -1 else size for size in sizes]
    return of_numpy("split")(x, [sum(sizes[:count]) for count in range(1, len(sizes))], axis) if sizes[1:] else [x]
