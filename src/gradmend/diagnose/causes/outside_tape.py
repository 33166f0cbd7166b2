"""A value was computed before or after the tape."""

from gradmend.diagnose.causes._cause import Cause

CAUSE = Cause(
    name="outside-tape",
    summary="a value was computed before or after the tape",
    what="computing outside the tape",
    label="nothing was recording when this ran",
    help="move this line inside the `with tf.GradientTape()` block",
    explanation="""\
A tape knows only the ops that ran inside its `with` block. A forward pass before the block is a constant to it, and
so is a sum or a slice of the loss taken after the block, even in the argument of `tape.gradient`.""",
    errors=("ValueError: No gradients provided for any variable",),
    broken="""\
import tensorflow as tf

w = tf.Variable([0.3, 1.6])
prediction = w * 2.0
with tf.GradientTape() as tape:
    loss = tf.reduce_sum(tf.square(prediction))
print(tape.gradient(loss, w))
""",
    mended="""\
import tensorflow as tf

w = tf.Variable([0.3, 1.6])
with tf.GradientTape() as tape:
    prediction = w * 2.0
    loss = tf.reduce_sum(tf.square(prediction))
print(tape.gradient(loss, w))
""",
)
