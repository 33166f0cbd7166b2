import ast
import json

import pytest

from gradmend.notebooks.cells import Cell, lines_of
from gradmend.notebooks.file import Notebook, NotebookError
from tests.notebooks.writing import notebook

SOURCES = [
    "\n\nx = 1",
    "!pip install \\\n  a \\\n  b\nx = 1\n",
    "for _ in []:\n    files = !ls\n    %cd ..\nlen?\nx = 1",
    "%%time\n\nx = 1",
    "\n%%capture\n%%time\n%time y = 2\nx = 1",
    "  y = 2\n  x = 1",
    "y = f'{len=!r}'\nx = 1",
    "y = '''\n!not a command\n%nor a magic'''\r\nx = 1\r\n",
    "y = (5\n% 3)\n\x0c\nx = 1",
]


@pytest.mark.parametrize("source", SOURCES)
def test_a_cell_becomes_python_line_for_line(source):
    python = Cell(1, source).python
    assert ast.parse("".join(python)).body[-1].lineno == len(python) == len(lines_of(source))


@pytest.mark.parametrize("source", SOURCES)
def test_an_edit_changes_only_its_own_line(source):
    cell = Cell(1, source)
    assert cell.edited([line.replace("x = 1", "x = 2") for line in cell.python]) == source.replace("x = 1", "x = 2")


def test_a_magic_that_is_indented_keeps_its_spelling_and_a_cell_magic_stays_first():
    cell = Cell(1, "%%time\n!ls\nx = 1")
    python = ["import gradmend\n", cell.python[0], "with tape:\n", *(f"    {line}" for line in cell.python[1:])]
    assert cell.edited(python) == "%%time\nimport gradmend\nwith tape:\n    !ls\n    x = 1"


@pytest.mark.parametrize("layout", [{}, {"indent": 1, "sort_keys": True}, {"indent": 2, "ensure_ascii": False}])
@pytest.mark.parametrize(("start", "ending"), [("", "\n"), ("\ufeff", "\r\n")])
def test_new_sources_leave_every_other_byte(layout, start, ending):
    before, after = (
        start + notebook("a = 'é'", *sources, **layout).replace("\n", ending)
        for sources in (["b = 'é'", "", "c = 3\nd = 4"], ["import x\nb = 'é'", "", "c = 3\nd = 5"])
    )
    read = Notebook.parse(before.encode(), "a.ipynb")
    assert read.with_sources({3: "import x\nb = 'é'", 5: "c = 3\nd = 5"}) == after
    assert "d = 4" in before.splitlines()[read.line_in_file(5, 2) - 1]


def test_a_source_may_be_one_string():
    text = notebook("a").replace('["a"]', '"a = 1\\nb = 2"')
    read = Notebook.parse(text.encode(), "a.ipynb")
    assert read.cells == (Cell(2, "a = 1\nb = 2"),)
    assert json.loads(read.with_sources({2: "c"}))["cells"][1]["source"] == "c"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "{}",
        "print(1)",
        '{"nbformat": 4}',
        '{"nbformat": 3, "metadata": {}, "worksheets": []}',
        notebook("1").replace('["1"]', "null"),
        notebook("1").replace('"name": "python3"', '"language": "R"'),
    ],
)
def test_what_is_no_python_notebook_is_refused_by_name(text):
    with pytest.raises(NotebookError, match=r"cannot read a\.ipynb as a Python notebook: \S"):
        Notebook.parse(text.encode(), "a.ipynb")
