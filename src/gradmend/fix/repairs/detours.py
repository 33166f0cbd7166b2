"""left-framework: drops a needless conversion, or puts the whole NumPy detour under `gradmend.differentiable`."""

from collections.abc import Iterator
from itertools import pairwise

import libcst as cst

from gradmend.fix.repairs.conversions import Detour, is_conversion, is_foreign
from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import Document, Edit, argument, find
from gradmend.fix.syntax.flow import asks_for_gradients, free_names, names, targets, written
from gradmend.fix.syntax.nodes import parameters

DIFFERENTIABLE = "{gradmend}.differentiable"
_REPLACED = {"predict": "call the model in place of predict()", "get_weights": "use the live variables, not copies"}

_FEW_CALLS = 3
_LOOPS = (cst.For, cst.While, cst.ListComp)


def bring_inside(site: Site) -> Iterator[Patch]:
    detour, levels = Detour(site), _levels(site)
    is_local = not levels or levels[0].depth == site.depth
    loops = find(site.function, _LOOPS) if site.function else ()
    in_loop = any(is_foreign(site.document, call) for loop in loops for call in find(loop, cst.Call))
    # A Python loop over a tensor's elements is slow, and `differentiable` compiles it.
    in_loop |= bool(levels) and _loops_over_elements(detour)
    is_needless = is_local and not detour.foreign and not _fills_array(detour)
    if is_needless and not in_loop:
        yield from _without_conversions(detour)
    is_short = is_local and not in_loop and len(detour.foreign) <= _FEW_CALLS
    if is_short:
        yield from _translated(detour)
    for level in levels:
        yield from _decorated(level)
    if is_needless:
        yield from _without_conversions(detour)
    if not is_short:
        yield from _translated(detour)
    if not levels or levels[0].function is None:
        yield from _extracted(detour)


def _fills_array(detour: Detour) -> bool:
    return any(isinstance(target, cst.Subscript) for line in detour.flow.statements for target in targets(line))


def _loops_over_elements(detour: Detour) -> bool:
    document, start = detour.document, detour.flow.statements[0]
    loops = (loop for node in detour.flow.nodes(cst.Subscript) for loop in document.ancestors(node, _LOOPS))
    return any(not document.contains(loop, start) for loop in loops)


def _why(dropped: list[str]) -> list[str]:
    plain = [f"{name}()" for name in dropped if name not in _REPLACED]
    return [
        *(_REPLACED[name] for name in dropped if name in _REPLACED),
        *([f"drop {', '.join(plain)}"] if plain else []),
    ]


def _without_conversions(detour: Detour) -> Iterator[Patch]:
    edit, dropped = detour.straightened()
    detour.translate(edit)
    helpers = [helper for helper in detour.helpers if not is_marked(detour.document, helper)]
    for helper in helpers:
        edit.decorate(helper, DIFFERENTIABLE)
    if edit:
        yield Patch(edit, " and ".join([*_why(dropped), *map(_made_differentiable, helpers)]) or "keep to tensors")


def _translated(detour: Detour) -> Iterator[Patch]:
    edit, dropped = detour.straightened()
    if detour.foreign and detour.translate(edit):
        for helper in (helper for helper in detour.helpers if not is_marked(detour.document, helper)):
            edit.decorate(helper, DIFFERENTIABLE)
        called = ", ".join(dict.fromkeys(detour.document.code(call.func) for call in detour.foreign))
        yield Patch(edit, " and ".join([*_why(dropped), f"use the framework's own op for {called}"]))


def _made_differentiable(function: cst.FunctionDef) -> str:
    return f"make {function.name.value}() differentiable, so that its NumPy gets an exact gradient"


def is_marked(document: Document, function: cst.FunctionDef) -> bool:
    return any("gradmend" in document.code(decorator) for decorator in function.decorators)


