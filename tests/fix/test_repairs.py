"""The first patch that each repair proposes, as text."""

import textwrap

import pytest

from tests.fix.toolkit import CASES, MARK, patches

HEADER = "import gradmend\nimport keras\nimport numpy as np\nimport tensorflow as tf\n"

ONE_LINE = [
    ("left-framework", "y = model.predict(x, verbose=0)", "y = model(x)"),
    ("left-framework", "y = tf.square(layer.get_weights()[0])", "y = tf.square(layer.weights[0])"),
    ("left-framework", "y = tf.constant(x.numpy() * 2)", "y = x * 2"),
    ("left-framework", "y = float(a + b) * 2", "y = (a + b) * 2"),
    ("left-framework", "y = np.mean(np.abs(x.numpy()), axis=1)", "y = tf.reduce_mean(tf.abs(x), axis=1)"),
    ("left-framework", "y = np.array([a, b])", "y = tf.stack([a, b])"),
    ("python-callback", "y = tf.numpy_function(f, [a, b], tf.float32)", "y = gradmend.differentiable(f)(a, b)"),
    ("python-callback", "y = tf.py_function(f, [a], [tf.float32])[0]", "y = gradmend.differentiable(f)(a)"),
    ("state-write", "y = tf.Variable(a * b, dtype=tf.float32)", "y = a * b"),
    ("integer-dtype", "w = tf.Variable([1, -2])", "w = tf.Variable([1.0, -2.0])"),
    ("integer-dtype", "w = tf.constant(x, tf.int32)", "w = tf.constant(x, tf.float32)"),
    ("non-finite", "y = tf.sqrt(x)", "y = gradmend.surrogates.safe_sqrt(x)"),
    ("non-finite", "y = x ** 0.5", "y = gradmend.surrogates.safe_sqrt(x)"),
    ("non-finite", "y = tf.norm(x, axis=1)", "y = gradmend.surrogates.safe_norm(x, axis=1)"),
    ("non-finite", "y = tf.math.log(tf.nn.softmax(x, axis=1))", "y = tf.nn.log_softmax(x, axis=1)"),
    ("non-finite", "y = tf.math.log(1 + tf.exp(x))", "y = tf.math.softplus(x)"),
    ("non-finite", "y = tf.where(ok, 0, a / b)", "y = tf.where(ok, 0, a / tf.where(ok, tf.ones_like(b), b))"),
    ("discrete-op", "y = keras.ops.round(x)", "y = gradmend.surrogates.round(x)"),
    ("discrete-op", "y = tf.cast(x > 0.5, tf.float32)", "y = gradmend.surrogates.threshold(x, 0.5)"),
    ("discrete-op", "y = tf.where(x < t, a, b)", "y = b + gradmend.surrogates.threshold(t, x) * (a - b)"),
    ("discrete-op", "y = tf.one_hot(tf.argmax(x, 1), 3)", "y = gradmend.surrogates.one_hot_argmax(x, axis=1)"),
    ("discrete-op", "y = tf.argsort(tf.argsort(x))", "y = gradmend.surrogates.rank(x, axis=-1)"),
    ("stop-gradient", "y = tf.stop_gradient(x + (f(x) - x))", "y = x + tf.stop_gradient(f(x) - x)"),
    ("stop-gradient", "y = keras.layers.Lambda(lambda f: tf.stop_gradient(f))(x)", "y = x"),
    ("stop-gradient", "y = tf.scan(f, x, back_prop=False)", "y = tf.scan(f, x)"),
    ("unused", "g = tape.gradient(y, x[:, 0])", "g = tape.gradient(y, x)[:, 0]"),
    ("flat-region", 'y = keras.layers.Dense(1, "softmax")', 'y = keras.layers.Dense(1, "sigmoid")'),
]

