"""Finds parameters that get a gradient which no optimizer applies.

Training a head on loaded weights, without freezing them, is common and sound. So a finding needs a sign of an
accident, and anything else is a note.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import nn

from gradmend.diagnose.flow import Cut, Stack, level_with
from gradmend.diagnose.session import Session
from gradmend.frameworks.torch.recording import values
from gradmend.frameworks.torch.recording.names import Names

_WHAT = "it is missing from the optimizer"
_SIGHTINGS = 2  # steps; a parameter that is made anew at each step is no stray
_ADD_OR_FREEZE = "pass these parameters to the optimizer too; if they are meant to stay, call requires_grad_(False)"


@dataclass
class _Stray:
    parameter: torch.Tensor
    cut: Cut
    is_finding: bool
    fingerprint: object
    sightings: int = 0
    last_seen: int = 0


class Strays:
    def __init__(self, session: Session, names: Names) -> None:
        self._session, self._names = session, names
        self.optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, tuple[Stack, int]]
        self.optimizers = weakref.WeakKeyDictionary()
        """Where and when each was made."""
        self._suspects: dict[int, _Stray] = {}
        self._made_in_forward: dict[Stack, set[object]] = defaultdict(set)
        self._looks = 0

    def look(self, optimizer: torch.optim.Optimizer, stack: Stack, reached: Iterable[torch.Tensor]) -> bool:
        """Note the strays among the leaves that this step's gradient reached. True if any is newer than `optimizer`."""
        stack, born = self.optimizers.setdefault(optimizer, (stack, 0))
        self._looks += 1
        held = self.held()
        self._suspects = {
            key: stray
            for key, stray in self._suspects.items()
            if key not in held
            and (stray.sightings >= _SIGHTINGS or self._looks - stray.last_seen <= len(self.optimizers))
        }
        loose = [p for p in reached if isinstance(p, nn.Parameter) and id(p) not in held and p.grad is not None]
        if not loose:
            return False
        own = parameters(optimizer)
        self._names.sources([*own, *loose])
        roots = {home.root() for parameter in own if (home := self._names.home(parameter))} - {None}
        idle = [parameter for parameter in own if parameter.grad is None and self._names.made(parameter)[1]]
        is_stale = len(idle) == len(own) or any(map(self._names.is_orphan, idle))
        has_latecomers = False
        for parameter in loose:
            home, (made, time) = self._names.home(parameter), self._names.made(parameter)
            owner, is_kin = home and home.owner(), home is not None and home.root() in roots
            is_fresh = self._names.is_as_initialised(parameter) and getattr(owner, "training", True) and bool(roots)
            if home is not None and is_kin and home.unregistered:
                label = f"parameters() does not look inside the plain container {home.unregistered}"
                self._suspect(parameter, made.blame or stack, label, "use nn.ModuleList or nn.ModuleDict")
            elif made.layer and is_fresh and 0 < born < time and self._is_remade(parameter, made.blame):
                label, advice = "made anew, with new values, at every call", "make the layer once, in __init__"
                self._session.blame(Cut("not-watched", "optimizer", made.blame, _WHAT, label, advice), ["this layer"])
            elif 0 < born < time and (is_kin or is_stale):
                has_latecomers = True
                advice = "make the optimizer once the model is complete, or call its add_param_group()"
                blamed = made.blame if is_kin else level_with(made.blame, stack)  # a new layer, or a whole new model
                self._suspect(parameter, blamed, "made after the optimizer", advice)
            else:
                label = "they get gradients, and keep their " + ("initial values" if is_fresh else "values")
                self._suspect(parameter, stack, label, _ADD_OR_FREEZE, certain=False, is_finding=is_fresh)
        return has_latecomers

    def _is_remade(self, parameter: torch.Tensor, made: Stack) -> bool:
        """Whether this line made new parameters at an earlier step too."""
        looks = self._made_in_forward[made]
        looks.add(self._looks if id(parameter) not in self._suspects else None)
        return len(looks - {None}) >= _SIGHTINGS

    def _suspect(
        self,
        parameter: torch.Tensor,
        stack: Stack,
        label: str,
        advice: str,
        certain: bool = True,
        is_finding: bool = True,
    ) -> None:
        if id(parameter) not in self._suspects:
            cut = Cut("not-watched", "optimizer", stack, _WHAT, label, advice, certain)
            self._suspects[id(parameter)] = _Stray(parameter, cut, is_finding, values.fingerprint(parameter))
        stray = self._suspects[id(parameter)]
        stray.sightings, stray.last_seen = stray.sightings + 1, self._looks

    def excuse(self, tensors: Iterable[torch.Tensor]) -> None:
        """Another finding accounts for these."""
        for tensor in tensors:
            self._suspects.pop(id(tensor), None)

    def settle(self, is_last: bool) -> None:
        """Report the suspects that nothing has changed. A later phase may yet train the doubtful ones."""
        held, found = self.held(), defaultdict(list)
        for key, stray in self._suspects.items():
            is_due = key not in held and stray.sightings >= _SIGHTINGS and (is_last or stray.cut.certain)
            if is_due and values.fingerprint(stray.parameter) == stray.fingerprint:
                found[stray.cut, stray.is_finding].append(stray.parameter)
        for (cut, is_finding), tensors in sorted(found.items(), key=lambda entry: not entry[0][1]):
            names = [source.name for source in self._names.sources(tensors)]
            if is_finding:
                self._session.blame(cut, names)
            else:
                more = f" and {len(names) - 1} more parameters are" if len(names) > 1 else " is"
                self._session.note(replace(cut, what=f"{names[0]}{more} in no optimizer", certain=True))

    def held(self) -> set[int]:
        return {id(parameter) for optimizer in self.optimizers for parameter in parameters(optimizer)}


def parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
