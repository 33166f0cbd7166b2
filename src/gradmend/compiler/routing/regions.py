"""One call that runs on the recorded route, inside a compiled function."""

from collections.abc import Callable
from contextvars import Context
from typing import Any

from gradmend.compiler.backends import python as recorded
from gradmend.compiler.ir.ops.calls import Arrays, Pullback, Routine


class Region(Routine):
    is_differentiable = True

    def __init__(self, name: str, function: Callable[..., list[Any]], is_ordered: bool) -> None:
        super().__init__(name)
        self.function, self.is_ordered = function, is_ordered

    def __call__(self, operands: Arrays) -> tuple[Arrays, Pullback]:
        return Context().run(recorded.host_function(self.function, operands, {}, operands), operands)
