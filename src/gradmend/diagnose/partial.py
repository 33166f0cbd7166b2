"""Finds partial cuts: those that leave every weight some gradient, and the wrong one.

People cut on purpose all the time, for targets, baselines, rewards and truncated recurrences. So each search here
asks what the cut value is used for.
"""

import ast
from collections.abc import Iterator
from dataclasses import replace

from gradmend.diagnose import search, source
from gradmend.diagnose.flow import Cut, Edge, Flow, Node, Role, ancestors, descendants, leaf
from gradmend.diagnose.roles import usual_name
from gradmend.diagnose.search import Routes, Verdict

_DELIBERATE = ("stop-gradient", "outside-tape")
_LEAVING = ("left-framework", "python-callback")
_SIZES = ("norm", "std", "var", "sqrt")  # dividing by one of these as a number loses most of the slope
_MOST_CUTS = 16
_MOST_SEARCHES = 64


def cuts(flow: Flow) -> list[Verdict]:
    if not any(edge.cut for node in flow.nodes[flow.begins :] for edge in node.inputs):
        return []
    step = _Step(flow)
    found = [*step.dead_terms(), *step.round_trips(), *step.draws()]
    return list({verdict.cut: verdict for verdict in reversed(found)}.values())[::-1]


def _marked(verdict: Verdict, kind: str) -> Verdict:
    return replace(verdict, cut=replace(verdict.cut, facts={**verdict.cut.facts, "partial": kind}))


def _is_scalar(node: Node) -> bool:
    while node.role is Role.MOVE and node.inputs and usual_name(node.op) == "unsqueeze":
        node = node.inputs[0].origin
    return all(size == 1 for size in node.shape or ())


