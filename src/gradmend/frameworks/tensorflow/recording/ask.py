"""One request for gradients, in the terms that the flow builder and the judge need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from gradmend.diagnose import keras_models, source
from gradmend.diagnose.flow import Flow, Place
from gradmend.diagnose.labels import Labels
from gradmend.diagnose.recorder import Request, Source, Weight
from gradmend.frameworks.tensorflow.recording import kinds, variables
from gradmend.frameworks.tensorflow.recording.scene import OpenTape, Scene

_sources = Labels()


@dataclass(eq=False)
class Ask:
    place: Place
    direct: bool
    tape: OpenTape | None
    """None for `tf.gradients`."""
    graph: Any
    """None if eager."""
    losses: list[Any]
    """Tensors; None for a loss that is not one."""
    given: list[Any]
    """The sources as the user passed them."""
    seeds: list[Any] = field(default_factory=list)
    zeros_asked: bool = False
    jacobian: bool = False
    forward: int = 0
    """How many ops came before the request."""
    end: int = 0
    """How many ops its graph had once the gradients were built."""
    gradients: list[Any] = field(default_factory=list)
    strays: set[int] = field(default_factory=set)
    """Sources that nobody asked for, but should have: bare `tf.Variable`s in a Keras 3 layer."""

    def __post_init__(self) -> None:
        self.tensors = [variables.tensor_of(item) for item in self.given]
        self.sources = [self._source(index, item) for index, item in enumerate(self.given)]

    def request(self, norms: Sequence[float | None], flow: Callable[[], Flow | None], **more: Any) -> Request:
        return Request(
            self.place.stack, self.sources, norms, flow, direct=self.direct, zeros_asked=self.zeros_asked, **more
        )

    def weights(self, scene: Scene) -> list[Weight | None]:
        with scene.quiet(), record.stop_recording():
            return [variables.weight(tensor) for tensor in self.tensors]

    def crash(self, flow: Callable[[], Flow | None]) -> Request:
        """The request or its step raised. Whatever the reason, the flow may show a cut."""
        return self.request([None if self.has_no_loss else 1.0] * len(self.sources), flow, steps=0, failed=True)

    @property
    def has_no_loss(self) -> bool:
        return any(loss is None or not kinds.carries_gradient(loss.dtype) for loss in self.losses)

    def add_stray(self, variable: Any) -> None:
        self.strays.add(len(self.given))
        self.given.append(variable)
        self.tensors.append(variables.tensor_of(variable))
        self.sources.append(self._source(0, variable))
        self.gradients.append(None)

    def _source(self, index: int, item: Any) -> Source:
        if not variables.is_variable(item):
            return Source(self._input_name(index), None, keras_models.made_at(item))
        known: Source | None = _sources.get(item)
        if known is None:
            _sources.put(item, known := variables.source_of(item))
        return known

    def _input_name(self, index: int) -> str:
        if (
            self.direct
            and self.place.stack
            and (name := source.argument(self.place.stack[0], 1, index, len(self.given)))
        ):
            return name
        tensor = self.tensors[index]
        return tensor.op.name if tf.is_symbolic_tensor(tensor) else f"source {index + 1}"
