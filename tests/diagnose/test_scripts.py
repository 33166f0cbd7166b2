"""`gradmend run` on whole TensorFlow scripts. They share one file so that they share one import of TensorFlow."""

import re
import textwrap
from pathlib import Path

import pytest

from gradmend.diagnose import causes
from tests.diagnose.forking import Server, mistake, sections

CASES = sorted((Path(__file__).parents[1] / "cases" / "tensorflow").rglob("*.py"))
LEARNING = sections(Path(__file__).parents[1] / "cases" / "tensorflow" / "learning.txt")

LOOP = """\
import tensorflow as tf

w = tf.Variable([0.3, 1.6])

{decorator}
def step():
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum({term})
    gradient = tape.gradient(loss, w)
    if gradient is not None:
        w.assign_sub(0.1 * gradient)

for number in range(5):
    step()
    print(number, flush=True)
"""

FIT = """\
import hashlib, keras, numpy as np, tensorflow as tf

keras.utils.set_random_seed(0)
noise = keras.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), output_shape=lambda shape: shape)
model = keras.Sequential([
    keras.Input((6,)), keras.layers.Dense(16, "relu"), keras.layers.BatchNormalization(), keras.layers.Dropout(0.2),
    noise, keras.layers.Dense(1, kernel_initializer="zeros"),
])
model.compile("adam", "mse", {options})
model.fit(np.random.rand(70, 6), np.random.rand(70), batch_size=16, epochs=2, verbose=0)
print(hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights())).hexdigest())
"""


@pytest.fixture(scope="module")
def server():
    started = Server("tensorflow", "keras", KERAS_BACKEND="tensorflow")
    yield started
    started.close()


@pytest.fixture(scope="module")
def legacy_server():
    started = Server("tensorflow", "tf_keras", TF_USE_LEGACY_KERAS="1")
    yield started
    started.close()


@pytest.fixture
def run(server, tmp_path):
    return lambda text, *options, **more: server.run(tmp_path, textwrap.dedent(text), *options, **more)


def is_quick(case):
    """The short scripts that need no second Keras, and do not trace a whole `fit`."""
    return case.stem.startswith("core") or (
        case.parent.name == "minimal" and not re.search(r"\.fit\(|tf_keras", case.read_text())
    )


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("\nfit(" in text)) for name, text in LEARNING.items()]
)
def test_learning(server, tmp_path, name):
    result = server.run(tmp_path, LEARNING[name])
    assert mistake(LEARNING[name], result) is None, result.stderr


@pytest.mark.parametrize(
    "case", [pytest.param(case, id=case.stem, marks=() if is_quick(case) else pytest.mark.slow) for case in CASES]
)
@pytest.mark.sampled(2)
def test_case(case, request, tmp_path):
    text = case.read_text()
    result = request.getfixturevalue("legacy_server" if "legacy" in case.stem else "server").run(tmp_path, text)
    assert mistake(text, result) is None, result.stderr
    assert result.status == ("# <- " in text)
    assert not (case.stem.startswith("healthy") and result.report["notes"])


@pytest.mark.parametrize("name", [name for name in causes.names() if "tensorflow" in causes.named(name).broken])
def test_each_cause_has_a_broken_and_a_mended_example(run, name):
    cause = causes.named(name)
    assert [found for _, found in run(cause.broken).found()] == [name]
    mended = run(cause.mended)
    assert (mended.status, mended.found(), mended.report["steps"]) == (0, [], 1), mended.stderr


def test_the_report_shows_the_expression_the_path_and_the_remedy(run):
    result = run(LOOP.format(decorator="@tf.function", term="tf.cast(tf.cast(w, tf.int32), tf.float32)"))
    assert (
        "error[discrete-op]: the integer cast stops the gradient of w\n"
        "  --> train.py:8 in step\n"
        " 8 |         loss = tf.reduce_sum(tf.cast(tf.cast(w, tf.int32), tf.float32))\n"
        "   |                                      ^^^^^^^^^^^^^^^^^^^^ float32 becomes int32 here\n"
        " path: w -> step -> Cast (cut) -> loss\n"
        " help: use gradmend.surrogates.floor"
    ) in result.stderr
    assert result.stderr.count("error[") == 1
    [finding] = result.report["findings"]
    assert (result.report["format"], finding["certainty"], finding["variables"]) == (1, "certain", ["w"])


