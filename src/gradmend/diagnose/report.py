"""What a diagnosis found. One record renders as text, JSON and HTML."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gradmend._usercode import split_cell
from gradmend.diagnose.flow import Fact, Position, Stack

FORMAT = 1
State = Literal["healthy", "starved", "plain"]


@dataclass
class Finding:
    """One line and cause, however many variables it starves. Notes have the same form."""

    cause: str
    stack: Stack
    message: str
    help: str
    certainty: Literal["certain", "likely"] = "certain"
    variables: list[str] = field(default_factory=list)
    op: str = ""
    label: str = ""
    path: list[str] = field(default_factory=list)
    layer: str = ""
    """The box of the picture in which the cut lies."""
    excerpt: list[tuple[int, str]] = field(default_factory=list)
    """Numbered source lines around the position, as they were when it was found."""
    facts: dict[str, Fact] = field(default_factory=dict)
    """What a repair needs to know, by name."""

    @property
    def position(self) -> Position:
        return self.stack[0] if self.stack else Position("", 0)

    @property
    def file(self) -> str | None:
        return self.position.file or None

    @property
    def line(self) -> int | None:
        return self.position.line or None

    def to_json(self) -> dict[str, Any]:
        return {
            "cause": self.cause,
            **(_file_and_cell(self.file) if self.file else {"file": None}),
            "line": self.line,
            "certainty": self.certainty,
            "variables": self.variables,
            "message": self.message,
            "help": self.help,
            "op": self.op,
            "path": self.path,
            "stack": [position._asdict() | _file_and_cell(position.file) for position in self.stack],
            "facts": {key: fact._asdict() if isinstance(fact, Position) else fact for key, fact in self.facts.items()},
        }


def _file_and_cell(name: str) -> dict[str, Any]:
    file, cell = split_cell(name)
    return {"file": file} if cell is None else {"file": file, "cell": cell}


def in_source_order(finding: Finding) -> tuple[str, int, int]:
    file, cell = split_cell(finding.position.file)
    return file, cell or 0, finding.position.line


@dataclass
class Box:
    """A layer, a loose variable, a function of the user's or the loss, in the picture of the flow."""

    name: str
    state: State = "plain"
    """`plain` for a box that holds no source."""
    variables: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    """The names of the boxes that feed it. Shared layers and loops can make cycles."""
    norms: list[tuple[int, float]] = field(default_factory=list)
    """(step, gradient norm), thinned to a few hundred points. May hold 0, NaN and inf."""
    updates: list[tuple[int, float]] = field(default_factory=list)
    """(step, change of the weights for each step, relative to their size), at a few steps."""


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    steps: int = 0
    sources: int = 0
    """How many variables and inputs were checked."""
    script: str = ""
    boxes: list[Box] = field(default_factory=list)
    """In the order of execution."""
    losses: list[tuple[int, float]] = field(default_factory=list)
    """(step, loss) at the first line that takes gradients, thinned like the norms."""
    has_seen_updates: bool = False
    """Whether some weights were seen to change."""
    rules: int = 0
    """How many hand-written gradients were compared with finite differences."""
    gaps: list[str] = field(default_factory=list)
    """What gradmend should have checked and could not, one sentence each."""
    error: str = ""
    """The type of the exception that ended the script, if one did."""

    @property
    def complete(self) -> bool:
        """Whether having no findings is an all-clear."""
        return not self.gaps

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "findings": [finding.to_json() for finding in self.findings],
            "notes": [note.to_json() for note in self.notes],
            "steps": self.steps,
            "complete": self.complete,
            "gaps": self.gaps,
        }
