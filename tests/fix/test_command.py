"""`gradmend fix` as the user runs it."""

import subprocess
import sys

from tests.fix.toolkit import write

BROKEN = """\
import sys

import jax
import numpy as np

print("from the script")
assert sys.argv[1:] == ["--write", "3"]
print(jax.grad(lambda x: np.sin(x))(1.0))  # caf\u00e9
"""


def command(*words):
    return [sys.executable, "-m", "gradmend", "fix", *words]


def fix(folder, *words):
    return subprocess.run(command(*words), cwd=folder, capture_output=True, timeout=600)


def test_it_prints_a_diff_then_writes_it_and_then_has_nothing_to_do(tmp_path):
    script, data = tmp_path / "train.py", BROKEN.replace("\n", "\r\n").encode("utf-8-sig")
    script.write_bytes(data)
    shown = fix(tmp_path, "train.py", "--write", "3")
    assert shown.returncode == 0 and script.read_bytes() == data
    assert shown.stdout.startswith(b"--- a/train.py\n") and b"reruns the start of train.py" in shown.stderr
    assert b"exact[left-framework] train.py:8" in shown.stderr and b"from the script" not in shown.stderr

    assert fix(tmp_path, "--write", "train.py", "--write", "3").returncode == 0
    mended = data.replace(b"np.sin", b"jax.numpy.sin")
    assert script.read_bytes() == mended

    again = fix(tmp_path, "--write", "train.py", "--write", "3")
    assert (again.returncode, again.stdout, script.read_bytes()) == (0, b"", mended)
    assert list(tmp_path.iterdir()) == [script]


def test_a_missing_script_is_a_wrong_call(tmp_path):
    done = fix(tmp_path, "nothing.py")
    assert done.returncode == 2 and b"cannot read" in done.stderr


def test_another_kind_of_failure_is_named(tmp_path):
    write(tmp_path, "raise KeyError('lr')\n")
    done = fix(tmp_path, "--write", "train.py")
    assert done.returncode == 1 and b"KeyError: 'lr'" in done.stderr
