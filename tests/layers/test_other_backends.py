"""Keras picks its backend once per process, so the same tests run again in a process for each other backend."""

import os
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import keras
import pytest

from tests.layers import saved

TESTS = Path(__file__).parents[1]
SHARED = [
    *(TESTS / "layers" / f"test_{name}.py" for name in ("layers", "table", "convert", "saving")),
    TESTS / "checks" / "test_in_keras.py",
    TESTS / "losses" / "test_kappa_loss.py",
    TESTS / "losses" / "test_overlaps.py",
    TESTS / "metrics" / "test_kappa_metric.py",
]
OTHERS = [name for name in ("tensorflow", "torch", "jax") if name != keras.backend.backend()]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    saved.save(saved.every_part(), folder / "first.keras")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("backend", OTHERS)
def test_the_same_tests_pass_and_saved_models_cross_over(backend, models):
    command = [sys.executable, "-m", "tests.layers.test_other_backends", models]
    settings = os.environ | {"KERAS_BACKEND": backend}
    result = subprocess.run(command, cwd=TESTS.parent, env=settings, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    saved.assert_loads(models / f"{backend}.keras")


class EveryFifthCase:
    """JAX compiles for each case, so it runs every test on a sample of its parameters."""

    def pytest_collection_modifyitems(self, items):
        tests = groupby(items, lambda item: item.originalname)
        items[:] = [item for _, cases in tests for item in list(cases)[::5]]


def main(folder):
    backend = keras.backend.backend()
    for path in sorted(Path(folder).glob("*.keras")):
        saved.assert_loads(path)
    saved.save(saved.every_part(), Path(folder, f"{backend}.keras"))
    plugins = [EveryFifthCase()] if backend == "jax" else []
    sys.exit(pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", *map(str, SHARED)], plugins))


if __name__ == "__main__":
    main(sys.argv[1])
