"""Hooks the optimizers of `torch.optim`: where they and their schedules are made, and each of their steps."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from gradmend.diagnose import stacks
from gradmend.diagnose.flow import Stack
from gradmend.diagnose.recorder import Optimizer
from gradmend.diagnose.session import Session
from gradmend.frameworks.torch.recording import libraries, strays, values
from gradmend.frameworks.torch.recording.checker import PILE_STEPS, Checker, autograd_leaves
from gradmend.frameworks.torch.recording.compiled import never_compile
from gradmend.frameworks.torch.recording.listener import Listener
from gradmend.frameworks.torch.recording.names import Names
from gradmend.frameworks.torch.recording.sites import Mark, Site
from gradmend.frameworks.torch.recording.updates import Unstepped

_IDLE_CLOSURES = 3


@contextmanager
def own_work(session: Session) -> Iterator[None]:
    with session.guard, torch._C.DisableTorchFunction():
        yield


class Stepping:
    def __init__(self, session: Session, listener: Listener, checker: Checker, names: Names) -> None:
        self._session, self._listener, self._checker, self._names = session, listener, checker, names
        self._schedule, self._piles = checker.schedule, checker.piles
        self._unstepped = Unstepped(session, names, listener.read)
        self._has_stepped = False
        self._trained: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._idle_closures: list[Stack] = []
        self._running: Site | None = None
        """That of the step under way, if there is anything to do once it has ended."""
        self.closure_of: Any = None
        """The optimizer that is calling its closure."""
        self._has_pass_outside_a_step = self._has_pass_in_a_step = False
        self._with_empty_closures: weakref.WeakSet[Any] = weakref.WeakSet()
        """Optimizers whose closure takes no gradient, as under Lightning's manual optimisation."""
        hooks = session.hooks
        hooks.wrap("torch.optim:Optimizer.__init__", self.on_optimizer, "where optimizers are made")
        for name in ("LRScheduler", "ReduceLROnPlateau"):
            hooks.wrap(f"torch.optim.lr_scheduler:{name}.__init__", self._on_scheduler, "rate schedules")
        hooks.on_removal(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        hooks.on_removal(optimizers.register_optimizer_step_post_hook(self._after_step).remove)
        never_compile(self._before_step)
        never_compile(self._after_step)

    @property
    def follows_gradients(self) -> bool:
        """Whether it needs to hear of each backward pass."""
        return bool(self._piles.held or self._unstepped.waiting)

    def on_optimizer(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        with own_work(self._session):
            self._schedule.expect(optimizer)
            if isinstance(optimizer, torch.optim.Optimizer):
                made = stacks.here().stack
                self._checker.strays.optimizers[optimizer] = made, self._names.now()
                self._schedule.site(optimizer).optimizer = _described(optimizer, made)
                self._unstepped.add(optimizer, made)

    def _on_scheduler(self, original: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        with own_work(self._session):
            optimizer = getattr(scheduler.optimizer, "optimizer", scheduler.optimizer)
            if (known := self._schedule.site(optimizer).optimizer) is not None:
                known.schedule = stacks.here().stack
                known.follows_loss |= isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)

    def before_backward(self) -> None:
        if self._running is None:
            self._has_pass_outside_a_step = True
        else:
            self._has_pass_in_a_step = True
            self._with_empty_closures.clear()
        self._unstepped.before_backward()
        self._piles.before_backward()

    def after_backward(self, roots: list[torch.Tensor], accumulates: bool) -> None:
        self._piles.after_backward()
        if accumulates and self._unstepped.waiting:
            self._unstepped.after_backward(cache(lambda: autograd_leaves(roots)))
            if not self._has_stepped and self._checker.held_back is None:
                self._checker.hold_back(roots)

    def _before_step(self, optimizer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        site, checker = self._schedule.site(optimizer), self._checker
        has_closure = callable(args[1] if len(args) > 1 else kwargs.get("closure"))
        has_closure &= optimizer not in self._with_empty_closures
        is_due = not has_closure and self._schedule.takes_turn(site)
        if not (is_due or has_closure or self._listener.is_on or self.follows_gradients):
            checker.loss = None
            return
        self._has_stepped, self._running, checker.held_back = True, site, None
        if site.optimizer is None:  # it was made before the session began
            site.optimizer = _described(optimizer, stacks.here().stack)
        if has_closure:
            self._session.begin(stacks.here().stack if self._session.step_limit is not None else ())
            self.closure_of = optimizer
        elif is_due and not values.is_staging():
            stack = stacks.here().stack
            self._session.begin(stack)
            with own_work(self._session):
                checker.update(optimizer, stack, strays.parameters(optimizer))
        if self._listener.is_on or self._unstepped.waiting:
            with own_work(self._session):
                self._note_step(optimizer)
        self._listener.updating = not has_closure

    def _note_step(self, optimizer: Any) -> None:
        self._unstepped.stepped(optimizer)
        if not self._listener.is_here or values.is_staging():
            return
        tape, stack, parameters = self._listener.tape, stacks.here().stack, strays.parameters(optimizer)
        self._schedule.last_update = Mark.now(self._listener)
        for parameter in parameters:
            self._trained[id(parameter)] = parameter
            tape.note_write("step", stack, parameter)
        if tape.freeing and tape.freeing[-1].updated is None:
            tape.freeing[-1] = tape.freeing[-1]._replace(updated=frozenset(filter(None, map(tape.source, parameters))))

    def _after_step(self, optimizer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or (site := self._running) is None:
            return
        if site.pace.checks <= PILE_STEPS or self._piles.held:
            with own_work(self._session):
                self._follow_gradients(site, strays.parameters(optimizer))
                self._note_idle_closure(optimizer)
        is_manual = self._has_pass_outside_a_step and not self._has_pass_in_a_step
        if self.closure_of is optimizer and self._listener.is_on and is_manual:
            self._with_empty_closures.add(optimizer)
        if isinstance(self._checker.loss, torch.Tensor):
            self._checker.loss = None
        self._running, self.closure_of, self._listener.updating = None, None, False

    def _follow_gradients(self, site: Site, parameters: list[torch.Tensor]) -> None:
        """Past the first steps, only a gradient that has been carried is still followed."""
        piles, checks = self._piles, 0 if values.is_staging() else site.pace.checks
        carried = [each for each in parameters if checks < PILE_STEPS and piles.is_carried(each, site.optimizer)]
        piles.forget(parameters)
        piles.note(parameters if 0 < checks <= 3 else carried, site.optimizer)

    def _note_idle_closure(self, optimizer: Any) -> None:
        is_idle = self.closure_of is optimizer and not self._schedule.requests
        if (
            is_idle
            and type(optimizer).__module__.startswith("torch.optim.")
            and len(self._idle_closures) < _IDLE_CLOSURES
        ):
            stack, nodes = stacks.here().stack, reversed(self._listener.tape.times)
            inside = (node.place.stack[-len(stack) - 1 :] for node in nodes if len(node.place.stack) > len(stack))
            self._idle_closures.append(next(inside, stack))

    def settle(self) -> None:
        """No more steps are coming."""
        if self._checker.held_back is not None and not self._schedule.has_checked:
            self._session.check(self._checker.held_back)
        self._unstepped.settle()
        weights = list(self._trained.values())
        if any(math.isnan(norm or 0.0) for norm in values.norms(weights)):
            self._session.ended_with_nan()
        if len(self._idle_closures) == _IDLE_CLOSURES and not self._schedule.requests:
            self._session.blame(libraries.no_backward(self._idle_closures[-1]))
        elif self._has_stepped:
            self._session.unjudged("an optimizer stepped, and no gradient was seen for it")


def _described(optimizer: torch.optim.Optimizer, made: Stack) -> Optimizer:
    reference = weakref.ref(optimizer)

    def rate(_step: int) -> float | None:
        rates = [group.get("lr") for group in getattr(reference(), "param_groups", ()) if group["params"]]
        return max(map(float, rates)) if rates and all(each is not None for each in rates) else None

    return Optimizer(made, rate, maximizes=any(group.get("maximize") for group in optimizer.param_groups))
