"""Reads from the user's source what becomes of a gradient: it updates something, is kept, is printed or is dropped."""

import ast
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from gradmend.diagnose import source
from gradmend.diagnose.flow import Position, Stack

_UPDATERS = ("apply", "update", "assign_sub", "sub_", "step")  # parts of a function's name
_PRINTERS = frozenset({"print", "info", "debug", "log", "write", "set_description", "set_postfix"})
_MEASURING = frozenset(
    {"timeit", "perf_counter", "time", "process_time", "block_until_ready", "profile", "synchronize"}
)
_BENCHMARKING = frozenset({"timeit", "block_until_ready"})
_IN_PLACE = re.compile(r"assign|_\(|optimizer\.|opt\.|\.append\(")
_SUMMARIES = frozenset({"norm", "global_norm", "item"})
_MOST_ROUNDS = 8


class Fate(Enum):
    UPDATES = auto()
    DISCARDED = auto()  # an update is computed from it, and is never read
    KEPT = auto()  # summed, stored or drawn: it is wanted for its own sake
    UNKNOWN = auto()  # there is no loop of the user's to read, or one that may only be timing the gradient
    PRINTED = auto()  # or only its size is kept
    DROPPED = auto()


class Use(NamedTuple):
    fate: Fate
    stack: Stack
    """The statement at which the gradient, or the update made from it, was last seen."""
    rate: Position | None = None
    """For an update by hand: where its rate is written."""
    rate_value: float | None = None


def of_gradient(stack: Stack) -> Use:
    """For a gradient that is taken at `stack`, inside a loop of the user's."""
    chains = [source.enclosing(position) for position in stack]
    depth = next((depth for depth, chain in enumerate(chains) if _loop(chain)), None)
    if depth is None and chains and chains[0] and isinstance(function := _function(chains[0]), ast.FunctionDef):
        taint = _Taint(chains[0], chains[0][0])  # a library calls it again and again, as Keras does a `train_step`
        taint.spread(statements := _statements([function], chains[0][0]))
        is_read = any(
            taint.holds(part) for each in statements if not taint.is_seed(each) for part in source.header(each)
        )
        is_assigned = any(isinstance(each, ast.Assign) and taint.is_seed(each) for each in statements)
        return Use(Fate.DROPPED if is_assigned and not is_read else Fate.UNKNOWN, stack)
    if depth is None or not all(chains[: depth + 1]) or not isinstance(loop := _loop(chains[depth]), ast.stmt):
        return Use(Fate.UNKNOWN, stack)
    module = chains[0][0]
    statements = _statements([loop, *(_function(chain) for chain in chains[:depth])], module)
    taint = _Taint(chains[0], module)
    taint.spread(statements)
    updates = [(statement, node) for statement in statements for node in _own_nodes(statement) if taint.updates(node)]
    if updates:
        return _update(stack, chains, depth, *max(updates, key=lambda pair: _is_by_hand(pair[1])))
    readers = [statement for statement in statements if any(map(taint.holds, source.header(statement)))]
    names = {_name(node) for node in ast.walk(module)}
    is_read_later = taint.is_attribute and any("hook" in name or name == "retain_grad" for name in names)
    is_read_later |= any(taint.holds(node) for node in _after(loop, _function(chains[depth])))
    keepers = [statement for statement in readers if taint.is_kept_by(statement)]
    if is_read_later or any(_SUMMARIES.isdisjoint(map(_name, _own_nodes(statement))) for statement in keepers):
        return Use(Fate.KEPT, stack)
    is_ignored = not taint.is_attribute and any(isinstance(each, ast.Expr) and taint.is_seed(each) for each in readers)
    if is_ignored or not names.isdisjoint(_MEASURING):
        return Use(Fate.UNKNOWN, stack)
    is_printed = bool(keepers) or any(
        isinstance(statement, ast.Expr) and not taint.is_seed(statement) for statement in readers
    )
    return Use(Fate.PRINTED if is_printed else Fate.DROPPED, stack)


