"""The mended dense and CNN examples train exactly as Keras's own layers do."""

import difflib
import subprocess
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.training import twin_weights
from examples import cnn_mended, dense_mended

EXAMPLES = Path(__file__).parents[1] / "examples"
MODELS = {"dense": (dense_mended, keras.layers.Dense), "cnn": (cnn_mended, keras.layers.Conv2D)}


def twins(name):
    example, builtin = MODELS[name]
    keras.utils.set_random_seed(0)
    ours, twin = example.build(), example.build(builtin)
    twin.set_weights(twin_weights(ours))
    rng = np.random.default_rng(0)
    return ours, twin, rng.random((11, *ours.input_shape[1:]), "float32"), rng.integers(0, 10, 11)


@pytest.mark.parametrize("how", [{}, {"jit_compile": True}, {"run_eagerly": True}], ids=str)
@pytest.mark.parametrize("name", ["dense", pytest.param("cnn", marks=pytest.mark.slow)])
def test_fit_with_a_short_last_batch_matches_the_twin(name, how):
    ours, twin, inputs, digits = twins(name)
    before = twin.get_weights()
    ours.compile(keras.optimizers.SGD(0.05), "sparse_categorical_crossentropy", **how)
    twin.compile(keras.optimizers.SGD(0.05), "sparse_categorical_crossentropy", run_eagerly=True)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for model in (ours, twin):
            model.fit(inputs, digits, batch_size=4, shuffle=False, verbose=0)
    for got, wanted, start in zip(twin_weights(ours), twin.get_weights(), before, strict=True):
        assert np.abs(wanted - start).max() > 1e-4
        np.testing.assert_allclose(got, wanted, atol=2e-5)


def test_the_exported_cnn_needs_no_python(tmp_path):
    ours, twin, inputs, _ = twins("cnn")
    ours.export(str(tmp_path), verbose=False)
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(inputs), twin(inputs), atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_mending_changes_at_most_three_lines(name):
    broken, mended = ((EXAMPLES / f"{name}_{state}.py").read_text().splitlines() for state in ("broken", "mended"))
    added = [line for line in difflib.ndiff(broken, mended) if line.startswith("+") and line[1:].strip()]
    assert 2 <= len(added) <= 3


def test_importing_gradmend_imports_no_framework_and_no_compiler():
    code = "import sys, gradmend; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"tensorflow", "keras", "torch", "jax", "llvmlite", "numpy"} & set(loaded)
