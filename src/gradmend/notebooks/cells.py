"""A code cell as plain Python, line for line, and the way back from edited Python to the cell."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import dropwhile, pairwise, takewhile
from tokenize import TokenInfo

from IPython.core.inputtransformer2 import SystemAssign, TransformerManager

# These magics run ordinary code, but under a name such as `<timed exec>`, where no line could be named or mended.
_AROUND_A_CELL = re.compile(r"\s*%%(time|capture|prun|gradmend)(\s|$)")
_AROUND_A_LINE = re.compile(r"^(\s*(?:[\w, ]+=\s*)?)%time\s+(?=\S)")
_CAPTURED_AS = re.compile(r"\s*%%capture(\s+-\S+)*\s+\w")


class _SystemAssign(SystemAssign):
    """IPython 7, which Colab has, does not find `files = !ls` among the tokens of Python 3.12."""

    @classmethod
    def find(cls, tokens_by_line: list[list[TokenInfo]]) -> "_SystemAssign | None":
        for line in tokens_by_line:
            # A brace means an f-string, in which `{x=!r}` is Python.
            for before, token in pairwise(takewhile(lambda token: token.string != "{", line)):
                if (before.string, token.string) == ("=", "!"):
                    return cls(token.start)
        return None


def lines_of(text: str) -> list[str]:
    """With their ends. `str.splitlines` would also break at form feeds, which Python does not."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


@dataclass(frozen=True)
class Cell:
    number: int
    """Its place in the notebook, from 1, counting cells of every kind."""
    source: str

    @cached_property
    def python(self) -> list[str]:
        """One line for each line of the source. Magics and shell lines are calls of IPython."""
        manager = TransformerManager()
        manager.token_transformers.append(_SystemAssign)
        lines = [line.rstrip("\r\n") + "\n" for line in lines_of(self.source)]
        head = list(takewhile(_is_heading, lines))
        body = lines[len(head) :]
        if body and body[0].lstrip().startswith("%%"):
            body = [manager.transform_cell("".join(body)), *["\n"] * (len(body) - 1)]
        else:
            for cleanup in manager.cleanup_transforms:
                body = lines_of("".join(cleanup(body)))
            body = _without_magics(manager, body)
        return [f"# {line.lstrip()}" if line.strip() else line for line in head] + body

    def edited(self, python: list[str]) -> str:
        """The source whose Python is `python`. A line that was not edited stays as it was written."""
        if python == self.python:
            return self.source
        written = lines_of(self.source)
        ending = "\r\n" if "\r\n" in self.source else "\n"
        written[-1] = written[-1].rstrip("\r\n") + ending
        # A line that has only moved, or gained an indent, gets its magic back.
        spelling = {
            plain.strip(): line.strip() for plain, line in zip(self.python, written, strict=True) if plain.strip()
        }
        first = next(index for index, line in enumerate(self.python) if line.strip())
        margin = _indent(written[first]).removesuffix(_indent(self.python[first]))
        lines: list[str] = []
        for kind, start, end, new_start, new_end in SequenceMatcher(None, self.python, python, False).get_opcodes():
            if kind == "equal":
                lines += written[start:end]
                continue
            for line in python[new_start:new_end]:
                text = margin + _indent(line) + spelling.get(line.strip(), line.strip()) if line.strip() else ""
                lines.append(text + ending)
        # A cell magic has to come first, also after an import has been added.
        head = list(takewhile(_is_heading, written))
        if any(line.strip() for line in head):
            lines = [*head, *dropwhile(_is_heading, (line for line in lines if not line.strip() or line not in head))]
        source = "".join(lines)
        return source if self.source.endswith(("\n", "\r")) else source.removesuffix(ending)


def _is_heading(line: str) -> bool:
    """Whether a line at the top of a cell can be left out."""
    return not line.strip() or bool(_AROUND_A_CELL.match(line) and not _CAPTURED_AS.match(line))


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _without_magics(manager: TransformerManager, lines: list[str]) -> list[str]:
    """IPython joins a continued magic into one line, so blank lines make up the count."""
    while True:
        has_changed, changed = manager.do_one_token_transform(lines)
        if not has_changed or changed == lines:
            return lines
        at = next(index for index, (old, new) in enumerate(zip(lines, changed, strict=False)) if old != new)
        if _AROUND_A_LINE.match(lines[at]):
            lines = [*lines[:at], _AROUND_A_LINE.sub(r"\1", lines[at]), *lines[at + 1 :]]
        else:
            lines = [*changed[: at + 1], *["\n"] * (len(lines) - len(changed)), *changed[at + 1 :]]
