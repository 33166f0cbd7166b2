"""`is_grads_batched` and `vectorize=True` map a backward pass with an older `vmap`, which takes no rules."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

Backward = Callable[..., tuple[Any, ...]]


def _is_batched(tensor: Any) -> bool:
    return tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)


def _with_rows(tensor: Any, level: int) -> Any:
    """None if it has no batch at that level. PyTorch would give it one of the size that is passed, here none."""
    rows = torch._remove_batch_dim(tensor, level, 0, 0) if _is_batched(tensor) else ()
    return rows if len(rows) else None


def row_by_row(backward: Backward) -> Backward:
    @functools.wraps(backward)
    def mapped(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        if (first := next(filter(_is_batched, cotangents), None)) is None:
            return backward(ctx, *cotangents)
        level = next(level for level in itertools.count(1) if _with_rows(first, level) is not None)
        batches = [(each, _with_rows(each, level)) for each in cotangents]
        found = [
            mapped(ctx, *(whole if rows is None else rows[n] for whole, rows in batches))
            for n in range(len(_with_rows(first, level)))
        ]
        stacks = (None if rows[0] is None else torch.stack(rows) for rows in zip(*found, strict=True))
        return tuple(None if stack is None else torch._add_batch_dim(stack, 0, level) for stack in stacks)

    return mapped
