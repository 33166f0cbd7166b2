"""What Keras knows on any backend: where each layer was made, and slips in a model as a whole."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from types import CodeType
from typing import Any, Protocol

from gradmend._usercode import is_user_file
from gradmend.diagnose import source, stacks
from gradmend.diagnose.flow import Cut, Place, Position, Stack
from gradmend.diagnose.hooks import Hooks, resolve
from gradmend.diagnose.labels import Labels
from gradmend.diagnose.recorder import Source
from gradmend.diagnose.report import Report
from gradmend.diagnose.stacks import LayerInfo

_NO_LOSS = ("No loss to compute", "No loss found", "You must call `compile()` before", "must compile your model")
_SET_UP_METHODS = {"__init__", "get_config", "from_config"}


class Watcher(Protocol):
    """What the hooks need of a session."""

    hooks: Hooks
    report: Report

    @property
    def guard(self) -> AbstractContextManager[Any]: ...

    @property
    def active(self) -> bool: ...

    def begin_training(self) -> object: ...

    def blame(self, cut: Cut, /) -> object: ...

    def note(self, cut: Cut, /) -> object: ...


_made, _compiled, _frozen, _weights, _users = (Labels() for _ in range(5))
_latest: dict[str, Stack] = {}


def install(session: Watcher) -> None:
    _latest.clear()
    session.hooks.on_import("keras", partial(_hook, session, "keras", "Operation"))
    session.hooks.on_import("tf_keras", partial(_hook, session, "tf_keras", "layers.Layer"))


def source_of(variable: Any) -> Source:
    """A Keras 3 variable as a source."""
    return Source(variable.path, id(variable), made_at(variable), user=user_of(variable))


def made_at(variable: Any) -> Place:
    place: Place = _weights.get(variable, Place())
    return place


def user_of(variable: Any) -> Stack:
    stack: Stack = _users.get(variable, ())
    return stack


def _end_of_call(layer: Any) -> Stack:
    """The last line of a `call` that the user wrote over a built-in layer's."""
    code = getattr(inspect.unwrap(type(layer).call), "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return ()
    start = Position(code.co_filename, code.co_firstlineno, code.co_name)
    return (source.last_statement(start),)


def frozen_at(variable: Any) -> Stack:
    stack: Stack = _frozen.get(variable, ())
    return stack


def _hook(session: Watcher, package: str, base: str) -> None:
    with session.guard:
        keras = sys.modules[package]
        if not session.active or not hasattr(keras, "Model"):
            return
        wrap = session.hooks.wrap
        wrap(f"{package}:{base}.__init__", partial(_on_make, session), "where layers are made")
        wrap(f"{package}:layers.Layer.add_weight", partial(_on_add_weight, session), "where weights are made")
        wrap(f"{package}:Model.compile", partial(_on_compile, session), "where models are compiled")
        wrap(f"{package}:Model.fit", partial(_on_fit, session), "models with no trainable weights")
        wrap(f"{package}:Model.compute_loss", _on_loss, "a fit with no targets")
        _watch_freezing(session, keras.layers.Layer)
        describe = partial(_describe, keras.Model)
        describers: dict[str, Callable[[Any], LayerInfo]] = {
            f"{base}.__call__": describe,
            "layers.Layer.__call__": describe,
            "layers.Layer.add_weight": describe,
            "Model.compute_loss": lambda model: LayerInfo("loss", _compiled.get(model, ()), False),
            "Model.train_step": lambda _: LayerInfo("", (), True),
        }
        for path, describer in describers.items():
            stacks.LAYER_CODE[inspect.unwrap(getattr(*resolve(f"{package}:{path}"))).__code__] = describer
        stacks.forget()


def _describe(model_class: type, layer: Any) -> LayerInfo:
    name = getattr(layer, "path", None) or getattr(layer, "name", "")
    return LayerInfo(name, _made.get(layer, ()), isinstance(layer, model_class))


def _on_make(session: Watcher, original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    with session.guard:
        place, frame, own = stacks.here(), sys._getframe(), 0
        # The user's `super().__init__()` is not the line that made the layer.
        while frame.f_back is not None and (frame := frame.f_back) and own < len(place.stack):
            if is_user_file(frame.f_code.co_filename):
                if frame.f_code.co_name != "__init__" or frame.f_locals.get("self") is not layer:
                    break
                own += 1
        _made.put(layer, place.maker or place.stack[own:])
    return original(layer, *args, **kwargs)


def _on_add_weight(session: Watcher, original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    weight = original(layer, *args, **kwargs)
    with session.guard:
        place = stacks.here()
        by_user = is_user_file(sys._getframe(2).f_code.co_filename)
        maker = () if by_user else _made.get(layer, ())
        _weights.put(weight, Place(place.stack, getattr(layer, "path", None) or layer.name, maker, by_user))
        if not by_user and (end := _end_of_call(layer)):
            _users.put(weight, end)
        _latest["weight"] = _weights.get(weight).blame
        _check_activation(session, layer)
    return weight


def _on_compile(session: Watcher, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    with session.guard:
        _latest["compile"] = stacks.here().stack
        _compiled.put(model, _latest["compile"])
    return original(model, *args, **kwargs)


def _on_loss(original: Callable[..., Any], model: Any, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
    _latest.pop("unlabelled", None)
    try:
        return original(model, x, y, *args, **kwargs)
    except Exception as error:
        if y is None and "None" in str(error):
            _latest["unlabelled"] = ()
        raise


def _watch_freezing(session: Watcher, layer_class: type) -> None:
    trainable = inspect.getattr_static(layer_class, "trainable")

    def setter(layer: Any, value: bool) -> None:
        trainable.fset(layer, value)
        with session.guard:
            if not value:
                stack = _latest["freeze"] = stacks.here().stack
                for frozen in (layer, *getattr(layer, "_trainable_variables", ())):
                    _frozen.put(frozen, stack)

    setter.autograph_info__ = None  # type: ignore[attr-defined]
    session.hooks.replace(layer_class, "trainable", trainable.setter(setter))


def _on_fit(session: Watcher, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    session.begin_training()
    sources = session.report.sources
    _latest.pop("weight", None)
    try:
        return original(model, *args, **kwargs)
    finally:
        with session.guard:
            if model.built and not model.trainable_weights and session.report.sources == sources:
                session.blame(nothing_to_train(model, stacks.here().stack))


def _layers(model: Any) -> list[Any]:
    return list(model._flatten_layers()) if hasattr(model, "_flatten_layers") else [model]


def nothing_to_train(model: Any, stack: Stack) -> Cut:
    """Why a model has no trainable weights."""
    what = "the model has no trainable weights"
    for layer in _layers(model):
        for value in vars(layer).values():
            for held in value if isinstance(value, (list, tuple)) else (value,):
                if (place := made_at(held)).stack and not any(held is weight for weight in layer.weights):
                    return untracked(place.stack, what)
    holders = [layer for layer in _layers(model) if getattr(layer, "weights", None)]
    for layer in holders:
        frozen = _frozen.get(layer) or (_made.get(layer) if not layer.trainable else None)
        if frozen:
            return Cut("not-watched", "fit", frozen, what, "frozen here", "set trainable = True, then compile again")
    if holders and (made := made_at(holders[0].weights[0]).blame):
        return Cut("not-watched", "fit", made, what, "this weight is not trainable", "pass trainable=True")
    advice = "make weights with add_weight, and keep sublayers in attributes made in __init__ or build"
    if fleeting := _latest.get("weight"):
        return Cut("not-watched", "fit", fleeting, what, "the model does not keep this layer", advice)
    return Cut("not-watched", "fit", stack, what, "there is nothing to train", advice)


def untracked(stack: Stack, what: str = "it is not among the model's weights") -> Cut:
    advice = "make the variable with self.add_weight(...), so that Keras tracks it, or pass trainable=False"
    return Cut("not-watched", "variable", stack, what, "Keras does not track this variable", advice)


def nothing_to_differentiate(stack: Stack) -> Cut:
    what = "the list of variables to differentiate is empty"
    if frozen := _latest.get("freeze"):
        return Cut("not-watched", "gradient", frozen, what, "frozen here", "set trainable = True before this step")
    advice = "call the model once before reading its trainable weights"
    return Cut("not-watched", "gradient", stack, what, "no source is given", advice)


def note_variable(variable: Any, place: Place) -> None:
    """Remember where a framework's own variable was made."""
    _weights.put(variable, place)


def explain(error: BaseException) -> Cut | None:
    if "unlabelled" in _latest or "Target data is missing" in str(error):
        advice = "pass the targets too: fit(x, y), or a dataset of (x, y) pairs"
        return Cut("unused", "fit", stacks.of_error(error), "the loss is given no targets", "no y is given", advice)
    if not isinstance(error, (ValueError, RuntimeError)) or not any(words in str(error) for words in _NO_LOSS):
        return None
    stack = ("No loss" in str(error) and _latest.get("compile")) or stacks.of_error(error)
    advice = "pass loss=... to compile(), or call add_loss() in a layer"
    return Cut("unused", "compile", stack, "the model has no loss", "no loss is given", advice)


def _check_activation(session: Watcher, layer: Any) -> None:
    """Note a subclass whose own `call` never looks at the activation that it was given."""
    activation = getattr(layer, "activation", None)
    call = getattr(inspect.unwrap(type(layer).call), "__code__", None)
    if activation is None or getattr(activation, "__name__", activation) == "linear":
        return
    if call is None or not is_user_file(call.co_filename):
        return
    codes = list(_own_code(type(layer)))
    if any("activation" in code.co_names or "activation" in code.co_consts for code in codes):
        return
    if any({"call", "__call__"} & set(code.co_names) for code in codes) or _passes_activation_on(layer, activation):
        return
    position = stacks.at(call, 0)
    stack = (position._replace(column=None, end_column=None),) if position else ()
    name = getattr(activation, "__name__", activation)
    message = f"{type(layer).__name__} is given the activation {name} and never applies it"
    advice = "end call() with self.activation(outputs)"
    session.note(Cut("unused-activation", "call", stack, message, "self.activation is never used", advice))


def _passes_activation_on(layer: Any, activation: Any) -> bool:
    others = (value for name, value in vars(layer).items() if name != "activation")
    return any(value is activation or getattr(value, "activation", None) is not None for value in others)


def _own_code(layer_class: type) -> Iterator[CodeType]:
    members = (
        member for base in layer_class.__mro__ for name, member in vars(base).items() if name not in _SET_UP_METHODS
    )
    pending = [getattr(inspect.unwrap(member), "__code__", None) for member in members if callable(member)]
    while pending:
        code = pending.pop()
        if isinstance(code, CodeType) and is_user_file(code.co_filename):
            yield code
            pending += code.co_consts
