"""Changes to one document, applied together through LibCST."""

import builtins
import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from string import Formatter
from typing import Any, Self

import libcst as cst

from gradmend.fix.sources import SourceError
from gradmend.fix.syntax.document import Document
from gradmend.fix.syntax.nodes import only

Part = cst.CSTNode | str | int
_LOOSE = (cst.BinaryOperation, cst.UnaryOperation, cst.BooleanOperation, cst.Comparison, cst.IfExp, cst.Lambda)
_BINDING = (*_LOOSE[:4], cst.ComparisonTarget, cst.Attribute, cst.Subscript, cst.Call)


class Edit:
    """Collects changes; `text` applies them.

    New code comes from templates. `{0}` is a part, with any edits inside it applied, and `{0:p}` the same
    in parentheses where it needs them. `{tf}` is the file's name for a module in `modules`, which is imported
    if the file lacks it. `{xp.where}` is the dialect's name for NumPy's `where`.
    The user's code only ever enters as a part, so it is never read as a template.
    """

    def __init__(self, document: Document, modules: Mapping[str, Sequence[str]], spell: Callable[[str], str]) -> None:
        self.document, self._modules, self._spell = document, modules, spell
        self._helpers: dict[str, str] = {}
        self._changes: dict[cst.CSTNode, list[Callable[[Any], Any]]] = defaultdict(list)
        self._before: dict[cst.CSTNode, list[Callable[[], Sequence[cst.BaseStatement]]]] = defaultdict(list)
        self._after: dict[cst.CSTNode, list[Callable[[], Sequence[cst.BaseStatement]]]] = defaultdict(list)
        self._removed: set[cst.CSTNode] = set()
        self._spaced: set[cst.CSTNode] = set()
        self._updated: dict[cst.CSTNode, cst.CSTNode] = {}
        self._imports: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._changes or self._before or self._after or self._removed)

    def changes(self, node: cst.CSTNode) -> bool:
        return node in self._changes

    def change(self, node: cst.CSTNode, update: Callable[[Any], cst.CSTNode]) -> Self:
        self._changes[node].append(update)
        return self

    def replace(self, node: cst.BaseExpression, template: str, *parts: Part) -> Self:
        """Puts another expression in the place of `node`, which may itself be a part."""

        def update(current: cst.BaseExpression) -> cst.BaseExpression:
            self._updated[node] = current.with_changes(lpar=(), rpar=()) if current.lpar else current
            new = self.expression(template, *parts)
            if current.lpar and (isinstance(new, _LOOSE) or "\n" in self.document.code(current)):
                return new.with_changes(lpar=current.lpar, rpar=current.rpar)
            return _enclosed(new) if isinstance(self.document.parent(node), _BINDING) else new

        return self.change(node, update)

    def insert_before(self, statement: cst.CSTNode, template: str, *parts: Part) -> Self:
        self._before[statement].append(lambda: self.statements(template, *parts))
        return self

    def insert_after(self, statement: cst.CSTNode, template: str, *parts: Part) -> Self:
        self._after[statement].append(lambda: self.statements(template, *parts))
        return self

    def remove(self, node: cst.CSTNode) -> Self:
        """Takes out a statement or a decorator. The comments on it stay."""
        self._removed.add(node)
        return self

    def move(self, statements: Sequence[cst.BaseStatement], anchor: cst.CSTNode, *, after: bool = False) -> Self:
        self._take_out(statements)
        return self.copy(statements, anchor, after=after)

    def copy(self, statements: Sequence[cst.BaseStatement], anchor: cst.CSTNode, *, after: bool = False) -> Self:
        """Puts statements, as they are in the file and with their comments, before or after `anchor`."""
        first, *rest = statements
        moved = [_without_blank_lines(first), *rest]
        (self._after if after else self._before)[anchor].append(lambda: moved)
        return self

    def enclose(self, statements: Sequence[cst.BaseStatement], header: str, *parts: Part) -> Self:
        """Indents a run of statements under a new `header`, such as "with tape:"."""
        self._take_out(statements)
        self._before[statements[0]].append(lambda: [self._block(statements, header, parts, lead=True)])
        return self

    def dissolve(self, compound: cst.With) -> Self:
        """Leaves the body of a `with` in its place."""
        self._after[compound].append(lambda: compound.body.body)  # type: ignore[arg-type,return-value]
        return self.remove(compound)

    def extract(self, statements: Sequence[cst.BaseStatement], header: str, footer: str) -> Self:
        """Moves a run of statements into a new top-level function, which `footer` ends."""
        self._take_out(statements)

        def function() -> list[cst.BaseStatement]:
            return [self._block([*statements, *(self.statements(footer) if footer else ())], header, ())]

        return self._add_definition(statements[0], function)

    def _block(self, body: Sequence[Any], header: str, parts: Sequence[Part], lead: bool = False) -> Any:
        compound: Any = self.statements(f"{header}\n    pass", *parts)[0]
        block = cst.IndentedBlock([_without_blank_lines(body[0]), *body[1:]])
        blank = [line for line in body[0].leading_lines if lead and line.comment is None]
        return compound.with_changes(body=block, leading_lines=blank)

    def _take_out(self, statements: Sequence[cst.BaseStatement]) -> None:
        for statement in statements:
            self.change(statement, lambda _: cst.RemoveFromParent())  # type: ignore[arg-type,return-value]

    def decorate(self, function: cst.FunctionDef, template: str) -> Self:
        """Adds the innermost decorator."""
        return self.change(
            function,
            lambda node: node.with_changes(decorators=[*node.decorators, cst.Decorator(self.expression(template))]),
        )

    def helper(self, user: cst.CSTNode, source: str) -> str:
        """Defines a top-level function ahead of `user`, unless an earlier patch has, and returns its name."""
        wanted = source.split("def ", 1)[1].partition("(")[0]
        docstring = source.split('"""')[1]
        for function in self.document.functions():
            if function.get_docstring() == docstring and self.document.line(function) < self.document.line(user):
                return function.name.value
        if source not in self._helpers:
            name = self._helpers[source] = self.document.fresh_name(wanted)
            self._add_definition(user, lambda: self.statements(source.replace(f"def {wanted}(", f"def {name}(", 1)))
        return self._helpers[source]

    def _add_definition(self, user: cst.CSTNode, make: Callable[[], Sequence[cst.BaseStatement]]) -> Self:
        top = next(node for node in self.document.module.body if self.document.contains(node, user))
        self._before[top].insert(0, lambda: [_spaced(node, 2) for node in make()])
        self._spaced.add(top)
        return self

    def expression(self, template: str, *parts: Part) -> cst.BaseExpression:
        code = self._render(template, parts)
        config = self.document.module.config_for_parsing
        try:
            return cst.parse_expression(code, config)
        except cst.ParserSyntaxError:  # It was spread over lines inside brackets that are now gone.
            return cst.parse_expression(f"({code})", config)

    def statements(self, template: str, *parts: Part) -> Sequence[cst.BaseStatement]:
        # Parsed on their own, they take the file's indentation and line ends where they are placed.
        module = cst.parse_module(self._render(template.strip("\n"), parts).replace("\r\n", "\n") + "\n")
        first, *rest = module.body
        return [first.with_changes(leading_lines=[*module.header, *first.leading_lines]), *rest]

    def text(self) -> str:
        module = self.document.module.visit(_Transformer(self._leave))
        if self._imports:
            module = self._with_imports(module)
        return _with_original_spacing(self.document, module.code)

    def _render(self, template: str, parts: Sequence[Part]) -> str:
        template = re.sub(r"\{xp\.([\w.]+)\}", lambda match: self._spell(match[1]), template)
        fields = {field for _, field, _, _ in Formatter().parse(template) if field in self._modules}
        codes = [_Code(self._current(part), self.document) for part in parts]
        return template.format(*codes, **{field: self._module_name(field) for field in fields if field})

    def _current(self, part: Part) -> Part:
        if not isinstance(part, cst.CSTNode):
            return part
        return self._updated.get(part, part)

    def _module_name(self, short: str) -> str:
        """The file's own name for a module, or else the name under which this edit imports it."""
        document, spellings = self.document, self._modules[short]
        for name, dotted in document.imports.items():
            if dotted in spellings:
                return name
        package, _, member = spellings[0].rpartition(".")
        for name, dotted in document.imports.items():
            if dotted == package:
                return f"{name}.{member}"
        name = document.fresh_name(short + "_" * hasattr(builtins, short))
        self._imports[f"import {spellings[0]}" + f" as {name}" * (name != spellings[0])] = None
        return name

    def _leave(self, original: cst.CSTNode, node: Any) -> Any:
        self._updated[original] = node
        for update in self._changes.get(original, ()):
            node = update(node)
        self._updated[original] = node
        if isinstance(node, (cst.IndentedBlock, cst.Module)):
            return self._rebuild(original, node)
        if isinstance(node, cst.Decorator) and original in self._removed:
            return cst.RemoveFromParent()
        return node

    def _rebuild(self, original: Any, block: cst.IndentedBlock | cst.Module) -> cst.CSTNode:
        body: list[Any] = []
        orphans: list[cst.EmptyLine] = []
        for old in original.body:
            kept: Any = self._updated[old]
            start = len(body)
            body += [new for make in self._before.get(old, ()) for new in make()]
            if old in self._removed or (self._is_idle(kept) and not self._is_idle(old)):
                orphans += _comments(kept)
            elif isinstance(kept, cst.CSTNode):
                body.append(kept.with_changes(leading_lines=[*orphans, *kept.leading_lines]))  # type: ignore[attr-defined]
                orphans = []
            for new in (new for make in self._after.get(old, ()) for new in make()):
                body.append(new.with_changes(leading_lines=[*orphans, *new.leading_lines]))  # type: ignore[attr-defined]
                orphans = []
            if old in self._spaced:
                body[start:] = _apart_from_functions(body[start:])
        return block.with_changes(body=body, footer=[*orphans, *block.footer])

    def _is_idle(self, statement: Any) -> bool:
        """`x = x`, which is what dropping the conversion in `x = np.array(x)` leaves."""
        small = only(statement)
        return isinstance(small, cst.Assign) and all(target.target.deep_equals(small.value) for target in small.targets)

    def _with_imports(self, module: cst.Module) -> cst.Module:
        """Adds imports after the last one that comes ahead of every change, where the script's settings are made."""
        document, place = self.document, 0
        first_change = min(map(document.line, [*self._changes, *self._before, *self._after, *self._removed]))
        for index, statement in enumerate(document.module.body):
            if document.last_line(statement) >= first_change:
                break
            small = statement.body[0] if isinstance(statement, cst.SimpleStatementLine) else None
            is_docstring = index == 0 and document.module.get_docstring() is not None
            if is_docstring or isinstance(small, (cst.Import, cst.ImportFrom)):
                place = index + 1
        added = [cst.parse_statement(line) for line in self._imports]
        return module.with_changes(body=[*module.body[:place], *added, *module.body[place:]])