def _update(stack: Stack, chains: list[list[ast.AST]], depth: int, statement: ast.stmt, node: ast.AST) -> Use:
    """An update that its function returns is lost, if at all, by the loop that calls the function."""
    here, loop = source.span(statement, stack[0]), _loop(chains[depth]) or statement
    scope = _function(source.enclosing(here))
    rate = _rate(node, here, chains[0][0]) if isinstance(node, (ast.BinOp, ast.AugAssign)) else (None, None)
    made = _result(statement, 0)
    slots = (_slot(each, statement, made) for each in ast.walk(scope) if isinstance(each, ast.Return))
    slot = next((slot for slot in slots if slot is not None), None)
    if slot is None or loop in ast.walk(scope):
        blamed: Stack = (here._replace(function=getattr(scope, "name", "<module>")),)
        return Use(_fate(statement, made, loop if statement in ast.walk(loop) else scope), blamed, *rate)
    calls = (each for each in ast.walk(loop) if isinstance(each, ast.Call))
    call = next((each for each in calls if _name(each.func) == getattr(scope, "name", "")), None)
    blamed = (source.span(call, stack[depth]), *stack[depth + 1 :]) if call else stack[depth:]
    caller = next(each for each in reversed(source.enclosing(blamed[0])) if isinstance(each, ast.stmt))
    is_timed = not _BENCHMARKING.isdisjoint(map(_name, ast.walk(chains[0][0])))
    return Use(Fate.UPDATES if is_timed else _fate(caller, _result(caller, slot), loop), blamed, *rate)


def _result(statement: ast.stmt, slot: int) -> ast.expr | None:
    """What a statement assigns to; of a tuple, the item at `slot`."""
    target = (
        statement.target
        if isinstance(statement, ast.AugAssign)
        else next(iter(getattr(statement, "targets", ())), None)
    )
    return target.elts[min(slot, len(target.elts) - 1)] if isinstance(target, ast.Tuple) else target


def _slot(returned: ast.Return, statement: ast.stmt, made: ast.expr | None) -> int | None:
    """Which of the returned values is the update."""
    items = returned.value.elts if isinstance(returned.value, ast.Tuple) else [returned.value or returned]
    holds = [made is not None and _name(made) in (part.id for part in _names(item)) for item in items]
    if returned is statement:
        holds = [not isinstance(item, ast.Name) for item in items]
    return holds.index(True) if any(holds) else None


def _fate(statement: ast.stmt, made: ast.expr | None, region: ast.AST) -> Fate:
    """An update is discarded if nothing reads it: not a later line, nor the next turn of the loop."""
    if made is None:
        is_in_place = isinstance(statement, ast.Expr) and _IN_PLACE.search(ast.unparse(statement))
        return Fate.DISCARDED if isinstance(statement, ast.Expr) and not is_in_place else Fate.UPDATES
    if not isinstance(made, ast.Name):
        return Fate.UPDATES
    loops = [each for each in ast.walk(region) if isinstance(each, ast.For) and statement in ast.walk(each)]
    if any(made.id in (part.id for part in _names(each.target)) for each in loops):
        return Fate.DISCARDED  # `for w in weights: w = w - step`
    reads = [part for part in _names(region) if part.id == made.id and isinstance(part.ctx, ast.Load)]
    if not isinstance(region, (ast.For, ast.While)):
        reads = [part for part in reads if part.lineno > (statement.end_lineno or 0)]
    is_shared = any(isinstance(each, (ast.Global, ast.Nonlocal)) for each in ast.walk(region))
    return Fate.UPDATES if reads or is_shared else Fate.DISCARDED


def _rate(update: ast.BinOp | ast.AugAssign, position: Position, module: ast.AST) -> tuple[Position, float | None]:
    """The one line that gives a factor of the step its number, or else the update itself; and that number."""
    step = update.right if isinstance(update, ast.BinOp) else update.value
    factors = {part.id for part in _names(step)}
    settings = [node for node in ast.walk(module) if isinstance(node, ast.Assign) and _name(node.targets[0]) in factors]
    settings = [node for node in settings if isinstance(node.value, ast.Constant)]
    written = settings[0].value if len(settings) == 1 else getattr(step, "left", None)
    number = written.value if isinstance(written, ast.Constant) else None
    place = source.span(settings[0] if len(settings) == 1 else update, position)
    return place, float(number) if isinstance(number, (int, float)) else None


def _is_by_hand(node: ast.AST) -> bool:
    return not isinstance(node, ast.Call) or "apply" in _name(node.func)


def _name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _names(node: ast.AST) -> Iterator[ast.Name]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Name))


def _own_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    yield statement
    yield from (node for part in source.header(statement) for node in ast.walk(part))


def _function(chain: list[ast.AST]) -> ast.AST:
    return next((node for node in reversed(chain) if isinstance(node, ast.FunctionDef)), chain[0])


