"""Runs the checks of the user's hand-written gradients where they cannot disturb training."""

import ast
import io
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

import numpy as np

from gradmend.diagnose import source
from gradmend.diagnose.causes import bad_custom_gradient
from gradmend.diagnose.causes.bad_custom_gradient import Agreement, Rule
from gradmend.diagnose.flow import Cut, Position, Stack
from gradmend.diagnose.report import Report

__all__ = ["Rule", "RuleChecks", "random_state_kept"]

_CHECKS = 2  # of each rule: its first values may all be zero


class RuleChecks:
    def __init__(self, report: Report, blame: Callable[[Cut], None]) -> None:
        self._report, self._blame = report, blame
        self._counts: Counter[Stack] = Counter()
        self._compared: set[Stack] = set()
        self._waiting: list[Rule] = []

    def wants(self, stack: Stack) -> bool:
        return bool(stack) and self._counts[stack[:1]] < _CHECKS

    def add(self, rule: Rule) -> None:
        """A rule that may keep state of its own is run again only once training is over."""
        if self.wants(rule.stack):
            self._counts[rule.stack[:1]] += 1
            self._run(rule) if all(map(_keeps_no_state, rule.definitions)) else self._waiting.append(rule)

    def finish(self) -> None:
        while self._waiting:
            self._run(self._waiting.pop())

    def _run(self, rule: Rule) -> None:
        with random_state_kept(), redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            agreement, cut = bad_custom_gradient.compare(rule)
        if agreement is not Agreement.UNKNOWN:
            self._compared.add(rule.stack[:1])
            self._report.rules = len(self._compared)
        if cut is not None:
            self._counts[rule.stack[:1]] = _CHECKS
            self._blame(cut)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """A hand-written rule is Python code, which may draw numbers."""
    states = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _keeps_no_state(definition: Position) -> bool:
    """Whether a function plainly touches only its own names, the modules that it imports and builtins."""
    function, module = source.function_at(definition), source.tree(definition.file)
    if function is None or module is None:
        return False
    nodes = list(ast.walk(function))
    own = {node.arg for node in nodes if isinstance(node, ast.arg)} - {"self", "cls"}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    imports = (node for node in ast.walk(module) if isinstance(node, (ast.Import, ast.ImportFrom)))
    own |= {(alias.asname or alias.name).partition(".")[0] for node in imports for alias in node.names}
    helpers = {node.name for node in ast.walk(module) if isinstance(node, ast.FunctionDef)} - {function.name}
    for node in nodes:
        if isinstance(node, (ast.Global, ast.Nonlocal)) or getattr(node, "id", "") in helpers | {"next"}:
            return False
        if getattr(node, "attr", "") in ("random", "dropout"):  # TensorFlow's stream cannot be put back
            return False
        root = node.func if isinstance(node, ast.Call) else node
        if isinstance(root, (ast.Attribute, ast.Subscript)) and (root is not node or isinstance(root.ctx, ast.Store)):
            while isinstance(root, (ast.Attribute, ast.Subscript)):
                root = root.value
            if isinstance(root, ast.Name) and root.id not in own:
                return False
    return True
