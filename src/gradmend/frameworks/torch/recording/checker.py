"""Turns an optimizer's step, a call of `autograd.grad` or a bare `backward` into a request for the session."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gradmend.diagnose import stacks
from gradmend.diagnose.flow import Cut, Stack
from gradmend.diagnose.recorder import Request
from gradmend.diagnose.session import Session
from gradmend.frameworks._pace import FIRST_STEPS
from gradmend.frameworks.torch.recording import libraries, sites, values
from gradmend.frameworks.torch.recording.listener import Listener
from gradmend.frameworks.torch.recording.names import Names
from gradmend.frameworks.torch.recording.schedule import Schedule
from gradmend.frameworks.torch.recording.sites import Mark, Site, Step
from gradmend.frameworks.torch.recording.strays import Strays
from gradmend.frameworks.torch.recording.updates import Piles

PILE_STEPS = 7  # at which gradients are compared with those of the step before
_COMPILED_PATIENCE = 2  # steps with no gradient before compiled code is run uncompiled to see why

Pairs = list[tuple[torch.Tensor, torch.Tensor | None]]
"""Sources and their gradients."""


class Checker:
    def __init__(self, session: Session, listener: Listener, names: Names) -> None:
        self._session, self._listener, self._names = session, listener, names
        self.schedule = Schedule(session, listener)
        self.strays = Strays(session, names)
        self.piles = Piles()
        self.loss: torch.Tensor | float | None = None
        """That of the latest backward pass."""
        self.held_back: Request | None = None

    def update(self, optimizer: Any, stack: Stack, tensors: list[Any], gradients: list[Any] | None = None) -> None:
        """An optimizer is about to apply `gradients`, or else each tensor's `grad`."""
        schedule, site = self.schedule, self.schedule.site(optimizer)
        given = zip(tensors, gradients or [tensor.grad for tensor in tensors], strict=True)
        pairs = [(t, gradient) for t, gradient in given if (t.requires_grad or gradient is not None) and t.numel()]
        missing = {id(tensor): tensor for tensor, gradient in pairs if gradient is None}
        is_idle, site.seen_requests = site.seen_requests == schedule.requests, schedule.requests
        if site.is_explained and len(missing) == len(pairs):
            return
        if is_idle and (site.pace.checks or len(missing) == len(pairs)):
            self._idle(optimizer, site, stack)
            return
        step = schedule.step(self._own_losses(self._since_cleared(site.mark, pairs), len(missing) == len(pairs)))
        if step is not None:
            reached = [leaf for leaf in step.leaves(uncut=True) if leaf.requires_grad]
            if self._were_cleared(site, pairs, reached):
                return
            if isinstance(optimizer, torch.optim.Optimizer) and self.strays.look(optimizer, stack, reached):
                site.excused |= {key for key, tensor in missing.items() if self._names.is_orphan(tensor)}
            if len(missing) == len(pairs) and self._trains_a_twin(site, step, tensors, reached):
                return
            if not step.has_compiled_code:  # a gradient that autograd delivered and that is gone was dropped on purpose
                site.excused |= missing.keys() & map(id, reached)
            if len(missing) == len(pairs):
                # Other parameters that do train show that this optimizer may only be waiting for its turn.
                pairs += [(p, p.grad) for p in reached if isinstance(p, nn.Parameter) and p.grad is not None]
                pairs = pairs or [(tensor, None) for tensor in tensors]
        pairs = [
            (tensor, gradient) for tensor, gradient in pairs if gradient is not None or id(tensor) not in site.excused
        ]
        self._judge(site, step, stack, pairs, True, direct=gradients is None, zeros_asked=self._names.unused_expected)

    def _own_losses(self, mark: Mark, is_starved: bool) -> Mark:
        """A loss that another optimizer has stepped on was that one's, if a later loss is there for this one."""
        other = self.schedule.last_update
        is_later = other.tape is mark.tape is self._listener.tape and mark.losses < other.losses < len(
            self._listener.tape.losses
        )
        return replace(mark, losses=other.losses) if is_later and is_starved else mark

    def _trains_a_twin(self, site: Site, step: Step, tensors: list[Any], reached: list[Any]) -> bool:
        """Whether the model only steers, and the loss is computed from a copy of it that no optimizer holds."""
        held, behind = self.strays.held(), set(map(id, step.leaves()))
        twins = [leaf for leaf in reached if isinstance(leaf, nn.Parameter) and id(leaf) not in held]
        shapes = [sorted(tuple(tensor.shape) for tensor in group) for group in (twins, tensors)]
        if not twins or shapes[0] != shapes[1] or not behind.issuperset(map(id, tensors)) or site.fed:
            return False
        site.idle += 1
        self.strays.excuse(twins)
        if site.idle == 2:
            nodes = {step.tape.source(twin) for twin in twins}
            flow = step.tape.flow(step.losses, step.since)
            users = (node for node in flow.nodes[flow.begins :] if any(edge.origin in nodes for edge in node.inputs))
            what, label = "the loss is computed from a copy of the model", "this copy is in no optimizer"
            advice = "compute the prediction with the model that the optimizer holds, and only the target with its copy"
            cut = Cut(
                "unused", "twin", next(users).place.blame[-len(step.losses[-1].place.stack) :], what, label, advice
            )
            self._session.blame(cut, [source.name for source in self._names.sources(tensors)])
            site.is_explained = True
        self.schedule.want(site, site.idle < 2)
        return True

    def _since_cleared(self, mark: Mark, pairs: Pairs) -> Mark:
        """Losses from before `zero_grad` are no part of the step."""
        cleared = [self._listener.cleared(tensor) for tensor, _ in pairs]
        times = [losses for _, tape, losses in filter(None, cleared) if tape is mark.tape and losses > mark.losses]
        is_before_last = mark.tape is not None and times and min(times) < len(mark.tape.losses)
        return replace(mark, losses=min(times)) if is_before_last else mark

    def _were_cleared(self, site: Site, pairs: Pairs, reached: list[Any]) -> bool:
        """Whether every gradient was thrown away after the last backward pass. Once is a skipped batch."""
        tape, fed = self._listener.tape, set(map(id, reached))
        cleared = [self._listener.cleared(tensor) for tensor, _ in pairs if id(tensor) in fed]
        lines = [entry[0] for entry in cleared if entry is not None and entry[1:] == (tape, len(tape.losses))]
        if not cleared or len(lines) < len(cleared):
            return False
        if any(values.norms([gradient for _, gradient in pairs])):  # they have been filled again by hand
            return False
        site.idle += 1
        if site.idle == 3 and not site.fed:
            what, label = "clearing the gradients", "this runs between backward() and step()"
            cut = Cut(
                "state-write",
                "zero_grad",
                lines[0],
                what,
                label,
                "keep the order zero_grad(), backward(), step()",
            )
            self._session.blame(cut, [found.name for found in self._names.sources([tensor for tensor, _ in pairs])])
            site.excused |= fed
        self.schedule.want(site, site.idle < 3)
        return True

    def _idle(self, optimizer: Any, site: Site, stack: Stack) -> None:
        """A step with no gradient taken since the last one. Schedulers and optimizers that wrap others do that."""
        site.idle += not self.schedule.requests
        if site.idle == 3 and type(optimizer).__module__.startswith("torch.optim.") and not self.schedule.requests:
            what, advice = "backward() is never called", "call loss.backward() before optimizer.step()"
            if not self.schedule.compiled.has_run:
                self._session.blame(Cut("unused", "step", stack, what, "there is no gradient to apply", advice))

    def backward(self, stack: Stack, roots: Sequence[torch.Tensor]) -> None:
        site = self.schedule.site(stack)
        step = self.schedule.step(site.mark, len(roots))
        leaves = _leaves(step, roots)
        self._judge(site, step, stack, [(leaf, leaf.grad) for leaf in leaves], False)
        if site.pace.checks < PILE_STEPS:
            self.piles.note([leaf for leaf in leaves if self._listener.read.get(leaf)], None)
        else:
            self.piles.forget(leaves)

    def hold_back(self, roots: Sequence[torch.Tensor]) -> None:
        """Keep the first backward pass, to be judged by itself should no optimizer ever step."""
        step = self.schedule.last_backward
        leaves = _leaves(step, roots)
        norms = values.norms([leaf.grad for leaf in leaves])
        self.held_back = self.request(step, stacks.here().stack, leaves, norms, False)

    def gradients(self, stack: Stack, count: int, pairs: Pairs, **details: Any) -> None:
        """The user has asked for the gradients of `count` values."""
        site = self.schedule.site(stack)
        self._judge(site, self.schedule.step(site.mark, count), stack, pairs, False, **details)

    def _judge(self, site: Site, step: Step | None, stack: Stack, pairs: Pairs, lasting: bool, **details: Any) -> None:
        tensors, norms = [tensor for tensor, _ in pairs], values.norms([gradient for _, gradient in pairs])
        is_one_point = not lasting and not site.pace.checks and all(tensor.numel() == 1 for tensor in tensors)
        keys = [id(tensor) if lasting else index for index, tensor in enumerate(tensors)]
        site.fed.update(key for key, norm in zip(keys, norms, strict=True) if norm)
        is_hidden = self._listener.paused or (step is not None and step.has_compiled_code)
        if is_hidden and not all(norm and math.isfinite(norm) for norm in norms):
            is_patient = site.pace.checks + 1 < _COMPILED_PATIENCE
            self.schedule.compiled.look_inside, step = not is_patient and not site.fed.issuperset(keys), None
        request = self.request(step, stack, tensors, norms, lasting, **details)
        self.loss = values.scalar(self.loss) if isinstance(self.loss, torch.Tensor) else self.loss
        request.loss, request.optimizer = self.loss, site.optimizer
        if step is not None:
            request.has_new_cuts, site.cuts = not step.tape.cuts <= site.cuts, site.cuts | step.tape.cuts
        request.weights = lambda: list(map(values.weight, tensors))
        request.carried = [index for index, each in enumerate(tensors) if self.piles.is_carried(each, site.optimizer)]
        if is_one_point and 0 in norms:  # the slope of a function at one point may well be zero
            request.measure = lambda: None
        is_wanted = bool(pairs) and site.pace.check(request)
        site.pace.checks += not pairs
        if site.pace.checks == FIRST_STEPS:
            self.strays.settle(is_last=False)
        self.schedule.after_check(site, is_wanted)

    def request(
        self, step: Step | None, stack: Stack, tensors: list[Any], norms: list[Any], lasting: bool, **details: Any
    ) -> Request:
        sources = self._names.sources(tensors, lasting)
        barred = {i: self._frozen(t, sources[i].name, stack) for i, t in enumerate(tensors) if not t.requires_grad}
        return sites.request(step, stack, tensors, sources, norms, barred, self.strays.held, **details)

    def _frozen(self, tensor: torch.Tensor, name: str, stack: Stack) -> Cut:
        return libraries.frozen(self._listener.frozen.get(tensor) or self._names.made(tensor)[0].blame or stack, name)


def _leaves(step: Step | None, roots: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """With no optimizer to say what is being trained, the sources are the leaves that the gradient reaches."""
    leaves, own = [leaf for leaf in autograd_leaves(roots) if leaf.grad is not None], set(map(id, roots))
    if step and all(id(leaf) in own for leaf in leaves):  # as after `loss.requires_grad_()`
        return [leaf for leaf in step.leaves() if leaf.requires_grad and id(leaf) not in own] or leaves
    return leaves


def autograd_leaves(roots: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    leaves = [root for root in roots if root.is_leaf]
    pending = [function for root in roots if (function := values.grad_fn(root)) is not None]
    seen = {None, *pending}
    for function in pending:
        leaves += [function.variable] if hasattr(function, "variable") else []
        fresh = dict.fromkeys(earlier for earlier, _ in function.next_functions if earlier not in seen)
        seen.update(fresh)
        pending += fresh
    return leaves