BLOCKS = {
    "before the tape": (
        """
        # The forward pass.
        y = model(x)  # <- outside-tape
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = f(y)
        tape.gradient(loss, x)
        """,
        """
        with tf.GradientTape() as tape:
            tape.watch(x)
            # The forward pass.
            y = model(x)
            loss = f(y)
        tape.gradient(loss, x)
        """,
    ),
    "in the request": (
        """
        with tf.GradientTape() as tape:
            y = model(x)
        tape.gradient(y[0], x)  # <- outside-tape
        """,
        """
        with tf.GradientTape() as tape:
            y = model(x)
            target = y[0]
        tape.gradient(target, x)
        """,
    ),
    "watched too late": (
        """
        with tf.GradientTape() as tape:
            y = model(x)
            tape.watch(x)
        tape.gradient(y, x)  # <- not-watched
        """,
        """
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        tape.gradient(y, x)
        """,
    ),
    "rebound": (
        """
        w = tf.Variable(1.0)
        w = w - (rate * slope)  # <- not-watched
        """,
        """
        w = tf.Variable(1.0)
        w.assign_sub(rate * slope)
        """,
    ),
    "assigned": (
        """
        state.assign_add(step)  # <- state-write
        loss = f(state)
        tape.gradient(loss, state)
        """,
        """
        new_state = state + step
        state.assign(new_state)
        loss = f(new_state)
        tape.gradient(loss, state)
        """,
    ),
    "logging stays": (
        """
        y = x.numpy()  # <- left-framework
        print(float(y))
        tape.gradient(y, x)
        history.append(y.numpy())
        """,
        """
        y = x
        print(float(y))
        tape.gradient(y, x)
        history.append(y.numpy())
        """,
    ),
    "idle assignment": (
        """
        x = np.asarray(x)  # <- left-framework
        loss = tf.square(x)
        """,
        """
        loss = tf.square(x)
        """,
    ),
}


@pytest.mark.parametrize(("cause", "broken", "mended"), ONE_LINE)
def test_one_line(cause, broken, mended):
    assert patches(f"{HEADER}{broken}  # <- {cause}\n")[0].edit.text() == f"{HEADER}{mended}\n"


@pytest.mark.parametrize("name", BLOCKS)
def test_block(name):
    broken, mended = (HEADER + textwrap.dedent(text).lstrip("\n") for text in BLOCKS[name])
    assert patches(broken)[0].edit.text() == mended


@pytest.mark.slow
def test_every_patch_for_the_samples_is_valid_python_and_keeps_the_training():
    count = 0
    for case in sorted(CASES.glob("*/*.py")):
        text = case.read_text()
        for patch in patches(text) if MARK.search(text) else ():
            new = patch.edit.text()
            compile(new, case.name, "exec")
            assert new.count(".fit(") == text.count(".fit(") and new.count(".backward(") == text.count(".backward(")
            count += 1
    assert count > 80


def test_surrogates_and_finite_differences_are_never_called_exact():
    for case in sorted(CASES.glob("tensorflow/*.py")):
        text = case.read_text()
        for patch in patches(text) if "<- discrete-op" in text or "<- left-framework" in text else ():
            new = patch.edit.text()
            assert not (patch.exact and ("surrogates." in new or "finite-difference" in new)), patch.why


@pytest.mark.parametrize(("gradients", "is_exact"), [([None], True), ([1.0], True), ([1.0, None], False)])
def test_removing_a_stop_is_a_guess_where_it_may_freeze_some_weights(gradients, is_exact):
    text = f"{HEADER}y = tf.stop_gradient(x)  # <- stop-gradient\n"
    assert [not patch.is_approximate for patch in patches(text, gradients)] == [is_exact]
    assert patches(text)[0].edit.text() == f"{HEADER}y = x\n"


def test_a_callback_that_draws_random_numbers_needs_no_option():
    text = "def f(x):\n    return x + np.random.rand()\ny = tf.numpy_function(f, [x], t)  # <- python-callback\n"
    assert "@gradmend.differentiable\ndef f" in patches(HEADER + text)[0].edit.text()


def test_names_are_the_files_own_and_nothing_is_shadowed():
    text = "import tensorflow as flow\ngradmend = '{tf}'\ny = flow.round(f'{x}')  # <- discrete-op\n"
    new = patches(text)[0].edit.text()
    assert new.splitlines()[1:] == [
        "import gradmend as gradmend_",
        "gradmend = '{tf}'",
        "y = gradmend_.surrogates.round(f'{x}')",
    ]


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_new_code_takes_the_files_line_ends_and_indentation(end):
    text = "import tensorflow as tf\ndef f(x):\n\treturn tf.acos( x )  # <- non-finite\nif a :\n\tpass\n"
    new = patches(text.replace("\n", end))[0].edit.text()
    assert "def safe_arccos" in new and new.endswith(f"if a :{end}\tpass{end}")
    assert not {"\r", "\n"} & set(new.replace(end, ""))
    assert f"{end}    " not in new
