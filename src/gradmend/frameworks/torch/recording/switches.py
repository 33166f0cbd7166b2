"""Finds what switched gradients off around an op: a line of the user's, or a library that the user called."""

import ast
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType

from gradmend._usercode import is_user_file
from gradmend.diagnose import source
from gradmend.diagnose.flow import Cut, Stack
from gradmend.frameworks.torch.recording import libraries, ops, values

_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")
_NO_GRAPH = "no graph is recorded here"


def cut(stack: Stack) -> Cut | None:
    """For an op that ran while gradients were off. None inside a checkpoint, which runs the op again with them on."""
    if (found := draw(stack)) is not None:
        return found
    switch, name = _switch(stack)
    for frame in () if name else _frames():
        code = frame.f_code
        if code.co_name == "forward" and frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            is_replayed = any(tensor.requires_grad for tensor in values.tensors_in(frame.f_locals.get("args")))
            return None if is_replayed else libraries.reentrant_checkpoint(stack)
        if code.co_name == "generate" and not is_user_file(code.co_filename):
            advice = "generate() is for inference: call the model on the generated tokens, and use that call's logits"
            return Cut(
                "outside-tape", "generate", stack, "generate()", "this runs under no_grad", advice, may_be_meant=True
            )
    name = name or "no_grad"
    advice = "run this with gradients on. If the cut is meant, leave those parameters out of the optimizer"
    return Cut("outside-tape", name, switch, f"torch.{name}", _NO_GRAPH, advice, may_be_meant=True)


def draw(stack: Stack) -> Cut | None:
    """If the op is part of a distribution's `sample()`."""
    for frame in _frames():
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("gradmend.", "torch.")):
            return None
        if frame.f_code.co_name == "sample" and module.startswith("torch.distributions"):
            return ops.sampled("sample", stack, bool(frame.f_locals["self"].has_rsample))
    return None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


@lru_cache(maxsize=4096)
def _switch(stack: Stack) -> tuple[Stack, str]:
    """The innermost `with` or decorator around these frames that switches gradients off."""
    for depth, position in enumerate(stack):
        for node in reversed(source.enclosing(position)):
            items = [item.context_expr for item in node.items] if isinstance(node, ast.With) else []
            for expression in (*items, *getattr(node, "decorator_list", ())):
                if name := next((name for name in _SWITCHES if name in ast.unparse(expression)), None):
                    return (source.span(expression, position), *stack[depth + 1 :]), name
    return stack, ""
