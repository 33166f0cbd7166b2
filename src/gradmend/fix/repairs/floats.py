"""Carries a surrogate's floats through the code that expected its integers or booleans."""

from collections.abc import Collection

import libcst as cst

from gradmend.fix.repairs.site import Site
from gradmend.fix.syntax import Document, Edit, argument, callee, positional
from gradmend.fix.syntax.nodes import is_literal

_INTEGER_CASTS = {"int", "long", "to_int32", "to_int64"}
_FLOAT_CASTS = {"float", "to_float"}
_PASSING = {"abs", "square", "reshape", "squeeze", "expand_dims", "unsqueeze", "transpose", "negative", "flatten"}
_PASSING |= {"sum", "reduce_sum", "mean", "reduce_mean", "cumsum", "max", "reduce_max", "min", "reduce_min"}
_PAIRING = {"add", "subtract", "multiply", "maximum", "minimum", "squared_difference"}
_COMPARING = {"equal", "not_equal", "greater", "less", "greater_equal", "less_equal"}
_LOGIC = {"logical_and": "{0:p} * {1:p}", "logical_or": "{xp.maximum}({0}, {1})", "logical_not": "1 - {0:p}"}
_LOGIC_OPERATORS = {cst.BitAnd: "logical_and", cst.BitOr: "logical_or"}


def cast_type(document: Document, call: cst.CSTNode | None) -> str:
    """The dtype of a cast as it is written; empty for anything else."""
    if not isinstance(call, cst.Call):
        return ""
    name = callee(call)
    if name in _INTEGER_CASTS | _FLOAT_CASTS and len(document.operands(call)) == 1:
        return "float32" if name in _FLOAT_CASTS else "int"
    dtype = argument(call, None, "dtype") or [*document.operands(call), None, None][1]
    return document.code(dtype) if dtype and name in ("cast", "astype", "to", "type") else ""


def is_integer_cast(document: Document, call: cst.CSTNode | None) -> bool:
    dtype = cast_type(document, call)
    return "int" in dtype or "long" in dtype.lower()


class Floats:
    """Follows values that have become floats, and adapts each use of them."""

    def __init__(self, site: Site, edit: Edit, sources: Collection[cst.BaseExpression]) -> None:
        self._document, self._edit, self._promotes = site.document, edit, site.dialect.promotes
        self._floats: set[cst.CSTNode] = set()
        self._partners: list[cst.BaseExpression] = []
        for source in sources:
            self._follow(source)
        for partner in self._partners:
            if partner not in self._floats and not is_literal(partner):
                self._as_float(partner)

    def _as_float(self, node: cst.BaseExpression) -> None:
        if is_integer_cast(self._document, node) or "float" not in cast_type(
            self._document, self._document.value(node)
        ):
            self._edit.replace(node, "{xp.cast}({0}, dtype={xp.float32})", node)

    def _follow(self, node: cst.BaseExpression) -> None:
        if node in self._floats:
            return
        self._floats.add(node)
        for use in self._document.uses(node):
            self._floats.add(use)
            if (result := self._adapt(use)) is not None:
                self._follow(result)

    def _adapt(self, use: cst.BaseExpression) -> cst.BaseExpression | None:
        """Adapts one use, and returns its result if that too has become a float."""
        parent, edit = self._document.parent(use), self._edit
        if isinstance(parent, cst.BinaryOperation):
            logic = _LOGIC_OPERATORS.get(type(parent.operator))
            if logic and parent not in self._floats:
                edit.replace(parent, _LOGIC[logic], parent.left, parent.right)
            self._partner(parent.left if parent.right is use else parent.right)
            return parent
        if isinstance(parent, cst.UnaryOperation):
            if isinstance(parent.operator, cst.BitInvert):
                edit.replace(parent, _LOGIC["logical_not"], use)
            return parent
        if isinstance(parent, cst.Subscript):
            return parent
        comparison = self._document.parent(parent) if isinstance(parent, cst.ComparisonTarget) else parent
        if isinstance(comparison, cst.Comparison):
            self._partner(comparison.comparisons[0].comparator if comparison.left is use else comparison.left)
        call = self._document.consumer(use)
        return self._adapt_call(call, use) if call is not None and call not in self._floats else None

    def _adapt_call(self, call: cst.Call, use: cst.BaseExpression) -> cst.BaseExpression | None:
        document, edit, name = self._document, self._edit, callee(call)
        operands = document.operands(call)
        if dtype := cast_type(document, call):
            is_integer = is_integer_cast(document, call) or "bool" in dtype
            if operands[0] is use and (is_integer or "float32" in dtype):
                edit.replace(call, "{0}", use)
            return call if is_integer else None
        if name == "where" and len(positional(call)) == 3 and operands[0] is use:
            condition, taken, other = operands
            template = "{0:p} * {1:p}" if _is_zero(other) else "{2:p} + {0:p} * ({1} - {2:p})"
            edit.replace(call, "{0}" if _is_zero(other) and _is_one(taken) else template, condition, taken, other)
            return None
        for other in operands if name in {*_LOGIC, *_PAIRING, *_COMPARING} else ():
            self._partner(other)
        if name == "count_nonzero":
            edit.replace(call, "{xp.sum}({xp.abs}({0}), axis={1})", use, argument(call, 1, "axis") or "None")
        elif name in _LOGIC:
            edit.replace(call, _LOGIC[name], *operands)
        elif name not in _PASSING | _PAIRING:
            return None
        return call

    def _partner(self, other: cst.BaseExpression) -> None:
        if not self._promotes and other not in self._partners:
            self._partners.append(other)


def _is_zero(node: cst.BaseExpression) -> bool:
    return callee(node) == "zeros_like" or (isinstance(node, (cst.Integer, cst.Float)) and node.evaluated_value == 0)


def _is_one(node: cst.BaseExpression) -> bool:
    return callee(node) == "ones_like" or (isinstance(node, (cst.Integer, cst.Float)) and node.evaluated_value == 1)