class _Transformer(cst.CSTTransformer):
    def __init__(self, leave: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self._leave = leave

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        return self._leave(original_node, updated_node)


class _Code:
    def __init__(self, part: Part, document: Document) -> None:
        self._part, self._document = part, document

    def __format__(self, spec: str) -> str:
        if not isinstance(self._part, cst.CSTNode):
            return str(self._part)
        return self._document.code(_enclosed(self._part) if spec == "p" else self._part)


def _enclosed(node: Any) -> Any:
    is_loose = isinstance(node, (*_LOOSE, cst.Tuple)) and not node.lpar
    return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]) if is_loose else node


def _spaced(statement: Any, blank: int) -> Any:
    missing = blank - sum(line.comment is None for line in statement.leading_lines)
    return statement.with_changes(leading_lines=[*[cst.EmptyLine(indent=False)] * missing, *statement.leading_lines])


def _apart_from_functions(statements: list[Any]) -> list[Any]:
    pairs = zip([None, *statements], statements, strict=False)
    return [_spaced(node, 2) if isinstance(before, cst.FunctionDef) else node for before, node in pairs]


def _without_blank_lines(statement: Any) -> Any:
    return statement.with_changes(leading_lines=[line for line in statement.leading_lines if line.comment])


def _comments(statement: Any) -> list[cst.EmptyLine]:
    trailing = statement.trailing_whitespace.comment if only(statement) is not statement else None
    return [*statement.leading_lines, *([cst.EmptyLine(comment=trailing)] if trailing else [])]


def _with_original_spacing(document: Document, text: str) -> str:
    """Puts back the few oddities that LibCST normalises, such as a form feed or a space before a colon."""
    if document.module.code == document.text:
        return text
    original, normal, new = (
        re.findall(r"[^\r\n]*(?:\r\n|\r|\n|$)", t) for t in (document.text, document.module.code, text)
    )
    if len(original) != len(normal):
        raise SourceError(f"{document.path} has a layout that an edit would not keep")
    for start, target, size in difflib.SequenceMatcher(None, normal, new, autojunk=False).get_matching_blocks():
        new[target : target + size] = original[start : start + size]
    return "".join(new)
