"""The ops of the recorded steps, as flow nodes. It keeps the peak of each value, not the value."""

import sys
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from gradmend.diagnose import host, roles, stacks
from gradmend.diagnose.causes.overwritten import Write
from gradmend.diagnose.causes.stale_graph import Pass
from gradmend.diagnose.flow import Cut, Edge, Exit, Flow, Node, Place, Role, Stack, ancestors
from gradmend.diagnose.labels import Labels
from gradmend.frameworks.torch.recording import ops, switches, values

_KEY = "gradmend"


class Timeline:
    def __init__(self) -> None:
        self.times: dict[Node, int] = {}
        self.peaks: dict[Node, torch.Tensor | None] = {}
        self.leaves: dict[Node, weakref.ref[torch.Tensor]] = {}
        """Parameters, and other tensors that autograd starts from."""
        self.losses: list[tuple[Node, bool]] = []
        """Each value that was differentiated, and whether by `backward`."""
        self.freeing: list[Pass] = []
        """The backward passes that did not retain their graphs."""
        self.writes: list[Write] = []
        self.cuts: set[Cut | None] = {None}
        self.last_compiled = -1
        """The time of the latest call of compiled code, whose ops are not on the tape."""
        self.made_in_forward: deque[torch.Tensor] = deque(maxlen=8)
        """Kept alive until the optimizer's step, to show that it lacks them."""
        self._layer = ""
        self._fed: set[Node] = set()
        self._exits: list[Exit] = []
        self._latest, self._first, self._aliased = Labels(), Labels(), Labels()

    def __len__(self) -> int:
        return len(self.times)

    def source(self, tensor: torch.Tensor) -> Node | None:
        """The node that a gradient with respect to `tensor` ends at."""
        node: Node | None = self._first.get(tensor) or self.known(tensor)
        return node

    def known(self, tensor: torch.Tensor) -> Node | None:
        function = values.grad_fn(tensor)
        node: Node | None = self._latest.get(tensor)
        return node if function is None else self.made_by(function).get(tensor.output_nr)

    def made_by(self, function: Any) -> dict[int, Node]:
        """The nodes of an autograd function's results, by their number."""
        if hasattr(function, "variable"):
            return {0: self.node(function.variable, Place())}
        nodes: dict[int, Node] = function.metadata.get(_KEY, {})
        return {number: node for number, node in nodes.items() if node in self.times}

    def node(self, tensor: torch.Tensor, place: Place) -> Node:
        """The node of `tensor`, made now if this is the first sight of it."""
        node, function = self.known(tensor), values.grad_fn(tensor)
        if node is None and function is not None:
            # Compiled or scripted code made it. Autograd's own graph says what from.
            earlier = [self._latest.get(tensor)] if self._latest.get(tensor) else []
            edges = [Edge(origin) for origin in (*self._behind(function), *earlier)]
            node = self._add(Node(function.name().rpartition("Backward")[0] or "op", place, edges), tensor)
        elif node is None and isinstance(tensor, nn.Parameter):
            node = self._add(Node("parameter", Place(), role=Role.VARIABLE), tensor)
        elif node is None:
            node = self._constant(tensor, place)
        if function is None and _is_leaf(tensor) and self._first.get(tensor) is None:
            self._first.put(tensor, node)
            self.leaves[node] = weakref.ref(tensor)
            self._fed.add(node)
        return node

    def _constant(self, tensor: torch.Tensor, place: Place) -> Node:
        node = Node("constant", place, role=Role.CONSTANT)
        if self._exits and (numbers := values.array(tensor)) is not None:
            node.digest, node.coarse = host.digest(numbers), host.is_coarse(numbers)
        return self._add(node, tensor)

    def _behind(self, function: Any) -> Iterator[Node]:
        pending, seen = [function], {function}
        while pending:
            for earlier, number in pending.pop().next_functions:
                if earlier is not None and (node := self.made_by(earlier).get(number)) is not None:
                    yield node
                elif earlier is not None and earlier not in seen:
                    seen.add(earlier)
                    pending.append(earlier)

    def _add(self, node: Node, tensor: torch.Tensor | None) -> Node:
        self.times[node] = len(self.times)
        if any(edge.origin in self._fed for edge in node.inputs):
            self._fed.add(node)
        if tensor is not None:
            node.dtype, node.shape = values.dtype_name(tensor), None if tensor.is_nested else tuple(tensor.shape)
            self.peaks[node] = values.peak(tensor)
            self._latest.put(tensor, node)
            if (function := values.grad_fn(tensor)) is not None:
                function.metadata.setdefault(_KEY, {})[tensor.output_nr] = node
        return node

    def is_computed(self, tensor: torch.Tensor) -> bool:
        """Whether an op made `tensor` from some leaf. A plain copy of one, as `deepcopy` makes, does not count."""
        node = self.known(tensor)
        while node is not None and node.role is Role.MOVE and node.inputs:
            node = node.inputs[0].origin
        return node in self._fed and node not in self.leaves

    def _matters(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad or isinstance(tensor, nn.Parameter) or self._latest.get(tensor) is not None

    def before(self, inputs: Sequence[torch.Tensor]) -> tuple[Place, list[tuple[Node, bool]]] | None:
        """Each input's node and whether autograd follows it. None if the op has no bearing on any gradient."""
        if not self._exits and not any(map(self._matters, inputs)):
            return None
        place = stacks.here()
        # A module's own ops, between those of its children, join the child before, or the picture would be a knot.
        if not self._layer.startswith((f"{place.layer}.", f"{place.layer}/")):
            self._layer = place.layer
        place = place._replace(layer=self._layer)
        return place, [(self.node(tensor, place), tensor.requires_grad) for tensor in inputs]

    def op(
        self,
        name: str,
        place: Place,
        inputs: list[tuple[Node, bool]],
        output: torch.Tensor,
        numbers: Iterable[Any] = (),
    ) -> Node:
        """Record one result. `numbers` are the op's Python operands, which may have come out of a tensor."""
        op = ops.plain_name(name)
        read = [pair for index, pair in enumerate(inputs) if ops.reads_value(op, index)]
        if not read:
            return self._constant(output, place)
        edges = [Edge(origin, self._cut(op, place, origin, live, output)) for origin, live in read]
        self.cuts.update(edge.cut for edge in edges)
        for number in numbers if self._exits and roles.role(op) is not Role.MOVE else ():
            constant = Node("constant", place, role=Role.CONSTANT, digest=host.digest(number), zero=not np.any(number))
            constant.shape, constant.coarse = np.shape(number), host.is_coarse(number)
            edges.append(Edge(self._add(constant, None)))
        return self._add(Node(op, place, edges, roles.role(op)), output)

    def _cut(self, op: str, place: Place, origin: Node, live: bool, output: torch.Tensor) -> Cut | None:
        if origin not in self._fed or not _is_float(origin):
            return None
        if op == "Parameter":
            return ops.written(op, place.blame)
        if ops.is_discrete(op) and (cut := switches.draw(place.blame)) is not None:
            return cut
        if not values.is_float(output) or ops.is_discrete(op):
            return ops.discrete(op, place.blame, origin.dtype, values.dtype_name(output))
        if op in ops.ALIASES or (op in ("Variable", "grad") and live and values.grad_fn(output) is None):
            return ops.detached(op, place.blame)
        if op in ops.COPIES and values.grad_fn(output) is None:
            return ops.copied(op, place.blame)
        if live and not torch.is_grad_enabled():
            return switches.cut(place.blame)
        if live and not output.requires_grad:
            return ops.no_derivative(op, place.blame)
        return None

    def note_alias(self, output: torch.Tensor, tensor: torch.Tensor) -> None:
        """`output` shares its memory with `tensor`, and autograd does not know."""
        self._aliased.put(output, weakref.ref(self._owner(tensor)))

    def _owner(self, tensor: torch.Tensor) -> torch.Tensor:
        base = tensor if tensor._base is None else tensor._base
        reference = self._aliased.get(base)
        owner = reference() if reference is not None else None
        return base if owner is None else owner

    def note_write(self, op: str, stack: Stack, target: torch.Tensor) -> None:
        """`target` is about to be changed in place."""
        if not target.is_inference() and (memory := values.memory(target)) is not None:
            size = (target if target._base is None else target._base).numel()
            self.writes.append(Write(op, stack, len(self), memory, target._version, size))

    def write(
        self,
        name: str,
        place: Place,
        inputs: list[tuple[Node, bool]],
        target: torch.Tensor,
        numbers: Iterable[Any] = (),
    ) -> None:
        """Record an op that changed `target`, which is also its first input."""
        owner = self._owner(target)
        if _is_leaf(owner) and values.grad_fn(owner) is None and name != "detach_":
            old = self.node(owner, place)
            computed = [origin for origin, _ in inputs[1:] if origin in self._fed and origin is not old]
            if computed:
                cut = ops.written(ops.plain_name(name), place.blame)
                edges = [Edge(old), *(Edge(origin, cut) for origin in computed)]
                self._add(Node(cut.op, place, edges, Role.MOVE), owner)
            return
        old = self._latest.get(owner)
        node = self.op(name, place, inputs, target, numbers)
        if node.inputs and (own := node.inputs[0].cut) and own.cause == "outside-tape" and target.requires_grad:
            node.inputs[0].cut = None  # the tensor keeps the history that it had
        if owner is not target:
            self._add(Node("write", place, [Edge(origin) for origin in (old, node) if origin]), owner)

    def leave(self, name: str, tensor: torch.Tensor) -> None:
        """A value has been turned into a Python or NumPy one."""
        if not self._matters(tensor) or stacks.is_in_gradmend(sys._getframe()):
            return
        place = stacks.here()
        node = self.node(tensor, place)
        if node in self._fed:
            cut = ops.left(ops.plain_name(name), place.blame) if values.is_float(tensor) else None
            node = _undetached(node, place) if cut is not None or name in ("numpy", "__array__") else node
            self.cuts.add(cut)
            self._exits.append(Exit(node, place, len(self), cut, values.digest(tensor)))

    def flow(self, losses: Sequence[Node], since: int) -> Flow:
        """Everything behind the losses, and behind the values that have left PyTorch since that time."""
        exits = self._exits[bisect_left(self._exits, since, key=lambda exit_: exit_.time) :]
        nodes = sorted(ancestors([*losses, *(exit_.node for exit_ in exits)]), key=self.times.__getitem__)
        exits = [replace(exit_, time=bisect_left(nodes, exit_.time, key=self.times.__getitem__)) for exit_ in exits]
        return Flow(nodes, exits, list(losses), begins=bisect_left(nodes, since, key=self.times.__getitem__))


def _is_leaf(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor._base is None)


def _is_float(node: Node) -> bool:
    return "float" in node.dtype or "complex" in node.dtype


def _undetached(node: Node, place: Place) -> Node:
    """`x.detach().cpu().numpy()` and `model.predict(x)` are one cut each, and that is the exit."""
    copy = node
    while copy.role is Role.MOVE and copy.inputs:
        edge = copy.inputs[0]
        if edge.cut is not None and edge.cut.cause != "stop-gradient":
            break
        copy = edge.origin
        node = copy if edge.cut is not None else node
    depth = len(place.stack)
    pending = [node]
    seen = {node}
    while pending and depth:
        inner = pending.pop()
        for edge in inner.inputs if inner.place.stack[-depth:] == place.stack else ():
            if edge.cut is not None and edge.cut.cause == "outside-tape" and edge.cut.stack == inner.place.blame:
                edge.cut = None
            if edge.origin not in seen:
                seen.add(edge.origin)
                pending.append(edge.origin)
    return node
