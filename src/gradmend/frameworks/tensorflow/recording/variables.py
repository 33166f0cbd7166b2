"""The several kinds of variable: TensorFlow's, TensorFlow 1's, distributed ones and Keras 3's wrappers."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_resource_variable_ops, resource_variable_ops

from gradmend import frameworks
from gradmend._usercode import is_user_file
from gradmend.diagnose import keras_models, source, stacks
from gradmend.diagnose.labels import Labels
from gradmend.diagnose.recorder import Source, Weight, weight_of
from gradmend.frameworks.tensorflow.recording import kinds
from gradmend.frameworks.tensorflow.recording.scene import Scene

_GO_BETWEENS = ("error_handler", "converted_call", "_call_unconverted")
_untracked = Labels()


def install(scene: Scene) -> None:
    # Every kind of `tf.Variable(...)` passes through the metaclass.
    path = "tensorflow.python.ops.variables:VariableMetaclass.__call__"
    scene.session.hooks.wrap(path, partial(_on_make, scene), "where variables are made")


def _on_make(scene: Scene, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    variable = original(*args, **kwargs)
    # Each `assign` returns one of the latter.
    if not scene.thread.quiet and type(variable).__name__ != "_UnreadVariable":
        with scene.session.guard:
            keras_models.note_variable(variable, stacks.here())
            frame: Any = sys._getframe(2)
            while not is_user_file(frame.f_code.co_filename) and frame.f_code.co_name in _GO_BETWEENS:
                frame = frame.f_back
            owner = frame.f_locals.get("self") if is_user_file(frame.f_code.co_filename) else None
            if isinstance(owner, getattr(sys.modules.get("keras"), "Layer", ())):
                _untracked.put(variable, True)
    return variable


def is_untracked(variable: Any) -> bool:
    """Whether it was made with `tf.Variable` in a Keras 3 layer, which leaves it out of the layer's weights."""
    return bool(_untracked.get(variable))


def owners(sources: list[Any], graph: Any) -> list[Any]:
    """An optimizer asks for the gradient of a variable's reference, not of the variable."""
    known = {id(tensor_of(variable)): variable for variable in graph.get_collection("variables")}
    return [known.get(id(source), source) for source in sources]


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or frameworks.is_keras_variable(value)


def unwrapped(variable: Any) -> Any:
    return variable._value if frameworks.is_keras_variable(variable) else variable


def tensor_of(value: Any) -> Any:
    """The tensor that stands for a value in the record: for a variable, its handle. None if there is none."""
    value = unwrapped(value)
    if isinstance(value, tf.Variable):
        return value.handle if resource_variable_ops.is_resource_variable(value) else value._ref()
    if isinstance(value, (tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices)):
        return tensor_of(value.values)
    return value if isinstance(value, tf.Tensor) else None


def source_of(variable: Any) -> Source:
    handle, made = tensor_of(variable), keras_models.made_at(variable)
    if frameworks.is_keras_variable(variable):
        name, made = variable.path, made if made.stack else keras_models.made_at(variable._value)
    else:
        name = variable.name.removesuffix(":0")
        if name.rpartition("/")[2].startswith("Variable") and made.stack:
            name = source.assigned_name(made.stack[0]) or name
    return Source(name, handle._id, made, partial(_fingerprint, handle), keras_models.user_of(variable))


def _fingerprint(handle: Any) -> object:
    if tf.is_symbolic_tensor(handle):  # a session holds the value, so go by whether any op but the initializer writes
        return object() if sum(kinds.is_write(op.type) for op in handle.consumers()) > 1 else None
    with tf.init_scope():
        value = read(handle)
        return None if value is None else hash(value._numpy_internal().tobytes())


def weight(tensor: Any) -> Weight | None:
    """For a variable's handle or an input."""
    value = None if tensor is None or tf.is_symbolic_tensor(tensor) else tensor
    value = read(value) if value is not None and value.dtype == tf.resource else value
    return None if value is None or not value.dtype.is_floating else weight_of(value._numpy_internal())


def read(handle: Any) -> Any:
    """The value behind an eager handle, or None if it is no variable's."""
    data = getattr(handle, "_handle_data", None)
    if data is None or len(data.shape_and_type) != 1:
        return None
    try:
        return gen_resource_variable_ops.read_variable_op(handle, tf.as_dtype(data.shape_and_type[0].dtype))
    except tf.errors.OpError:
        return None


def make(value: Any, **options: Any) -> Any:
    """A variable of gradmend's own, which no scope, strategy or collection gets to hear of."""
    variable = object.__new__(resource_variable_ops.ResourceVariable)
    variable.__init__(value, trainable=False, name="gradmend", collections=[], **options)
    return variable
