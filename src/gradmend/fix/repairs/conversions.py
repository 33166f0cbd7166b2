"""Takes out the conversions on a value's way out of the framework and back in."""

import libcst as cst

from gradmend.fix import support
from gradmend.fix.dialect import NUMPY_FUNCTIONS
from gradmend.fix.repairs.site import Site
from gradmend.fix.syntax import Document, Edit, argument, callee, find, positional, receiver
from gradmend.fix.syntax.flow import Downstream
from gradmend.fix.syntax.nodes import is_literal, items, only

_LEAVING_METHODS = {"numpy", "item", "tolist"}
_ON_THE_WAY_OUT = {"detach", "cpu"}
_LEAVING = {"eval", "get_value", "convert_to_numpy", "device_get"}
_NUMPY_CONVERSIONS = {"array", "asarray", "asanyarray", "float32", "float64", "copy"}
_ENTERING = {"constant", "Variable", "variable", "tensor", "Tensor", "FloatTensor", "from_numpy", "as_tensor"}
_METHODS = {"sum", "mean", "max", "min", "prod", "std", "var", "clip", "squeeze", "dot"}
_MATH = {"acos": "arccos", "asin": "arcsin", "atan": "arctan", "atan2": "arctan2", "pow": "power", "fabs": "abs"}
_HARMLESS = {"gradmend", "os", "time", "logging", "random", "functools", "itertools", "tf_keras", "optax", "flax"}


def is_conversion(document: Document, call: cst.Call) -> bool:
    name, package = callee(call), document.package(call)
    if document.is_method(call):
        return name in _LEAVING_METHODS and not call.args
    if package == "numpy":
        return name in _NUMPY_CONVERSIONS
    return name in _LEAVING | _ENTERING if package in support.dialects() else not package and name == "float"


def is_foreign(document: Document, call: cst.Call) -> bool:
    """Whether `call` computes with NumPy, SciPy or anything else that the framework cannot see into."""
    package = document.package(call)
    is_known = package in support.dialects() or package in _HARMLESS
    return bool(document.qualified(call.func)) and not is_known and not is_conversion(document, call)


def computes_outside(document: Document, function: cst.FunctionDef, seen: tuple[cst.FunctionDef, ...] = ()) -> bool:
    """Whether the function, or one in the same file that it calls, makes a foreign call."""
    calls = list(find(function.body, cst.Call))
    inner = filter(None, (document.definition(call.func) for call in calls))
    return any(is_foreign(document, call) or document.package(call) == "numpy" for call in calls) or any(
        computes_outside(document, other, (*seen, function)) for other in inner if other not in (*seen, function)
    )


def on_arrays(edit: Edit, function: cst.FunctionDef) -> Edit:
    """Readies a function that was handed tensors for being handed arrays."""
    document = edit.document
    for call in document.calls(function, "numpy", "detach", "cpu"):
        if document.is_method(call) and not call.args:
            edit.replace(call, "{0}", document.operands(call)[0])
    return edit


def origin(site: Site) -> cst.CSTNode:
    """The expression at which the value leaves, as nearly as the finding tells."""
    document, statement = site.document, site.statement
    assert statement is not None
    if isinstance(statement, cst.SimpleStatementLine):
        return getattr(only(statement), "value", None) or statement
    return next(iter(site.nodes(cst.BaseExpression)), document.statement(statement))


