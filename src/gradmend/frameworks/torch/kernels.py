"""Runs matmul-shaped custom reductions as generated Triton kernels."""

import hashlib
import linecache
import math
import os
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch.autograd import forward_ad

from gradmend.compiler.backends.framework import tiles
from gradmend.compiler.backends.framework.ops import Fused, Tensor
from gradmend.compiler.backends.framework.tiles import BATCH, COLUMNS, INNER, ROWS
from gradmend.compiler.errors import SlowRouteWarning

TILE = 64
WARPS = 4
# A sum is split among programs until there are this many, so that a small result still fills the device.
_ENOUGH_PROGRAMS = 512
_SHORTEST_SHARE = 128
# Offsets are 32 bits wide.
_MOST_ELEMENTS = 2**30


class _NoKernel(Exception):
    pass


def is_plain_eager() -> bool:
    """Whether tensors are what they seem: nothing is transforming, faking or tracing them."""
    is_traced = torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() > 0 or torch.compiler.is_exporting()
    return not (is_traced or torch._C._are_functorch_transforms_active())


def can_run(operands: Sequence[Tensor]) -> bool:
    device = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" and not operands[0].is_cuda else "cuda"
    if operands[0].device.type != device or not is_plain_eager() or find_spec("triton") is None:
        return False
    return all(forward_ad.unpack_dual(x).tangent is None for x in operands)


def run(fused: Fused, operands: Sequence[Tensor]) -> Tensor | None:
    shape = tiles.shape_of(fused.op)
    if shape is None or any(x.requires_grad for x, span in zip(operands, shape.spans, strict=True) if span is None):
        return None
    try:
        problem = _Problem(fused, shape)
        return _Sum.apply(problem, *operands) if fused.op.params["how"] == "sum" else problem.extreme(operands)
    except _NoKernel:
        return None


@cache
def compiled(source: str) -> Any:
    import triton
    import triton.language as tl

    # Triton reads a kernel's source text.
    filename = f"<gradmend kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {"tl": tl, "__name__": __name__}
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope["kernel"])


_failed: set[str] = set()


