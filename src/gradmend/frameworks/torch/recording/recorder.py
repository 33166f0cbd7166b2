"""Hooks PyTorch's ways of asking for a gradient and of applying one."""

import os
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from gradmend._usercode import is_user_file
from gradmend.diagnose import stacks
from gradmend.diagnose.causes.stale_graph import Pass
from gradmend.diagnose.flow import Cut
from gradmend.diagnose.session import Session
from gradmend.frameworks.torch.recording import errors, failures, hooks, libraries, strays, trial, values
from gradmend.frameworks.torch.recording.checker import Checker
from gradmend.frameworks.torch.recording.compiled import never_compile
from gradmend.frameworks.torch.recording.listener import Listener
from gradmend.frameworks.torch.recording.names import Names
from gradmend.frameworks.torch.recording.rules import Rules
from gradmend.frameworks.torch.recording.stepping import Stepping, own_work

_KERAS_MODULE = "keras.src.optimizers.base_optimizer"  # Keras itself is only half imported when it imports PyTorch
_KERAS_OPTIMIZER = f"{_KERAS_MODULE}:BaseOptimizer"
_DISPATCHERS = (__package__, "gradmend.diagnose.hooks", "torch.autograd", "torch.overrides", "torch.utils._device")


class TorchRecorder:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._names = Names()
        self._listener = Listener(session.guard, self._names, lambda tensor: self._explainer.missing_gradient(tensor))
        self._checker = Checker(session, self._listener, self._names)
        self._schedule = self._checker.schedule
        self._explainer = failures.FailureExplainer(session, self._checker, self._names)
        self._rules = Rules(session, self._listener)
        self._stepping = Stepping(session, self._listener, self._checker, self._names)
        self._own_work = partial(own_work, session)
        self._in_engine = False
        self._crash: tuple[Exception, Callable[[], None]] | None = None
        session.hooks.on_removal(self._listener.stop)
        hooks.install(session, self._listener, self._names, self._rules)
        libraries.install(session)
        session.hooks.wrap("torch.autograd:_engine_run_backward", self._on_engine, "PyTorch's gradients")
        session.hooks.on_import(_KERAS_MODULE, self._hook_keras)
        never_compile(self._on_engine)
        never_compile(self._check_keras)
        never_compile(self._on_apply, callees=False)
        if hasattr(os, "register_at_fork"):  # a data loader's workers have nothing to record
            os.register_at_fork(after_in_child=partial(_silence, weakref.ref(self._listener)))

    def _hook_keras(self) -> None:
        with self._session.guard:
            if sys.modules["keras.src.backend.config"].backend() == "torch":
                self._session.hooks.wrap(
                    f"{_KERAS_OPTIMIZER}.__init__", self._stepping.on_optimizer, "Keras's optimizers"
                )
                self._session.hooks.wrap(f"{_KERAS_OPTIMIZER}.apply", self._on_apply, "Keras's gradients")
                self._session.hooks.wrap(f"{_KERAS_OPTIMIZER}.scale_loss", self._on_loss, "Keras's compiled losses")

    def _on_engine(self, original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        """`args` are the seeds, `retain_graph`, `create_graph`, the inputs and, from `grad`, `allow_unused`."""
        if torch.compiler.is_compiling() or self._in_engine:
            return original(roots, *args, **kwargs)
        schedule, checker, accumulates = self._schedule, self._checker, kwargs.get("accumulate_grad", False)
        is_followed = self._listener.is_on or self._stepping.follows_gradients
        # A gradient that a library takes for its own ends, such as a Jacobian, may well be zero.
        is_step = not schedule.has_optimizers if accumulates else _is_called_by_user()
        if (is_followed or is_step or not accumulates) and values.is_staging():
            self._session.unjudged("gradients under torch.func or a tracer are not checked")
            return original(roots, *args, **kwargs)
        schedule.requests += 1
        stack = stacks.here().stack if is_step else ()
        if is_step:
            self._session.begin(stack)
        run = self._follow if is_followed else self._run
        result = run(original, roots, args, kwargs)
        if accumulates or is_step:
            checker.loss = roots[0] if len(roots) == 1 and isinstance(roots[0], torch.Tensor) else None
        if accumulates and (optimizer := self._stepping.closure_of) is not None and schedule.is_due(optimizer):
            with self._own_work():
                checker.update(optimizer, stacks.here().stack, strays.parameters(optimizer))
        elif is_step and schedule.is_due(stack):
            with self._own_work():
                if accumulates:
                    checker.backward(stack, values.tensors_in(roots))
                elif all(isinstance(tensor, torch.Tensor) for tensor in (*roots, *args[3])):
                    pairs = list(zip(args[3], result, strict=True))
                    checker.gradients(stack, len(roots), pairs, zeros_asked=bool(args[4]))
        if is_step and isinstance(checker.loss, torch.Tensor):
            checker.loss = None
        return result

    def _follow(self, engine: Callable[..., Any], roots: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a backward pass of which more is noted than that it happened."""
        listener, accumulates = self._listener, kwargs.get("accumulate_grad", False)
        watching: AbstractContextManager[None] = nullcontext()
        with self._own_work():
            self._stepping.before_backward()
            watching = self._schedule.watching(values.tensors_in(roots), accumulates)
        with watching:
            result = self._run(engine, roots, args, kwargs)
        with self._own_work():
            tensors, tape = values.tensors_in(roots), listener.tape
            if not args[1] and listener.is_here and not listener.paused and tensors:
                tape.freeing.append(Pass(stacks.here().stack, [node for node, _ in tape.losses[-len(tensors) :]]))
            self._rules.check()
            self._stepping.after_backward(tensors, accumulates)
        return result

    def _run(self, engine: Callable[..., Any], roots: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._in_engine = True
        try:
            return engine(roots, *args, **kwargs)
        except RuntimeError as error:
            with self._own_work():
                sources = None if kwargs.get("accumulate_grad") else values.tensors_in(args[3])
                self._crash = error, self._explainer.failure(error, stacks.here().stack, len(roots), sources)
            raise
        finally:
            self._in_engine = False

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
        if error is self._schedule.compiled.error and failures.is_cut(error):
            self._crash = None
            self._explainer.repeat_compiled_call()
            error = self._crash[0] if self._crash else error
        if self._crash is not None and _caused(self._crash[0], error):
            with self._own_work():
                self._crash[1]()
        return None

    def flush(self) -> None:
        with self._own_work():
            self._stepping.settle()
            self._schedule.flush()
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
