"""Diagnosis and the tensor route run in a Python that has been stripped of what Windows or macOS lacks."""

from tests.commands import python

SCRIPT = """\
import os, signal, sys
import jax, jax.numpy as jnp, numpy as np

for name in ("fork", "register_at_fork", "getuid", "geteuid", "sysconf", "sched_getaffinity", "killpg", "O_PATH"):
    vars(os).pop(name, None)
for name in ("SIGKILL", "SIGHUP", "SIGALRM", "alarm", "setitimer"):
    vars(signal).pop(name, None)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
import gradmend, gradmend.cli, gradmend.fix.session

@gradmend.differentiable(route="tensor")
def total(x):
    result = 0.0
    for value in x:
        result += np.floor(value)
    return result

np.testing.assert_allclose(total(jnp.array([1.5, 2.5])), 3)
with gradmend.watch() as report:
    jax.grad(lambda w: jnp.round(w))(1.0)
print(report.complete, report.findings[0].cause)
"""


def test_nothing_of_linux_is_needed(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = python(tmp_path, "train.py")
    assert done.stdout == "True discrete-op\n", done.stderr
