"""The source text that a running function was compiled from."""

import ast
import dis
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

from gradmend.compiler.errors import Site, Unsupported

Definition = ast.FunctionDef | ast.Lambda
_STYLE_ONLY = {"PUSH_NULL", "NOP", "EXTENDED_ARG", "CACHE"}


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code` and all that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _meaning(code: CodeType) -> list[Any]:
    """The instructions, less what depends on whether the code was compiled with its file or alone in a notebook."""
    meaning: list[Any] = [code.co_varnames, code.co_freevars]
    for step in dis.get_instructions(code):
        if step.opname not in _STYLE_ONLY:
            value = None if step.opcode in dis.hasjrel else step.argval
            plain = value if type(value) is frozenset else repr(value)
            spelt = _meaning(value) if isinstance(value, CodeType) else plain
            meaning.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), spelt))
    return meaning


def _heading(code: CodeType) -> tuple[Any, ...]:
    return code.co_name, code.co_firstlineno, code.co_freevars


def is_compiled_from(code: CodeType, plain: CodeType) -> bool:
    if _heading(code) != _heading(plain):
        return False
    # pytest compiles `assert` into code of its own.
    by_pytest = any("@pytest_ar" in each.co_names for each in nested_code(code))
    return by_pytest or code == plain or _meaning(code) == _meaning(plain)


@lru_cache(maxsize=64)
def _parsed(source: str, filename: str) -> tuple[list[CodeType], list[Definition], frozenset[str]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, filename)
            code = compile(source, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return [], [], frozenset()
    nodes = list(ast.walk(tree))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    definitions = [node for node in nodes if isinstance(node, (ast.FunctionDef, ast.Lambda))]
    return list(nested_code(code)), definitions, frozenset(module.partition(".")[0] for module in modules)


def _is_source_of(node: Definition, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        return (
            node.name == code.co_name
            and min([node.lineno, *(each.lineno for each in node.decorator_list)]) == code.co_firstlineno
        )
    if code.co_name != "<lambda>" or node.lineno != code.co_firstlineno:
        return False
    # Lambdas on one line differ in where their instructions come from.
    body = node.body
    spans = [(a, c, b, d) for a, b, c, d in code.co_positions() if None not in (a, b, c, d) and (c, d) != (0, 0)]
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    return all(start <= span[:2] and span[2:] <= end for span in spans) and any(span[2:] == end for span in spans)


@lru_cache(maxsize=1024)
def _definition(code: CodeType, filename: str, place: int) -> Definition | None:
    for _ in range(2):
        codes, nodes, _ = _parsed("".join(linecache.getlines(filename)), filename)
        if any(is_compiled_from(code, each) for each in codes):
            found = [node for node in nodes if _is_source_of(node, code)]
            return found[0] if len(found) == 1 else None
        linecache.checkcache(filename)
    return None


def definition_of(code: CodeType) -> Definition:
    """The text that `code` was compiled from, never one that has been edited since."""
    # Code objects compare equal whatever their file, and lambdas whatever their column.
    node = _definition(code, code.co_filename, hash(code.co_linetable))
    if node is None:
        raise Unsupported(f"there is no source text for `{code.co_name}`", Site(code.co_filename, code.co_firstlineno))
    return node


def imported_by(code: CodeType) -> frozenset[str]:
    """The packages that are imported anywhere in its file."""
    return _parsed("".join(linecache.getlines(code.co_filename)), code.co_filename)[2]
