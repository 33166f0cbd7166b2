"""A value went through `assign`, a new variable or a metric's state."""

from gradmend.diagnose.causes._cause import Cause

CAUSE = Cause(
    name="state-write",
    summary="a value went through `assign`, a new variable or a metric's state",
    what="writing to a variable",
    label="the variable keeps the value, not where it came from",
    help="compute the loss from the value that you wrote, not from the variable that you wrote it to",
    explanation="""\
A variable is where differentiation starts, so nothing flows back through a write to one. That covers `assign`,
`set_weights`, wrapping a result in a new `tf.Variable`, and a Keras metric used as a loss, whose result is read
from its state.""",
    errors=(
        "ValueError: No gradients provided for any variable",
        "UserWarning: Gradients do not exist for variables ['dense/kernel'] when minimizing the loss",
    ),
    broken="""\
import tensorflow as tf

w = tf.Variable([0.3, 1.6])
state = tf.Variable([0.0, 0.0], trainable=False)
with tf.GradientTape() as tape:
    state.assign(w * 2.0)
    loss = tf.reduce_sum(tf.square(state))
print(tape.gradient(loss, w))
""",
    mended="""\
import tensorflow as tf

w = tf.Variable([0.3, 1.6])
state = tf.Variable([0.0, 0.0], trainable=False)
with tf.GradientTape() as tape:
    value = w * 2.0
    state.assign(value)
    loss = tf.reduce_sum(tf.square(value))
print(tape.gradient(loss, w))
""",
)
