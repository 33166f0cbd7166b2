"""A notebook as one Python file, so that a repair can see the imports of one cell and the code of another."""

import ast
import re
import warnings
from dataclasses import dataclass
from functools import cached_property

from gradmend.notebooks.cells import Cell, lines_of
from gradmend.notebooks.file import Notebook, NotebookError

# A statement, because an edit may drop or move a comment.
_DIVIDER = re.compile(r'"gradmend: cell (\d+)"\n')


@dataclass(frozen=True)
class Section:
    cell: Cell
    first_line: int
    lines: list[str]


@dataclass(frozen=True)
class Script:
    notebook: Notebook

    @cached_property
    def sections(self) -> list[Section]:
        sections, line = [], 2
        for cell in self.notebook.cells:
            sections.append(Section(cell, line, _parsable(cell)))
            line += len(sections[-1].lines) + 1
        return sections

    @cached_property
    def text(self) -> str:
        return "".join(f'"gradmend: cell {each.cell.number}"\n{"".join(each.lines)}' for each in self.sections)

    def place(self, line: int) -> tuple[int, int]:
        """The cell and its line, for a line of the text."""
        section = [each for each in self.sections if each.first_line - 1 <= line][-1]
        return section.cell.number, max(line - section.first_line + 1, 1)

    def edited_sources(self, text: str) -> dict[Cell, str]:
        """The new source of each cell that differs in `text`."""
        bodies: dict[int, list[str]] = {}
        body: list[str] = []
        for line in lines_of(text):
            if divider := _DIVIDER.fullmatch(line):
                body = bodies[int(divider[1])] = [] if bodies else body
            else:
                body.append(line)
        if list(bodies) != [cell.number for cell in self.notebook.cells]:
            raise NotebookError("the patch would have to join several cells into one")
        changed = (each.cell for each in self.sections if bodies[each.cell.number] != each.lines)
        return {cell: cell.edited(bodies[cell.number]) for cell in changed}


def _parsable(cell: Cell) -> list[str]:
    """A cell with a syntax error, or with a magic that lacks its `%`, is left to IPython when its turn comes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse("".join(cell.python))
    except (SyntaxError, ValueError):
        return [f"exec(get_ipython().transform_cell({cell.source!r}))\n"]
    return cell.python
