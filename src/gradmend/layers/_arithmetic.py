"""What Dense and Conv2D share: the choice of product and gradient, and how that choice is saved."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from gradmend import surrogates
from gradmend.compiler.backend import backend_for
from gradmend.layers import _loops
from gradmend.layers._loops import Function
from gradmend.layers._probe import is_repeatable, require_useful_derivative
from gradmend.layers._table import LookupTable
from gradmend.layers._true_product import is_true_product

# Applies a product of two matrices as the layer does: `layout(product, inputs, kernel)`.
Layout = Callable[[Function, Any, Any], Any]

_OPTIONS = ("matmul", "multiply", "backward")


class Arithmetic:
    """A layer's `matmul=`, `multiply=` and `backward=`."""

    def __init__(self, matmul: Any, multiply: Any, backward: Any) -> None:
        _check(matmul, multiply, backward)
        self.matmul, self.multiply, self.backward = matmul, multiply, backward
        self._table = multiply if isinstance(multiply, LookupTable) else None
        self._exact = isinstance(backward, str) or (backward is None and self._table is not None)
        if self._table is None:
            function = _loops.summed(multiply) if matmul is None else matmul
            if backward is None:
                role = "multiply" if matmul is None else "matmul"
                require_useful_derivative(function, f"{role}={_described(getattr(self, role))}")
            self._compiled = _loops.compiled(function, with_gradient=backward is None)
            self._product = self._ruled(self._compiled)
        self._may_be_true = self._table is None and backward is None
        # Whether the rows may be taken a few at a time, and twice. A function of matrices may look across its rows.
        is_matrix_rule = callable(backward) and not _loops.takes(backward, 2)
        self.splits_by_rows = matmul is None and not is_matrix_rule and (backward is not None or self._is_repeatable())

    def _is_repeatable(self) -> bool:
        return self._table is not None or is_repeatable(self.multiply)

    def is_true_product(self, terms: int, units: int) -> bool:
        """A yes is proved again at each call, because the function may read something that has changed."""
        prove = backend_for(keras.backend.backend()).untraced(is_true_product)
        self._may_be_true = self._may_be_true and prove(self._compiled, terms, units)
        return self._may_be_true

    def apply(self, layout: Layout, true_product: Function, inputs: Any, kernel: Any) -> Any:
        """The layer's outputs before the bias. `true_product(inputs, kernel)` is what Keras's own layer gives."""
        kernel = ops.convert_to_tensor(kernel)
        inputs = ops.cast(inputs, kernel.dtype)
        product = self._product if self._table is None else self._ruled(self._table._product_for(inputs, kernel))
        if not self._exact:
            return layout(product, inputs, kernel)
        true = true_product(inputs, kernel)
        value = layout(product, ops.stop_gradient(inputs), ops.stop_gradient(kernel))
        return surrogates.straight_through(value, true)

    def config(self, layer_name: str) -> dict[str, Any]:
        return {option: _saved(getattr(self, option), f"{layer_name}_{option}") for option in _OPTIONS}

    def _ruled(self, product: Function) -> Function:
        def checked(inputs: Any, kernel: Any) -> Any:
            return _shaped(product(inputs, kernel), inputs, kernel)

        return _loops.with_rule(checked, self.backward) if callable(self.backward) else checked


def loaded(config: dict[str, Any]) -> dict[str, Any]:
    """A layer's config, with its functions looked up."""
    return config | {option: _loaded(config.get(option)) for option in _OPTIONS}


def refuse_quantized(layer: Any) -> None:
    if getattr(layer, "quantization_mode", None):
        raise ValueError(f"Keras's quantization would replace the arithmetic of `{layer.name}`; use a LookupTable")


def _check(matmul: Any, multiply: Any, backward: Any) -> None:
    if (matmul is None) == (multiply is None):
        raise ValueError("give one of matmul= (a function of two matrices) or multiply= (a function of two scalars)")
    if matmul is not None and not (callable(matmul) and _loops.takes(matmul, 2)):
        raise TypeError(f"matmul must be a function of two matrices, (inputs, kernel), not {_described(matmul)}")
    if not (
        multiply is None or isinstance(multiply, LookupTable) or (callable(multiply) and _loops.takes(multiply, 2))
    ):
        raise TypeError(
            "multiply must be a function of two scalars, (input, weight), or a gradmend.layers.LookupTable, "
            f"not {_described(multiply)}"
        )
    is_rule = callable(backward) and (_loops.takes(backward, 2) or _loops.takes(backward, 3))
    if not (backward is None or is_rule or (isinstance(backward, str) and backward == "exact")):
        raise ValueError(
            'backward must be None, "exact", a function (input, weight) that gives two slopes, or a function '
            f"(inputs, kernel, upstream) that gives two gradients, not {_described(backward)}"
        )


def _described(value: Any) -> str:
    if code := getattr(getattr(value, "__wrapped__", value), "__code__", None):
        return f"`{value.__name__}` ({code.co_filename}:{code.co_firstlineno})"
    return repr(value) if isinstance(value, str) else getattr(value, "__name__", f"a {type(value).__name__}")


def _shaped(outputs: Any, inputs: Any, kernel: Any) -> Any:
    """A wrong shape with the right number of elements would otherwise be reshaped in silence."""
    given, wanted = tuple(outputs.shape), (inputs.shape[0], kernel.shape[1])
    if len(given) != 2 or any(None not in sizes and sizes[0] != sizes[1] for sizes in zip(given, wanted, strict=True)):
        raise ValueError(f"matmul gave shape {given} for {tuple(inputs.shape)} and {tuple(kernel.shape)}, not {wanted}")
    return outputs


def _saved(value: Any, stand_in: str) -> Any:
    """A function is saved as its name, never as code.

    One without a name gets `stand_in`: an error here would come after Keras has emptied the file.
    """
    if value is None or isinstance(value, str):
        return value
    if hasattr(value, "get_config"):
        return keras.saving.serialize_keras_object(value)
    name = keras.saving.get_registered_name(value) if hasattr(value, "__name__") else "<lambda>"
    if name == "<lambda>":
        name = stand_in
        warnings.warn(
            f"{_described(value)} has no name to be saved under. Load the model with custom_objects="
            f"{{{name!r}: fn}}, or use a function decorated with @keras.saving.register_keras_serializable().",
            stacklevel=2,
        )
    return {"function": name}


def _loaded(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return saved
    if "function" not in saved:
        return keras.saving.deserialize_keras_object(saved)
    name = saved["function"]
    function = keras.saving.get_registered_object(name)
    if function is None:
        raise ValueError(
            f"the layer was saved with the function {name!r}, which Keras does not know here. Import the module that "
            f"registers it with @keras.saving.register_keras_serializable(), or pass custom_objects={{{name!r}: fn}}."
        )
    return function