def test_a_finding_prints_before_the_script_goes_on(run):
    result = run(LOOP.format(decorator="", term="tf.round(w)") + "import sys; print('later', file=sys.stderr)")
    assert result.stderr.index("error[discrete-op]") < result.stderr.index("later")


def test_a_crash_is_reported_after_its_traceback(run):
    result = run(LOOP.format(decorator="@tf.function", term="w.numpy()"))
    assert result.stderr.index("Traceback") < result.stderr.index("error[left-framework]")


@pytest.mark.parametrize("decorator", ["", "@tf.function"])
def test_steps_stops_the_script(run, decorator):
    result = run(LOOP.format(decorator=decorator, term="w * w"), "--steps", "3")
    assert (result.status, result.stdout.split(), result.report["steps"]) == (0, ["0", "1", "2"], 3)
    assert result.stderr.endswith("gradmend: no lost gradient; checked 1 gradient over 3 steps\n")


def test_steps_stops_fit(run):
    result = run(FIT.format(options=""), "--steps", "3")
    assert (result.status, result.stdout, result.report["steps"]) == (0, "", 3)


def test_steps_that_are_used_up_leave_none_for_a_later_fit(run):
    result = run(LOOP.format(decorator="", term="w * w") + FIT.format(options=""), "--steps", "5")
    assert (result.status, len(result.stdout.split()), result.report["steps"]) == (0, 5, 5)


def test_the_unrolled_convolution_has_three_findings(run):
    findings = run(next(case for case in CASES if case.stem == "core_unrolled_conv").read_text()).report["findings"]
    assert [(finding["line"], finding["message"]) for finding in findings] == [
        (16, "np.append stops the gradient of unrolled_conv/kernel"),
        (30, "get_weights() stops the gradient of unrolled_conv/kernel and unrolled_conv_1/kernel"),
        (33, "no gradient reaches unrolled_conv/bias and unrolled_conv_1/bias: built, but never used in call()"),
    ]


def test_a_cause_can_be_ignored(run):
    result = run(LOOP.format(decorator="", term="tf.round(w)"), "--ignore", "discrete-op")
    assert (result.status, result.found()) == (0, [])


@pytest.mark.parametrize(
    "options",
    [
        "",
        "run_eagerly=True",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("jit_compile=True", "steps_per_execution=3")),
    ],
)
def test_watching_leaves_the_weights_bit_identical(run, options):
    text = FIT.format(options=options)
    text = text.replace("noise, ", "") if "jit" in options else text  # XLA seeds its own random ops at random
    watched = run(text)
    assert (watched.status, watched.report["steps"]) == (0, 10), watched.stderr
    assert watched.stdout == run(text, watched=False).stdout


@pytest.mark.parametrize("victim", ["diagnose.judge:Judge.check", "frameworks.tensorflow.recording.log:Log.add"])
def test_an_internal_fault_warns_once_and_training_goes_on(run, victim):
    sabotage = f"from gradmend.diagnose.hooks import resolve\nsetattr(*resolve('gradmend.{victim}'), None)\n"
    result = run(sabotage + LOOP.format(decorator="", term="w * w"))
    assert (result.status, len(result.stdout.split()), result.report["complete"]) == (3, 5, False)
    assert result.stderr.count("gradmend: warning: an internal fault") == 1


@pytest.mark.parametrize(
    ("decorator", "term", "cause"),
    [
        ("", "w * w + tf.constant(abs(w.numpy()))", "left-framework"),
        ("@tf.function", "w * w + tf.numpy_function(abs, [w], tf.float32)", "python-callback"),
    ],
)
def test_a_dead_term_is_a_finding(run, decorator, term, cause):
    result = run(LOOP.format(decorator=decorator, term=term))
    assert (result.status, result.found(), result.found("notes")) == (1, [(8, cause)], [])


def test_neighbouring_slips_are_notes(run):
    result = run("""\
        import keras, numpy as np

        class Plain(keras.layers.Dense):
            def call(self, x):
                return x @ self.kernel + self.bias

        model = keras.Sequential([keras.Input((2,)), Plain(3, "relu"), keras.layers.Dense(2, "softmax")])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.fit(np.random.rand(4, 2), np.arange(4) % 2, verbose=0)
        """)
    assert (result.status, result.found("notes")) == (0, [(4, "unused-activation"), (8, "softmax-twice")])


def test_a_cut_is_printed_once_for_two_replicas(run):
    result = run(next(case for case in CASES if case.stem == "cut_under_two_replicas").read_text())
    assert result.stderr.count("error[") == 1
