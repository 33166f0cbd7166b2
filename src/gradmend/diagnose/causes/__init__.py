"""The causes, one file each, and the wording that draws on them."""

import pkgutil
import re
from collections.abc import Sequence
from functools import cache
from importlib import import_module

from gradmend.diagnose.causes._cause import Cause
from gradmend.diagnose.flow import Cut, Stack

SLIPS = ("softmax-twice", "unused-activation")
"""Slips that cut nothing, and so are only ever notes."""

_MOST_NAMED = 3
_PARTIAL = {
    "term": "{what} leaves one term of the loss with no gradient for {whom}",
    "round-trip": "{what} cuts one path to the loss, so the gradient of {whom} is wrong",
    "draw": "{what} cuts the path through the draw, so the gradient of {whom} is wrong",
}
# A function's name says what the user wants to train on, which beats advice about one op.
_GOALS = {
    "kappa": 'to train on kappa, use gradmend.losses.CohenKappa(n, encoding=...), with "cumulative" for [1,1,1,0,0]',
    "f1": "to train on F1, use gradmend.surrogates.soft_f1_loss(y_true, y_pred)",
    "iou": "to train on the overlap of masks, use gradmend.surrogates.soft_iou_loss(y_true, y_pred)",
    "jaccard": "to train on the overlap of masks, use gradmend.surrogates.soft_iou_loss(y_true, y_pred)",
}


@cache
def _all() -> dict[str, Cause]:
    files = (module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))
    return {cause.name: cause for cause in (import_module(f"{__name__}.{file}").CAUSE for file in files)}


def names() -> list[str]:
    return list(_all())


def named(name: str) -> Cause:
    return _all()[name]


def headline(cut: Cut, variables: Sequence[str], total: int) -> str:
    cause = named(cut.cause)
    what = cut.what or cause.what
    if not variables and cut.cause in ("unused", "not-watched", "bad-custom-gradient"):
        return what
    template = _PARTIAL.get(str(cut.facts.get("partial")), cause.headline)
    return template.format(what=what, whom=_whom(variables, total))


def _whom(variables: Sequence[str], total: int) -> str:
    if not variables:
        return "everything before it"
    if len(variables) == total > 2:
        return f"all {total} variables"
    variables = [short_name(name) for name in variables]
    if len(variables) > _MOST_NAMED:
        return f"{variables[0]} and {len(variables) - 1} more variables"
    return " and ".join(filter(None, (", ".join(variables[:-1]), variables[-1])))


def short_name(name: str) -> str:
    """`dense/kernel` for `sequential/dense/kernel`. Keras's own models add nothing to a name."""
    return re.sub(r"^((sequential|functional)(_\d+)?/)+", "", name)


def advice(cut: Cut) -> str:
    if cut.cause == "discrete-op":
        words = {word for position in cut.stack for word in position.function.lower().split("_")}
        for goal, remedy in _GOALS.items():
            if goal in words:
                return remedy
    return cut.help or named(cut.cause).help


def softmax_twice(stack: Stack) -> Cut:
    message = "a softmax output is fed to a loss that expects logits"
    remedy = "drop the softmax from the last layer, or pass from_logits=False"
    return Cut("softmax-twice", "Softmax", stack, message, "this loss applies a softmax of its own", remedy)