class _Problem:
    def __init__(self, fused: Fused, shape: tiles.Shape) -> None:
        self.fused = fused
        self.groups, self.spans = shape
        self.full: tuple[int, ...] = fused.op.params["body"].outputs[0].shape
        if not all(isinstance(size, int) for size in self.full):
            raise _NoKernel
        self.sizes = [math.prod(self.full[axis] for axis in group) for group in self.groups]
        self.order = [axis for group in self.groups for axis in group]
        if self.sizes[BATCH] * math.prod(sorted(self.sizes[1:])[1:]) > _MOST_ELEMENTS:
            raise _NoKernel

    def widened(self, span: frozenset[int]) -> list[int]:
        """The shape of something that runs along every axis of these groups."""
        return [size if any(axis in self.groups[n] for n in span) else 1 for axis, size in enumerate(self.full)]

    def merged(self, x: Tensor, span: frozenset[int]) -> Tensor:
        sizes = [size if n in span else 1 for n, size in enumerate(self.sizes)]
        return x.expand(self.widened(span)).permute(self.order).reshape(sizes)

    def unmerged(self, x: Tensor, span: frozenset[int]) -> Tensor:
        widened = self.widened(span)
        return x.reshape([widened[axis] for axis in self.order]).permute(
            sorted(range(len(widened)), key=self.order.__getitem__)
        )

    def launch(self, operands: Sequence[Tensor], walked: int, by: int | None = None) -> Tensor:
        """The kernel's result, with the four axes in order and size 1 along the walked one."""
        spans = [*self.spans, *[_RESULT] * (by is not None)]
        layout = (BATCH, walked, *tiles.tile_axes(walked))
        arguments = [
            (x if span is None else self.merged(x, span).permute(layout)).detach().contiguous()
            for x, span in zip(operands, spans, strict=True)
        ]
        batch, steps, height, width = (self.sizes[axis] for axis in layout)
        tile = [min(TILE, 1 << max(size - 1, 1).bit_length()) for size in (height, width)]
        programs = batch * math.ceil(height / tile[0]) * math.ceil(width / tile[1])
        is_sum = self.fused.op.params["how"] == "sum"
        share = max(math.ceil(steps / max(_ENOUGH_PROGRAMS // programs, 1)), _SHORTEST_SHARE) if is_sum else steps
        dtype = next((x.dtype for x in operands if x.is_floating_point()), None)
        if dtype is None:
            raise _NoKernel
        out = arguments[0].new_empty(
            (math.ceil(steps / share), batch, height, width), dtype=dtype if is_sum else torch.int32
        )
        source = tiles.source(self.fused.op, spans, walked, by)
        self._call(source, (programs, len(out)), dtype, tile, out, *arguments, height, width, steps, share)
        return (out[0] if len(out) == 1 else out.sum(0)).unsqueeze(walked)

    def _call(
        self, source: str, grid: tuple[int, int], dtype: Any, tile: list[int], out: Tensor, *arguments: Any
    ) -> None:
        if source in _failed:
            raise _NoKernel
        try:
            import triton.language as tl

            precision = tl.float64 if dtype == torch.float64 else tl.float32
            with torch.cuda.device(out.device) if out.is_cuda else nullcontext():
                compiled(source)[grid](out, *arguments, precision, *tile, num_warps=WARPS)
        except Exception as error:
            _failed.add(source)
            warnings.warn(
                f"the Triton kernel for the reduction at {self.fused.op.site} could not be run, so it is computed "
                f"in chunks, which is slower ({type(error).__name__}: {error})",
                SlowRouteWarning,
                stacklevel=2,
            )
            raise _NoKernel from error

    def result(self, x: Tensor) -> Tensor:
        return self.unmerged(x, _RESULT).reshape(self.fused.op.result.shape)

    def extreme(self, operands: Sequence[Tensor]) -> Tensor:
        """The kernel only finds the winners. The formula is then computed once more, for those alone."""
        winners = self.launch(operands, INNER).squeeze(INNER).long()

        def picked(x: Tensor, span: frozenset[int]) -> Tensor:
            x = self.merged(x, span)
            places = [
                torch.arange(size, device=x.device).view(-1, *[1] * (2 - n)) for n, size in enumerate(x.shape[:3])
            ]
            return x[(*places, winners)] if INNER in span else x.squeeze(INNER)

        parts = (x if span is None else picked(x, span) for x, span in zip(operands, self.spans, strict=True))
        return self.result(self.fused.formula(*parts).expand(winners.shape))

    def gradient(self, operands: Sequence[Tensor], cotangent: Tensor, by: int) -> Tensor:
        span = self.spans[by] or frozenset()
        walked = max({ROWS, COLUMNS, INNER} - span, key=self.sizes.__getitem__)
        found = self.launch([*operands, cotangent.reshape(self.widened(_RESULT))], walked, by)
        return self.unmerged(found, frozenset({BATCH, *tiles.tile_axes(walked)})).sum_to_size(operands[by].shape)


_RESULT = frozenset({BATCH, ROWS, COLUMNS})


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, problem: _Problem, *operands: Tensor) -> Tensor:
        ctx.problem = problem
        ctx.save_for_backward(*operands)
        # A copy, because a view that is made in here could not be changed in place by the caller.
        return problem.result(problem.launch(operands, INNER)).clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Any, ...]:
        operands, wanted = ctx.saved_tensors, [n for n, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        has_sequel, found = torch.is_grad_enabled(), None
        if not has_sequel and is_plain_eager() and not torch._C._functorch.is_legacy_batchedtensor(cotangent):
            with suppress(_NoKernel):
                found = [ctx.problem.gradient(operands, cotangent, by) for by in wanted]
        if found is None:
            with torch.enable_grad():
                # Fresh views, so that one operand's gradient does not take in that of another made from it.
                views = [x.view_as(x) for x in operands]
                result, sources = ctx.problem.fused.plain(*views), [views[by] for by in wanted]
                found = (
                    torch.autograd.grad(result, sources, cotangent, create_graph=has_sequel, allow_unused=True)
                    if result.requires_grad
                    else [None] * len(wanted)
                )
        return None, *map(dict(zip(wanted, found, strict=True)).get, range(len(operands)))
