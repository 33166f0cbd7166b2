"""One request for a derivative: which arguments vary, and how the blocks of the answer are nested."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradmend._usercode import user_line
from gradmend.compiler import trees
from gradmend.compiler.frontend import origins


class Solution(NamedTuple):
    # What the function returned.
    result: Any
    # For each array of its value, a block for each varied array; at second order, a list of blocks.
    blocks: list[list[Any]]


def is_numeric(leaf: Any) -> bool:
    return leaf is not None and not isinstance(leaf, str)


@dataclass(frozen=True)
class Problem:
    # The public function that was asked.
    name: str
    function: Callable[..., Any]
    argnums: int | tuple[int, ...]
    has_aux: bool
    order: int = 1
    is_scalar: bool = False

    def error(self, text: str) -> TypeError:
        return TypeError(f"{user_line()}: `{self.name}` of `{origins.name_of(self.function)}` {text}")

    def places(self, args: Sequence[Any]) -> list[int]:
        asked = [self.argnums] if isinstance(self.argnums, int) else self.argnums
        if not all(-len(args) <= place < len(args) for place in asked):
            raise self.error(f"has argnums={self.argnums}, but was given {len(args)} positional arguments")
        places = [place % len(args) for place in asked]
        if len(set(places)) < len(places):
            raise self.error(f"has argnums={self.argnums}, which names an argument twice")
        return places

    def varied(self, args: Sequence[Any]) -> Any:
        """The arguments that the derivative is taken for, nested as it is."""
        chosen = tuple(args[place] for place in self.places(args))
        return chosen[0] if isinstance(self.argnums, int) else chosen

    def with_varied(self, args: Sequence[Any], change: Callable[[Any], Any]) -> list[Any]:
        changed = list(args)
        for place in self.places(args):
            changed[place] = trees.mapped(lambda leaf: change(leaf) if is_numeric(leaf) else leaf, args[place])
        return changed

    def require_float(self, leaf: Any, dtype: np.dtype[Any] | None) -> None:
        if dtype is None or dtype.kind != "f":
            what = f"a {type(leaf).__name__}" if dtype is None else f"a value of type {dtype}"
            raise self.error(
                f"is taken with respect to {what}. It needs floats or NumPy arrays of floats, alone or in tuples, "
                "lists and dicts: write `3.0` for `3`, or leave the argument out of `argnums`."
            )

    def value_in(self, result: Any) -> Any:
        if self.has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise self.error("has has_aux=True, so the function must return a pair: its value, and anything else")
        return result[0] if self.has_aux else result

    def check(self, value: Any, outputs: Sequence[Any]) -> None:
        """`outputs` are the arrays of `value`."""
        if self.is_scalar and (len(outputs) != 1 or trees.leaves(value)[0] is not value):
            got = type(value).__name__ if outputs else "result without numbers"
            raise self.error(f"needs one number, and got a {got}. For further results, give has_aux=True.")
        if self.is_scalar and outputs[0].shape:
            shape = tuple(map(int, outputs[0].shape))
            raise self.error(f"needs one number, and got shape {shape}. Sum it, or use `gradmend.jacobian`.")

    def nested(self, args: Sequence[Any], solution: Solution) -> Any:
        def like_varied(blocks: Sequence[Any], depth: int) -> Any:
            return _refilled(
                self.varied(args), (like_varied(row, depth - 1) for row in blocks) if depth > 1 else blocks
            )

        return _refilled(self.value_in(solution.result), (like_varied(row, self.order) for row in solution.blocks))


def numbers_in(tree: Any) -> list[Any]:
    return list(filter(is_numeric, trees.leaves(tree)))


def _refilled(tree: Any, items: Iterable[Any]) -> Any:
    return trees.refilled(tree, is_numeric, items)
