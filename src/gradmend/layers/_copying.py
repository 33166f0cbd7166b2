"""Copies of Keras layers that compute the same and share no state with their originals."""

import copy
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np


def unbuilt_copy(layer: Any, copy_of: Callable[[Any], Any]) -> Any:
    """A layer with no variables that Keras cannot rebuild, such as a `Lambda`, stands for itself."""
    if type(layer) is keras.layers.Lambda:
        return layer
    try:
        config = keras.tree.map_structure(
            lambda item: copy_of(item) if isinstance(item, keras.Layer) else item, layer.get_config()
        )
        twin = type(layer).from_config(config)
    except Exception:
        if layer.variables:
            raise
        return layer
    if hasattr(layer, "set_vocabulary") and layer.vocabulary_size() != twin.vocabulary_size():
        weights = {"idf_weights": _idf_weights(layer)} if layer.get_config()["output_mode"] == "tf_idf" else {}
        twin.set_vocabulary(layer.get_vocabulary(), **weights)
    _copy_attributes(layer, twin)
    return twin


def copy_state(pairs: Sequence[tuple[Any, Any]]) -> None:
    """From each layer to its built copy: weights, seeds, recurrent states, and what is frozen."""
    originals = {id(variable) for layer, _ in pairs for variable in _variables(layer)}
    copies: dict[int, Any] = {}
    for layer, twin in pairs:
        for inner, inner_twin in zip(layer._flatten_layers(), twin._flatten_layers(), strict=True):
            inner_twin._trainable = inner.trainable
            _copy_attributes(inner, inner_twin)
        for old, new in zip(_variables(layer), _variables(twin), strict=True):
            if id(new) in originals or copies.setdefault(id(old), new) is not new:
                raise ValueError(
                    f"convert cannot copy `{layer.name}`, whose config does not say how it shares `{old.path}`; "
                    "build the model with gradmend.layers.Dense and Conv2D directly, then set_weights"
                )
            new.assign(keras.ops.convert_to_numpy(old))
            new.trainable = old.trainable
        for inner in twin._flatten_layers():
            if hasattr(inner, "finalize_state") and inner.weights:  # Normalization computes from a copy of its weights.
                inner.finalize_state()


def _variables(layer: Any) -> list[Any]:
    states = [getattr(inner, "states", None) for inner in layer._flatten_layers()]
    found = [*layer.variables, *(each for each in keras.tree.flatten(states) if isinstance(each, keras.Variable))]
    return list({id(variable): variable for variable in found}.values())


def _idf_weights(layer: Any) -> Any:
    return keras.ops.convert_to_numpy(getattr(layer, "_lookup_layer", layer).idf_weights)


def _copy_attributes(layer: Any, twin: Any) -> None:
    """The config of a user's layer holds the arguments that it was made with, and not what was set since."""
    if type(layer).__module__.startswith(("keras.", "gradmend.")):
        return
    of_keras = vars(keras.Layer(name="plain"))
    for name, value in vars(layer).items():
        if name not in of_keras and not name.startswith(("_self_", "_auto_config", "_build_")) and _is_plain(value):
            setattr(twin, name, keras.tree.map_structure(copy.copy, value))


def _is_plain(value: Any) -> bool:
    """Numbers, text, arrays and free functions. An empty container may be waiting for sub-layers."""
    items = keras.tree.flatten(value)
    return any(item is not None for item in items) and all(
        item is None
        or isinstance(item, (numbers.Number, str, np.ndarray, np.generic))
        or (inspect.isfunction(item) and not item.__closure__)
        for item in items
    )
