"""Runs a notebook's cells from top to bottom in this process, as a kernel would."""

import __future__

import ast
import asyncio
import inspect
import linecache
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from gradmend._usercode import cell_file
from gradmend.notebooks.cells import lines_of
from gradmend.notebooks.file import Notebook
from gradmend.notebooks.script import Script


class _Shell(InteractiveShell):
    """IPython without a screen."""

    def enable_gui(self, gui: str | None = None) -> None:
        return None

    def enable_matplotlib(self, gui: str | None = None) -> Any:
        return gui, "agg"

    def init_virtualenv(self) -> None:
        """IPython would add the packages of whichever environment is active."""

    def ask_exit(self) -> None:
        raise SystemExit

    def atexit_operations(self) -> None:
        """IPython would clear the notebook's variables while its own exit handlers may still need them."""


def run(path: Path) -> None:
    """Each cell runs under a file name of its own, so that findings, warnings and tracebacks name it."""
    path = Path(os.path.abspath(path))
    cells = [(cell_file(path, cell.number), 1, cell.python) for cell in Notebook.read(path).cells]
    for name, _, lines in cells:
        _register(name, lines)
    _execute(path.parent, cells)


def run_as_script(path: Path, folder: Path) -> None:
    """The cells run under the notebook's name, with the line numbers that they have in its `Script`."""
    script, name = Script(Notebook.read(path)), os.path.abspath(path)
    _register(name, lines_of(script.text))
    _execute(folder, [(name, section.first_line, section.lines) for section in script.sections])


def _register(name: str, lines: list[str]) -> None:
    """An entry without a time is never checked against the disk."""
    linecache.cache[name] = (sum(map(len, lines)), None, lines, name)


def _execute(folder: Path, cells: list[tuple[str, int, list[str]]]) -> None:
    """Runs (file name, first line, lines) in `__main__`, with `folder` as the working directory."""
    os.chdir(folder)
    os.environ["MPLBACKEND"] = "agg"  # A window would stop the run until somebody closed it.
    with TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        config = Config(HistoryManager={"enabled": False})
        shell = _Shell.instance(config=config, ipython_dir=profile, user_module=sys.modules["__main__"])
        loop, flags = asyncio.new_event_loop(), ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        for name, first_line, lines in cells:
            # On a line of its own, `pip install` or `cd` needs no `%`. That depends on the variables there are by then.
            text = shell.transform_cell(lines[0]) if len(lines) == 1 else "".join(lines)
            code = compile("\n" * (first_line - 1) + text, name, "exec", flags, dont_inherit=True)
            flags |= code.co_flags & __future__.annotations.compiler_flag
            with shell.builtin_trap:
                result = eval(code, shell.user_ns)
                if code.co_flags & inspect.CO_COROUTINE:
                    loop.run_until_complete(result)
