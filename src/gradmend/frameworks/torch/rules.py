"""A hand-written gradient as a node of autograd, which also works under `torch.func`, autocast and forward mode."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

if TYPE_CHECKING:
    from gradmend.checks._rule import RuleCall


def attach(call: "RuleCall") -> list[Tensor]:
    if not torch.is_grad_enabled() and forward_ad._current_level < 0:
        return call.run([tensor.detach() for tensor in call.inputs])[0]
    rule = _Rule(call)
    # Under `vmap` a tensor does not show whether it requires a gradient.
    sources = [
        _Guard.apply(source, position, rule.left_out.get)
        if source.requires_grad or (rule.is_transformed and _is_inexact(source))
        else source
        for position, source in enumerate([*call.inputs, *rule.captured])
    ]
    return list(_Join.apply(rule, *(output.detach() for output in rule.outputs), *sources))


def is_all(flags: Tensor) -> bool:
    """Over the rows of any `vmap` too."""
    *_, plain = layers(flags)
    with torch._C._DisableFuncTorch():
        return bool(plain.all())


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, then what each transform of `torch.func` has wrapped. The last holds all rows of any `vmap`."""
    yield tensor
    while _functorch.is_functorch_wrapped_tensor(tensor):
        yield (tensor := _functorch.get_unwrapped(tensor))


class _Rule:
    """One run of the body, and the setting that it ran in."""

    def __init__(self, call: "RuleCall") -> None:
        self.call, self.left_out = call, dict[int, Exception]()
        self.is_transformed = torch._C._are_functorch_transforms_active()
        kinds = {tensor.device.type for tensor in (*call.inputs, *call.named)}
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in filter(torch.amp.is_autocast_available, kinds)
        ]
        call.casts_gradients = any(enabled for *_, enabled in self._autocast)
        # A GPU's generator cannot be read while a CUDA graph is captured, so it is kept only where a rerun is certain.
        gpus = {tensor.device for tensor in call.inputs if tensor.is_cuda and self.is_transformed}
        self._draws = torch.get_rng_state(), {gpu: torch.cuda.get_rng_state(gpu) for gpu in gpus}
        self.outputs, self._pullback = call.run([tensor.detach() for tensor in call.inputs])
        self.captured = _captured(self.outputs, call.named)
        self._names = {name: id(tensor) for name, tensor in call.named_now().items()}

    @contextmanager
    def pullback(self, saved: Sequence[Tensor]) -> Iterator[Callable[[Sequence[Tensor]], list[Any]]]:
        """`saved` holds the outputs, the inputs and the captured tensors, as the current transform sees them."""
        count, first_captured = len(self.outputs), len(self.outputs) + len(self.call.inputs)
        # What the rule closes over is void once `vmap` has ended, and a second derivative needs it tied to the inputs.
        runs_again = torch.is_grad_enabled() or self.is_transformed
        with ExitStack() as stack:
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            if swaps := self._swaps(saved[first_captured:]):
                stack.enter_context(_Substitution(swaps))
            pull = self._run_again(saved[:count], saved[count:first_captured]) if runs_again else self._pullback

            def gradients(upstreams: Sequence[Tensor]) -> list[Any]:
                given = pull(upstreams, self.captured)
                self.left_out.update(
                    {i: self.call.left_out(i, self.captured) for i, g in enumerate(given) if g is None}
                )
                return given

            yield gradients

    def _swaps(self, saved: Sequence[Tensor]) -> dict[int, Tensor]:
        """After `functional_call`, a name such as `self.weight` no longer stands for the tensor that the body read."""
        by_id = {id(old): new for old, new in zip(self.captured, saved, strict=True)}
        rebound = {
            id(tensor): by_id[old]
            for name, tensor in self.call.named_now().items()
            if (old := self._names.get(name)) in by_id and old != id(tensor)
        }
        return rebound | by_id if self.is_transformed else rebound

    def _run_again(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Callable[..., list[Any]]:
        state, gpu_states = self._draws
        with torch.random.fork_rng(list(gpu_states), device_type="cuda" if gpu_states else "cpu"):
            torch.set_rng_state(state)
            for gpu, gpu_state in gpu_states.items():
                torch.cuda.set_rng_state(gpu_state, gpu)
            again, pullback = self.call.run([tensor.view_as(tensor) for tensor in inputs])
        for new, old in zip(again, outputs, strict=True):
            if not is_all(_are_close(new, old)):
                raise RuntimeError(
                    f"`{self.call.name}` gave another value when run again for a second derivative or for torch.func; "
                    "pass whatever changes in as an argument"
                )
        return pullback


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _are_close(new: Tensor, old: Tensor) -> Tensor:
    """`torch.isclose` has no rule for `vmap`, and warns there."""
    same = (new == old) | (new.isnan() & old.isnan())
    return same | ((new - old).abs() <= 1e-8 + 1e-5 * old.abs()) if _is_inexact(new) else same


class _Substitution(TorchFunctionMode):
    def __init__(self, swaps: dict[int, Tensor]) -> None:
        super().__init__()
        self._swaps = swaps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda value: self._swaps.get(id(value), value), (args, kwargs or {}))
        return func(*args, **kwargs)


