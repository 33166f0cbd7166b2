"""NumPy, `math` and SciPy, each function written once in primitives so that it serves every route."""

import pkgutil
from importlib import import_module

from gradmend.compiler.frontend.library.complex_pair import Complex
from gradmend.compiler.frontend.library.registry import lookup
from gradmend.compiler.frontend.library.values import asarray

__all__ = ["Complex", "asarray", "lookup"]

# Importing a module registers its functions. The packages are imported once the user has imported what they stand for.
for _module in pkgutil.iter_modules(__path__):
    if not _module.ispkg:
        import_module(f"{__name__}.{_module.name}")
