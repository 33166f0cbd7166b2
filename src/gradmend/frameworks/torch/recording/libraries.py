"""Advice in the words of Transformers, PEFT and Lightning, at the line where the user chose the setting."""

import ast
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from gradmend.diagnose import source, stacks
from gradmend.diagnose.flow import Cut, Stack
from gradmend.diagnose.session import Session

_MODELS = "transformers.modeling_utils"
_checkpointing: list[Stack] = []


def install(session: Session) -> None:
    _checkpointing.clear()
    path = f"{_MODELS}:PreTrainedModel.gradient_checkpointing_enable"
    session.hooks.on_import(_MODELS, partial(session.hooks.wrap, path, _on_checkpointing, "where checkpointing is set"))


def _on_checkpointing(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _checkpointing[:] = [stacks.here().stack]
    return original(*args, **kwargs)


def reentrant_checkpoint(stack: Stack) -> Cut:
    what, label = "a reentrant checkpoint", "none of its inputs requires grad, so it records no graph"
    if not _checkpointing or (stack and source.callee(stack[0]).removesuffix("()").endswith("checkpoint")):
        return Cut("outside-tape", "checkpoint", stack, what, label, "pass use_reentrant=False")
    advice = 'pass gradient_checkpointing_kwargs={"use_reentrant": False}, or call model.enable_input_require_grads()'
    return Cut("outside-tape", "checkpoint", _checkpointing[0], what, label, advice)


def frozen(stack: Stack, name: str) -> Cut:
    """For a parameter whose `requires_grad` was cleared at `stack`."""
    call = next(iter(source.enclosing(stack[0])[-1:]), None) if stack else None
    callee = ast.unparse(call.func) if isinstance(call, ast.Call) else ""
    if "peft" in sys.modules and callee.endswith(("from_pretrained", "load_adapter")):
        what, label = "the adapter is loaded for inference", "this freezes the adapter too"
        return Cut("not-watched", "adapter", stack, what, label, "pass is_trainable=True", facts={"kind": "adapter"})
    advice = "call requires_grad_() on it before the forward pass"
    if "peft" in sys.modules and ("peft" in callee.lower() or "lora" in name):
        advice = "set inference_mode=False in the adapter's config; merge_and_unload() leaves nothing to train"
    return Cut("not-watched", "requires_grad", stack, "requires_grad is False", "autograd does not follow it", advice)


def no_backward(stack: Stack) -> Cut:
    """For an optimizer whose closure takes no gradient. `stack` is the last line of the user's that it ran."""
    what, label, advice = "backward() is never called", "this never reaches backward()", "call it in the closure"
    if any(position.function == "training_step" for position in stack):
        what, advice = "training_step returns no loss", "end training_step with `return loss`"
    return Cut("not-updated", "closure", stack, what, label, advice, facts={"kind": "no-backward"})


def stepping_advice(stack: Stack) -> str:
    if any(position.function == "training_step" for position in stack):
        return "with automatic_optimization = False, call self.optimizers().step() after manual_backward()"
    return ""
