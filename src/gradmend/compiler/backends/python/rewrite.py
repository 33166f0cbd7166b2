"""Recompiles a function so that what it loads and what it calls pass through `hooks`.

The whole file is compiled again but never run. That keeps closures, `super()`, private names and line numbers
as Python made them. A source text that no longer matches the running code is not used.
"""

import ast
import linecache
import warnings
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any

from gradmend.compiler.frontend.bisections import RESIDUAL, with_bisections_mended
from gradmend.compiler.frontend.source import is_compiled_from, nested_code

# Stands for the module of hooks until the code is compiled, so that no name is added to the user's scope.
_HOOKS = "\0gradmend hooks"
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
}
_SPECIAL_METHODS = {f"__{name}__" for name in (*_OPERATORS.values(), "rmul", "neg", "getitem")}


def _may_overload(node: ast.AST) -> bool:
    """A sparse matrix's operators do not give way to a traced array."""
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return "sparse" in ast.unparse(node)
    return isinstance(node, ast.MatMult) or (type(node) is ast.FunctionDef and node.name in _SPECIAL_METHODS)


def _hook(name: str, at: ast.AST, *args: ast.expr) -> ast.expr:
    call = ast.Call(ast.Attribute(ast.Constant(_HOOKS), name, ast.Load()), list(args), [])
    return ast.copy_location(call, at)


def _of_bracketing(name: str) -> ast.expr:
    return ast.Attribute(ast.Attribute(ast.Constant(_HOOKS), "bracketing", ast.Load()), name, ast.Load())


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.AST) -> None:
        self.class_name = ""
        # Hooks on operators slow all arithmetic down, so only a file that overloads some gets them.
        self.overloads = any(map(_may_overload, ast.walk(tree)))

    def _left_alone(self, node: ast.AST) -> ast.AST:
        return node

    # Patterns must stay plain names, and annotations are not computed.
    visit_MatchValue = visit_MatchClass = visit_MatchMapping = visit_arg = _left_alone

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        outer, self.class_name = self.class_name, node.name.lstrip("_")
        self.generic_visit(node)
        self.class_name = outer
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return _hook("see", node, node) if isinstance(node.ctx, ast.Load) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        private = self.class_name and node.attr.startswith("__") and not node.attr.endswith("__")
        name = ast.Constant(f"_{self.class_name}{node.attr}" if private else node.attr)
        owner = self.visit(node.value)
        if isinstance(node.ctx, ast.Load):
            return _hook("attribute", node, owner, name)
        return ast.copy_location(ast.Subscript(_hook("Attributes", node, owner), name, node.ctx), node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Store):
            node.value = _hook("items", node, node.value)
        if not isinstance(node.ctx, ast.Load):
            return node
        if self.overloads and not any(isinstance(part, (ast.Slice, ast.Starred)) for part in ast.walk(node.slice)):
            return _hook("see", node, _hook("operated", node, ast.Constant("getitem"), node.value, node.slice))
        return _hook("see", node, node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        # These read their caller's frame, so they cannot be wrapped.
        name = node.func.id if isinstance(node.func, ast.Name) else ""
        self.generic_visit(node)
        if name in ("eval", "exec") and node.args and not isinstance(node.args[0], ast.Starred):
            node.args[0] = _hook("as_code", node, ast.Name(name, ast.Load()), node.args[0])
        node.func = _hook("callee", node, node.func)
        return _hook("see", node, node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        return _hook("formatted", node, _hook("pieces_spelt", node), self.generic_visit(node))  # type: ignore[arg-type]

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        node.value = self.visit(node.value)
        if node.format_spec:
            self.generic_visit(node.format_spec)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if self.overloads and type(node.op) in _OPERATORS:
            return _hook("operated", node, ast.Constant(_OPERATORS[type(node.op)]), node.left, node.right)
        return _hook("modulo", node, node.left, node.right) if isinstance(node.op, ast.Mod) else node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _hook("negated", node, node.operand) if self.overloads and isinstance(node.op, ast.USub) else node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        target = node.target
        self.generic_visit(node)
        if not isinstance(target, ast.Name):
            return node
        seen = _hook("see", node, ast.Name(target.id, ast.Load()))
        return [ast.copy_location(ast.Assign([ast.Name(target.id, ast.Store())], seen), node), node]

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        node.body.insert(0, ast.copy_location(ast.Expr(_hook("another_round", node.test)), node.test))
        return node


def _linked(code: CodeType, hooks: ModuleType) -> CodeType:
    constants = [_linked(each, hooks) if isinstance(each, CodeType) else each for each in code.co_consts]
    linked = [hooks if isinstance(each, str) and each == _HOOKS else each for each in constants]
    # The last constant marks the code as rewritten, even if it calls no hook.
    return code.replace(co_consts=(*linked, hooks))


@lru_cache(maxsize=64)
def _compiled(source: str, filename: str, hooks: ModuleType) -> list[tuple[CodeType, CodeType]]:
    """Each code object of a file, as written and as rewritten."""
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        with warnings.catch_warnings(action="ignore"):
            plain = compile(source, filename, "exec", flags, dont_inherit=True)
            tree = with_bisections_mended(ast.parse(source, filename), _of_bracketing)
            tree = ast.fix_missing_locations(_Rewriter(tree).visit(tree))
            hooked = _linked(compile(tree, filename, "exec", flags, dont_inherit=True), hooks)
    except (SyntaxError, ValueError, RecursionError):
        return []
    as_written = (code for code in nested_code(hooked) if RESIDUAL not in code.co_qualname)
    pairs = list(zip(nested_code(plain), as_written, strict=False))
    in_step = all((a.co_qualname, a.co_firstlineno) == (b.co_qualname, b.co_firstlineno) for a, b in pairs[1:])
    return pairs if in_step else []


def is_rewritten(code: CodeType, hooks: ModuleType) -> bool:
    return bool(code.co_consts) and code.co_consts[-1] is hooks


@lru_cache(maxsize=1024)
def rewritten(code: CodeType, filename: str, hooks: ModuleType) -> CodeType | None:
    """None if there is no source text for `code`. Equal code can stand in two files, hence `filename`."""
    for _ in range(2):
        for plain, hooked in _compiled("".join(linecache.getlines(filename)), filename, hooks):
            if is_compiled_from(code, plain):
                return hooked
        linecache.checkcache(filename)
    return None
