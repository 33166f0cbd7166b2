"""flat-region and vanishing: the few flat spots whose way out is plain. Each changes the model or its gradient."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site, Target
from gradmend.fix.syntax import Document, argument, callee, find
from gradmend.fix.syntax.flow import asks_for_gradients
from gradmend.fix.syntax.nodes import last_name, number

_LONE_SOFTMAX = "use a sigmoid, since a softmax over one output is always 1"
_CLIPS = ("clip", "clip_by_value", "clamp")


def _activations(site: Site, name: str) -> list[cst.BaseExpression]:
    """Where the line names an activation, as a string or as a function."""
    strings = [node for node in site.nodes(cst.SimpleString) if node.evaluated_value == name]
    return [*strings, *(node for node in site.nodes(cst.Attribute) if last_name(node) == name)]


def sigmoid_for_lone_softmax(site: Site) -> Iterator[Patch]:
    document = site.document
    layers = document.calls(document.module, "Dense", "Conv1D", "Conv2D", "Conv3D", "Conv2DTranspose")
    for node in _activations(site, "softmax"):
        place = document.line(node), document.span(node)[1].start
        before = [layer for layer in layers if (document.line(layer), document.span(layer)[1].start) < place]
        own = [layer for layer in layers if layer is document.consumer(node)]
        inner = [layer for layer in layers if layer in site.nodes(cst.Call)]
        for layer in own or before[-1:] + inner[:1]:
            width = argument(layer, 0, "units", "filters")
            if width is not None and number(document.value(width)) == 1:
                new = '"sigmoid"' if isinstance(node, cst.SimpleString) else "{xp.sigmoid}"
                yield Patch(site.edit().replace(node, new), _LONE_SOFTMAX, exact=False, same_loss=False)


def sigmoid_for_softmax_call(site: Site) -> Iterator[Patch]:
    """The same for a softmax that is called, or is a module of its own, after a layer with one output."""
    document = site.document
    widths = (argument(layer, 1, "out_features") for layer in document.calls(document.module, "Linear"))
    if not any(width and number(document.value(width)) == 1 for width in widths):
        return
    for call in dict.fromkeys([*site.nodes(cst.Call), *(document.value(call.func) for call in site.nodes(cst.Call))]):
        if isinstance(call, cst.Call) and callee(call) == "Softmax":
            yield Patch(site.edit().replace(call, "{nn}.Sigmoid()"), _LONE_SOFTMAX, exact=False, same_loss=False)
        elif isinstance(call, cst.Call) and callee(call) == "softmax":
            edit = site.edit().replace(call, "{xp.sigmoid}({0})", document.operands(call)[0])
            yield Patch(edit, _LONE_SOFTMAX, exact=False, same_loss=False)


def replace_sigmoids(site: Site) -> Iterator[Patch]:
    """Those that are repeated by a loop, since a single one is likely to be the output's."""
    document = site.document
    names = (node for node in find(document.module, cst.Attribute) if last_name(node).lower() == "sigmoid")
    strings = (node for node in find(document.module, cst.SimpleString) if node.evaluated_value == "sigmoid")
    hidden = [node for node in (*names, *strings) if _is_repeated(document, node)]
    for new, module in (("tanh", "Tanh"), ("relu", "ReLU")) if hidden else ():
        edit = site.edit()
        for node in hidden:
            if isinstance(node, cst.SimpleString):
                edit.replace(node, "{0}", node.value.replace("sigmoid", new))
            else:
                name = cst.Name(module if last_name(node) == "Sigmoid" else new)
                edit.change(node, lambda old, name=name: old.with_changes(attr=name))  # type: ignore[misc]
        why = f"use {new} in the hidden layers, since a sigmoid passes on a quarter of the gradient at most"
        yield Patch(edit, why, exact=False, same_loss=False, target=Target.MODEL)


def _is_repeated(document: Document, node: cst.CSTNode) -> bool:
    loop = next(document.ancestors(node, (cst.For, cst.ListComp, cst.GeneratorExp)), None)
    return loop is not None and not asks_for_gradients(document, loop)


def leak(site: Site) -> Iterator[Patch]:
    """Only where nothing trains at all: a few dead units are no fault of the code."""
    for call in site.calls(*_CLIPS):
        operands = site.document.operands(call)
        skipped = site.document.is_method(call)
        low = argument(call, 1 - skipped, "clip_value_min", "x_min", "min", "min_value")
        high = argument(call, 2 - skipped, "clip_value_max", "x_max", "max", "max_value")
        if operands and site.starves_everything():
            bounds = [bound or "None" for bound in (low, high)]
            edit = site.edit().replace(call, "{gradmend}.surrogates.clip({0}, {1}, {2})", operands[0], *bounds)
            yield Patch(edit, f"let the gradient through {callee(call)}, which always bites", exact=False)
    for node in _activations(site, "relu"):
        if site.starves_everything():
            new = '"leaky_relu"' if isinstance(node, cst.SimpleString) else "{xp.leaky_relu}"
            why = "use a leaky ReLU, since no unit of this one is ever active"
            yield Patch(site.edit().replace(node, new), why, exact=False, same_loss=False)
