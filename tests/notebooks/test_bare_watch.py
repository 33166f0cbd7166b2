import jax
import jax.numpy as jnp

import gradmend
from tests.commands import python


def test_in_a_script_it_watches_to_the_end(tmp_path):
    code = "import gradmend\ngradmend.watch()\nimport jax\njax.grad(lambda w: jax.numpy.round(w))(1.0)\n"
    (tmp_path / "train.py").write_text(code)
    assert python(tmp_path, "train.py").stderr.endswith("gradmend: 1 finding: discrete-op at train.py:4\n")


def test_as_a_decorator_it_watches_only_the_calls(capsys):
    step = jax.grad(lambda w: jnp.round(w))
    watched = gradmend.watch()(lambda: step(1.0))
    step(1.0)
    assert not capsys.readouterr().err
    assert watched() == watched() == 0
    assert capsys.readouterr().err.count("gradmend: 1 finding") == 2
