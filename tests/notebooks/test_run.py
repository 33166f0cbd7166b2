import json

from tests.commands import gradmend
from tests.notebooks.writing import notebook

CELLS = [
    "from __future__ import annotations\n%matplotlib inline\n!echo from the shell\nimport asyncio, jax\nimport helper",
    "pwd",
    "",
    "%%writefile written.txt\nnot Python",
    "lines = !echo captured\nawait asyncio.sleep(0)\ndisplay(lines[0])\nlater: NotYetDefined = 1",
    "%%time\n\n!echo one \\\n  two\ndef loss(w):\n    return jax.numpy.round(w).sum()",
    "%time g = jax.grad(loss)(jax.numpy.ones(helper.SIZE))",
]


def test_a_finding_names_the_cell_and_its_line(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "helper.py").write_text("SIZE = 3\n")
    (file := tmp_path / "work" / "train.ipynb").write_text(text := notebook(*CELLS, indent=1))
    done = gradmend(tmp_path, "run", "--json", "report.json", "--format", "github", "work/train.ipynb")
    assert done.stderr.splitlines()[-1].endswith("train.ipynb:cell 7:6"), done.stderr
    assert " 6 |     return jax.numpy.round(w).sum()" in done.stderr
    (found,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert (found["cause"], found["file"], found["cell"], found["line"]) == ("discrete-op", str(file), 7, 6)
    assert [(frame["cell"], frame["line"]) for frame in found["stack"]] == [(7, 6), (8, 1)]
    line = next(number for number, row in enumerate(text.splitlines(), 1) if "numpy.round" in row)
    assert f"::error file=work/train.ipynb,line={line},title=gradmend (discrete-op)::cell 7, line 6: " in done.stdout
    assert all(words in done.stdout for words in ("from the shell", "'captured'", "one two"))
    assert (tmp_path / "work" / "written.txt").read_text() == "not Python\n"
    assert (done.returncode, file.read_text()) == (1, text)


def test_an_error_ends_the_run_and_shows_the_cells_line(tmp_path):
    (tmp_path / "a.ipynb").write_text(notebook("print('first')", "\nx = 1 / 0", "print('later'"))
    done = gradmend(tmp_path, "run", "a.ipynb")
    assert (done.returncode, done.stdout) == (1, "first\n")
    assert done.stderr.splitlines()[1:3] == [
        f'  File "{tmp_path / "a.ipynb"}:cell 3", line 2, in <module>',
        "    x = 1 / 0",
    ]
