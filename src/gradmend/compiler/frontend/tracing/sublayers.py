"""The state of a framework's layers, so that asking one what it returns leaves no mark on it."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from gradmend import frameworks
from gradmend.compiler.frontend import origins

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def layers_of(function: Any) -> list[Any]:
    """The layer or module that `function` is, or is a method of, and all those within it."""
    receiver = origins.receiver_of(function)
    holder = function if receiver is None else receiver
    if frameworks.is_keras_layer(holder, or_legacy=True):
        return list(holder._flatten_layers())
    return list(holder.modules()) if hasattr(holder, "named_modules") and not isinstance(holder, type) else []


def signature_of(function: Any, framework: str) -> str:
    """What decides the types that a layer returns, besides its arguments."""
    parts: list[Any] = []
    for layer in layers_of(function):
        weights = vars(layer).get("_parameters", {}).values()
        parts += [id(layer), vars(layer).get("training"), *((w.shape, w.dtype) for w in weights if w is not None)]
    if framework == "torch":
        parts += map(sys.modules["torch"].is_autocast_enabled, ("cpu", "cuda"))
    return repr(parts)


def _buffers(layers: list[Any]) -> list[dict[str, Any]]:
    return [vars(layer)["_buffers"] for layer in layers if vars(layer).get("_buffers")]


def restorer(function: Any) -> Callable[[], None]:
    """What puts back the buffers of a PyTorch module, which running it may update."""
    saved = [
        (each, each.clone()) for table in _buffers(layers_of(function)) for each in table.values() if _is_small(each)
    ]

    def restore() -> None:
        for buffer, before in saved:
            buffer.detach().copy_(before)

    return restore


def _is_small(buffer: Any) -> bool:
    """As running statistics are. Masks and tables are large, and do not change."""
    return buffer is not None and buffer.ndim <= 1


@contextmanager
def unmarked(function: Any) -> Iterator[None]:
    """Inside, no hook runs. Afterwards each attribute, and each list or dict among them, is as it was."""
    layers = layers_of(function)
    tables = [vars(layer) for layer in layers]
    module = sys.modules.get("torch.nn.modules.module")
    hooks = [table[name] for table in tables for name in _HOOKS if name in table]
    hooks += [getattr(module, f"_global{name}") for name in _HOOKS] if module else []
    held = [each for table in tables for each in table.values() if isinstance(each, (list, dict))]
    saved: list[tuple[Any, Any]] = [
        (each, list(each) if isinstance(each, list) else dict(each)) for each in (*tables, *held, *hooks)
    ]
    for table in hooks:
        table.clear()
    for table in _buffers(layers):
        table.update({name: buffer.clone() for name, buffer in table.items() if buffer is not None})
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        for container, contents in saved:
            if isinstance(container, list):
                list.__setitem__(container, slice(None), contents)
            elif list(map(id, container.values())) != list(map(id, contents.values())):
                container.clear()
                container.update(contents)