class _Step:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._sources = {index: node for index, node in enumerate(flow.sources) if node is not None}
        self._earlier = set(flow.nodes[: flow.begins])
        self._useful = ancestors(flow.losses, uncut=True)
        self._live = descendants(flow, flow.sources, uncut=True)
        # Another optimizer's weights count too: a critic's loss is rightly dead for the generator.
        variables = [*flow.sources, *({node for node in flow.nodes if node.role is Role.VARIABLE} - flow.untrained)]
        self._trainable = descendants(flow, variables, uncut=True)
        self._summed, self._terms = search.terms(flow, variables)

    def _cut_edges(self, causes: tuple[str, ...]) -> Iterator[tuple[Edge, Cut, Node]]:
        """The cuts of this step by which a value that has a gradient loses it, one for each line."""
        seen: set[Cut] = set()
        for node in self._flow.nodes[self._flow.begins :]:
            for edge in node.inputs:
                cut = edge.cut
                if cut is None or cut.cause not in causes or cut in seen or len(seen) >= _MOST_SEARCHES:
                    continue
                if edge.origin in self._live and cut.certain and cut.doubt <= 1:
                    seen.add(cut)
                    yield edge, cut, node

    def _verdict(self, cut: Cut, behind: set[Node], after: Node, kind: str) -> Verdict:
        return _marked(
            Verdict(cut, [i for i, node in self._sources.items() if node in behind], after.place.layer), kind
        )

    def dead_terms(self) -> Iterator[Verdict]:
        """A term of the loss that depends on the weights and has no gradient."""
        summed, terms = self._summed, self._terms
        dead = [term for term in terms if term not in self._trainable and term not in self._earlier]
        alive = [term for term in terms if term in self._live]
        dead = dead[:_MOST_CUTS] if alive else []
        # A baseline, or a hard value that borrows the slope of a soft one.
        copies = [term for term in dead if any(node in summed and node in self._live for node in _linear_in(term))]
        # In `hard + soft - stop(soft)`, the hard value need not be made from the soft one.
        borrowing = {term.shape for term in copies if not _is_scalar(term)}
        behind_live = ancestors(alive) if dead else set()
        for term in (term for term in dead if term not in copies and term.shape not in borrowing):
            is_shift = _is_scalar(term) and term in behind_live  # as the maximum is in a log-softmax
            if is_shift or self._is_only_an_operand(term, alive):
                continue
            behind = self._behind_in_step(term)
            starts = {index: node for index, node in self._sources.items() if node in behind}
            verdicts = Routes([term]).verdicts(starts, [node for node in self._flow.nodes if node in behind])
            on_the_way = {edge.cut for node in behind for edge in node.inputs if edge.cut and edge.cut.certain}
            verdicts = [verdict for verdict in verdicts if verdict.cut in on_the_way and verdict.cut.doubt <= 1]
            accidents = [v for v in verdicts if v.cut.cause not in _DELIBERATE and not v.cut.may_be_meant]
            if not accidents and self._serves_live_terms({verdict.cut for verdict in verdicts}, behind_live):
                continue
            yield from (_marked(verdict, "term") for verdict in _likeliest(accidents or verdicts))

    def _is_only_an_operand(self, term: Node, alive: list[Node]) -> bool:
        """Whether it joins the sum only inside a call that also makes a live term of it, as a surrogate does."""
        after = descendants(self._flow, [term])
        dead = (after & self._summed) - self._live
        joins = {node.place.stack for node in self._summed & self._live if any(e.origin in dead for e in node.inputs)}
        return bool(joins) and joins <= {node.place.stack for node in alive if node in after}

    def _behind_in_step(self, term: Node) -> set[Node]:
        """What `term` was computed from in this step, leaving out what only steered a branch."""
        found, pending = {term}, [term]
        while pending:
            node = pending.pop()
            for edge in node.inputs:
                is_stale = edge.origin in self._earlier and leaf(edge.origin).role is not Role.VARIABLE
                steers = node.role is Role.CONSTANT and edge.origin.dtype == "bool" and _is_scalar(edge.origin)
                if edge.origin not in found and not is_stale and not steers:
                    found.add(edge.origin)
                    pending.append(edge.origin)
        return found

    def _serves_live_terms(self, found: set[Cut], behind_live: set[Node]) -> bool:
        """The entropy of a detached target is constant because the target is."""
        return any(edge.cut in found for node in behind_live for edge in node.inputs)

    def round_trips(self) -> Iterator[Verdict]:
        """A value of the forward pass that leaves the framework, and comes back into the same pass."""
        for edge, cut, entry in self._cut_edges(_LEAVING):
            if entry not in self._useful or entry.coarse or "float" not in entry.dtype:
                continue
            behind = ancestors([edge.origin], uncut=True)
            is_same_pass = any(node in self._useful and self._is_activation(node) for node in behind)
            joins = self._joins(entry) if is_same_pass else ()
            if any(self._is_forward_use(cut, edge.origin, behind, *join) for join in joins):
                yield self._verdict(cut, behind, entry, "round-trip")

    def _is_activation(self, node: Node) -> bool:
        return node in self._live and leaf(node).role is not Role.VARIABLE and bool(node.inputs)

    def _joins(self, entry: Node) -> Iterator[tuple[Node, Node, Node]]:
        """Where what is made from `entry` first meets a gradient: the op, the operand without and the one with."""
        dead = {entry}
        for node in self._flow.nodes:
            operands = [edge.origin for edge in node.inputs if edge.cut is None]
            given = next((operand for operand in operands if operand in dead), None)
            if given is None or node not in self._useful:
                continue
            if node in self._live:
                yield node, given, next(operand for operand in operands if operand in self._live)
            else:
                dead.add(node)

    def _is_forward_use(self, cut: Cut, left: Node, behind: set[Node], join: Node, dead: Node, live: Node) -> bool:
        name, after = usual_name(join.op), descendants(self._flow, [join], uncut=True) & self._useful
        sources = set(self._sources.values())
        weights = {leaf(edge.origin) for node in after for edge in node.inputs if _is_layer(node)} & sources
        if not weights.isdisjoint(behind):
            return False  # it comes round to the weights that made it: a recurrence, or the world's answer to an action
        if cut.op == "grad":  # a derivative in the residual of an equation
            return join.role is Role.ADD and not weights and not _is_scalar(dead) and self._is_activation(live)
        if _is_scalar(left) or _is_scalar(dead):
            is_size = usual_name(leaf(left).op) in _SIZES or (leaf(left).role is Role.REDUCE and _is_scalar(join))
            is_balance = _is_scalar(left) and (left in self._useful or leaf(left) in self._useful)
            if not _is_scalar(left):
                is_size = _is_scalar(dead) and any(getattr(node, "attr", "") in _SIZES for node in _syntax(cut, dead))
            is_divisor = name == "div" or (name == "add" and _is_scalar(join) and _is_divisor(join, after))
            return is_size and is_divisor and not is_balance
        if _is_layer(join) and leaf(live) in sources:
            return True
        if join.role is Role.ADD and self._is_straight_through(cut, left, dead):
            return False
        is_same_size = dead.shape == left.shape
        return (name == "concat" and bool(weights)) or (is_same_size and (bool(weights) or name == "add"))

    def _is_straight_through(self, cut: Cut, left: Node, dead: Node) -> bool:
        """Whether the value's own copy is subtracted, in the framework or outside it, so that only its slope stays."""
        operands = (node.inputs[-1].origin for node in self._useful if usual_name(node.op) == "sub" and node.inputs)
        if any(edge.cut and edge.origin is left for operand in operands for edge in operand.inputs):
            return True
        syntax = _syntax(cut, dead)
        copies = {source.assigned_name(cut.stack[0]), ast.unparse(source.enclosing(cut.stack[0])[-1])} if syntax else ()
        differences = (node for node in syntax if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub))
        return any(ast.unparse(node.right) in copies for node in differences)

    def draws(self) -> Iterator[Verdict]:
        """A draw that could have been reparameterised, and that the loss uses with no score function to make up."""
        for _, cut, _ in self._cut_edges(("discrete-op",)):
            if not cut.facts.get("reparameterisable"):
                continue
            edges = [(each.origin, node) for node in self._flow.nodes for each in node.inputs if each.cut == cut]
            behind = ancestors([origin for origin, _ in edges], uncut=True) & self._live
            drawn = descendants(self._flow, [node for _, node in edges])
            draw = [node for node in drawn if node.place.stack == cut.stack or node.place.blame == cut.stack]
            is_free = not any(map(_is_layer, behind))  # the weights are the distribution's parameters themselves
            if not any(node in self._useful for node in behind if is_free or self._is_activation(node)):
                continue
            scores = descendants(self._flow, self._densities(drawn, behind), uncut=True)
            if self._is_pathwise(draw, scores) and not any(_weighs_score(node, scores, drawn) for node in scores):
                yield self._verdict(cut, behind, edges[0][1], "draw")

    def _densities(self, drawn: set[Node], behind: set[Node]) -> Iterator[Node]:
        """The ops that compare a draw with the parameters that it was drawn from, as a log-probability does."""
        trunk = ancestors(edge.origin for node in behind if _is_layer(node) for edge in node.inputs)
        own = descendants(self._flow, behind - trunk, uncut=True)
        for node in drawn & self._useful:
            operands = [edge.origin for edge in node.inputs if edge.cut is None]
            if not _is_layer(node) and any(each in own and each not in drawn for each in operands):
                yield node

    def _is_pathwise(self, draw: list[Node], scores: set[Node]) -> bool:
        """Whether the draw reaches a term of the loss other than through its own log-probability."""
        reached = set(draw)
        for node in self._flow.nodes:
            if node not in scores and any(edge.origin in reached and edge.cut is None for edge in node.inputs):
                reached.add(node)
        return not reached.isdisjoint(self._summed)


