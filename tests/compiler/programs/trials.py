"""Draws, from one seed, a program and the one way in which it is run."""

import random
from typing import NamedTuple

import numpy as np

from tests.compiler.programs import effects, generate, judge, tensors

FAMILIES = ("loops", "effects", "torch", "jax")
# Each way with its weight. The cheap ones come more often.
_WAYS = {
    ("torch", "eager"): 24,
    ("torch", "vmap"): 3,
    ("torch", "forward"): 2,
    ("torch", "second"): 2,
    ("jax", "eager"): 1,
    ("jax", "staged"): 3,
    ("jax", "vmap"): 1,
    ("jax", "second"): 0.5,
    ("tensorflow", "eager"): 1,
    ("tensorflow", "unknown"): 2,
}


class Trial(NamedTuple):
    seed: int
    family: str
    source: str
    dtype: type
    route: str
    framework: str
    mode: str

    def judged(self, source=None, large=False, count=1):
        """The verdict and its detail. None if no input suits finite differences."""
        function = judge.compiled(source or self.source, self.family if self.family in tensors.OWN else None)
        tried = judge.cases(function, self.seed, large, self.dtype, count)
        return judge.verdict(function, tried, self.route, self.framework, self.mode) if tried else None

    def __str__(self):
        return f"seed {self.seed} ({self.family}, {self.route}, {self.framework}, {self.mode})"


def _suits(family, source, framework, mode):
    if family in tensors.OWN and framework != family:
        return False
    # Differences of a rounded gradient mean nothing, and a transform has its own rules for effects.
    is_rounded = any(word in source for word in ("single", "half", ".float()"))
    has_effects = any(word in source for word in ("random", "rng", "print", "calls", "box.h", " v,\n"))
    return not (mode == "second" and is_rounded) and not (mode in ("vmap", "second") and has_effects)


def drawn(seed, families=FAMILIES, frameworks=("torch", "jax", "tensorflow")):
    rng = random.Random(seed)
    families = [each for each in families if each not in tensors.OWN or each in frameworks]
    (family,) = rng.choices(families, [{"effects": 5, "jax": 1}.get(each, 3) for each in families])
    writer = {"loops": generate, "effects": effects}.get(family)
    source = writer.program(seed) if writer else tensors.program(seed, family)
    ways = [way for way in _WAYS if way[0] in frameworks and _suits(family, source, *way)]
    ((framework, mode),) = rng.choices(ways, [_WAYS[way] for way in ways])
    dtype = np.float32 if mode != "second" and rng.random() < 0.25 else np.float64
    # Making machine code takes five times as long as all the rest.
    (route,) = rng.choices(
        ["auto", "native", "tensor", "recorded"], [2, 1, 3, 0 if mode in ("forward", "second") else 2]
    )
    # A staged graph that is kept off the host skips its prints.
    route = "auto" if route == "tensor" and mode != "eager" and "print" in source else route
    return Trial(seed, family, source, dtype, route, framework, mode)
