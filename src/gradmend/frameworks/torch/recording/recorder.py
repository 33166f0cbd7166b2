"""Hooks PyTorch's ways of asking for a gradient and of applying one."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.optim import optimizer as optimizers

from gradmend._usercode import is_user_file
from gradmend.diagnose import stacks
from gradmend.diagnose.causes.stale_graph import Pass
from gradmend.diagnose.flow import Cut, Stack
from gradmend.diagnose.recorder import Optimizer
from gradmend.diagnose.session import Session
from gradmend.frameworks.torch.recording import errors, hooks, inquest, libraries, strays, trial, values
from gradmend.frameworks.torch.recording.checker import PILE_STEPS, Checker, autograd_leaves
from gradmend.frameworks.torch.recording.compiled import never_compile
from gradmend.frameworks.torch.recording.listener import Listener
from gradmend.frameworks.torch.recording.names import Names
from gradmend.frameworks.torch.recording.rules import Rules
from gradmend.frameworks.torch.recording.sites import Mark
from gradmend.frameworks.torch.recording.updates import Unstepped

_KERAS_MODULE = "keras.src.optimizers.base_optimizer"  # Keras itself is only half imported when it imports PyTorch
_KERAS_OPTIMIZER = f"{_KERAS_MODULE}:BaseOptimizer"
_DISPATCHERS = (__package__, "gradmend.diagnose.hooks", "torch.autograd", "torch.overrides", "torch.utils._device")


class TorchRecorder:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._names = Names()
        self._listener = Listener(session.guard, self._names, lambda tensor: self._inquest.missing_gradient(tensor))
        self._checker = Checker(session, self._listener, self._names)
        self._schedule = self._checker.schedule
        self._inquest = inquest.Inquest(session, self._checker, self._names)
        self._rules, self._unstepped = Rules(session, self._listener), Unstepped(session, self._names)
        self._in_engine = self._has_stepped = False
        self._idle_closures: list[Stack] = []
        self._closure_of: Any = None
        self._crash: tuple[Exception, Callable[[], None]] | None = None
        session.hooks.on_removal(self._listener.stop)
        hooks.install(session, self._listener, self._names, self._rules)
        libraries.install(session)
        for name in ("LRScheduler", "ReduceLROnPlateau"):
            session.hooks.wrap(f"torch.optim.lr_scheduler:{name}.__init__", self._on_scheduler, "rate schedules")
        session.hooks.wrap("torch.autograd:_engine_run_backward", self._on_engine, "PyTorch's gradients")
        session.hooks.wrap("torch.optim:Optimizer.__init__", self._on_optimizer, "where optimizers are made")
        session.hooks.on_removal(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        session.hooks.on_removal(optimizers.register_optimizer_step_post_hook(self._after_step).remove)
        session.hooks.on_import(_KERAS_MODULE, self._hook_keras)
        for hook in (self._on_engine, self._before_step, self._after_step, self._check_keras):
            never_compile(hook)
        never_compile(self._on_apply, callees=False)
        if hasattr(os, "register_at_fork"):  # a data loader's workers have nothing to record
            os.register_at_fork(after_in_child=partial(_silence, weakref.ref(self._listener)))

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        with self._session.guard, torch._C.DisableTorchFunction():
            yield

    def _hook_keras(self) -> None:
        with self._session.guard:
            if sys.modules["keras.src.backend.config"].backend() == "torch":
                self._session.hooks.wrap(f"{_KERAS_OPTIMIZER}.__init__", self._on_optimizer, "Keras's optimizers")
                self._session.hooks.wrap(f"{_KERAS_OPTIMIZER}.apply", self._on_apply, "Keras's gradients")
                self._session.hooks.wrap(f"{_KERAS_OPTIMIZER}.scale_loss", self._on_loss, "Keras's compiled losses")

    def _on_optimizer(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        with self._own_work():
            self._schedule.expect(optimizer)
            if isinstance(optimizer, torch.optim.Optimizer):
                made = stacks.here().stack
                self._checker.strays.optimizers[optimizer] = made, self._names.now()
                self._schedule.site(optimizer).optimizer = _described(optimizer, made)
                self._unstepped.add(optimizer, made)

    def _on_scheduler(self, original: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        with self._own_work():
            optimizer = getattr(scheduler.optimizer, "optimizer", scheduler.optimizer)
            if (known := self._schedule.site(optimizer).optimizer) is not None:
                known.schedule = stacks.here().stack
                known.follows_loss |= isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)

    def _on_engine(self, original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        """`args` are the seeds, `retain_graph`, `create_graph`, the inputs and, from `grad`, `allow_unused`."""
        if torch.compiler.is_compiling() or self._in_engine:
            return original(roots, *args, **kwargs)
        if values.is_staging():
            self._session.unjudged("gradients under torch.func or a tracer are not checked")
            return original(roots, *args, **kwargs)
        schedule, accumulates = self._schedule, kwargs.get("accumulate_grad", False)
        schedule.requests += 1
        # A gradient that a library takes for its own ends, such as a Jacobian, may well be zero.
        is_step = not schedule.has_optimizers if accumulates else _is_called_by_user()
        stack = stacks.here().stack if is_step else ()
        if is_step:
            self._session.begin(stack)
        watching: AbstractContextManager[None] = nullcontext()
        piles = self._checker.piles
        if self._listener.is_on or piles.held or self._unstepped.waiting:
            with self._own_work():
                self._unstepped.before_backward()
                piles.before_backward()
                watching = schedule.watching(values.tensors_in(roots), accumulates)
        result = self._run(watching, partial(original, roots, *args, **kwargs), roots, None if accumulates else args[3])
        if accumulates or is_step:
            self._checker.loss = roots[0] if len(roots) == 1 and isinstance(roots[0], torch.Tensor) else None
        if self._listener.is_on or piles.held or self._unstepped.waiting:
            with self._own_work():
                self._after_backward(values.tensors_in(roots), accumulates, is_freeing=not args[1])
        if accumulates and self._closure_of is not None and schedule.is_due(self._closure_of):
            with self._own_work():
                self._checker.update(self._closure_of, stacks.here().stack, strays.parameters(self._closure_of))
        elif is_step and schedule.is_due(stack):
            with self._own_work():
                if accumulates:
                    self._checker.backward(stack, values.tensors_in(roots))
                elif all(isinstance(tensor, torch.Tensor) for tensor in (*roots, *args[3])):
                    pairs = list(zip(args[3], result, strict=True))
                    self._checker.gradients(stack, len(roots), pairs, zeros_asked=bool(args[4]))
        if is_step and isinstance(self._checker.loss, torch.Tensor):
            self._checker.loss = None
        return result

    def _after_backward(self, roots: list[torch.Tensor], accumulates: bool, is_freeing: bool) -> None:
        checker, tape = self._checker, self._listener.tape
        if is_freeing and self._listener.is_here and not self._listener.paused and roots:
            tape.freeing.append(Pass(stacks.here().stack, [node for node, _ in tape.losses[-len(roots) :]]))
        checker.piles.after_backward()
        self._rules.check()
        if accumulates:
            self._unstepped.after_backward(cache(lambda: set(map(id, autograd_leaves(roots)))))
        if accumulates and self._unstepped.waiting and not self._has_stepped and checker.held_back is None:
            checker.hold_back(roots)

    def _run(self, watching: AbstractContextManager[None], engine: Callable[[], Any], roots: Any, inputs: Any) -> Any:
        self._in_engine = True
        try:
            with watching:
                return engine()
        except RuntimeError as error:
            with self._own_work():
                sources = None if inputs is None else values.tensors_in(inputs)
                self._crash = error, self._inquest.failure(error, stacks.here().stack, len(roots), sources)
            raise
        finally:
            self._in_engine = False

    def _before_step(self, optimizer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        self._has_stepped, self._checker.held_back = True, None
        if (site := self._schedule.site(optimizer)).optimizer is None:  # it was made before the session began
            site.optimizer = _described(optimizer, stacks.here().stack)
        if callable(kwargs.get("closure", args[1] if len(args) > 1 else None)):
            self._session.begin(stacks.here().stack)
            self._closure_of = optimizer
            self._schedule.site(optimizer)
        elif self._schedule.is_due(optimizer) and not values.is_staging():
            stack = stacks.here().stack
            self._session.begin(stack)
            with self._own_work():
                self._checker.update(optimizer, stack, strays.parameters(optimizer))
        if self._listener.is_on or self._unstepped.waiting:
            with self._own_work():
                self._note_step(optimizer)
        self._listener.updating = self._closure_of is None

    def _note_step(self, optimizer: Any) -> None:
        if id(optimizer) in self._unstepped.waiting:
            self._unstepped.stepped(optimizer)
        if not self._listener.is_here or values.is_staging():
            return
        tape, stack, parameters = self._listener.tape, stacks.here().stack, strays.parameters(optimizer)
        self._schedule.last_update = Mark.now(self._listener)
        for parameter in parameters:
            tape.note_write("step", stack, parameter)
        if tape.freeing and tape.freeing[-1].updated is None:
            tape.freeing[-1] = tape.freeing[-1]._replace(updated=frozenset(filter(None, map(tape.source, parameters))))

    def _after_step(self, optimizer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        checker, checks = self._checker, self._schedule.site(optimizer).pace.checks
        if checks <= PILE_STEPS or checker.piles.held:
            with self._own_work():
                self._note_update(optimizer, checks)
        if isinstance(checker.loss, torch.Tensor):
            checker.loss = None
        self._closure_of, self._listener.updating = None, False

    def _note_update(self, optimizer: Any, checks: int) -> None:
        piles, parameters = self._checker.piles, strays.parameters(optimizer)
        # Only a gradient that has been carried is followed past the first steps.
        known = self._schedule.site(optimizer).optimizer
        followed = [p for p in parameters if checks <= 3 or (checks < PILE_STEPS and piles.is_carried(p, known))]
        piles.forget(parameters)
        piles.note([] if values.is_staging() or not checks else followed, known)
        is_builtin = type(optimizer).__module__.startswith("torch.optim.")
        if (
            self._closure_of is optimizer
            and is_builtin
            and not self._schedule.requests
            and len(self._idle_closures) < 3
        ):
            depth, nodes = len(stacks.here().stack), reversed(self._listener.tape.times)
            inside = (node.place.stack[-depth - 1 :] for node in nodes if len(node.place.stack) > depth)
            self._idle_closures.append(next(inside, stacks.here().stack))

    def _on_loss(self, original: Callable[..., Any], optimizer: Any, loss: Any) -> Any:
        """A compiled Keras model takes no gradient of a loss that has no graph, so this is the only sight of it."""
        if not torch.compiler.is_compiling() and isinstance(loss, torch.Tensor) and not loss.requires_grad:
            with self._own_work():
                self._schedule.requests += 1
                self._schedule.watching([loss], True)
        return original(optimizer, loss)

    def _on_apply(
        self, original: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            if any(gradient is None for gradient in grads):
                self._schedule.compiled.look_inside = True
            return original(optimizer, grads, trainable_variables)
        self._check_keras(optimizer, grads, trainable_variables)
        self._listener.updating = True
        try:
            return original(optimizer, grads, trainable_variables)
        finally:
            self._listener.updating = False

    def _check_keras(self, optimizer: Any, grads: Any, variables: Any) -> None:
        if not isinstance(grads, (list, tuple)) or values.is_staging() or not self._schedule.is_due(optimizer):
            return
        stack = stacks.here().stack
        self._session.begin(stack)
        with self._own_work():
            variables = getattr(optimizer, "_trainable_variables", ()) if variables is None else variables
            if isinstance(variables, (list, tuple)) and len(variables) == len(grads):
                tensors = [gradient if gradient is None else torch.as_tensor(gradient) for gradient in grads]
                self._checker.update(optimizer, stack, self._names.of_keras(variables), tensors)

    def explain(self, error: BaseException) -> Cut | None:
        if (cut := errors.explain(error)) is not None:
            return cut
        if error is self._schedule.compiled.error and inquest.is_cut(error):
            self._crash = None
            self._inquest.repeat_compiled_call()
            error = self._crash[0] if self._crash else error
        if self._crash is not None and _caused(self._crash[0], error):
            with self._own_work():
                self._crash[1]()
        return None

    def flush(self) -> None:
        with self._own_work():
            if self._checker.held_back is not None and not self._schedule.has_checked:
                self._session.check(self._checker.held_back)
            self._schedule.flush()
            self._unstepped.settle()
            if len(self._idle_closures) == 3 and not self._schedule.requests:
                self._session.blame(libraries.no_backward(self._idle_closures[-1]))
            elif self._has_stepped:
                self._session.unjudged("an optimizer stepped, and no gradient was seen for it")
            self._checker.strays.settle(is_last=True)

    def close(self) -> None:
        """Everything was done through `session.hooks`."""

    def exercise(self, model: Any, x: Any, y: Any, loss: Any) -> bool:
        if not isinstance(model, nn.Module):
            return False
        stack = stacks.here().stack
        self._names.adopt(model)
        with trial.state_kept(model):
            value = trial.loss_of(model, x, y, loss)
            weights = self._names.of_keras(model.trainable_variables) if trial.is_keras(model) else trial.weights(model)
            if not weights:
                self._session.blame(trial.nothing_to_train(model, stack))
                return True
            with torch._C.DisableTorchFunction():
                self._in_engine, found = True, [None] * len(weights)
                with self._schedule.watching([value], True):
                    found = torch.autograd.grad(value, weights, allow_unused=True) if value.requires_grad else found
                self._checker.gradients(stack, 1, list(zip(weights, found, strict=True)), direct=False)
        return True


def _described(optimizer: torch.optim.Optimizer, made: Stack) -> Optimizer:
    reference = weakref.ref(optimizer)

    def rate(_step: int) -> float | None:
        rates = [group.get("lr") for group in getattr(reference(), "param_groups", ()) if group["params"]]
        return max(map(float, rates)) if rates and all(each is not None for each in rates) else None

    return Optimizer(made, rate, maximizes=any(group.get("maximize") for group in optimizer.param_groups))


def _silence(reference: Callable[[], Listener | None]) -> None:
    if (listener := reference()) is not None:
        listener.is_on = False


def _is_called_by_user() -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_DISPATCHERS):
        if frame.f_globals["__name__"].startswith("torch.autograd."):
            return False
        frame = frame.f_back
    return frame is not None and is_user_file(frame.f_code.co_filename)


def _caused(cause: BaseException, error: BaseException | None) -> bool:
    while error is not None and error is not cause:
        error = error.__cause__
    return error is cause
