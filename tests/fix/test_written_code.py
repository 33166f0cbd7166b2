"""The functions that repairs write into a file, against the ops that they stand for."""

import numpy as np
import pytest
import tensorflow as tf

from tests.fix.toolkit import patches

HEADER = "import numpy as np\nimport tensorflow as tf\n"
IMAGES = np.random.default_rng(0).uniform(0.05, 0.95, (2, 5, 6, 3)).astype("float32")
IMAGES[0, 0, :2] = [[0.5, 0.5, 0.5], [0, 0, 0]]  # Grey and black have no hue.


def both(expression, cause):
    """The function of `x` as written, and as patched."""
    text = f"{HEADER}def f(x):\n    return {expression}  # <- {cause}\n"
    original, patched = {}, {}
    exec(text, original)
    exec(patches(text)[0].edit.text(), patched)
    return original["f"], patched["f"]


def gradient(function, x):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = tf.reduce_sum(tf.sin(function(x)))
    return tf.convert_to_tensor(tape.gradient(total, x)).numpy()


@pytest.mark.parametrize(
    "expression",
    [
        "tf.image.hsv_to_rgb(x)",
        "tf.image.rgb_to_hsv(x)",
        "tf.image.adjust_hue(x, -0.3)",
        "tf.image.adjust_saturation(x, 1.7)",
        "tf.image.adjust_contrast(x, contrast_factor=0.6)",
        "tf.image.resize(x, (3, 4), method='area')",
        "tf.image.resize(x[0], [7, 2], 'nearest')",
        "tf.compat.v1.image.resize_bicubic(x, (8, 9), align_corners=True)",
        "tf.unique(tf.reshape(x, [-1]))[0]",
        "tf.truncatemod(x - 0.5, 0.2)",
        "tf.math.bincount([0, 3, 3], weights=x[1, 0, 0], minlength=6)",
        "tf.compat.v1.sparse_to_dense([[0, 1], [1, 0], [1, 2]], [2, 3], x[1, 0, 0])",
    ],
)
def test_an_equivalent_has_the_ops_value_and_its_slope(expression):
    original, patched = both(expression, "no-gradient-op")
    np.testing.assert_allclose(patched(tf.constant(IMAGES)), original(tf.constant(IMAGES)), atol=2e-5)
    slopes = gradient(patched, IMAGES)
    step = np.zeros_like(IMAGES)
    step[1, 0, 0, 1] = 1e-3
    above, below = (np.sin(original(tf.constant(IMAGES + sign * step)).numpy().astype(float)).sum() for sign in (1, -1))
    assert np.isfinite(slopes).all()
    assert slopes[1, 0, 0, 1] == pytest.approx((above - below) / 2e-3, abs=0.01)


@pytest.mark.parametrize(
    "expression",
    [
        "tf.acos(x)",
        "tf.asin(x)",
        "x ** 0.3",
        "tf.pow(x, 0.7)",
        "tf.atan2(x, x * x)",
        "tf.where(x > 0, tf.math.log(x), 0)",
    ],
)
def test_a_safe_form_keeps_the_value_and_every_finite_slope(expression):
    original, patched = both(expression, "non-finite")
    x = np.float32([0, 0.3, 1])
    before, after = gradient(original, x), gradient(patched, x)
    np.testing.assert_allclose(patched(tf.constant(x)), original(tf.constant(x)), rtol=1e-6)
    assert np.isfinite(after).all() and not np.isfinite(before).all()
    np.testing.assert_allclose(after[np.isfinite(before)], before[np.isfinite(before)], rtol=1e-5)