class Detour:
    """What happens to the value in one function, from the line at which it leaves."""

    def __init__(self, site: Site) -> None:
        self.site, self.document = site, site.document
        start = origin(site)
        self.flow = Downstream(self.document, start)
        calls = list(dict.fromkeys([*find(start, cst.Call), *self.flow.calls()]))
        self.calls = [call for call in calls if call.args or self.document.is_method(call)]
        self.foreign = [call for call in self.calls if is_foreign(self.document, call) and not self._is_plain(call)]
        defined = filter(None, (self.document.definition(call.func) for call in self.calls))
        self.helpers = [helper for helper in dict.fromkeys(defined) if computes_outside(self.document, helper)]

    def _is_plain(self, call: cst.Call) -> bool:
        """A call that makes constants, such as `np.arange(n)`, needs no gradient."""
        makers = ("arange", "linspace", "eye", "zeros", "ones", "shape")
        return callee(call) in makers or all(is_literal(arg.value) for arg in call.args)

    def straightened(self) -> tuple[Edit, list[str]]:
        """An edit without the conversions, and the names of those that it takes out."""
        edit = self.site.edit()
        dropped = [callee(call) for call in self.calls if self._straighten(edit, call)]
        return edit, list(dict.fromkeys(dropped))

    def _straighten(self, edit: Edit, call: cst.Call) -> bool:
        document, name, owner = self.document, callee(call), receiver(call)
        if owner and document.is_method(call):
            if name in ("predict", "predict_on_batch") and (inputs := argument(call, 0, "x")):
                return bool(edit.replace(call, "{0}({1})", owner, inputs))
            if name == "get_weights":
                return bool(edit.replace(call, "{0}.weights", owner))
            if name in _LEAVING_METHODS and not call.args:
                return bool(edit.replace(call, "{0}", self._still_attached(owner)))
            return False
        value = argument(call, 0, "value", "initial_value", "data", "x")
        if value is None or not is_conversion(document, call) or is_literal(value):
            return False
        if isinstance(document.value(value), (cst.List, cst.Tuple, cst.ListComp)):
            _stack(edit, value)
            return bool(edit.replace(call, "{0}", value))
        return bool(edit.replace(call, "{0}", self._still_attached(value)))

    def _still_attached(self, value: cst.BaseExpression) -> cst.BaseExpression:
        """`x` for `x.detach().cpu()`."""
        while True:
            if isinstance(value, cst.Call) and callee(value) in _ON_THE_WAY_OUT and (owner := receiver(value)):
                value = owner
            elif (
                isinstance(value, cst.Attribute)
                and value.attr.value == "data"
                and self.document.code(value) != "self.data"
            ):
                value = value.value
            else:
                return value

    def translate(self, edit: Edit, *, but: list[cst.Call] | None = None) -> bool:
        """Respells the NumPy calls in the framework. False if one of them has no counterpart."""
        for call in (call for call in self.foreign if call not in (but or ())):
            if not (name := self.counterpart(call)):
                return False
            edit.replace(call.func, f"{{xp.{name}}}")
        for call in self.calls:
            if self.document.is_method(call) and not any(self.document.contains(other, call) for other in but or ()):
                self._translate_method(edit, call)
        return True

    def counterpart(self, call: cst.Call) -> str:
        package, _, name = self.document.qualified(call.func).partition(".")
        name = _MATH.get(name, name)
        return name if package in ("numpy", "math") and name in NUMPY_FUNCTIONS else ""

    def _translate_method(self, edit: Edit, call: cst.Call) -> None:
        name, owner = callee(call), receiver(call)
        assert owner is not None
        rest = "".join(
            f", {self.document.code(arg.with_changes(comma=cst.MaybeSentinel.DEFAULT))}" for arg in call.args
        )
        if name == "copy" or (name == "astype" and "float" in rest):
            edit.replace(call, "{0}", owner)
        elif self.site.dialect.has_methods:
            return
        elif name in _METHODS:
            edit.replace(call, f"{{xp.{name}}}({{0}}{{1}})", owner, rest)
        elif name in ("reshape", "flatten", "ravel"):
            shape = (
                rest[2:] if len(positional(call)) == 1 and not is_literal(call.args[0].value) else f"[{rest[2:] or -1}]"
            )
            edit.replace(call, "{xp.reshape}({0}, {1})", owner, rest[2:] if rest.startswith((", (", ", [")) else shape)


def _stack(edit: Edit, display: cst.BaseExpression) -> None:
    """Nested lists of tensors become nested stacks, which keep their gradients."""
    for item in items(display) if isinstance(display, (cst.List, cst.Tuple)) else ():
        if is_literal(item):
            edit.replace(item, "{xp.tensor}({0}, dtype={xp.float32})", item)
        elif isinstance(item, (cst.List, cst.Tuple)):
            _stack(edit, item)
    edit.replace(display, "{xp.stack}({0:p})", display)
