"""Swaps a whole hard metric for its trainable form, once its values have shown which metric it is."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.callbacks import callbacks
from gradmend.fix.repairs.site import Patch, Site
from gradmend.fix.syntax import Edit, argument
from gradmend.fix.syntax.nodes import last_name, parameters
from gradmend.fix.trials import recognition

_PROBE = f"__import__({recognition.__name__!r}, fromlist=['probe']).probe"
_MOST_PROBED = 2


def trainable_metric(site: Site) -> Iterator[Patch]:
    if not site.approximate:  # Recognising one takes a run of the script.
        return
    frames = [*site.frames(), *(callback.site for callback in callbacks(site))]
    pairs = {frame.function: frame for frame in reversed(frames) if frame.function and _takes_two(frame.function)}
    for function, frame in list(pairs.items())[:_MOST_PROBED]:
        metric = site.recognise({frame.document.path: frame.edit().decorate(function, _PROBE).text()})
        if metric is not None:
            why = f"{function.name.value}() computes {metric.name}, which has no gradient: train on a smooth form of it"
            yield Patch(_swapped(frame, function, metric), why, exact=False, same_loss=False)


def _takes_two(function: cst.FunctionDef) -> bool:
    required = [param for param in function.params.params if param.default is None and param.name.value != "self"]
    return len(required) == 2


def _swapped(site: Site, function: cst.FunctionDef, metric: recognition.Metric) -> Edit:
    """The function itself stays wherever it can, since it is still the right thing to report."""
    document, edit = site.document, site.edit()
    losses = filter(None, (argument(call, 1, "loss") for call in document.calls(document.module, "compile")))
    named = [loss for loss in losses if last_name(loss) == function.name.value]
    plain = metric.loss.removesuffix("({0}, {1})")
    if named and metric.is_loss and not metric.swapped and "{0}" not in plain:
        for loss in named:
            edit.replace(loss, plain)
        return edit
    inputs = parameters(function)[:2][:: -1 if metric.swapped else 1]
    body = edit.statements(f"return {metric.loss}" if metric.is_loss else f"return 1 - {metric.loss}", *inputs)
    docstring = function.body.body[:1] if function.get_docstring() else []
    return edit.change(function, lambda node: node.with_changes(body=cst.IndentedBlock([*docstring, *body])))
