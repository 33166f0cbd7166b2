"""Finds the sums, products and extremes that a loop spells as load, combine and store.

Each becomes a `store` with `how` (a key of `COMBINERS`), which combines its value with what is there and so
reads nothing. An extreme has `last` (a tie goes to the newcomer) and `compares` (a NaN never wins). One that
compares has a result: whether the newcomer won. The captured graph is not changed.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from gradmend.compiler.backends.framework.reductions import COMBINERS, neutral
from gradmend.compiler.ir.dependence import accesses
from gradmend.compiler.ir.graph import Block, Branch, Graph, Index, Loop, Op, Span, Value, ops_in, whole
from gradmend.compiler.ir.ops.structural import result_types
from gradmend.compiler.ir.sizes import Dim, Term, atoms, symbol, values_in
from gradmend.compiler.ir.types import BOOL, DType
from gradmend.compiler.transforms.simplify import prune, written_in

_HOWS = {name: how for how, name in COMBINERS.items()} | {"subtract": "sum", "divide": "prod"}
_DEEPEST_CHAIN = 64
_ALL = {"index": (), "how": "all"}
# For each value that equals a region of a buffer, that buffer and region.
Contents = dict[Value, tuple[Value, Index]]


def prepared(graph: Graph) -> Block:
    rewriter = _Rewriter(graph)
    body: Block = []
    for node in graph.body:
        body += [node] if isinstance(node, Op) else rewriter.construct(node)
    prune(body, graph.outputs)
    return body


def _op(block: Block, name: str, *operands: Value, **params: Any) -> Value:
    (made,) = (Value(*each) for each in result_types(name, operands, params))
    made.is_buffer = name == "alloc"
    block.append(Op(name, operands, (made,), params))
    return made


def _number(block: Block, number: Any, dtype: DType) -> Value:
    return _op(block, "const", value=np.asarray(number, dtype))


def _touches(block: Block, buffer: Value) -> list[Op]:
    return [op for op in ops_in(block) if op.operands[:1] == (buffer,)]


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.made = {result: op for op in ops_in(graph.body) for result in op.results}
        self.before: Block = []
        self.after: Block = []
        self.watchers: list[Value] = []

    def construct(self, node: Loop | Branch) -> Block:
        self.before, self.after = [], []
        body = self.block([node], {})
        return [*self.before, *body, *self.after]

    def block(self, block: Block, contents: Contents) -> Block:
        out: Block = []
        for node in block:
            if isinstance(node, Loop):
                changed = written_in(node.body)
                kept = {value: place for value, place in contents.items() if place[0] not in changed}
                out.append(self.loop(node, kept))
            elif isinstance(node, Branch):
                then, otherwise = (self.block(arm, dict(contents)) for arm in (node.then, node.otherwise))
                out.append(replace(node, then=then, otherwise=otherwise))
            elif node.name == "require":
                out += self.deferred(node)
            elif node.name == "store":
                out += self.store(node, contents)
            else:
                out.append(self.logical(node) if node.name == "where" and node.result.kind == "bool" else node)
            if changed := written_in([node]):
                contents = {value: place for value, place in contents.items() if place[0] not in changed}
            if isinstance(node, Op) and node.name in ("load", "store") and node.operands[0].is_buffer:
                contents[(*node.operands, *node.results)[1]] = (node.operands[0], node.params["index"])
        return self.contests(out)

    def logical(self, op: Op) -> Op:
        """Python's `and` and `or`, which capture spells with `where`."""
        test, a, b = op.operands
        for name, settled, other, outcome in (("logical_or", a, b, True), ("logical_and", b, a, False)):
            known = self.made.get(settled)
            is_outcome = known is not None and known.name == "const" and np.array_equal(known.params["value"], outcome)
            if settled is test or is_outcome:
                self.made[op.result] = replace(op, name=name, operands=(test, other))
                break
        return self.made[op.result]

    def loop(self, loop: Loop, contents: Contents) -> Loop:
        if loop.count is not None or loop.running is None:
            return _privatised(replace(loop, body=self.block(loop.body, contents)))
        # A failed check must end a `while`, which with clamped indices might never end by itself.
        body: Block = []
        self.watchers.append(_op(body, "alloc", _number(body, True, BOOL), shape=()))
        body += self.block(loop.body, contents)
        body.append(Op("store", (loop.running, _op(body, "load", self.watchers.pop(), index=())), (), _ALL))
        return _privatised(replace(loop, body=body))

    def deferred(self, check: Op) -> Block:
        """A check inside a construct is noted, and raises after it."""
        passed = _op(self.before, "alloc", _number(self.before, True, BOOL), shape=())
        self.after.append(replace(check, operands=(_op(self.after, "load", passed, index=()),)))
        block: Block = []
        (holds,) = check.operands
        holds = _op(block, "reduce", holds, how="all", axes=tuple(range(len(holds.shape)))) if holds.shape else holds
        return [*block, *(Op("store", (flag, holds), (), _ALL) for flag in (passed, *self.watchers))]

    def store(self, op: Op, contents: Contents) -> Block:
        buffer, value = op.operands
        place = (buffer, op.params["index"])
        present = {each for each, where in contents.items() if where == place}
        if value in present:
            return []
        source = self.made.get(value)
        if source is not None and source.name == "where" and source.operands[2] in present:
            condition, new, _ = source.operands
            if not condition.shape:
                return [Branch(condition, self.store(replace(op, operands=(buffer, new)), contents), [], op.site)]
        if source is not None and source.name == "where" and source.operands[1] in present:
            # Python's `max(new, best)`.
            test, old, new = self.made.get(source.operands[0]), *source.operands[1:]
            if test is not None and test.name == "less" and set(test.operands) == {old, new}:
                params = {**op.params, "how": "max" if test.operands[0] is new else "min", "last": True}
                return [replace(op, operands=(buffer, new), params=params)]
        for how in COMBINERS if present and source is not None else ():
            block: Block = []
            if isinstance(change := self.change(block, value, present, how, _DEEPEST_CHAIN), Value):
                return [*block, replace(op, operands=(buffer, change), params={**op.params, "how": how})]
        if source is not None and source.name in ("maximum", "minimum") and source.operands[1] in present:
            params = {**op.params, "how": _HOWS[source.name], "last": True}
            return [replace(op, operands=(buffer, source.operands[0]), params=params)]
        return [op]

    def change(self, block: Block, value: Value, present: set[Value], how: str, fuel: int) -> Value | bool:
        """What `value` combines with the present contents: True for nothing, False if it is no such combination."""
        op = self.made.get(value)
        if value in present or op is None or not fuel:
            return value in present
        if op.name == "size":
            return _counted(block, op.params["dim"], present, how)
        if op.name == "where":
            sides = [self.change(block, side, present, how, fuel // 2) for side in op.operands[1:]]
            if False in sides:
                return False
            nothing = _number(block, neutral(how, value.dtype), value.dtype)
            return _op(block, "where", op.operands[0], *(s if isinstance(s, Value) else nothing for s in sides))
        if _HOWS.get(op.name) != how or (value.kind == "bool") != (how in ("any", "all")):
            return False
        commutes = op.name in ("add", "multiply", "logical_and", "logical_or")
        for old, new in (op.operands, op.operands[::-1])[: 1 + commutes]:
            so_far = self.change(block, old, present, how, fuel - 1 if old is op.operands[0] else fuel // 2)
            if isinstance(so_far, Value):
                return _op(block, op.name, so_far, new)
            if so_far and op.name == "subtract":
                return _op(block, "negative", new)
            if so_far:
                return _op(block, "divide", _number(block, 1, new.dtype), new) if op.name == "divide" else new
        return False

    def contests(self, block: Block) -> Block:
        """`if new > best: best = new` as one op, which stands where the comparison did."""
        for branch in [node for node in block if isinstance(node, Branch) and not node.otherwise]:
            test = self.made.get(branch.condition)
            if test is None or test not in block:
                continue
            for guard, compared in _readings(test):
                for store in [node for node in branch.then if isinstance(node, Op) and node.name == "store"]:
                    if test in block and (params := self.contest(block, self.made.get(compared), store)):
                        contest = Op("store", store.operands, test.results, params, store.site)
                        block[block.index(test)] = Branch(guard, [contest], []) if guard else contest
                        branch.then.remove(store)
        return block

    def contest(self, block: Block, test: Op | None, store: Op) -> dict[str, Any] | None:
        buffer, new = store.operands
        if test is None or test.name not in ("less", "less_equal") or "how" in store.params or new.shape:
            return None
        load, *others = _touches(block, buffer)
        if others != [store] or load not in block or load.name != "load" or load.params != store.params:
            return None
        how = {(load.result, new): "max", (new, load.result): "min"}.get(test.operands)  # type: ignore[arg-type]
        return {**store.params, "how": how, "last": test.name == "less_equal", "compares": True} if how else None


def _counted(block: Block, dim: Dim, present: set[Value], how: str) -> Value | bool:
    """The same for integers, whose arithmetic capture keeps as one expression."""
    for old in present.intersection(values_in(dim)):
        others = [dim - symbol(old)] if how == "sum" else []
        for term in atoms(dim):
            if isinstance(term, Term) and symbol(term) == dim and term.op == COMBINERS[how]:
                others += [b for a, b in ((term.a, term.b), (term.b, term.a)) if a == symbol(old)]
        for other in others:
            if old not in values_in(other):
                return _op(block, "size", dim=other)
    return False


def _readings(test: Op) -> list[tuple[Value | None, Value]]:
    """A condition as a comparison, and whatever else must hold."""
    if test.name != "logical_and":
        return [(None, test.results[0])]
    return [(test.operands[0], test.operands[1]), (test.operands[1], test.operands[0])]


def _privatised(loop: Loop) -> Loop:
    """Scratch space that each iteration fills before it reads becomes that iteration's own."""
    for buffer, ops in accesses(loop.body).items():
        first = next(node for node in loop.body if _touches([node], buffer))
        if len(ops) > 1 and buffer is not loop.running and _fills(first, buffer):
            head: Block = []
            tail: Block = []
            own = _op(head, "alloc", _number(head, 0, buffer.dtype), shape=buffer.shape)
            everything = {"index": whole(buffer.shape)}
            tail.append(Op("store", (buffer, _op(tail, "load", own, **everything)), (), everything))
            loop.body = [*head, *_renamed(loop.body, buffer, own), *tail]
    return loop


def _fills(node: Op | Loop | Branch, buffer: Value) -> bool:
    walkers = {}
    while isinstance(node, Loop) and node.running is None and len(_touches([node], buffer)) == 1:
        walkers[symbol(node.index)] = node.count
        node = next(inner for inner in node.body if _touches([inner], buffer))
    if not isinstance(node, Op) or node.name != "store" or "how" in node.params:
        return False
    covered = (Span(0, 1, walkers.pop(entry)) if entry in walkers else entry for entry in node.params["index"])  # type: ignore[arg-type]
    return tuple(covered) == whole(buffer.shape) and not walkers


def _renamed(block: Block, old: Value, new: Value) -> Block:
    def rename(node: Op | Loop | Branch) -> Op | Loop | Branch:
        if isinstance(node, Op):
            return replace(node, operands=(new, *node.operands[1:])) if node.operands[:1] == (old,) else node
        if isinstance(node, Loop):
            return replace(
                node, body=_renamed(node.body, old, new), running=new if node.running is old else node.running
            )
        return replace(node, then=_renamed(node.then, old, new), otherwise=_renamed(node.otherwise, old, new))

    return [*map(rename, block)]
