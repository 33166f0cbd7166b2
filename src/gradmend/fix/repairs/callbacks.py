"""python-callback: calls the function directly, in place of `numpy_function`, `py_function` or `pure_callback`."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from gradmend.fix.repairs import finite_differences
from gradmend.fix.repairs.conversions import on_arrays
from gradmend.fix.repairs.detours import DIFFERENTIABLE, is_marked
from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import Edit, argument, callee, find, positional
from gradmend.fix.syntax.nodes import items, last_name, number

_WITH_LIST = ("numpy_function", "py_function", "py_func")
"""Called as `(function, inputs, dtypes)`."""
_WITH_REST = ("pure_callback", "io_callback")
"""Called as `(function, shapes, *inputs)`."""


@dataclass(frozen=True)
class Callback:
    site: Site
    call: cst.Call
    function: cst.BaseExpression

    @property
    def definition(self) -> cst.FunctionDef | None:
        return self.site.document.definition(self.function)

    def replaced(self, wrapper: str = "{0}") -> Edit:
        """The callback as a plain call of its function, inside the template `wrapper`."""
        call, edit = self.call, self.site.edit()
        if callee(call) in _WITH_REST:
            inputs, dtypes = positional(call)[2:], None
        else:
            given, dtypes = argument(call, 1, "inp") or cst.List([]), argument(call, 2, "Tout")
            inputs = items(given)
            if not isinstance(given, (cst.List, cst.Tuple)):
                return edit.replace(call, wrapper + "(*{1:p})", self.function, given)
        template = f"{wrapper}({', '.join(f'{{{place}}}' for place in range(1, len(inputs) + 1))})"
        parent, outputs = self.site.document.parent(call), items(dtypes) if dtypes else []
        if len(outputs) != 1:
            return edit.replace(call, template, self.function, *inputs)
        if last_name(outputs[0]) in ("float64", "double"):
            template = f"{{xp.cast}}({template}, {{{len(inputs) + 1}}})"
        if outputs[0] is not dtypes and isinstance(parent, cst.Subscript) and _is_first(parent):
            return edit.replace(parent, template, self.function, *inputs, outputs[0])
        is_unpacked = isinstance(parent, cst.Assign) and isinstance(parent.targets[0].target, (cst.Tuple, cst.List))
        return edit.replace(call, f"[{template}]" if is_unpacked else template, self.function, *inputs, outputs[0])

    def wrapped(self, decorator: str, wrapper: str) -> Edit:
        if self.definition is None:
            return self.replaced(wrapper)
        edit = self.replaced()
        return edit if is_marked(self.site.document, self.definition) else edit.decorate(self.definition, decorator)


def _is_first(subscript: cst.Subscript) -> bool:
    index = subscript.slice[0].slice
    return isinstance(index, cst.Index) and number(index.value) == 0


def callbacks(site: Site) -> Iterator[Callback]:
    """The callbacks on the finding's stack, or else those that call the function which holds it."""
    frames = list(site.frames())
    found = [(frame, call) for frame in frames for call in frame.calls(*_WITH_LIST, *_WITH_REST)]
    running = {frame.function.name.value for frame in frames if frame.function}
    everywhere = site.document.calls(site.document.module, *_WITH_LIST, *_WITH_REST)
    for frame, call in found[:1] or [(site, call) for call in everywhere]:
        function = argument(call, 0, "func", "callback")
        if function is not None and (found or last_name(function) in running):
            yield Callback(frame, call, function)


def _as_decorator(site: Site, replacement: str) -> Iterator[tuple[Edit, str]]:
    """`@tf.numpy_function(Tout=...)` on a function that is running or that the line calls."""
    document = site.document
    called = [site.function, *(document.definition(call.func) for call in site.nodes(cst.Call))]
    for function in filter(None, called):
        for decorator in function.decorators:
            if callee(decorator.decorator) in _WITH_LIST:
                yield site.edit().replace(decorator.decorator, replacement), function.name.value


def call_directly(site: Site) -> Iterator[Patch]:
    for edit, name in _as_decorator(site, DIFFERENTIABLE):
        yield Patch(edit, f"make {name}() differentiable in place of a callback, which has no gradient")
    for callback in callbacks(site):
        document, definition = callback.site.document, callback.definition
        name = f"{last_name(callback.function) or 'the lambda'}()"
        why = f"call {name} directly, and not through {callee(callback.call)}, which has no gradient"
        if definition is None or definition.params.params:
            yield Patch(
                callback.wrapped(DIFFERENTIABLE, DIFFERENTIABLE + "({0})"), f"{why}, and make it differentiable"
            )
        if definition and any(document.package(call) == site.dialect.package for call in find(definition, cst.Call)):
            yield from _eagerly(callback, why)


def _eagerly(callback: Callback, why: str) -> Iterator[Patch]:
    """A function of framework ops needs only to be called, outside a graph if it reads values."""
    document = callback.site.document
    yield Patch(callback.replaced(), why)
    edit = callback.replaced()
    for function in filter(None, (frame.function for frame in callback.site.frames() if frame.document is document)):
        for decorator in function.decorators:
            if (callee(decorator.decorator) or last_name(decorator.decorator)) == "function":
                edit.remove(decorator)
    yield Patch(edit, f"{why}; its caller then has to run eagerly, which is slower")


def call_opaquely(site: Site) -> Iterator[Patch]:
    for edit, name in _as_decorator(site, finite_differences.OPAQUE):
        yield finite_differences.patch(edit, [name])
    for callback in callbacks(site):
        edit = callback.wrapped(finite_differences.OPAQUE, f"{{gradmend}}.opaque({{0}}, {finite_differences.GRADIENT})")
        if callback.definition:
            on_arrays(edit, callback.definition)
        yield finite_differences.patch(edit, [last_name(callback.function) or "lambda"])
