"""The record that each cause's file fills in."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gradmend.diagnose.flow import Cut, Flow
from gradmend.diagnose.history import Watcher


@dataclass(frozen=True)
class Cause:
    name: str
    summary: str
    """Completes "The model does not learn because"."""
    what: str
    """The subject of the headline, where the recorder gives none."""
    label: str
    help: str
    explanation: str
    errors: tuple[str, ...]
    """What the frameworks say, word for word, since that is what people search for."""
    broken: str
    mended: str
    headline: str = "{what} stops the gradient of {whom}"
    cost: int = 10
    """Of a source's paths to the loss, the one whose cuts cost least is blamed."""
    may_be_meant: bool = False
    """People do this on purpose to some of their variables, and train those by another loss."""
    spoils_terms: bool = False
    """Looked for in each term of the loss, since each may be cut in its own way."""
    in_flow: Callable[[Flow], Iterable[Cut]] | None = None
    """Finds it in the first recorded step of each line that takes gradients."""
    watcher: type[Watcher] | None = None
    """Finds it over the steps."""
    leads_to: tuple[str, ...] = ()
    """The causes that it brings about, which are then no findings of their own."""
