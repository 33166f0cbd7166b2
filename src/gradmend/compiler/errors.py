"""What the compiler raises and warns."""

import dis
import linecache
from typing import NamedTuple


class Site(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def quoted(self) -> str:
        """The position, followed by the line's text where it can be read."""
        text = linecache.getline(self.file, self.line).strip()
        return f"{self}: `{text}`" if text else str(self)


class NotDifferentiableError(TypeError):
    """No exact gradient can be given. The message names the user's line and the way out."""


class SlowRouteWarning(UserWarning):
    """The result is right, but it is computed in a slow way."""


class CompilerFaultWarning(UserWarning):
    """The compiler failed by a fault of its own. The result is right, because the function ran as Python."""


class Unsupported(Exception):
    """One route cannot take this code, so the next is tried. Users meet it only as a reason."""

    # Whether capture might get past it if it knew more of the sizes or the arguments.
    may_pass = False
    # Whether the same call might compile once it has run as Python.
    is_passing = False
    # An error that the compiler did not foresee. If the function then runs as Python, it was the compiler's fault.
    fault: Exception | None = None

    def __init__(self, reason: str, site: Site | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.site = site

    def __str__(self) -> str:
        return f"{self.reason} at {self.site.quoted()}" if self.site else self.reason


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` statement made `error`, as the library's own checks of users' code do."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    is_raise = last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and not isinstance(error, (AssertionError, NotImplementedError))


class NeedsValue(Unsupported):
    """Python asked for the value of something that is only known when the op runs."""

    # The IR values that it was computed from, where that is known.
    values: tuple[object, ...] = ()
