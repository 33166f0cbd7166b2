"""One source file's syntax tree, with positions, parents and imports."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import MetadataWrapper, ParentNodeProvider, PositionProvider

from gradmend.fix.sources import SourceError, split_lines
from gradmend.fix.syntax.nodes import Node, callee, find, last_name, only, positional, receiver

Scope = cst.FunctionDef | cst.Module


class Span(NamedTuple):
    """Part of a line, in UTF-8 bytes, as Python's own positions are."""

    start: int
    end: int


class Document:
    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, text
        try:
            module = cst.parse_module(text)
        except (cst.ParserSyntaxError, RecursionError) as error:
            raise SourceError(f"cannot parse {path}: {error}") from error
        # LibCST drops a last line end that is a bare carriage return.
        self.module = module.with_changes(has_trailing_newline=True) if text.endswith("\r") else module
        wrapper = MetadataWrapper(self.module, unsafe_skip_copy=True)
        self._positions = wrapper.resolve(PositionProvider)
        self._parents = wrapper.resolve(ParentNodeProvider)

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def line(self, node: cst.CSTNode) -> int:
        return self._positions[node].start.line

    def last_line(self, node: cst.CSTNode) -> int:
        return self._positions[node].end.line

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents[node]

    def ancestors(self, node: cst.CSTNode, kind: type[Node] | tuple[type[Node], ...]) -> Iterator[Node]:
        """The nodes of `kind` around `node`, innermost first."""
        while node is not self.module:
            node = self._parents[node]
            if isinstance(node, kind):
                yield node

    def contains(self, outer: cst.CSTNode, inner: cst.CSTNode) -> bool:
        return outer is inner or outer in self.ancestors(inner, cst.CSTNode)

    def scope(self, node: cst.CSTNode) -> Scope:
        return next(self.ancestors(node, cst.FunctionDef), self.module)

    def statement(self, node: cst.CSTNode) -> cst.BaseStatement:
        """The innermost statement that holds `node` and stands in a block."""
        return node if isinstance(node, cst.BaseStatement) else next(self.ancestors(node, cst.BaseStatement))

    def block(self, statement: cst.BaseStatement) -> list[cst.BaseStatement]:
        """`statement` and its siblings."""
        return [node for node in self.parent(statement).children if isinstance(node, cst.BaseStatement)]

    def statement_at(self, line: int) -> cst.BaseStatement | None:
        holding = [node for node in self._statements if self._first_line(node) <= line <= self.last_line(node)]
        return holding[-1] if holding else None

    def _first_line(self, statement: cst.BaseStatement) -> int:
        return min(map(self.line, [statement, *getattr(statement, "decorators", ())]))

    def at(self, line: int, kind: type[Node] | tuple[type[Node], ...], span: Span | None = None) -> list[Node]:
        """The nodes of `kind` in the statement at `line`: one that fills `span` first, then those on the line."""
        statement = self.statement_at(line)
        if statement is None:
            return []
        nodes = [node for node in find(statement, kind) if self.statement(node) is statement]
        return sorted(nodes, key=lambda node: (self.span(node) != (line, span), self.line(node) != line))

    def span(self, node: cst.CSTNode) -> tuple[int, Span]:
        start, end = self._positions[node].start, self._positions[node].end
        offsets = (len(self._lines[point.line - 1][: point.column].encode()) for point in (start, end))
        return start.line, Span(*offsets)

    @cached_property
    def _lines(self) -> list[str]:
        return split_lines(self.text)

    @cached_property
    def _statements(self) -> list[cst.BaseStatement]:
        return list(find(self.module, cst.BaseStatement))

    def statements(self, scope: Scope) -> list[cst.BaseStatement]:
        """The statements of `scope` at every depth, without those of nested functions, in source order."""
        return [node for node in self._statements if self.scope(node) is scope]

    @cached_property
    def imports(self) -> dict[str, str]:
        """Each imported name, and the dotted name that it stands for."""
        found = {}
        for node in find(self.module, cst.Import):
            for alias in node.names:
                root = alias.evaluated_name.partition(".")[0]
                found[alias.evaluated_alias or root] = alias.evaluated_name if alias.asname else root
        for source in find(self.module, cst.ImportFrom):
            parts = [get_full_name_for_node(source.module) or ""] if source.module else []
            for alias in () if isinstance(source.names, cst.ImportStar) else source.names:
                dotted = "." * len(source.relative) + ".".join([*parts, alias.evaluated_name])
                found[alias.evaluated_alias or alias.evaluated_name] = dotted
        return found

    def qualified(self, node: cst.CSTNode | None) -> str:
        """`numpy.linalg.norm` for `np.linalg.norm`; empty if `node` does not start at an imported name."""
        if isinstance(node, cst.Attribute):
            base = self.qualified(node.value)
            return f"{base}.{node.attr.value}" if base else ""
        return self.imports.get(node.value, "") if isinstance(node, cst.Name) else ""

    def package(self, call: cst.Call) -> str:
        """The package whose function `call` calls; empty for a method, a builtin or a local function."""
        return self.qualified(call.func).partition(".")[0]

    def is_method(self, call: cst.Call) -> bool:
        return receiver(call) is not None and not self.qualified(call.func)

    def operands(self, call: cst.Call) -> list[cst.BaseExpression]:
        """`[x, y]` for both `module.f(x, y)` and `x.f(y)`."""
        owner = receiver(call)
        return [owner, *positional(call)] if owner and self.is_method(call) else positional(call)

    def definition(self, reference: cst.CSTNode) -> cst.FunctionDef | None:
        """The function in this file that a name or `self.name` refers to."""
        is_method = isinstance(reference, cst.Attribute)
        if self.qualified(reference) or not last_name(reference):
            return None
        named = [node for node in self.functions() if node.name.value == last_name(reference)]
        fitting = [node for node in named if self._is_in_class(node) == is_method]
        visible = [node for node in fitting if self.contains(self.parent(node), reference)]
        return next(reversed(visible or fitting), None)

    def functions(self) -> list[cst.FunctionDef]:
        return [node for node in self._statements if isinstance(node, cst.FunctionDef)]

    def _is_in_class(self, function: cst.FunctionDef) -> bool:
        return isinstance(next(self.ancestors(function, cst.BaseStatement), None), cst.ClassDef)

    def assignment(self, reference: cst.BaseExpression) -> cst.Assign | None:
        """The latest plain assignment to `reference` before it, in its own scope or else anywhere."""
        wanted, scope = self.code(reference), self.scope(reference)
        found = [
            (self.scope(node) is scope, small)
            for node in self._statements
            if isinstance(small := only(node), cst.Assign)
            and any(self.code(target.target) == wanted for target in small.targets)
            and (self.scope(node) is not scope or self.last_line(node) < self.line(reference))
        ]
        return max(reversed(found), key=lambda pair: pair[0])[1] if found else None

    def value(self, node: cst.BaseExpression) -> cst.BaseExpression:
        """What a name was last assigned, or `node` itself."""
        assignment = self.assignment(node) if isinstance(node, (cst.Name, cst.Attribute)) else None
        return assignment.value if assignment else node

    def uses(self, node: cst.BaseExpression) -> list[cst.BaseExpression]:
        """Where the value of `node` is read: `node` itself, or the later reads of the name that it is assigned to."""
        parent = self.parent(node)
        target = parent.targets[0].target if isinstance(parent, cst.Assign) else None
        if not isinstance(target, cst.Name):
            return [node]
        mentions = (name for name in find(self.scope(node), cst.Name) if name.value == target.value)
        reads = (name for name in mentions if self.is_variable(name) and not self.is_target(name))
        later = (name for name in reads if self.line(name) > self.line(node) and self.assignment(name) is parent)
        return [use for name in later for use in self.uses(name)]

    def is_target(self, node: cst.CSTNode) -> bool:
        return isinstance(self.parent(node), cst.AssignTarget)

    def consumer(self, node: cst.CSTNode) -> cst.Call | None:
        """The call that has `node` as an argument, or as the object whose method it is."""
        parent = self.parent(node)
        if not isinstance(parent, (cst.Arg, cst.Attribute)):
            return None
        call = self.parent(parent)
        return call if isinstance(call, cst.Call) else None

    def alongside(self, node: cst.CSTNode, other: cst.CSTNode) -> cst.BaseStatement:
        """The statement around `node` that stands in the innermost block that also holds `other`."""
        around = [self.statement(node), *self.ancestors(self.statement(node), cst.BaseStatement)]
        return next(statement for statement in around if self.contains(self.parent(statement), other))

    def run_between(self, first: cst.CSTNode, last: cst.CSTNode) -> list[cst.BaseStatement]:
        """The shortest run of statements in one block that holds both nodes."""
        start, end = self.alongside(first, last), self.alongside(last, first)
        if self.parent(start) is not self.parent(end):  # One lies inside the other.
            return [start if self.contains(start, end) else end]
        block = self.block(start)
        return block[block.index(start) : block.index(end) + 1]

    def calls(self, root: cst.CSTNode, *names: str) -> list[cst.Call]:
        return [call for call in find(root, cst.Call) if callee(call) in names]

    def fresh_name(self, wanted: str) -> str:
        while wanted in self._names:
            wanted += "_"
        return wanted

    @cached_property
    def _names(self) -> set[str]:
        return {name.value for name in find(self.module, cst.Name) if self.is_variable(name)}

    def is_variable(self, name: cst.Name) -> bool:
        """False for the name of an attribute or a keyword."""
        parent = self.parent(name)
        return not (
            (isinstance(parent, cst.Attribute) and parent.attr is name)
            or (isinstance(parent, cst.Arg) and parent.keyword is name)
        )
