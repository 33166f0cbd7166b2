"""Which statements of one scope feed which. It only guides the repairs: the proof has the last word."""

from collections.abc import Sequence

import libcst as cst

from gradmend.fix.syntax.document import Document
from gradmend.fix.syntax.nodes import callee, find, items, only, receiver

_GROWERS = {"append", "extend", "insert"}
_REQUESTS = ("gradient", "gradients", "jacobian", "batch_jacobian", "backward", "grad", "minimize", "fit")
_LAYOUT = {"shape", "ndim", "dtype", "size", "device"}


def names(document: Document, node: cst.CSTNode) -> list[str]:
    """The variables that appear in `node`, each once, in source order."""
    return list(dict.fromkeys(name.value for name in find(node, cst.Name) if document.is_variable(name)))


def targets(statement: cst.CSTNode) -> list[cst.BaseExpression]:
    """What a statement binds or fills in, without its nested statements."""
    small = only(statement)
    if isinstance(small, cst.Assign):
        return [item for target in small.targets for item in items(target.target)]
    if isinstance(small, (cst.AugAssign, cst.AnnAssign, cst.For)):
        return items(small.target)
    if isinstance(small, cst.Expr) and isinstance(small.value, cst.Call) and callee(small.value) in _GROWERS:
        return list(filter(None, [receiver(small.value)]))
    return []


def written(document: Document, statement: cst.CSTNode) -> list[str]:
    """The variables that a statement writes to, nested statements included."""
    inner = find(statement, (cst.SimpleStatementLine, cst.For))
    return list(
        dict.fromkeys(name for node in inner for target in targets(node) for name in names(document, target)[:1])
    )


def free_names(document: Document, statements: list[cst.BaseStatement]) -> list[str]:
    """The variables that a run of statements reads before it binds them."""
    bound: set[str] = set()
    free: dict[str, None] = {}
    for statement in (inner for outer in statements for inner in find(outer, cst.BaseStatement)):
        binds = [] if isinstance(only(statement), (cst.AugAssign, cst.Expr)) else targets(statement)
        own = [name for name in find(statement, cst.Name) if document.statement(name) is statement]
        local = {
            name
            for binder in find(statement, (cst.CompFor, cst.Param))
            for name in names(document, binder.target if isinstance(binder, cst.CompFor) else binder)
        }
        read = (name.value for name in own if document.is_variable(name) and name not in binds)
        free.update(dict.fromkeys(name for name in read if name not in bound | local))
        bound.update(target.value for target in binds if isinstance(target, cst.Name))
    return list(free)


def feeding(
    document: Document, statements: Sequence[cst.BaseStatement], node: cst.CSTNode, *, is_ordered: bool = True
) -> list[cst.BaseStatement]:
    """Those of `statements` that `node` is computed from. Unless `is_ordered`, a later one may feed an earlier one."""
    needed, found = set(names(document, node)), set()
    for statement in list(reversed(statements)) * (1 if is_ordered else len(statements)):
        if statement not in found and needed.intersection(bound := written(document, statement)):
            found.add(statement)
            if is_ordered and {type(target) for target in targets(statement)} == {cst.Name}:
                needed.difference_update(bound)
            needed.update(free_names(document, [statement]))
    return [statement for statement in statements if statement in found]


def asks_for_gradients(document: Document, node: cst.CSTNode) -> bool:
    return any(document.package(call) != "numpy" for call in document.calls(node, *_REQUESTS))


class Downstream:
    """Everything in a scope that is computed from one expression."""

    def __init__(self, document: Document, origin: cst.CSTNode) -> None:
        self._document = document
        self._carriers: list[cst.CSTNode] = [origin]
        self.statements = [first := document.statement(origin)]
        self.request: cst.BaseStatement | None = None
        """The statement that asks for gradients, beyond which nothing is followed."""
        live = set(self._written(first))
        for statement in document.statements(document.scope(origin)):
            if document.line(statement) <= document.line(first) or isinstance(statement, cst.FunctionDef):
                continue
            if isinstance(statement, cst.SimpleStatementLine) and asks_for_gradients(document, statement):
                self._carriers += self._uses(statement, live)
                self.request = statement
                break
            uses = [] if document.calls(statement, "print") and not targets(statement) else self._uses(statement, live)
            if uses:
                self._carriers += uses
                self.statements.append(statement)
                live.update(self._written(statement))
            elif isinstance(only(statement), cst.Assign):
                live.difference_update(target.value for target in targets(statement) if isinstance(target, cst.Name))

    def carries(self, node: cst.CSTNode) -> bool:
        return any(self._document.contains(node, carrier) for carrier in self._carriers)

    def calls(self) -> list[cst.Call]:
        """The calls that are handed the value, in source order, outer ones first."""
        found = (call for statement in self.statements for call in self._own(statement, cst.Call))
        return [call for call in found if isinstance(call, cst.Call) and self.carries(call)]

    def nodes(self, kind: type[cst.CSTNode]) -> list[cst.CSTNode]:
        return [node for statement in self.statements for node in self._own(statement, kind) if self.carries(node)]

    def _own(self, statement: cst.BaseStatement, kind: type[cst.CSTNode]) -> list[cst.CSTNode]:
        return [node for node in find(statement, kind) if self._document.statement(node) is statement]

    def _written(self, statement: cst.BaseStatement) -> list[str]:
        return [name for target in targets(statement) for name in names(self._document, target)[:1] if name != "self"]

    def _uses(self, statement: cst.BaseStatement, live: set[str]) -> list[cst.CSTNode]:
        document = self._document
        rebound = targets(statement) if isinstance(only(statement), cst.Assign) else []
        return [
            name
            for name in self._own(statement, cst.Name)
            if isinstance(name, cst.Name)
            and name.value in live
            and document.is_variable(name)
            and name not in rebound
            and not (isinstance(parent := document.parent(name), cst.Attribute) and parent.attr.value in _LAYOUT)
        ]
