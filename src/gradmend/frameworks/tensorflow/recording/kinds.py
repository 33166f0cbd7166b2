"""What each type of op means for a gradient."""

import re
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops

from gradmend.diagnose.flow import Cut, Stack


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SHAPE_ONLY = _words("""Shape ShapeN Size Rank ZerosLike OnesLike VariableShape VarIsInitializedOp TensorListLength
    TensorListElementShape TensorArraySizeV3 OptionalHasValue DisableCopyOnRead""")
VARIABLES = _words("VarHandleOp VariableV2 Variable")
READS = _words("ReadVariableOp ResourceGather ResourceGatherNd")
ROUTING = _words("Switch RefSwitch Merge RefMerge Enter RefEnter Exit RefExit NextIteration RefNextIteration")
CALLBACKS = _words("PyFunc PyFuncStateless EagerPyFunc")
_WRITES = ("Assign", "ResourceScatter", "ResourceApply", "ResourceSparseApply", "ResourceStridedSliceAssign")
_OTHER_WRITES = _words("ScatterUpdate ScatterAdd ScatterSub ScatterNdUpdate StridedSliceAssign MakeIterator")

_ROUNDING = "use gradmend.surrogates.{}, which keeps the value and supplies a slope"
_CHOICE = "weigh the choices by their probabilities, or use gradmend.surrogates.one_hot_argmax"
_COMPARISON = "use a sigmoid of the difference, or gradmend.surrogates.threshold"
_SAMPLING = "use a reparameterised or Gumbel-softmax sample, or train on the log-probability of the sample"
_COUNTING = "count softly, as gradmend.surrogates.histogram does"
_STEPS = {
    "Round Rint": ("rounding", _ROUNDING.format("round")),
    "Floor FloorDiv TruncateDiv": ("rounding down", _ROUNDING.format("floor")),
    "Ceil": ("rounding up", "use -gradmend.surrogates.floor(-x), which keeps the value and supplies a slope"),
    "Sign": ("the sign", _ROUNDING.format("sign")),
    "ArgMax": ("argmax", _CHOICE),
    "ArgMin": ("argmin", _CHOICE),
    "TopKV2 ApproxTopK": (
        "taking the indices of a sort",
        "use the sorted values, or gradmend.surrogates.rank or top_k",
    ),
    "Greater GreaterEqual Less LessEqual Equal NotEqual InTopKV2": ("the comparison", _COMPARISON),
    "Multinomial StatelessMultinomial RandomPoissonV2 StatelessRandomPoisson StatelessRandomBinomial": (
        "sampling",
        _SAMPLING,
    ),
    "HistogramFixedWidth Bucketize UpperBound LowerBound": ("sorting into bins", _COUNTING),
}
_DISCRETE = {name: words for names, words in _STEPS.items() for name in names.split()}


def is_write(op_type: str) -> bool:
    return op_type.startswith(_WRITES) or op_type in _OTHER_WRITES


def is_noisy(op_type: str, outputs: Any) -> bool:
    """A softmax over one element is constant, but on CPUs without AVX-512 it is 0.99999994, and so has a slope."""
    return op_type == "Softmax" and bool(outputs[0].shape.rank) and outputs[0].shape[-1] == 1


@cache
def carries_gradient(dtype: Any) -> bool:
    return bool(dtype.is_floating or dtype.is_complex or dtype in (tf.variant, tf.resource))


def is_float(dtype: Any) -> bool:
    return bool(dtype.is_floating or dtype.is_complex)


def has_gradient(op_type: str) -> bool:
    try:
        return ops._gradient_registry.lookup(op_type) is not None
    except LookupError:
        return False


def cut(op_type: str, before: Any, after: Any, stack: Stack) -> Cut | None:
    """Why an op of this type passes no gradient from an output of type `after` to an input of type `before`."""
    if op_type.startswith(("EncodeJpeg", "EncodePng")):
        return Cut("no-gradient-op", op_type, stack, op_type, "an image codec has no gradient")
    if not is_float(before):
        return None
    if op_type in ("StopGradient", "PreventGradient"):
        return Cut("stop-gradient", op_type, stack)
    if op_type in _DISCRETE and not (op_type.endswith(("TopKV2", "TopK")) and is_float(after)):
        what, advice = _DISCRETE[op_type]
        # A comparison beside another cut is usually just a mask.
        return Cut("discrete-op", op_type, stack, what, help=advice, doubt=int(after.is_bool), minor=after.is_bool)
    if after == tf.string:
        return Cut("no-gradient-op", op_type, stack, op_type, "the result is a string of bytes")
    if op_type == "Cast" and not carries_gradient(after):
        what, advice = ("boolean", _COMPARISON) if after.is_bool else ("integer", _ROUNDING.format("floor"))
        label = f"{before.base_dtype.name} becomes {after.name} here"
        return Cut("discrete-op", op_type, stack, f"the {what} cast", label, advice, minor=True)
    if not carries_gradient(after):
        return Cut("discrete-op", op_type, stack, op_type, f"the result is of type {after.name}", doubt=1, minor=True)
    if op_type.endswith("Dataset") or "DatasetV" in op_type:
        return through_dataset(stack)
    return None if has_gradient(op_type) else no_gradient(op_type, stack)


def no_gradient(op_type: str, stack: Stack) -> Cut:
    stem = forward_of(op_type)
    return Cut(
        "no-gradient-op", op_type, stack, op_type, f"{stem} has a first derivative, but no second" if stem else ""
    )


@cache
def forward_of(op_type: str) -> str | None:
    """For an op that exists to compute another's gradient, how that other's name starts."""
    found = re.match(r"(\w+?)(Grad(?!ient)|Backprop(?!Input))", op_type)
    return found[1] if found else None


def through_dataset(stack: Stack) -> Cut:
    advice = "call the model directly, as model(x), and keep tensors that need a gradient out of tf.data"
    return Cut("left-framework", "Dataset", stack, "the input pipeline", "the value is copied into a dataset", advice)
