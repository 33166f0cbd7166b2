"""A differentiable function as two ops of `torch.library`, so that `torch.compile(fullgraph=True)` has no break.

The forward op makes the call as eager code does, and so sees what the function reads from its object at each run.
It keeps autograd's graph of that call for the backward op, for as long as its ticket lives.
"""

from __future__ import annotations

import itertools
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import guard_scalar

from gradmend.compiler import trees
from gradmend.compiler.errors import NotDifferentiableError, Unsupported
from gradmend.compiler.frontend import origins
from gradmend.compiler.frontend.tracing.guards import held
from gradmend.compiler.routing.call import Call, Options

_TENSOR, _ARRAY, _OTHER = "tensor", "array", "other"


class _Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    device: Any
    requires_grad: bool = False

    def empty(self) -> Any:
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


@dataclass
class _Site:
    """One call in a compiled graph. Its operands are its tensors and arrays, then its modules' parameters."""

    options: Options
    outline: Any
    others: list[Callable[[], Any]]
    operands: list[_Type]
    results: list[_Type]
    is_recorded: bool

    def arguments(self, tensors: Iterator[Any]) -> Any:
        others = (other() for other in self.others)
        sources = {_TENSOR: tensors, _ARRAY: (each.numpy(force=True) for each in tensors), _OTHER: others}
        return _rebuilt(self.outline, sources)

    def parameters(self) -> list[Any]:
        return _parameters([other() for other in self.others])

    def refuse(self, reason: object) -> NotDifferentiableError:
        name = origins.name_of(self.options.function)
        return NotDifferentiableError(f"`{name}` cannot be part of one graph: {reason}. Leave out `fullgraph=True`.")


_sites: dict[str, _Site] = {}
_graphs: dict[int, tuple[list[Any], list[Any]]] = {}
_named_tuples: dict[str, Any] = {}
_serials = itertools.count()


def _outline(tree: Any, tensors: list[Any], others: list[Any]) -> Any:
    """A constant that describes `tree`. Dynamo traces this."""
    if isinstance(tree, (torch.Tensor, np.ndarray)):
        tensors.append(tree if isinstance(tree, torch.Tensor) else torch.from_numpy(tree))
        return _TENSOR if isinstance(tree, torch.Tensor) else _ARRAY
    if type(tree) is dict:
        return "dict", tuple(tree), tuple([_outline(item, tensors, others) for item in tree.values()])
    if isinstance(tree, (tuple, list)):
        kind = type(tree) if hasattr(tree, "_fields") else "list" if isinstance(tree, list) else "tuple"
        return kind, (), tuple([_outline(item, tensors, others) for item in tree])
    others.append(guard_scalar(tree) if isinstance(tree, (int, float)) else tree)
    return _OTHER


def _rebuilt(outline: Any, sources: dict[str, Iterator[Any]]) -> Any:
    if isinstance(outline, str):
        return next(sources[outline])
    kind, keys, parts = outline
    items = [_rebuilt(part, sources) for part in parts]
    if not isinstance(kind, str):
        return kind(*items)
    if kind in _named_tuples:
        return _named_tuples[kind](*items)
    return dict(zip(keys, items, strict=True)) if kind == "dict" else items if kind == "list" else tuple(items)


def _with_names(outline: Any) -> Any:
    """Dynamo cannot call a class that it was handed as a constant, but can one that it finds in a global."""
    if isinstance(outline, str):
        return outline
    kind, keys, parts = outline
    if not isinstance(kind, str):
        _named_tuples[str(id(kind))], kind = kind, str(id(kind))
    return kind, keys, tuple(map(_with_names, parts))


def _parameters(others: Sequence[Any]) -> list[Any]:
    return [each for other in others if isinstance(other, torch.nn.Module) for each in other.parameters()]


@torch.compiler.assume_constant_result
def is_asked_for() -> bool:
    """Otherwise a graph break is better: behind it, the function may do all that eager code may."""
    return bool(InstructionTranslator.current_tx().one_graph) and not torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def _plan(
    options: Options, outline: Any, types: Any, is_recorded: bool, identities: Any, *others: Any
) -> tuple[str, Any, tuple[Any, ...]]:
    """The site's name, and the outline and the constants of the result. `identities` only make Dynamo guard them."""
    site = _Site(options, outline, list(map(held, others)), [_Type(*each) for each in types], [], is_recorded)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = [each.empty() for each in site.operands]
    remaining = iter(fakes)
    arrays = (np.zeros(each.shape, str(each.dtype).removeprefix("torch.")) for each in remaining)
    args, kwargs = _rebuilt(outline, {_TENSOR: remaining, _ARRAY: arrays, _OTHER: iter(others)})
    try:
        captured = Call(options, args, kwargs).capture()
    except Unsupported as reason:
        raise site.refuse(reason) from None
    captured.effects.undo()
    if captured.stores:
        raise site.refuse("it stores something outside itself")
    with mode, torch.no_grad():
        result = Call(options, args, kwargs).run()
    tensors, constants = list[Any](), list[Any]()
    returned = _outline(result, tensors, constants)
    site.results = [_Type(tuple(each.shape), each.dtype, each.device) for each in tensors]
    # The name is new in each process, because the compiler's cache on disk cannot see what stands behind it.
    _sites[name := uuid.uuid4().hex] = site
    return name, _with_names(returned), tuple(constants)


