"""One run of pytest on a user's suite, in a real process."""

import json
import re

import pytest

from tests.commands import python

SUITE = """\
import unittest

import gradmend
import jax
import jax.numpy as jnp
import pytest


def step(cut):
    def loss(params):
        return sum((jnp.round(w) if name in cut else w * w).sum() for name, w in params.items())

    return jax.grad(loss)({"body": jnp.ones(2), "head": jnp.ones(2), "teacher": jnp.ones(2)})


@pytest.fixture
def trained():
    return step(["head"])


def test_healthy():
    step([])

def test_without_gradients():
    pass

def test_cut():
    step(["head"])

def test_cut_in_a_fixture(trained):
    pass

def test_own_failure():
    step(["head"])
    assert 1 == 2, "its own message"

def test_ignored_by_the_table():
    step(["teacher"])

def test_one_of_two_ignored():
    step(["teacher", "body"])

@pytest.mark.gradmend(ignore=["discrete-op"])
def test_ignored_by_a_marker():
    step(["head"])

@pytest.mark.no_gradmend
def test_not_watched():
    step(["head"])

@pytest.mark.xfail(strict=True)
def test_known():
    step(["head"])

def test_skipped():
    pytest.skip()

def test_expects_a_cut():
    with gradmend.watch() as report:
        step(["head"])
    assert report.findings

class Old(unittest.TestCase):
    def test_after_a_subtest(self):
        with self.subTest():
            pass
        step(["head"])
"""
FAILED = {"cut", "cut_in_a_fixture", "own_failure", "one_of_two_ignored", "after_a_subtest"}


def run_pytest(folder, *options):
    (folder / "pyproject.toml").write_text('[tool.gradmend]\nignore = ["teacher"]\n')
    (folder / "test_model.py").write_text(SUITE)
    plugin = ["-p", "gradmend.ci.pytest_plugin", "--strict-markers", "-rf"]
    done = python(folder, "-m", "pytest", *plugin, *options, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    return done, set(re.findall(r"^FAILED \S+::test_(\w+)", done.stdout, re.MULTILINE))


@pytest.mark.parametrize("options", [[], pytest.param(["-p", "xdist", "-n", "1"], marks=pytest.mark.slow)])
def test_the_tests_with_findings_fail(tmp_path, options):
    done, failed = run_pytest(tmp_path, "--gradmend", "--gradmend-format=github", "--gradmend-sarif=out", *options)
    assert (done.returncode, failed) == (1, FAILED), done.stdout
    assert "1 xfailed" in done.stdout
    assert "its own message" in done.stdout
    assert done.stdout.count("--> test_model.py:11") == len(FAILED)
    assert "\n::error file=test_model.py,line=11," in done.stdout
    results = json.loads((tmp_path / "out").read_text())["runs"][0]["results"]
    assert ["body" in each["message"]["text"] for each in results] == [False, True]
    assert not any("teacher" in each["message"]["text"] for each in results)


def test_without_the_option_nothing_is_loaded(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\ndef test_it():\n    assert 'gradmend.diagnose' not in sys.modules"
    )
    assert run_pytest(tmp_path, "test_it.py")[0].returncode == 0


KERAS_SUITE = """\
import gradmend
import keras
import numpy as np
import pytest

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")

def model(middle):
    layers = keras.layers
    made = keras.Sequential([keras.Input((3,)), layers.Dense(3), layers.Lambda(middle), layers.Dense(1)])
    made.compile("sgd", "mse")
    return made

def test_cut():
    model(lambda x: keras.ops.round(x)).fit(X, X[:, :1], verbose=0)

def test_healthy():
    model(keras.ops.tanh).fit(X, X[:, :1], verbose=0)

def test_trainable():
    gradmend.assert_trainable(model(keras.ops.tanh), X, X[:, :1])

def test_expects_a_cut():
    with pytest.raises(AssertionError):
        gradmend.assert_trainable(model(lambda x: keras.ops.round(x)), X, X[:, :1])

def test_cut_after_an_inner_check():
    gradmend.assert_trainable(model(keras.ops.tanh), X, X[:, :1])
    test_cut()
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "torch", "jax"])
def test_a_tests_own_checks_keep_their_verdicts(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    (tmp_path / "test_keras.py").write_text(KERAS_SUITE)
    done, failed = run_pytest(tmp_path, "--gradmend", "test_keras.py")
    assert failed == {"cut", "cut_after_an_inner_check"}, done.stdout
