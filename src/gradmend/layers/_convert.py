"""Swaps the arithmetic of a trained model."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from gradmend.layers import _copying
from gradmend.layers._conv import Conv2D
from gradmend.layers._dense import Dense

# By exact type: a subclass has a `call` of its own, which the swap would lose.
_SWAPS = {keras.layers.Dense: Dense, Dense: Dense, keras.layers.Conv2D: Conv2D, Conv2D: Conv2D}
# Passed on as they are, because they may be functions that Keras cannot find by name.
_LIVE_OPTIONS = ("activation", "_initializer", "_regularizer", "_constraint")


def convert(
    model: Any,
    *,
    matmul: Any = None,
    multiply: Any = None,
    backward: Any = None,
    layers: Iterable[Any] | Callable[[Any], bool] | None = None,
) -> Any:
    """A copy of a Sequential or Functional model, with the same weights and with other arithmetic.

    Training the copy leaves `model` as it is. Compile the copy before you fit or evaluate it.

    Args:
        matmul, multiply, backward: As for `Dense`.
        layers: The layers to swap, as names or layers, or a function that says whether to swap a layer.
            The default is every `Dense` and `Conv2D`, in nested models too.
    """
    if not _is_graph(model):
        raise TypeError(
            f"convert takes a Sequential or Functional model, not a {type(model).__name__}; "
            "in a subclass, use gradmend.layers.Dense and Conv2D directly, then set_weights"
        )
    if not model.built:
        raise ValueError("convert needs a built model: give it a keras.Input, or call it once")
    chosen = _chosen(list(_layers_of(model)), layers)
    arithmetic = {"matmul": matmul, "multiply": multiply, "backward": backward}
    copies: dict[int, tuple[Any, Any]] = {}

    def copy(layer: Any) -> Any:
        if id(layer) not in copies:
            copies[id(layer)] = layer, build_copy(layer)
        return copies[id(layer)][1]

    def build_copy(layer: Any) -> Any:
        if _is_graph(layer):
            return _rebuilt(layer, copy)
        if id(layer) in chosen:
            return _SWAPS[type(layer)](**_options(layer), **arithmetic)
        if type(layer) in (Dense, Conv2D):
            return type(layer)(**_options(layer), **{name: getattr(layer._arithmetic, name) for name in arithmetic})
        if type(layer) in _SWAPS:
            return type(layer)(**_options(layer))
        return _copying.unbuilt_copy(layer, copy)

    converted = copy(model)
    _copying.copy_state(
        [(layer, twin) for layer, twin in copies.values() if twin is not layer and not _is_graph(layer)]
    )
    return converted


def _is_graph(layer: Any) -> bool:
    return isinstance(layer, keras.Sequential) or (isinstance(layer, keras.Model) and isinstance(layer, keras.Function))


def _layers_of(model: Any) -> Iterator[Any]:
    for layer in model.layers:
        yield from _layers_of(layer) if _is_graph(layer) else [layer]


def _chosen(present: list[Any], wanted: Any) -> set[int]:
    candidates = [layer for layer in present if type(layer) in _SWAPS]
    if isinstance(wanted, (str, keras.Layer)):
        wanted = [wanted]
    if wanted is None or callable(wanted):
        chosen = list(filter(wanted, candidates))
    else:
        chosen = []
        for item in wanted:
            matches = [layer for layer in candidates if item is layer or item == layer.name]
            if not matches:
                names = ", ".join(layer.name for layer in candidates)
                raise ValueError(f"{getattr(item, 'name', item)!r} is not one of the Dense and Conv2D layers: {names}")
            chosen += matches
    if not chosen:
        raise ValueError("convert found no Dense or Conv2D layer to swap; it does not look inside custom layers")
    return {id(layer) for layer in chosen}


def _options(layer: Any) -> dict[str, Any]:
    base = keras.layers.Dense if isinstance(layer, keras.layers.Dense) else keras.layers.Conv2D
    config = base.get_config(layer)
    live = {name: getattr(layer, name) for name in config if name.endswith(_LIVE_OPTIONS)}
    return config | live | {"dtype": layer.dtype_policy}


def _rebuilt(model: Any, copy: Callable[[Any], Any]) -> Any:
    if isinstance(model, keras.Sequential):
        twin = keras.Sequential(name=model.name)
        first = model.inputs[0]
        twin.add(keras.Input(batch_shape=first.shape, dtype=first.dtype, name=first.name))
        for layer in model.layers:
            twin.add(copy(layer))
    else:
        twin = keras.models.clone_model(
            model, clone_function=lambda op: copy(op) if isinstance(op, keras.Layer) else op
        )
    if not model.trainable and not any(layer.trainable for layer in twin.layers if layer.weights):
        twin.trainable = False
    return twin
