"""What `ignore` takes: the names of causes, and patterns for the names of parameters."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase

from gradmend.diagnose import causes


def _causes() -> list[str]:
    return [*causes.names(), *causes.SLIPS]


def validated(chosen: Collection[str]) -> frozenset[str]:
    """Refuses an entry that looks like a misspelt cause, which would otherwise pass for a pattern."""
    entries = frozenset([chosen] if isinstance(chosen, str) else chosen)
    for entry in sorted(entries.difference(_causes())):
        if re.fullmatch(r"[\w-]*", entry) and (
            "-" in entry or not entry or get_close_matches(entry, _causes(), 1, 0.8)
        ):
            raise ValueError(
                f"{entry!r} is not a cause; the causes are {', '.join(causes.names())}. "
                f"For a parameter of that name, write '{entry}*'"
            )
    return entries


def kept(names: Iterable[str], ignore: Collection[str]) -> list[str]:
    """The parameters that no pattern matches. A pattern may match any run of a name's parts."""
    patterns = [f"*/{_parts(entry)}/*" for entry in set(ignore).difference(_causes())]
    return [name for name in names if not any(fnmatchcase(f"/{_parts(name)}/", pattern) for pattern in patterns)]


def _parts(name: str) -> str:
    """One spelling for PyTorch's `a.b`, Keras's `a/b` and JAX's `a['b']`."""
    return "/".join(re.findall(r"""[^./:\[\]'"]+""", name))
