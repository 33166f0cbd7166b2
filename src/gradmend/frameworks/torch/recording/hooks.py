"""Hooks for the ways of making a tensor that a torch function mode does not see."""

import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from gradmend._usercode import is_user_file
from gradmend.diagnose import stacks
from gradmend.diagnose.session import Session
from gradmend.frameworks.torch.functions import unbound_apply
from gradmend.frameworks.torch.recording import values
from gradmend.frameworks.torch.recording.compiled import never_compile
from gradmend.frameworks.torch.recording.listener import Listener
from gradmend.frameworks.torch.recording.names import Names
from gradmend.frameworks.torch.recording.rules import Rules


def install(session: Session, listener: Listener, names: Names, rules: Rules) -> None:
    code = nn.Module._call_impl.__code__
    before = stacks.LAYER_CODE.get(code)
    stacks.LAYER_CODE[code] = names.describe
    stacks.forget()
    session.hooks.on_removal(partial(_restore_describer, code, before))
    _hook_parameters(session, listener, names)
    _hook_functions(session, listener, rules)
    session.hooks.wrap("warnings:_showwarnmsg", _on_warning, "the lines of warnings")
    meta = type(torch.autograd.Variable)

    def variable(cls: type, *args: Any, **kwargs: Any) -> Any:
        return _as_one_op(listener, "Variable", partial(type.__call__, cls), args, kwargs)

    session.hooks.replace(meta, "__call__", variable)


def _on_warning(original: Callable[..., None], warning: warnings.WarningMessage) -> None:
    """PyTorch's warnings name the caller of an op, which is the listener while a step is recorded."""
    if os.path.dirname(warning.filename) != os.path.dirname(__file__):
        return original(warning)
    frame: Any = sys._getframe()
    while frame.f_back is not None and (frame.f_code.co_filename, frame.f_lineno) != (warning.filename, warning.lineno):
        frame = frame.f_back
    frame.f_globals.pop("__warningregistry__", None)  # the same words from another line are news
    while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    if frame.f_code is torch.overrides.handle_torch_function.__code__:
        frame = frame.f_back.f_back or frame
    scope, place = frame.f_globals, (frame.f_code.co_filename, frame.f_lineno)
    registry = scope.setdefault("__warningregistry__", {})
    return warnings.warn_explicit(warning.message, warning.category, *place, scope.get("__name__", ""), registry)


def _restore_describer(code: Any, before: Any) -> None:
    stacks.LAYER_CODE.pop(code, None)
    stacks.LAYER_CODE.update({} if before is None else {code: before})
    stacks.forget()


def _as_one_op(listener: Listener, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or not listener.is_here or listener.paused:
        return function(*args, **kwargs)

    def unheard(*args: Any, **kwargs: Any) -> Any:
        listener.paused = True
        try:
            return function(*args, **kwargs)
        finally:
            listener.paused = False

    return listener.call(name, unheard, args, kwargs)


def _hook_parameters(session: Session, listener: Listener, names: Names) -> None:
    make = nn.Parameter.__new__

    def new(cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        parameter = make(cls, data, requires_grad)
        if torch.compiler.is_compiling() or type(parameter) is not nn.Parameter:
            return parameter
        with session.guard, torch._C.DisableTorchFunction():
            if session.active and not values.is_staging():
                place = stacks.here()
                names.note_made(parameter, place)
                if data is not None and is_user_file(sys._getframe(1).f_code.co_filename) and values.is_level(data):
                    names.note_initial(parameter)
                if place.layer and listener.is_here:
                    listener.tape.made_in_forward.append(parameter)
                if not requires_grad:
                    listener.frozen.put(parameter, place.blame)
                if listener.is_here and data is not None and listener.tape.is_computed(data):
                    listener.tape.op("Parameter", place, [(listener.tape.node(data, place), True)], parameter)
        return parameter

    never_compile(new)
    session.hooks.replace(nn.Parameter, "__new__", staticmethod(new))


def _hook_functions(session: Session, listener: Listener, rules: Rules) -> None:
    """An `autograd.Function` is one op, whatever its forward pass does."""
    original = unbound_apply()

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        # A checkpoint's parameters are no arguments of it, so its ops are worth seeing.
        if not listener.is_on or cls is getattr(sys.modules.get("torch.utils.checkpoint"), "CheckpointFunction", None):
            return original(cls, *args, **kwargs)
        watch = None
        if not (kwargs or listener.paused or values.is_staging()):
            with session.guard, torch._C.DisableTorchFunction():
                watch = rules.watch(cls, args)
        result = _as_one_op(listener, cls.__name__, partial(original, cls), args, kwargs)
        if watch is not None:
            with session.guard, torch._C.DisableTorchFunction():
                watch(result)
        return result

    never_compile(apply, callees=False)
    never_compile(_as_one_op, callees=False)
    session.hooks.replace(torch.autograd.Function, "apply", classmethod(apply))
