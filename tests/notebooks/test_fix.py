import pytest

from gradmend.notebooks.file import Notebook, NotebookError
from gradmend.notebooks.script import Script
from tests.commands import gradmend
from tests.notebooks.writing import notebook

IMPORTS = "import jax\nimport numpy as np"
ENERGY = """\
%%time
!echo defining
def energy(v):
    total = 0.0
    for i in range(1, v.shape[0]):
        total += np.square(v[i] - 0.5 * v[i - 1])
    return total"""
REST = ["%matplotlib inline", "mkdir runs", "print(jax.grad(energy)(jax.numpy.array([0.3, 1.6, 0.5])))"]


def test_lines_of_the_script_lead_back_to_cells():
    script = Script(Notebook.parse(notebook("a = 1", "", "def broken(:\npass", "!ls\nb = 2\n").encode(), ""))
    assert script.place(script.text.splitlines().index("b = 2") + 1) == (5, 2)
    edited = script.edited_sources("import x\n" + script.text.replace("b = 2", "b = 3"))
    assert {cell.number: source for cell, source in edited.items()} == {2: "import x\na = 1", 5: "!ls\nb = 3\n"}
    with pytest.raises(NotebookError, match="several cells"):
        script.edited_sources(script.text.replace("\n", "\n    "))


@pytest.mark.slow
def test_fix_shows_and_writes_only_the_cells_that_change(tmp_path):
    (file := tmp_path / "train.ipynb").write_text(notebook(IMPORTS, ENERGY, *REST, indent=2))
    done = gradmend(tmp_path, "fix", "--write", "train.ipynb")
    assert done.returncode == 0, done.stderr
    changes = [line for line in done.stdout.splitlines() if line.startswith("+")]
    assert changes == [
        "+++ train.ipynb:cell 2",
        "+import gradmend",
        "+++ train.ipynb:cell 3",
        "+@gradmend.differentiable",
    ]
    assert "exact[left-framework] train.ipynb:cell 3:6" in done.stderr
    mended = ENERGY.replace("def ", "@gradmend.differentiable\ndef ")
    assert file.read_text() == notebook(IMPORTS + "\nimport gradmend", mended, *REST, indent=2)
    assert [path.name for path in tmp_path.iterdir()] == ["train.ipynb"]
    done = gradmend(tmp_path, "run", "train.ipynb")
    assert (done.returncode, "no lost gradient" in done.stderr) == (0, True), done.stderr
