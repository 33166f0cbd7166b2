"""Repairs to the loss's own line: what it is handed, and in which shape."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.floats import cast_type
from gradmend.fix.repairs.site import Patch, Site, is_about_labels
from gradmend.fix.syntax import Document, Edit, callee, find, positional
from gradmend.fix.syntax.nodes import items, last_name, number, only

_RESHAPES = {"squeeze", "unsqueeze", "flatten", "ravel", "view", "reshape", "requires_grad_", "detach"}
_TESTS = (cst.Equal, cst.NotEqual)
_MEANS = {"mean", "reduce_mean", "sum", "reduce_sum"}
_ELEMENTWISE = {"abs", "square", "pow"}


def _kind_of_loss(document: Document, call: cst.CSTNode | None) -> str:
    """The name of the library loss that `call` computes, in lower case without underscores; empty for anything else."""
    if not isinstance(call, cst.Call) or len(positional(call)) < 2:
        return ""
    made = document.value(call.func)
    name = (callee(made) or last_name(made)).lower().replace("_", "")
    is_loss = name.endswith(("loss", "entropy", "error", "withlogits", "integerlabels")) or name in ("mse", "mae")
    return name if is_loss and document.definition(call.func) is None else ""


def _passed_on(document: Document, node: cst.BaseExpression) -> Iterator[cst.BaseExpression]:
    """The uses of a value, beyond casts and reshapes."""
    for use in document.uses(node):
        call = document.consumer(use)
        if call and (cast_type(document, call) or callee(call) in _RESHAPES) and document.operands(call)[0] is use:
            yield from _passed_on(document, call)
        else:
            yield use


def _picks(site: Site) -> Iterator[tuple[cst.BaseExpression, cst.BaseExpression]]:
    """Each expression on the line that holds the classes with the highest scores, and those scores."""
    document = site.document
    for call in site.calls("argmax"):
        yield call, document.operands(call)[0]
    for call in site.calls("max"):
        parent = document.parent(call)
        if isinstance(parent, cst.Assign) and len(pair := items(parent.targets[0].target)) == 2:
            reads = (name for name in find(document.scope(call), cst.Name) if name.value == last_name(pair[1]))
            yield from ((name, document.operands(call)[0]) for name in reads if name is not pair[1])
        elif isinstance(parent, (cst.Attribute, cst.Subscript)) and document.code(parent).endswith(("indices", "[1]")):
            yield parent, document.operands(call)[0]


def _logits(document: Document, scores: cst.BaseExpression) -> cst.BaseExpression:
    made = document.value(scores)
    if isinstance(made, cst.Call) and callee(made) in ("softmax", "log_softmax", "detach"):
        return _logits(document, document.operands(made)[0])
    return scores.value if isinstance(scores, cst.Attribute) and scores.attr.value == "data" else scores


def _disagreement(document: Document, use: cst.BaseExpression) -> tuple[cst.BaseExpression, cst.BaseExpression] | None:
    """A loss that grows as `use` differs from the labels, such as an error rate, and those labels."""
    if (call := document.consumer(use)) and _kind_of_loss(document, call):
        return call, next(side for side in positional(call) if side is not use)
    parent = document.parent(use)
    gap = document.parent(parent) if isinstance(parent, cst.ComparisonTarget) else parent
    if isinstance(gap, cst.Comparison) and isinstance(test := gap.comparisons[0].operator, _TESTS):
        is_agreement = isinstance(test, cst.Equal)
        sides = [gap.left, gap.comparisons[0].comparator]
    elif isinstance(gap, cst.BinaryOperation) and isinstance(gap.operator, cst.Subtract):
        is_agreement, sides = False, [gap.left, gap.right]
    else:
        return None
    node: cst.BaseExpression = gap
    while True:
        outer, call = document.parent(node), document.consumer(node)
        if call and callee(call) in _MEANS:
            loss = _negated(document, call) if is_agreement else call
            return (loss, next(side for side in sides if side is not use)) if loss else None
        if call and (cast_type(document, call) or callee(call) in _ELEMENTWISE):
            node = call
        elif isinstance(outer, cst.BinaryOperation) and isinstance(outer.operator, cst.Power):
            node = outer
        else:
            return None


def _negated(document: Document, accuracy: cst.BaseExpression) -> cst.BaseExpression | None:
    """`1 - accuracy` or `-accuracy`."""
    for use in document.uses(accuracy):
        outer = document.parent(use)
        is_taken_off = (
            isinstance(outer, cst.BinaryOperation)
            and isinstance(outer.operator, cst.Subtract)
            and outer.right is use
            and number(outer.left) == 1
        )
        if isinstance(outer, cst.BaseExpression) and (
            is_taken_off or isinstance(getattr(outer, "operator", None), cst.Minus)
        ):
            return outer
    return None


def _drop_if_unused(edit: Edit, pick: cst.BaseExpression, loss: cst.BaseExpression) -> None:
    document = edit.document
    line = document.statement(pick)
    small = only(line)
    bound = items(small.targets[0].target) if isinstance(small, cst.Assign) else []
    if bound and all(isinstance(name, cst.Name) for name in bound) and not document.contains(line, loss):
        wanted = {last_name(name) for name in bound} - {"_"}
        reads = (name for name in find(document.scope(line), cst.Name) if name.value in wanted and name not in bound)
        if all(document.contains(loss, name) for name in reads):
            edit.remove(line)


def pass_logits(site: Site) -> Iterator[Patch]:
    """A loss on the picked classes. The picks stay for whatever else reads them, such as the accuracy."""
    document = site.document
    for pick, scores in _picks(site):
        for use in _passed_on(document, pick):
            if (found := _disagreement(document, use)) is None:
                continue
            loss, labels = found
            if isinstance(labels, cst.Call) and cast_type(document, labels):
                labels = document.operands(labels)[0]
            logits, templates = document.code(_logits(document, scores)), list(site.dialect.cross_entropies)
            if isinstance(loss, cst.Call) and _kind_of_loss(document, loss) in ("crossentropyloss", "crossentropy"):
                templates[:0] = ["{2}({0}, {1})", "{2}({0}, {1:p}.long())"]
            for template in templates:
                edit = site.edit().replace(loss, template, logits, labels, getattr(loss, "func", ""))
                _drop_if_unused(edit, scores, loss)
                why = "train on the cross-entropy of the logits, and not on the classes that are picked from them"
                yield Patch(edit, why, exact=False, same_loss=False, form_of=loss)


def pass_probabilities(site: Site) -> Iterator[Patch]:
    """A library loss on predictions that have been rounded to 0 or 1."""
    document = site.document
    hard: list[tuple[cst.BaseExpression, cst.BaseExpression]]
    hard = [(call, document.operands(call)[0]) for call in site.calls("round") if len(document.operands(call)) == 1]
    for test in site.nodes(cst.Comparison):
        level = test.comparisons[0]
        if isinstance(level.operator, (cst.GreaterThan, cst.GreaterThanEqual)) and number(level.comparator) == 0.5:
            hard.append((test, test.left))
    for node, soft in hard:
        for use in _passed_on(document, node):
            if (loss := document.consumer(use)) and _kind_of_loss(document, loss):
                edit = site.edit().replace(use, "{0}", document.code(soft))
                _drop_if_unused(edit, node, loss)
                yield Patch(edit, "hand the loss the predictions before they are rounded", exact=False, same_loss=False)


def _pairs(site: Site) -> Iterator[list[cst.BaseExpression]]:
    """The two operands of each difference or call on the line, or on the lines that lead to it."""
    for frame in site.frames():
        for node in frame.nodes((cst.BinaryOperation, cst.Call)) if frame.document is site.document else ():
            if isinstance(node, cst.BinaryOperation) and number(node.left) is None and number(node.right) is None:
                yield [node.left, node.right]
            elif isinstance(node, cst.Call) and len(positional(node)) == 2 and number(positional(node)[1]) is None:
                yield positional(node)


def match_shapes(site: Site) -> Iterator[Patch]:
    document = site.document
    for pair in list(_pairs(site))[:2]:
        for side in sorted(pair, key=lambda node: is_about_labels(document.code(node))):
            template = "{0:p}.squeeze(-1)" if site.dialect.has_methods else "{xp.squeeze}({0}, -1)"
            why = f"drop the last axis of {document.code(side)}, so that each prediction meets its own target only"
            yield Patch(site.edit().replace(side, template, side), why, same_loss=False)


def fill_missing_targets(site: Site) -> Iterator[Patch]:
    """A NaN that is masked out after the subtraction still reaches the gradient, as 0 times NaN."""
    document, requests = site.document, site.measure().requests
    if not requests or requests[0].loss != requests[0].loss:  # Without a mask, zeros would be trained on.
        return
    lines = [node for name in site.nodes(cst.Name) for node in find(document.value(name), cst.BinaryOperation)]
    differences = [
        node for node in (*site.nodes(cst.BinaryOperation), *lines) if isinstance(node.operator, cst.Subtract)
    ]
    pairs = [[node.right, node.left] for node in differences]
    pairs += [positional(call)[::-1] for call in site.nodes(cst.Call) if _kind_of_loss(document, call)]
    for side in (side for pair in pairs[:1] for side in pair if number(side) is None):
        edit = site.edit().replace(side, "{xp.nan_to_num}({0})", side)
        yield Patch(edit, "put zeros in place of the missing values, which the loss masks out anyway")
