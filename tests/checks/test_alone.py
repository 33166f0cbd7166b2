import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import sys
import gradmend
from tests.checks.toolkit import toolkit

k = toolkit(sys.argv[1])
square = gradmend.custom_gradient(lambda x: (x * x, lambda upstream: 2 * x * upstream))
assert gradmend.check_gradient(lambda x: gradmend.surrogates.safe_sqrt(square(x)), k.floats([1, 2]))
assert not {"tensorflow", "keras"} & set(sys.modules)
"""


@pytest.mark.parametrize("framework", [pytest.param("torch", marks=pytest.mark.slow), "jax"])
def test_the_checks_and_surrogates_need_neither_tensorflow_nor_keras(framework):
    subprocess.run([sys.executable, "-c", SCRIPT, framework], cwd=Path(__file__).parents[2], check=True, timeout=300)
