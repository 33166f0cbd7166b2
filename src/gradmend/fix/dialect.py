"""How a framework spells the functions that repairs write."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# Called with the same arguments everywhere, once each dialect has renamed them.
NUMPY_FUNCTIONS = frozenset(
    {
        *("add", "subtract", "multiply", "divide", "power", "square", "sqrt", "abs", "absolute", "maximum", "minimum"),
        *("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
        *("arcsin", "arccos", "arctan", "arctan2", "ceil", "floor", "round", "sign", "clip", "where"),
        *("sum", "mean", "prod", "max", "min", "std", "var", "cumsum", "sort", "trace"),
        *("concatenate", "stack", "reshape", "squeeze", "expand_dims", "transpose", "diag", "ones_like", "zeros_like"),
        *("dot", "outer", "matmul", "tensordot", "einsum", "linalg.det", "linalg.inv", "linalg.norm", "linalg.solve"),
    }
)


@dataclass(frozen=True)
class Dialect:
    """Functions go by NumPy's names, and by `cast`, `tensor`, `softmax`, `stop_gradient` and so on beyond those."""

    package: str
    module: str
    """The key in `modules` under which a function is found, unless `names` says otherwise."""
    modules: Mapping[str, tuple[str, ...]]
    """Each usual short name of a module, with the ways to import it."""
    names: Mapping[str, str] = field(default_factory=dict)
    promotes: bool = True
    """Whether integers and floats mix without a cast."""
    has_methods: bool = True
    """Whether tensors have `sum`, `mean`, `reshape` and the like."""
    cross_entropies: tuple[str, ...] = ()
    """Templates for the mean cross-entropy of the logits `{0}` and the class numbers `{1}`, plainest first."""

    def spell(self, function: str) -> str:
        """A template for `Edit`."""
        name = self.names.get(function, function)
        return name if name.startswith("{") else f"{{{self.module}}}.{name}"


KERAS = Dialect(
    package="keras",
    module="ops",
    modules={"keras": ("keras", "tensorflow.keras"), "ops": ("keras.ops",)},
    names={"tensor": "convert_to_tensor"},
    promotes=False,
    has_methods=False,
    cross_entropies=("{xp.mean}({xp.sparse_categorical_crossentropy}({1}, {0}, from_logits=True))",),
)
