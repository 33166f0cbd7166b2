"""A value went through argmax, round, sign, a comparison, an integer cast or sampling."""

from gradmend.diagnose.causes._cause import Cause

CAUSE = Cause(
    name="discrete-op",
    summary="a value went through argmax, round, sign, a comparison, an integer cast or sampling",
    what="the discrete op",
    label="the result moves in steps, so it has no slope",
    help="train on a smooth stand-in, or keep the value and borrow a slope with gradmend.surrogates.straight_through",
    explanation="""\
A small change to the input of such an op changes nothing in its output, so the true derivative is zero almost
everywhere. No rewrite can give an exact gradient that is useful. Accuracy, F1 and Cohen's kappa all count hard
predictions: keep them as metrics, and train on a smooth version. The functions in `gradmend.surrogates` keep the
hard value and supply a stand-in slope.""",
    errors=(
        "ValueError: No gradients provided for any variable",
        "ValueError: An operation has `None` for gradient. "
        "Please make sure that all of your ops have a gradient defined",
        "Common ops without gradient: K.argmax, K.round, K.eval",
        "ValueError: No gradients provided for any variable, check your graph for ops that do not support gradients",
    ),
    broken="""\
import tensorflow as tf

w = tf.Variable([0.3, 1.6])
with tf.GradientTape() as tape:
    loss = tf.reduce_sum(tf.square(tf.round(w) - 1.0))
print(tape.gradient(loss, w))
""",
    mended="""\
import gradmend
import tensorflow as tf

w = tf.Variable([0.3, 1.6])
with tf.GradientTape() as tape:
    loss = tf.reduce_sum(tf.square(gradmend.surrogates.round(w) - 1.0))
print(tape.gradient(loss, w))
""",
    may_be_meant=True,
    spoils_terms=True,
)
