"""`gradmend run` behaves as `python` does. Each script runs in a real process."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gradmend.diagnose import causes, manual

GRADMEND = [sys.executable, "-m", "gradmend"]
NOTHING = "gradmend: no gradient was taken, so there was nothing to check\n"
SHOW = "import sys\nprint(__name__, __file__, __package__, sys.argv, sys.path[0], sys.modules['__main__'].__file__)\n"


def call(command, folder, stdin=b""):
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8"}
    done = subprocess.run(command, cwd=folder, input=stdin, capture_output=True, env=environment, timeout=120)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.mark.parametrize(
    ("source", "words", "stdin"),
    [
        (SHOW.encode(), ["my folder/train.py", "--steps", "--help", "two words"], b""),
        (SHOW.encode(), ["-m", "my folder.train", "-m", "--json"], b""),
        (b"", ["-", "argument"], SHOW.encode()),
        (b"print(input())\nraise SystemExit(7)\n", ["my folder/train.py"], b"typed\n"),
        (b"raise SystemExit('a message')\n", ["my folder/train.py"], b""),
        ("# coding: latin-1\r\nprint('é')\r\n".encode("latin-1"), ["my folder/train.py"], b""),
        ("print('é')\n".encode("utf-8-sig"), ["my folder/train.py"], b""),
        (b"def f():\n    return 1 / 0\nf()\n", ["my folder/train.py"], b""),
        (b"def f(:\n", ["my folder/train.py"], b""),
    ],
    ids=["arguments", "module", "stdin", "input", "message", "latin-1", "BOM", "raises", "syntax"],
)
def test_run_matches_python(tmp_path, source, words, stdin):
    (tmp_path / "my folder").mkdir()
    (tmp_path / "my folder" / "train.py").write_bytes(source)
    status, stdout, stderr = call([sys.executable, *words], tmp_path, stdin)
    error = re.search(r"^(\w+Error):", stderr, re.M)
    verdict = f"gradmend: no all-clear: the script raised {error[1]} before any gradient\n" if error else NOTHING
    assert call([*GRADMEND, "run", *words], tmp_path, stdin) == (status, stdout, stderr + verdict)


def test_json_is_written_when_the_script_raises_after_changing_folder(tmp_path):
    (tmp_path / "train.py").write_text("import os\nos.mkdir('a')\nos.chdir('a')\nraise KeyError\n")
    assert call([*GRADMEND, "run", "--json", "report.json", "train.py"], tmp_path)[0] == 1
    assert json.loads((tmp_path / "report.json").read_text())["findings"] == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_still_gives_the_report(tmp_path):
    (tmp_path / "train.py").write_text("print('ready', flush=True)\nimport time\ntime.sleep(100)\n")
    process = subprocess.Popen(
        [*GRADMEND, "run", "--json", "report.json", "train.py"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1].endswith("KeyboardInterrupt\n" + NOTHING)
    assert (process.returncode, (tmp_path / "report.json").exists()) == (130, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "absent.py"], "there is no file 'absent.py'"),
        (["run", "--ignore", "unsued", "train.py"], "'unsued' is not a cause"),
        (["run", "--json", "train.py", "train.py"], "would overwrite the script"),
        (["run", "--html", "absent/page.html", "train.py"], "cannot write"),
        (["explain", "typo"], "'typo' is not a cause"),
    ],
)
def test_a_wrong_call_runs_nothing(tmp_path, words, message):
    (tmp_path / "train.py").write_text("print('ran')\n")
    status, stdout, stderr = call([*GRADMEND, *words], tmp_path)
    assert (status, stdout) == (2, "")
    assert message in stderr


def test_a_script_whose_framework_is_missing_is_told_how_to_install_it(tmp_path):
    hide = "import sys\nfor name in ('tensorflow', 'torch', 'jax'):\n    sys.modules[name] = None\n"
    (tmp_path / "train.py").write_text(hide + "import tensorflow\n")
    status, _, stderr = call([*GRADMEND, "run", "train.py"], tmp_path)
    assert status == 1
    assert "no framework is installed; install tensorflow, torch or jax" in stderr


def test_explain_and_the_docs_page_share_their_text(tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "causes.md").read_text()
    assert page == manual.page(), "run: python -m gradmend.diagnose.manual > docs/causes.md"
    assert call([*GRADMEND, "explain", "discrete-op"], tmp_path)[1].strip() in page
    assert len(causes.names()) == 20


def test_tensorflow_is_hooked_when_the_script_imports_it(tmp_path):
    first = "import sys\nassert 'tensorflow' not in sys.modules\n"
    (tmp_path / "train.py").write_text(first + causes.named("left-framework").broken)
    status, _, stderr = call([*GRADMEND, "run", "--html", "page.html", "train.py"], tmp_path)
    assert (status, stderr.splitlines()[-1]) == (1, "gradmend: 1 finding: left-framework at train.py:8")
    assert "np.square" in (tmp_path / "page.html").read_text()