def _loop(chain: list[ast.AST]) -> ast.AST | None:
    """The outermost loop or comprehension within the innermost function."""
    inside = chain[chain.index(_function(chain)) :] if chain else []
    return next(
        (node for node in inside if isinstance(node, (ast.For, ast.While)) or hasattr(node, "generators")), None
    )


def _after(loop: ast.stmt, scope: ast.AST) -> Iterator[ast.expr]:
    """What is read once the loop has ended, other than to print it."""
    for node in ast.walk(scope):
        if isinstance(node, ast.stmt) and node.lineno > (loop.end_lineno or 0) and not _is_print(node):
            yield from source.header(node)


def _is_print(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and _name(node.value.func) in _PRINTERS


def _statements(regions: list[ast.AST], module: ast.AST) -> list[ast.stmt]:
    """Those of these regions, and of the module's functions that they name."""
    helpers = {node.name: node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)}
    found: dict[ast.stmt, None] = {}
    for region in regions:
        for node in ast.walk(region):
            if isinstance(node, ast.stmt):
                found[node] = None
            elif (helper := helpers.pop(_name(node), None)) is not None:
                regions.append(helper)
    return list(found)


class _Taint:
    """The names that may hold the gradient or something made from it, in any order of execution."""

    def __init__(self, chain: list[ast.AST], module: ast.AST) -> None:
        self._seed = chain[-1]
        self._helpers = {node.name: node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)}
        self.is_attribute = isinstance(self._seed, ast.Call) and "backward" in _name(self._seed.func)
        self._held: set[str] = set()

    def is_seed(self, statement: ast.stmt) -> bool:
        return getattr(statement, "value", None) is self._seed

    def holds(self, node: ast.AST) -> bool:
        return any(
            (isinstance(part, ast.Attribute) and part.attr == "grad" and self.is_attribute)
            or (isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load) and part.id in self._held)
            or (part is self._seed and not self.is_attribute)
            for part in ast.walk(node)
        )

    def spread(self, statements: list[ast.stmt]) -> None:
        nodes = [node for statement in statements for node in _own_nodes(statement)]
        for _ in range(_MOST_ROUNDS):
            for node in nodes:
                self._held.update(self._receivers(node))

    def _receivers(self, node: ast.AST) -> Iterator[str]:
        match node:
            case ast.Assign([ast.Tuple([_, *_, last]), *_], value) if value is self._seed and _has_value(node):
                yield from (part.id for part in _names(last))
            case ast.Assign([target, *_], value) | ast.For(target, value) | ast.comprehension(target, value):
                yield from (part.id for part in _names(target) if self.holds(value))
            case ast.FunctionDef(name):
                returns = (part for part in ast.walk(node) if isinstance(part, ast.Return))
                yield from (name for part in returns if self.holds(part))
            case ast.Call(function, args):
                mapped = bool(args) and (isinstance(args[0], ast.Lambda) or _name(args[0]) in self._helpers)
                callee = args[0] if mapped else function
                callee = self._helpers.get(_name(callee), callee)  # type: ignore[assignment]
                if isinstance(callee, (ast.FunctionDef, ast.Lambda)):
                    parameters = [each.arg for each in callee.args.args if each.arg != "self"]
                    pairs = zip(parameters, args[1:] if mapped else args, strict=False)
                    yield from (parameter for parameter, given in pairs if self.holds(given))

    def updates(self, node: ast.AST) -> bool:
        match node:
            case ast.BinOp(_, ast.Sub(), ast.BinOp(_, ast.Mult() | ast.Div()) as step) | ast.AugAssign(
                _, ast.Sub(), step
            ):
                return self.holds(step)
            case ast.Call(function, args, keywords) if _name(function) not in self._helpers:
                is_updater = any(word in _name(function) for word in _UPDATERS) and node is not self._seed
                # A closure that takes a gradient, as of an equation's residual, is not that gradient.
                given = [each for each in args if not (isinstance(each, ast.Name) and each.id in self._helpers)]
                return is_updater and any(map(self.holds, (*given, *keywords)))
        return False

    def is_kept_by(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign([target, *_], value):
                reads = {part.id for part in _names(value)}
                return not isinstance(target, (ast.Name, ast.Tuple)) or any(p.id in reads for p in _names(target))
            case ast.Expr():
                return not _is_print(statement) and not self.is_seed(statement)
        return isinstance(statement, (ast.AugAssign, ast.Assert))


def _has_value(statement: ast.Assign) -> bool:
    """Whether a pair is (value, gradient), rather than the gradients of two things."""
    return not isinstance(statement.value, ast.Call) or _name(statement.value.func) not in ("gradient", "grad")
