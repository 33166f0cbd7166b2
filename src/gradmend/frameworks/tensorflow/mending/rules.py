"""TensorFlow's spelling and its own repairs."""

from gradmend.fix.dialect import Dialect
from gradmend.fix.repairs.site import Repair
from gradmend.frameworks.tensorflow.mending import custom_gradients, equivalents, integers, tapes, updates, watching

DIALECT = Dialect(
    package="tensorflow",
    module="tf",
    modules={"tf": ("tensorflow", "tensorflow.compat.v1", "tensorflow.compat.v2")},
    names={
        **{name: f"reduce_{name}" for name in ("sum", "mean", "max", "min", "prod")},
        **{name: f"math.{name}" for name in ("log", "log1p", "expm1", "ceil", "softplus", "log_sigmoid")},
        **{name: f"nn.{name}" for name in ("softmax", "log_softmax", "leaky_relu")},
        **{f"arc{name}": f"a{name}" for name in ("cos", "sin", "tan", "tan2")},
        **{name: f"experimental.numpy.{name}" for name in ("dot", "outer", "diag")},
        "absolute": "abs",
        "clip": "clip_by_value",
        "concatenate": "concat",
        "eq": "equal",
        "linalg.norm": "norm",
        "nan_to_num": "keras.ops.nan_to_num",
        "power": "pow",
        "std": "math.reduce_std",
        "tensor": "convert_to_tensor",
        "trace": "linalg.trace",
        "var": "math.reduce_variance",
    },
    promotes=False,
    has_methods=False,
    cross_entropies=("{xp.mean}({tf}.keras.losses.sparse_categorical_crossentropy({1}, {0}, from_logits=True))",),
)

REPAIRS: dict[str, list[Repair]] = {
    "outside-tape": [watching.slice_gradient, tapes.move_inside],
    "not-watched": [watching.slice_gradient, watching.update_in_place, watching.watch, watching.track_in_keras],
    "not-updated": [watching.update_in_place, updates.apply_gradients],
    "stale-graph": [tapes.make_persistent],
    "unused": [watching.slice_gradient],
    "integer-dtype": [integers.make_floats],
    "bad-custom-gradient": [custom_gradients.complete],
    "no-gradient-op": [equivalents.equivalent_op],
    "stop-gradient": [tapes.allow_back_prop],
}
LAST_RESORTS: dict[str, list[Repair]] = {"no-gradient-op": [equivalents.measured_op]}
