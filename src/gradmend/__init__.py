"""Names the line that cut a gradient, and mends it so that the code trains as written."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradmend import layers, losses, metrics, surrogates
    from gradmend.checks import check_gradient, custom_gradient
    from gradmend.compiler import differentiable, grad, hessian, jacobian, opaque, value_and_grad
    from gradmend.diagnose import assert_trainable, watch

__version__ = "0.2.0"
__all__ = [
    "assert_trainable",
    "check_gradient",
    "custom_gradient",
    "differentiable",
    "grad",
    "hessian",
    "jacobian",
    "layers",
    "losses",
    "metrics",
    "opaque",
    "surrogates",
    "value_and_grad",
    "watch",
]

# Names load on first use, so that `import gradmend` imports no framework and no compiler.
_HOMES = {
    "assert_trainable": "diagnose",
    "check_gradient": "checks",
    "custom_gradient": "checks",
    "differentiable": "compiler",
    "grad": "compiler",
    "hessian": "compiler",
    "jacobian": "compiler",
    "opaque": "compiler",
    "value_and_grad": "compiler",
    "watch": "diagnose",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        globals()[name] = getattr(import_module(f"gradmend.{_HOMES[name]}"), name)
        return globals()[name]
    if name in __all__:
        return import_module(f"gradmend.{name}")
    raise AttributeError(f"module 'gradmend' has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext gradmend` calls."""
    shell.register_magics(import_module("gradmend.notebooks.magic").GradmendMagics)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
