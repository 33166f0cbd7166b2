"""The record that each cause's file fills in."""

from dataclasses import dataclass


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
    """Worth a note when it silences one term of the loss."""
