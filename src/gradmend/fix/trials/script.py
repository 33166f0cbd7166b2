"""Runs a script as `python` would, with patched copies standing in for some of the user's files.

The copies supply the code, while `__file__` and `sys.path` still point at the user's folder, so data is found.
"""

import os
import random
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from gradmend._usercode import is_notebook


def run(script: Path, arguments: Sequence[str], copies: Mapping[Path, Path]) -> None:
    read_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        copy = copies.get(Path(loader.path).resolve())
        return _compile(copy) if copy else read_code(loader, name)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = os.path.abspath(script)
    sys.argv[:] = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    path = copies.get(script.resolve(), Path(main.__file__))
    if is_notebook(script):
        from gradmend.notebooks import execution

        execution.run_as_script(path, Path(main.__file__).parent)
    else:
        exec(_compile(path), vars(main))


def source(file: Path) -> str | bytes:
    if not is_notebook(file):
        return file.read_bytes()
    from gradmend.fix.notebooks import NotebookFile

    return NotebookFile.read(file).text


def _compile(path: Path) -> CodeType:
    return compile(path.read_bytes(), str(path), "exec", dont_inherit=True)


def seed_python() -> None:
    """Gives an unseeded script the same draws in every run. A script's own seeds still count."""
    random.seed(0)
    np.random.seed(0)
    default_rng, seeds = np.random.default_rng, np.random.SeedSequence(0)

    def repeatable(seed: Any = None) -> np.random.Generator:
        return default_rng(seeds.spawn(1)[0] if seed is None else seed)

    np.random.default_rng = repeatable
