"""Takes out the `requires_grad` that people paste on to a value which has lost its history."""

import libcst as cst

from gradmend.fix.repairs.conversions import origin
from gradmend.fix.repairs.site import Site
from gradmend.fix.syntax import Edit, argument, callee, receiver
from gradmend.fix.syntax.flow import Downstream, targets
from gradmend.fix.syntax.nodes import last_name, only

_CUTS = ("left-framework", "stop-gradient", "discrete-op", "outside-tape", "python-callback")


def drop_pasted_flags(site: Site, edit: Edit) -> None:
    """Once the value has a history again, the flag is needless at best, and at worst raises or cuts again."""
    document = edit.document
    if site.finding.cause not in _CUTS or document is not site.document:
        return
    frames = [frame for frame in site.frames() if frame.document is document and frame.statement]
    for frame in frames if site.finding.cause != "outside-tape" else ():
        flow = Downstream(document, start := origin(frame))
        is_wanted = bool(document.calls(document.scope(start), "grad"))  # It may mark an input of `autograd.grad`.
        for line in () if is_wanted else flow.statements:
            _drop_flag(edit, line)
    for backward in document.calls(document.module, "backward"):
        loss, scope = receiver(backward), document.scope(backward)
        if loss is None or not any((frame.function or document.module) is scope for frame in frames):
            continue
        for line in document.statements(scope):
            if document.code(only(line)).startswith(f"{document.code(loss)}.requires_grad"):
                _drop_flag(edit, line)
        if isinstance(made := document.value(loss), cst.Call) and _is_flagged(made) and not edit.changes(made):
            edit.replace(made, "{0}", document.operands(made)[0])


def _is_flagged(call: cst.Call) -> bool:
    is_copy = callee(call) in ("tensor", "Variable") and argument(call, None, "requires_grad") is not None
    return is_copy or callee(call) == "requires_grad_"


def _drop_flag(edit: Edit, line: cst.BaseStatement) -> None:
    document, small = edit.document, only(line)
    if edit.changes(line) or not isinstance(line, cst.SimpleStatementLine):
        return
    is_call = isinstance(small, cst.Expr) and callee(small.value) == "requires_grad_"
    if is_call or any(last_name(target) == "requires_grad" for target in targets(line)):
        edit.remove(line)
        return
    for call in document.calls(line, "requires_grad_"):
        if not edit.changes(call):
            edit.replace(call, "{0}", document.operands(call)[0])
