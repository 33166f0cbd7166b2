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


def run(path: Path, stand_in: Path | None = None) -> None:
    """Takes over the working directory, as well as `__main__`. The cells come from `stand_in`, if there is one."""
    source = Path(os.path.abspath(stand_in or path))
    notebook = Notebook.read(source)
    os.chdir(os.path.dirname(os.path.abspath(path)))
    os.environ["MPLBACKEND"] = "agg"  # A window would stop the run until somebody closed it.
    with TemporaryDirectory() as profile:
        config = Config(HistoryManager={"enabled": False})
        shell = _Shell.instance(config=config, ipython_dir=profile, user_module=sys.modules["__main__"])
        loop, flags = asyncio.new_event_loop(), ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        for cell in notebook.cells:
            # On a line of its own, `pip install` or `cd` needs no `%`. That depends on the variables there are by then.
            lines = lines_of(shell.transform_cell(cell.python[0])) if len(cell.python) == 1 else cell.python
            name, text = cell_file(source, cell.number), "".join(lines)
            linecache.cache[name] = (len(text), None, lines, name)
            code = compile(text, name, "exec", flags, dont_inherit=True)
            flags |= code.co_flags & __future__.annotations.compiler_flag
            with shell.builtin_trap:
                result = eval(code, shell.user_ns)
                if code.co_flags & inspect.CO_COROUTINE:
                    loop.run_until_complete(result)