def call(options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo traces this."""
    tensors: list[Any] = []
    others: list[Any] = []
    outline = _outline((args, kwargs), tensors, others)
    tensors += _parameters(others)
    is_recorded = torch.is_grad_enabled()
    types = [(tuple(map(guard_scalar, x.shape)), x.dtype, x.device, is_recorded and x.requires_grad) for x in tensors]
    identities = [id(each) for each in (options, *others) if not isinstance(each, (int, float, str, type(None)))]
    name, returned, constants = _plan(options, outline, tuple(types), is_recorded, tuple(identities), *others)
    results = torch.ops.gradmend.forward(name, tensors)[1:]
    return _rebuilt(returned, {_TENSOR: iter(results), _OTHER: iter(constants)})


@contextmanager
def _with_autograd() -> Iterator[None]:
    """The dispatcher switches it off inside an op."""
    with ExitStack() as stack:
        for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(torch._C.DispatchKey, key), False))
        yield


def _leaves_behind(results: Sequence[Any]) -> set[int]:
    pending, seen = [result.grad_fn for result in results], set[Any]([None])
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _own(tensor: Any) -> Any:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _forward(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    site = _sites[name]
    parameters = site.parameters()
    pairs = zip(tensors[: len(tensors) - len(parameters)], site.operands, strict=False)
    with _with_autograd(), torch.set_grad_enabled(site.is_recorded):
        sources = [tensor.detach().requires_grad_(each.requires_grad) for tensor, each in pairs]
        found = trees.leaves(Call(site.options, *site.arguments(iter(sources))).run())
    results, sources = [each for each in found if isinstance(each, torch.Tensor)], [*sources, *parameters]
    if [(each.shape, each.dtype) for each in results] != [each[:2] for each in site.results]:
        raise site.refuse("its results have other shapes than when it was compiled")
    if not _leaves_behind(results) <= set(map(id, sources)):
        raise site.refuse("it reads a weight that belongs to none of its arguments")
    ticket = np.array([serial := next(_serials)])
    _graphs[serial] = results, sources
    weakref.finalize(ticket, _graphs.pop, serial, None)
    return [torch.from_numpy(ticket), *map(_own, results)]


def _backward(name: str, ticket: torch.Tensor, cotangents: list[torch.Tensor]) -> list[torch.Tensor]:
    site, (results, sources) = _sites[name], _graphs[int(ticket)]
    varied = [source for source, each in zip(sources, site.operands, strict=True) if each.requires_grad]
    floats = [result for result in results if result.is_floating_point()]
    seeds = {result: seed for result, seed in zip(floats, cotangents, strict=True) if result.requires_grad}
    found: Sequence[Any] = [None] * len(varied)
    with _with_autograd():
        if seeds:
            found = torch.autograd.grad([*seeds], varied, [*seeds.values()], retain_graph=True, allow_unused=True)
    return [
        _own(torch.zeros_like(source) if each is None else each) for each, source in zip(found, varied, strict=True)
    ]


def _empty_results(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.empty(1, dtype=torch.int64, device="cpu"), *(each.empty() for each in _sites[name].results)]


def _empty_gradients(name: str, ticket: torch.Tensor, cotangents: list[torch.Tensor]) -> list[torch.Tensor]:
    return [each.empty() for each in _sites[name].operands if each.requires_grad]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Any]) -> None:
    ctx.site_name = inputs[0]
    ctx.save_for_backward(output[0])


def _gradients(ctx: Any, cotangents: list[Any]) -> tuple[None, list[Any]]:
    site = _sites[ctx.site_name]
    seeds = [seed for seed, each in zip(cotangents[1:], site.results, strict=True) if each.dtype.is_floating_point]
    found = iter(torch.ops.gradmend.backward(ctx.site_name, *ctx.saved_tensors, seeds))
    return None, [next(found) if each.requires_grad else None for each in site.operands]


_forward_op = torch.library.custom_op("gradmend::forward", _forward, mutates_args=())
_forward_op.register_fake(_empty_results)
_forward_op.register_autograd(_gradients, setup_context=_save)
_backward_op = torch.library.custom_op("gradmend::backward", _backward, mutates_args=())
_backward_op.register_fake(_empty_gradients)