def _captured(outputs: list[Tensor], named: list[Tensor]) -> list[Tensor]:
    """The named tensors, then every other parameter that the outputs depend on."""
    found = {id(tensor): tensor for tensor in named}
    known = [layer for tensor in named for layer in layers(tensor)]
    seen: set[Any] = {None, *(tensor.grad_fn for tensor in known)}
    pending: list[Any] = [layer.grad_fn for output in outputs for layer in layers(output)]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if hasattr(node, "variable") and not any(node.variable is tensor for tensor in known):
                found[id(node.variable)] = node.variable
                known.extend(layers(node.variable))
            pending.extend(parent for parent, _ in node.next_functions)
    return list(found.values())


class _Join(torch.autograd.Function):
    """Hands out values that are already computed, with the rule as their gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rule: _Rule, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(value.clone() for value in tensors[: len(rule.outputs)])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.rule = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstreams: Any) -> Any:
        saved = ctx.saved_tensors  # Raises if an input has since been changed in place.
        dense = [torch.zeros_like(saved[i]) if each is None else each for i, each in enumerate(upstreams)]
        with ctx.rule.pullback(saved) as gradients:
            return None, *[None] * len(upstreams), *gradients(dense)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        """The rule applies the transposed Jacobian, so its own transpose applies the Jacobian."""
        rule, saved = ctx.rule, ctx.saved_tensors
        zeros = [torch.zeros_like(value) for value in saved[: len(rule.outputs)]]
        floats = {i: zero for i, zero in enumerate(zeros) if _is_inexact(zero)}
        moved = {i: tangent for i, tangent in enumerate(tangents[len(zeros) :]) if tangent is not None}

        def pulled(upstreams: dict[int, Tensor]) -> dict[int, Tensor]:
            given = gradients([upstreams.get(i, zero) for i, zero in enumerate(zeros)])
            for position in moved.keys() & rule.left_out.keys():
                raise rule.left_out[position]
            return {i: given[i] for i in moved}

        with rule.pullback(saved) as gradients:
            (pushed,) = torch.func.vjp(pulled, floats)[1](moved)
        return tuple(map(pushed.get, range(len(zeros))))


class _Guard(torch.autograd.Function):
    """An identity. Autograd runs its backward only if the gradient of this very input is wanted."""

    generate_vmap_rule = True

    @staticmethod
    def forward(source: Tensor, position: int, error_of: Any) -> Tensor:
        return source.view_as(source)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, ctx.position, ctx.error_of = inputs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        if error := ctx.error_of(ctx.position):
            raise error
        return upstream, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return tangent.view_as(tangent)