def can_hold_detour(site: Site) -> bool:
    """Whether the frame's function only computes: one that takes gradients or builds a model is too far out."""
    function, document = site.function, site.document
    if function is None or site.position.function == "<lambda>":
        return site.position.function == "<lambda>"
    is_set_up = function.name.value in ("__init__", "build") or document.calls(function, "GradientTape", "compile")
    return not (is_set_up or is_marked(document, function) or asks_for_gradients(document, function))


def _levels(site: Site) -> list[Site]:
    """The frames whose function could hold the detour; first the outermost in which the value is still outside."""
    levels: list[Site] = []
    for frame in site.frames():
        if frame.position.function in ("<listcomp>", "<genexpr>"):
            continue
        if not can_hold_detour(frame):
            break
        levels.append(frame)
    outside = [level for inner, level in pairwise(levels) if _goes_on(level, inner)]
    best = outside[-1:] or levels[:1]
    return [*best, *(level for level in levels if level.depth > best[0].depth)]


def _goes_on(caller: Site, inner: Site) -> bool:
    detour = Detour(caller)
    converts = any(is_conversion(detour.document, call) for call in detour.calls)
    others = [helper for helper in detour.helpers if helper is not inner.function]
    return bool(detour.foreign or others or converts or _fills_array(detour))


def _decorated(level: Site) -> Iterator[Patch]:
    if level.position.function == "<lambda>":
        for function in level.nodes(cst.Lambda)[:1]:
            edit = level.edit().replace(function, DIFFERENTIABLE + "({0})", function)
            yield Patch(edit, "make the lambda differentiable, so that its NumPy gets an exact gradient")
    elif level.function is not None:
        edit = level.edit().decorate(level.function, DIFFERENTIABLE)
        for call in level.document.calls(level.function, "Variable"):  # It would cut the gradient again.
            edit.replace(call, "{0}", argument(call, 0, "initial_value") or call)
        yield Patch(edit, _made_differentiable(level.function))


def _extracted(detour: Detour) -> Iterator[Patch]:
    edit = detour.site.edit()
    if name := extract(detour, edit, DIFFERENTIABLE):
        yield Patch(edit, f"move the NumPy detour into {name}(), which is differentiable")


def extract(detour: Detour, edit: Edit, decorator: str) -> str:
    """Moves the detour into a function of its own, and returns that function's name."""
    document = detour.document
    outside = [call for call in detour.calls if call in detour.foreign or is_conversion(document, call)]
    outside += [call for call in detour.calls if document.definition(call.func) in detour.helpers]
    last = max([detour.flow.statements[0], *map(document.statement, outside)], key=document.line)
    run = document.run_between(_array_made_for(detour) or detour.flow.statements[0], last)
    if any(asks_for_gradients(document, line) or any(find(line, cst.Return)) for line in run):
        return ""
    scope = document.scope(run[0])
    later = [line for line in document.statements(scope) if document.line(line) > document.last_line(run[-1])]
    needed = {name for line in later for name in names(document, line)}
    results = ", ".join(dict.fromkeys(name for line in run for name in written(document, line) if name in needed))
    local = {name for line in document.statements(scope) for name in written(document, line)}
    local |= {"self", *parameters(scope)} if isinstance(scope, cst.FunctionDef) else set()
    inputs = ", ".join(name for name in free_names(document, run) if name in local)
    if not results:
        return ""
    name = document.fresh_name(f"compute_{results.split(', ')[-1]}")
    edit.extract(run, f"@{decorator}\ndef {name}({inputs}):", f"return {results}")
    edit.insert_after(run[-1], "{0} = {1}({2})", results, name, inputs)
    return name


def _array_made_for(detour: Detour) -> cst.CSTNode | None:
    """The line that makes the array which the detour fills in."""
    filled = (
        target for line in detour.flow.statements for target in targets(line) if isinstance(target, cst.Subscript)
    )
    array = next((name for target in filled for name in find(target, cst.Name)), None)
    made = detour.document.assignment(array) if array else None
    return made if made and array and detour.document.scope(made) is detour.document.scope(array) else None
