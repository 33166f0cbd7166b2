"""A value went through `numpy_function`, or `py_function` with NumPy inside."""

from gradmend.diagnose.causes._cause import Cause

CAUSE = Cause(
    name="python-callback",
    summary="a value went through `numpy_function`, or `py_function` with NumPy inside",
    what="the Python callback",
    label="no gradient passes this call",
    help="put @gradmend.differentiable on the function and call it directly; for compiled code, use gradmend.opaque",
    explanation="""\
`tf.numpy_function` runs Python inside a graph and has no gradient. `tf.py_function` has one only while the function
keeps to TensorFlow ops on its arguments; with NumPy inside, the gradient is zero and nothing complains. Inside a
graph, variables that the function reaches by closure get no gradient either.""",
    errors=(
        "ValueError: No gradients provided for any variable",
        "ValueError: An operation has `None` for gradient",
    ),
    broken="""\
import numpy as np
import tensorflow as tf


def energy(v):
    return np.sum(np.square(v))


w = tf.Variable([0.3, 1.6])
with tf.GradientTape() as tape:
    loss = tf.numpy_function(energy, [w * 2.0], tf.float32)
print(tape.gradient(loss, w))
""",
    mended="""\
import gradmend
import numpy as np
import tensorflow as tf


@gradmend.differentiable
def energy(v):
    return np.sum(np.square(v))


w = tf.Variable([0.3, 1.6])
with tf.GradientTape() as tape:
    loss = energy(w * 2.0)
print(tape.gradient(loss, w))
""",
    spoils_terms=True,
)
