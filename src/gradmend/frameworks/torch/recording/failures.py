"""Explains a backward pass that raised, and a `.grad` that the user reads and that is None."""

import ast
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gradmend.diagnose import source, stacks
from gradmend.diagnose.flow import Cut, Stack
from gradmend.diagnose.session import Session
from gradmend.frameworks.torch.recording import crashes, ops, strays, switches, values
from gradmend.frameworks.torch.recording.checker import Checker
from gradmend.frameworks.torch.recording.names import Names
from gradmend.frameworks.torch.recording.sites import Step
from gradmend.frameworks.torch.recording.slopes import RULE_ADVICE

_NO_PATH = ("does not require grad", "not have been used in the graph", "No gradients provided for any variable")


def is_cut(error: BaseException) -> bool:
    return any(words in str(error) for words in _NO_PATH)


class FailureExplainer:
    def __init__(self, session: Session, checker: Checker, names: Names) -> None:
        self._session, self._checker, self._names = session, checker, names
        self._schedule = checker.schedule
        self._asked: set[Stack] = set()

    def failure(self, error: Exception, stack: Stack, count: int, inputs: list[Any] | None) -> Callable[[], None]:
        """The script may handle the error, so the result is to be called only if it ends the run."""
        step, self._schedule.has_failed = self._schedule.latest(count), True
        running = step.slopes.running if step else None
        if step is not None:
            del step.tape.losses[-count:]
            self._names.sources(inputs or step.leaves(), False)  # while the user's frames can still name them

        spoiled = crashes.explain(error, step, stack)
        if step is None and is_cut(error) and not torch.is_grad_enabled():
            spoiled = switches.cut(stack)

        def explain() -> None:
            if spoiled is not None:
                self._session.blame(spoiled)
            elif is_cut(error):
                self._no_path(self._uncompiled(step) if step and step.has_compiled_code else step, stack, inputs)
            elif "derivative for" in str(error) and "is not implemented" in str(error):
                cut = (
                    ops.no_derivative(running.op, running.place.blame) if running else ops.no_derivative("an op", stack)
                )
                self._session.blame(replace(cut, certain=running is not None))
            elif "You must implement either the backward or vjp" in str(error):
                where, what = running.place.blame if running else stack, "an autograd.Function has no backward"
                self._session.blame(Cut("bad-custom-gradient", "backward", where, what, help=RULE_ADVICE))

        return explain

    def _no_path(self, step: Step | None, stack: Stack, inputs: list[Any] | None) -> None:
        if step is None or not (tensors := inputs or self._trained(step)):
            self._session.blame(replace(_unwatched(stack), certain=step is not None))
            return
        reached = {id(leaf) for leaf in step.leaves(uncut=True) if leaf.requires_grad}
        self._search(step, stack, [tensor for tensor in tensors if id(tensor) not in reached])

    def _search(self, step: Step, stack: Stack, tensors: list[Any]) -> None:
        self._session.check(self._checker.request(step, stack, tensors, [None] * len(tensors), False))

    def _trained(self, step: Step) -> list[Any]:
        """The leaves that a failed backward pass was most likely meant for."""
        leaves = step.leaves()
        held = [p for optimizer in self._checker.strays.optimizers for p in strays.parameters(optimizer)]
        known, watched = set(map(id, held)), [leaf for leaf in leaves if leaf.requires_grad]
        return next(filter(None, ([leaf for leaf in watched if id(leaf) in known], watched, leaves, held)), [])

    def _uncompiled(self, step: Step) -> Step:
        """The script has died, so its compiled call can be run again, in sight."""
        outputs = values.tensors_in(self.repeat_compiled_call())
        if outputs and not any(output.requires_grad for output in outputs):
            return replace(step, losses=list(filter(None, map(step.tape.known, outputs))))
        return step

    def repeat_compiled_call(self) -> Any:
        with suppress(Exception), torch._C._EnableTorchFunction(), torch.enable_grad():
            return self._schedule.compiled.last_call and self._schedule.compiled.last_call()
        return None

    def missing_gradient(self, tensor: torch.Tensor) -> None:
        """`tensor.grad` has been read, and it is None."""
        step, is_variable = self._schedule.last_backward, isinstance(tensor, nn.Parameter)
        if step is None or (is_variable and (self._schedule.has_optimizers or not tensor.requires_grad)):
            return
        stack = stacks.here().stack
        if stack in self._asked or step.has_compiled_code or not _is_used_as_gradient(stack):
            return
        node, cut = step.tape.source(tensor), None
        if not tensor.is_leaf and node is not None and node in step.behind():
            advice = "call retain_grad() on it; to train it, make it a leaf last and update it in place under no_grad"
            cut = Cut("not-watched", node.op, node.place.blame, "it is not a leaf", "this result keeps no grad", advice)
        elif not tensor.requires_grad and node in step.behind() and not step.tape.is_computed(tensor):
            cut = _unwatched(stack)
        elif tensor.requires_grad and node in step.behind() and all(tensor is not t for t in step.leaves(uncut=True)):
            self._search(step, stack, [tensor])
        if cut is not None:
            self._asked.add(stack)
            self._session.blame(cut, [self._names.sources([tensor], False)[0].name])


def _unwatched(stack: Stack) -> Cut:
    what, label = "what is differentiated does not require grad", "autograd recorded no graph for this"
    return Cut("not-watched", "grad", stack, what, label, "call x.requires_grad_() before x is used")


def _is_used_as_gradient(stack: Stack) -> bool:
    """Whether the user's own line reads `.grad`, in a block that never asks whether anything is None."""
    chain = source.enclosing(stack[0]) if stack else []
    if len(chain) < 2 or getattr(chain[-1], "attr", "") != "grad":
        return False
    scope = next((node for node in reversed(chain) if isinstance(node, (ast.FunctionDef, ast.For))), chain[1])
    return not any(isinstance(part, (ast.Is, ast.IsNot, ast.Assert)) for part in ast.walk(scope))
