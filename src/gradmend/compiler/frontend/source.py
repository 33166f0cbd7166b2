"""Whether a source text is the one that a running function was compiled from."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any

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
