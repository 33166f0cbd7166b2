"""The usual answers under Transformers, PEFT and Lightning, and for PyTorch's own checkpointing and distributions."""

from collections.abc import Iterator

import libcst as cst

from gradmend.fix.repairs.site import Patch, Site, Target
from gradmend.fix.syntax import Document, argument, callee, find, receiver
from gradmend.fix.syntax.flow import targets
from gradmend.fix.syntax.nodes import last_name, number, only, with_argument, without_argument
from gradmend.frameworks.torch.mending import loops

_HALVES = ("bfloat16", "float16", "half")


def _settings(document: Document, name: str, value: str) -> list[cst.BaseExpression]:
    """The values of `name=value` and of `"name": value` in the file."""
    given = [arg.value for arg in find(document.module, cst.Arg) if arg.keyword and arg.keyword.value == name]
    entries = find(document.module, cst.DictElement)
    given += [entry.value for entry in entries if document.code(entry.key).strip("'\"") == name]
    return [node for node in given if last_name(node) == value]


def reparameterise(site: Site) -> Iterator[Patch]:
    for call in site.calls("sample"):
        edit = site.edit().change(call.func, lambda old: old.with_changes(attr=cst.Name("rsample")))
        yield Patch(edit, "draw with rsample(), whose result has a gradient", same_loss=False)
    for call in site.calls("normal"):
        mean, deviation = argument(call, 0, "mean"), argument(call, 1, "std")
        if mean and deviation and site.document.package(call) == "torch" and len(call.args) == 2:
            edit = site.edit().replace(call, "{torch}.distributions.Normal({0}, {1}).rsample()", mean, deviation)
            yield Patch(edit, "draw with rsample(), whose result has a gradient", same_loss=False)


def checkpoint_without_reentry(site: Site) -> Iterator[Patch]:
    """A reentrant checkpoint records nothing unless one of its inputs needs a gradient."""
    document, edit = site.document, site.edit()
    for flag in _settings(document, "use_reentrant", "True"):
        edit.replace(flag, "False")
    options = edit.expression("{0}", '{"use_reentrant": False}')
    for call in find(document.module, cst.Call):
        if "use_reentrant" in document.code(call):
            continue
        if document.qualified(call.func).startswith("torch.utils.checkpoint.checkpoint"):
            edit.change(call, lambda old: with_argument(old, "use_reentrant", cst.Name("False")))
        elif callee(call) == "gradient_checkpointing_enable" or argument(call, None, "gradient_checkpointing"):
            edit.change(call, lambda old: with_argument(old, "gradient_checkpointing_kwargs", options))
    if edit:
        yield Patch(edit, "checkpoint with use_reentrant=False, which needs no gradient on its inputs")


def score_generated_tokens(site: Site) -> Iterator[Patch]:
    """`generate` runs under `no_grad`. One forward pass over its tokens gives the same logits, with a gradient."""
    document = site.document
    for call in site.calls("generate"):
        edit, model = site.edit(), receiver(call)
        for use in document.uses(call) if model else ():
            read = document.parent(use)
            if isinstance(read, cst.Attribute) and read.attr.value in ("logits", "scores") and use is not call:
                template, stack = "{0}({1}.sequences[:, :-1]).logits[:, -len({2}) :]", document.consumer(read)
                is_stacked = stack and callee(stack) == "stack" and number(argument(stack, 1, "dim") or stack) == 1
                replaced, ending = (stack, "") if stack and is_stacked else (read, ".unbind(1)")
                edit.replace(replaced, template + ending, model or "", use, document.code(read))
        if edit:
            yield Patch(edit, "take the logits from a forward pass over the generated tokens", same_loss=False)


def load_trainable(site: Site) -> Iterator[Patch]:
    document, edit = site.document, site.edit()
    for call in document.calls(document.module, "from_pretrained", "load_adapter"):
        is_adapter = callee(call) == "load_adapter" or "PeftModel" in document.code(call.func)
        if is_adapter and last_name(argument(call, None, "is_trainable") or call) != "True":
            edit.change(
                call, lambda old: with_argument(without_argument(old, "is_trainable"), "is_trainable", cst.Name("True"))
            )
    if edit:
        yield Patch(edit, "load the adapter with is_trainable=True, since PEFT freezes it otherwise")
    edit = site.edit()
    for flag in _settings(document, "inference_mode", "True"):
        edit.replace(flag, "False")
    if edit:
        yield Patch(edit, "set inference_mode=False, since PEFT freezes the adapter otherwise")


def return_loss(site: Site) -> Iterator[Patch]:
    """Lightning skips a batch whose `training_step` returns nothing."""
    document = site.document
    for method in (function for function in document.functions() if function.name.value == "training_step"):
        if any(find(method, cst.Return)) or loops.backwards(document, method):
            continue
        body = [line for line in method.body.body if isinstance(line, cst.BaseStatement)]
        bound = [target.value for line in body for target in targets(line) if isinstance(target, cst.Name)]
        for name in [name for name in bound if "loss" in name.lower()][-1:]:
            yield Patch(
                site.edit().insert_after(body[-1], "return {0}", name), f"return {name}, for Lightning to train on"
            )


def keep_weights_in_float32(site: Site) -> Iterator[Patch]:
    """An update far below a 16-bit weight is rounded away."""
    document, edit = site.document, site.edit()
    for call in find(document.module, cst.Call):
        name, owner = callee(call), receiver(call)
        dtypes = [arg.value for arg in call.args if last_name(arg.value) in _HALVES]
        if name in ("from_pretrained", "from_config"):
            for dtype in dtypes:
                edit.replace(dtype, "{torch}.float32")
        elif owner and len(call.args) == len(dtypes) and (name in _HALVES or (name == "to" and dtypes)):
            line = document.statement(call)
            edit.remove(line) if getattr(only(line), "value", None) is call and isinstance(
                only(line), cst.Expr
            ) else edit.replace(call, "{0}", owner)
    if edit:
        why = "keep the weights in float32, where small updates count; this takes twice the memory"
        yield Patch(edit, why, exact=False, same_loss=False, target=Target.UPDATE)
