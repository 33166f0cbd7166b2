"""not-updated: applies the gradients that a loop only computes."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site, Target
from gradmend.fix.repairs.updates import RATES
from gradmend.fix.syntax import argument, find
from gradmend.fix.syntax.flow import targets

_BY_HAND = "for variable, gradient in zip({0}, {1}):\n    variable.assign_sub({2} * gradient)"


def apply_gradients(site: Site) -> Iterator[Patch]:
    document = site.document
    if document.calls(document.module, "apply_gradients", "apply", "assign_sub"):
        return
    made = (call for call in find(document.module, cst.Call) if ".optimizers." in document.qualified(call.func))
    optimizers = [target for call in made for target in targets(document.statement(call))]
    for request in site.calls("gradient") or document.calls(document.module, "gradient"):
        line, sources = document.statement(request), argument(request, 1, "sources")
        if sources is None or len(gradients := targets(line)) != 1:
            continue
        is_one = document.qualified(getattr(document.value(sources), "func", None)).endswith(".Variable")
        for optimizer in optimizers[-1:]:
            pairs = "[({1}, {2})]" if is_one else "zip({1}, {2})"
            edit = site.edit().insert_after(line, f"{{0}}.apply_gradients({pairs})", optimizer, gradients[0], sources)
            yield Patch(edit, "hand the gradients to the optimizer", target=Target.UPDATE)
        for rate in () if optimizers else RATES:
            template = "{0}.assign_sub({2} * {1})" if is_one else _BY_HAND
            edit = site.edit().insert_after(line, template, sources, gradients[0], str(rate))
            yield Patch(edit, f"add a step of gradient descent, at a rate of {rate}", exact=False, target=Target.UPDATE)
