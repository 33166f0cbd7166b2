"""A differentiated function as a list of ops, whether it was captured as it ran or read from a jaxpr."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

from jax._src import core

from gradmend.diagnose import stacks
from gradmend.diagnose.flow import Place
from gradmend.frameworks.jax.recording import releases

PRINTS = ("debug_callback", "debug_print")


@dataclass(eq=False, slots=True)
class Slot:
    """One value of a captured function, as a `Var` is one of a jaxpr."""

    aval: Any


@dataclass(slots=True)
class Op:
    name: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    place: Place
    params: dict[str, Any]
    run: Callable[..., Any] | None
    """Applies it to values, given its parameters by keyword. None if it cannot be repeated."""


@dataclass
class Program:
    arguments: list[Any] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    constants: dict[Any, Any] = field(default_factory=dict)


def from_jaxpr(closed: Any, caller: Place) -> Program:
    jaxpr = closed if isinstance(closed, core.Jaxpr) else closed.jaxpr
    constants = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False))

    def slot(atom: Any) -> Any:
        if not isinstance(atom, core.Literal):
            return atom
        constants[literal := Slot(atom.aval)] = atom.val
        return literal

    ops = [
        Op(
            eqn.primitive.name,
            [slot(atom) for atom in eqn.invars],
            eqn.outvars,
            _place(eqn.source_info.traceback, caller),
            releases.bind_params(eqn),
            partial(_bind, eqn),
        )
        for eqn in jaxpr.eqns
    ]
    return Program(list(jaxpr.invars), ops, [slot(atom) for atom in jaxpr.outvars], constants)


def _bind(eqn: Any, *values: Any, **params: Any) -> Any:
    with eqn.ctx.manager:
        return releases.bind(eqn.primitive, *values, **params)


def _place(traceback: Any, caller: Place) -> Place:
    """A jaxpr is cached, so only the frames inside the function that was traced are sure to be this call's."""
    frames = zip(*traceback.raw_frames(), strict=True) if traceback is not None else ()
    inner = stacks.place_of(takewhile(lambda frame: not frame[0].co_name.startswith("trace_to_jaxpr"), frames)).stack
    return Place((*inner, *caller.stack), caller.layer) if inner else caller


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, however deeply nested."""
    pending, seen = [jaxpr], {id(jaxpr)}
    while pending:
        for eqn in pending.pop().eqns:
            yield eqn
            inner = [sub for sub in core.jaxprs_in_params(eqn.params) if id(sub) not in seen]
            seen.update(map(id, inner))
            pending += inner


def reaches_outside(name: str) -> bool:
    """Whether running such an op again could be noticed, other than by what it prints."""
    return name.endswith("callback") and name not in PRINTS


def without_prints(value: Any) -> Any:
    """A jaxpr, or any parameter that holds some, whose only effects were `jax.debug`'s."""
    if releases.is_closed(value):
        return value.replace(jaxpr=without_prints(value.jaxpr)) if value.effects else value
    if type(value) is tuple:
        return tuple(map(without_prints, value))
    if not isinstance(value, core.Jaxpr) or not value.effects:
        return value
    eqns = [
        eqn.replace(params={key: without_prints(item) for key, item in eqn.params.items()}, effects=core.no_effects)
        for eqn in value.eqns
        if eqn.primitive.name not in PRINTS
    ]
    return value.replace(eqns=eqns, effects=core.no_effects)


def only_prints(jaxpr: Any) -> bool:
    return all("Debug" in type(effect).__name__ for effect in jaxpr.effects)