def _syntax(cut: Cut, entry: Node) -> list[ast.AST]:
    """The code that a value went through outside the framework."""
    return source.between(cut.stack[0], entry.place.stack[0]) if cut.stack and entry.place.stack else []


def _linear_in(term: Node) -> Iterator[Node]:
    """The values that `term` would be linear in, if nothing were cut."""
    pending, seen = [term], {term}
    while pending:
        yield (node := pending.pop())
        if node.role in (Role.ADD, Role.MOVE, Role.REDUCE, Role.SCALE, Role.CONSTANT) and not _is_layer(node):
            fresh = {edge.origin for edge in node.inputs if edge.cut is None or edge.cut.cause != "discrete-op"} - seen
            seen |= fresh
            pending += fresh


def _likeliest(verdicts: list[Verdict]) -> list[Verdict]:
    """A cast or a comparison beside a real cut is only a mask."""
    return [verdict for verdict in verdicts if not verdict.cut.minor] or verdicts


def _is_layer(node: Node) -> bool:
    """Whether the op applies a weight of its own to its input."""
    has_weight = any(leaf(edge.origin).role is Role.VARIABLE and not _is_scalar(edge.origin) for edge in node.inputs)
    is_product = usual_name(node.op) in ("matmul", "conv")
    return has_weight and (is_product or (node.role is Role.OTHER and len(node.inputs) > 2))


def _is_divisor(node: Node, after: set[Node]) -> bool:
    """Whether `node`, give or take a constant, is what something is divided by."""
    sums = {node} | {each for each in after if each.role is Role.ADD and any(e.origin is node for e in each.inputs)}
    return any(usual_name(each.op) == "div" and each.inputs[-1].origin in sums for each in after)


def _weighs_score(node: Node, scores: set[Node], drawn: set[Node]) -> bool:
    """Whether this multiplies a log-probability by a reward."""
    others = [edge.origin for edge in node.inputs if edge.origin not in scores]
    has_score = len(others) < len(node.inputs)
    return usual_name(node.op) == "mul" and has_score and any(each in drawn or not _is_scalar(each) for each in others)
