"""A complex argument or result crosses into an op as two real tensors.

The framework itself splits and joins them, so the gradient follows its own convention.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from gradmend import frameworks
from gradmend.compiler import trees
from gradmend.compiler.backend import backend_for


class Parts(NamedTuple):
    real: Any
    imag: Any


def complex_of(real: Any, imag: Any) -> Any:
    framework = frameworks.owner(real)
    return real + 1j * imag if framework is None else backend_for(framework).complex(real, imag)


def joined(tree: Any, join: Callable[[Any, Any], Any]) -> Any:
    """`tree` with each pair of parts made one value."""
    return trees.folded(Parts, lambda parts: join(*parts), tree)


def parted(tree: Any, parts: dict[int, Parts]) -> Any:
    """`tree` with the leaves that `parts` has, by identity, in two."""
    return trees.sparing(lambda leaf: parts.get(id(leaf), leaf), tree)
