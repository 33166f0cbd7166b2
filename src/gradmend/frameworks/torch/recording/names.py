"""Names modules and parameters as the user's own code does, and remembers where each parameter was made."""

import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn

from gradmend import frameworks
from gradmend._usercode import is_user_file
from gradmend.diagnose import keras_models
from gradmend.diagnose.flow import Place
from gradmend.diagnose.labels import Labels
from gradmend.diagnose.recorder import Source, Standing
from gradmend.diagnose.stacks import LayerInfo
from gradmend.frameworks.torch.recording import values

_KERAS_PREFIX = "._torch_params."
_LONGEST_LIST = 256
_NO_LAYER = LayerInfo("", (), False)


@dataclass(frozen=True)
class Home:
    """The module that holds a parameter, and the outermost one around that."""

    owner: "weakref.ref[nn.Module]"
    root: "weakref.ref[nn.Module]"
    unregistered: str
    """The attribute, if the owner sits in a plain list or dict, where `parameters()` does not look."""


class _Fingerprint:
    """Holds its parameter only once it is asked, so that a starved one can be asked again when the script has ended."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._reference, self._held = weakref.ref(tensor), None

    def __call__(self) -> int | None:
        self._held = self._reference()
        return None if self._held is None else values.fingerprint(self._held)


class Names:
    def __init__(self) -> None:
        self._modules, self._names, self._sources, self._made, self._homes = (Labels() for _ in range(5))
        self._initial = Labels()
        self._taken: Counter[str] = Counter()
        self._clock = itertools.count(1)
        self.unused_expected = False
        """Whether the user has told DistributedDataParallel that some parameters go unused."""

    def now(self) -> int:
        return next(self._clock)

    def note_made(self, tensor: torch.Tensor, place: Place) -> None:
        self._made.put(tensor, (place, self.now()))

    def made(self, tensor: torch.Tensor) -> tuple[Place, int]:
        """Where and when, or nowhere and 0."""
        made: tuple[Place, int] = self._made.get(tensor, (Place(), 0))
        return made

    def note_initial(self, parameter: torch.Tensor, is_initial: bool = True) -> None:
        """`parameter` has been given starting values, or else values from elsewhere."""
        self._initial.put(parameter, values.peak(parameter) if is_initial else None)

    def is_as_initialised(self, parameter: torch.Tensor) -> bool:
        """Whether it was neither loaded nor trained. Its peak, unlike a sum, is the same on every device."""
        before, now = self._initial.get(parameter), values.peak(parameter)
        return before is not None and now is not None and float(before) == float(now)

    def standing(self, reference: Callable[[], torch.Tensor | None]) -> Standing:
        parameter = reference()
        home = None if parameter is None else self.home(parameter)
        if parameter is None or home is None:
            return Standing.FRESH
        if not getattr(home.owner(), "training", True):
            return Standing.EVALUATING
        is_known = self._initial.get(parameter, False) is not False
        return Standing.LOADED if is_known and not self.is_as_initialised(parameter) else Standing.FRESH

    def home(self, tensor: torch.Tensor) -> Home | None:
        home: Home | None = self._homes.get(tensor)
        return home

    def is_orphan(self, tensor: torch.Tensor) -> bool:
        """Whether no module that the user's code can reach holds this parameter."""
        home = self.home(tensor)
        owner = home.owner() if home else None
        return owner is None or not any(tensor is held for held in owner._parameters.values())

    def describe(self, module: Any) -> LayerInfo:
        """For `stacks.LAYER_CODE`."""
        if not isinstance(module, nn.Module) or frameworks.is_keras_layer(module):
            return _NO_LAYER
        if self._modules.get(module) is None:
            self._survey(sys._getframe())
        if self._modules.get(module) is None:
            self._label(module, type(module).__name__)
        info: LayerInfo = self._modules.get(module)
        return info

    def sources(self, tensors: list[Any], lasting: bool = True) -> list[Source]:
        """Parameters are known from step to step; with `lasting`, so is any other leaf."""
        if any(self._sources.get(tensor) is None and self._names.get(tensor) is None for tensor in tensors):
            self._survey(sys._getframe(), tensors)
        return [self._source(tensor, index, lasting) for index, tensor in enumerate(tensors)]

    def adopt(self, model: nn.Module) -> None:
        self._label(model, type(model).__name__)

    def of_keras(self, variables: Sequence[Any]) -> list[torch.Tensor]:
        """The parameters inside Keras's variables, which take their names."""
        for variable in variables:
            if self._sources.get(tensor := variable._value) is None:
                made = keras_models.made_at(variable)
                self._sources.put(tensor, Source(variable.path, (self, self.now()), made, _Fingerprint(tensor)))
        return [variable._value for variable in variables]

    def _source(self, tensor: torch.Tensor, index: int, lasting: bool) -> Source:
        source: Source | None = self._sources.get(tensor)
        if source is None:
            is_variable = isinstance(tensor, nn.Parameter) or (lasting and tensor.is_leaf)
            name, layer = self._names.get(tensor) or (f"{'parameter' if is_variable else 'input'} {index}", "")
            made = self.made(tensor)[0]
            key = (self, self.now()) if is_variable else None
            fingerprint, standing = _Fingerprint(tensor) if key else None, partial(self.standing, weakref.ref(tensor))
            source = Source(name, key, made._replace(layer=layer or made.layer), fingerprint, standing=standing)
            if is_variable:
                self._sources.put(tensor, source)
        return source

    def _survey(self, frame: FrameType | None, wanted: list[Any] | None = None) -> None:
        """Name whatever the user's variables hold, the largest modules first."""
        held = list(_variables(frame))
        modules = [(name, value) for name, value in held if issubclass(type(value), nn.Module)]
        fresh = [(name, module) for name, module in modules if self._modules.get(module) is None]
        for name, module in sorted(fresh, key=lambda pair: -sum(1 for _ in pair[1].modules())):
            self._label(module, type(module).__name__ if name == "self" else name)
        for _, module in modules:  # a layer or a parameter may have been swapped in since
            self._label(module, "")
        identities = set(map(id, wanted or ()))
        for name, value in held:
            if id(value) in identities and self._names.get(value) is None:
                self._names.put(value, (name, ""))

    def _label(self, root: nn.Module, name: str) -> None:
        if (known := self._modules.get(root)) is not None:
            name = known.name
        else:
            self._taken[name] += 1
            name = name if self._taken[name] == 1 else f"{name}_{self._taken[name] - 1}"
        pending, seen = [(name, root, "")], {id(root)}
        for path, module, unregistered in pending:
            self._label_one(module, path, Home(weakref.ref(module), weakref.ref(root), unregistered))
            registered = ((f"{path}.{key}", child, unregistered) for key, child in module._modules.items())
            hidden = ((f"{path}.{key}", child, key.partition("[")[0]) for key, child in _in_containers(vars(module)))
            for entry in (*registered, *(() if frameworks.is_keras_layer(module) else hidden)):
                if issubclass(type(entry[1]), nn.Module) and id(entry[1]) not in seen:
                    seen.add(id(entry[1]))
                    pending.append(entry)

    def _label_one(self, module: nn.Module, path: str, home: Home) -> None:
        self.unused_expected |= vars(module).get("find_unused_parameters") is True
        if self._modules.get(module) is None:
            self._modules.put(module, LayerInfo(path, (), False))
        for key, parameter in module._parameters.items():
            if parameter is not None and self._names.get(parameter) is None:
                name = key if _KERAS_PREFIX in f"{path}." else f"{path}.{key}"
                self._names.put(parameter, (name, name.rpartition("/")[0] or path))
                self._homes.put(parameter, home)


def _variables(frame: FrameType | None) -> Iterator[tuple[str, Any]]:
    """The variables of the user's frames, outermost first, and the items of those that are short containers."""
    scopes: list[dict[str, Any]] = []
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            scopes += [dict(frame.f_locals), dict(frame.f_globals)]
        frame = frame.f_back
    for scope in reversed(scopes):
        yield from ((name, value) for name, value in scope.items() if not name.startswith("_"))
    for scope in reversed(scopes):
        yield from _in_containers(scope)


def _in_containers(scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in scope.items():
        if type(value) in (list, tuple, dict) and len(value) <= _LONGEST_LIST and not name.startswith("_"):
            items = list(value.items() if type(value) is dict else enumerate(value))
            yield from ((f"{name}[{key!r}]", item) for key, item in items if type(key) in (int, str))
