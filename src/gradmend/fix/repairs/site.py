"""What a repair is given, and what it hands back."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

import libcst as cst

from gradmend.diagnose.flow import Position
from gradmend.diagnose.report import Finding
from gradmend.fix import proof, support
from gradmend.fix.dialect import Dialect
from gradmend.fix.syntax import Document, Edit, Span
from gradmend.fix.syntax.nodes import Node
from gradmend.fix.trials.meter import Measurement
from gradmend.fix.trials.recognition import Metric


class Target(Enum):
    """What a patch changes, which decides how it is proved."""

    GRADIENT = auto()
    CARRY = auto()  # what one step hands to the next
    UPDATE = auto()  # what is done with the gradients
    MODEL = auto()  # how well a sound model learns


@dataclass(frozen=True)
class Patch:
    edit: Edit
    why: str
    exact: bool = True
    same_loss: bool = True
    """Whether it claims to leave the first loss as it was. A surrogate gradient does too."""
    target: Target = Target.GRADIENT
    is_guess: bool = False
    """Its gradient is exact, but the user may not have meant it, so it has to be asked for like an approximate one."""
    is_last_resort: bool = False
    """It is not tried as a rival to a patch that has passed."""
    form_of: cst.CSTNode | None = None
    """Patches with the same node here spell one idea in several ways, so the first that runs stands for all."""

    @property
    def is_approximate(self) -> bool:
        return self.is_guess or not self.exact

    def texts(self) -> dict[Path, str]:
        return {self.edit.document.path: self.edit.text()}


@dataclass(frozen=True)
class Site:
    """A finding, seen from one frame of its stack."""

    finding: Finding
    open: Callable[[Path], Document]
    measure: Callable[[], Measurement]
    """Runs the script as it stands, for its first losses and gradients."""
    recognise: Callable[[dict[Path, str]], Metric | None]
    """Runs the script with these texts, which put the probe on one function."""
    approximate: bool
    depth: int = 0

    @property
    def position(self) -> Position:
        return self.finding.stack[self.depth]

    @cached_property
    def document(self) -> Document:
        return self.open(Path(self.position.file))

    @property
    def statement(self) -> cst.BaseStatement | None:
        return self.document.statement_at(self.position.line)

    @property
    def function(self) -> cst.FunctionDef | None:
        """The function whose body holds the line."""
        scope = self.document.scope(self.statement) if self.statement else None
        return scope if isinstance(scope, cst.FunctionDef) else None

    def starves_everything(self) -> bool:
        return proof.starves_everything(self.measure())

    def starves_anything(self) -> bool:
        return proof.starves_anything(self.measure())

    def frames(self) -> Iterator["Site"]:
        """This frame and its callers, as far as they are in files."""
        for depth in range(self.depth, len(self.finding.stack)):
            if Path(self.finding.stack[depth].file).is_file():
                yield replace(self, depth=depth)

    def nodes(self, kind: type[Node] | tuple[type[Node], ...]) -> list[Node]:
        """The nodes of `kind` in the statement, the one that was running first."""
        at = self.position
        span = None if at.column is None or at.end_column is None else Span(at.column, at.end_column)
        nodes = self.document.at(at.line, kind, span)
        if nodes and self.document.span(nodes[0]) == (at.line, span):
            return nodes
        # Without columns, an op on the labels alone is the less likely one.
        return sorted(nodes, key=lambda node: is_about_labels(self.document.code(node)))

    def calls(self, *names: str) -> list[cst.Call]:
        named = self.document.calls(self.statement, *names) if self.statement else []
        return [call for call in self.nodes(cst.Call) if call in named]

    @cached_property
    def dialect(self) -> Dialect:
        """That of the statement's own calls, or else of the imports of its file or of its callers' files."""
        dialects = support.dialects()
        packages = [self.document.package(call) for call in self.nodes(cst.Call)]
        for frame in self.frames():
            imported = {dotted.partition(".")[0] for dotted in frame.document.imports.values()}
            packages += [package for package in dialects if package in imported]
        return dialects[next((package for package in packages if package in dialects), "keras")]

    def edit(self) -> Edit:
        return Edit(self.document, support.modules(), self.dialect.spell)


def is_about_labels(code: str) -> bool:
    return bool(re.search("true|truth|label|target", code)) and not re.search("pred|logit|prob|out|score", code)


Repair = Callable[[Site], Iterator[Patch]]
