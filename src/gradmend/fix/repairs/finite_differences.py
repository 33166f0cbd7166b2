"""The last resort: `gradmend.opaque` with finite differences, around as little as possible."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.conversions import Detour, on_arrays
from gradmend.fix.repairs.detours import DIFFERENTIABLE, can_hold_detour, extract, is_marked
from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import Edit

GRADIENT = 'gradient="finite-difference"'
OPAQUE = f"{{gradmend}}.opaque({GRADIENT})"


def patch(edit: Edit, called: list[str]) -> Patch:
    names = ", ".join(f"{name}()" for name in dict.fromkeys(called))
    why = f"differentiate {names} by finite differences, at two calls for each input element"
    return Patch(edit, why, exact=False, is_last_resort=True)


def around_detour(site: Site) -> Iterator[Patch]:
    detour, document = Detour(site), site.document
    helpers = [helper for helper in detour.helpers if not is_marked(document, helper)]
    closed = [call for call in detour.foreign if not detour.counterpart(call)]
    if helpers or closed:
        edit, _ = detour.straightened()
        detour.translate(edit, but=closed)
        yield _opaquely(site, edit, helpers, closed)
    if site.function is not None and can_hold_detour(site):
        closed = [call for call in closed if document.package(call) != "numpy"]
        if helpers or closed:
            yield _opaquely(site, site.edit().decorate(site.function, DIFFERENTIABLE), helpers, closed)
        yield patch(on_arrays(site.edit(), site.function).decorate(site.function, OPAQUE), [site.function.name.value])
    elif name := extract(detour, edit := site.edit(), OPAQUE):
        yield patch(edit, [name])


def _opaquely(site: Site, edit: Edit, helpers: list[cst.FunctionDef], calls: list[cst.Call]) -> Patch:
    for helper in helpers:
        on_arrays(edit, helper).decorate(helper, OPAQUE)
    for call in calls:
        edit.replace(call.func, f"{{gradmend}}.opaque({{0}}, {GRADIENT})", call.func)
    return patch(edit, [*(helper.name.value for helper in helpers), *(site.document.code(call.func) for call in calls)])
