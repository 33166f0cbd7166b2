"""Records eager ops, and the values that leave them. It is on for the first steps, and again on trouble."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry, ops
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from gradmend.diagnose import host, stacks
from gradmend.diagnose.flow import Stack
from gradmend.diagnose.hooks import Hooks
from gradmend.frameworks.tensorflow.recording import buffers, kinds
from gradmend.frameworks.tensorflow.recording.scene import EXIT, Op, OpenTape, Scene, clock, values

_FIRST_STEPS = 3
_MOST_STEPS = 200
_OPS_PER_SITE = 15_000
_IDLE_OPS = 100_000  # outside any tape, before a script is taken to be doing something else
_MOST_OPS = 1_000_000
_EXTRA_STEPS = 40

_TENSORFLOW = os.path.dirname(tf.__file__)
_CONVERSIONS = {"numpy", "_numpy", "__array__", "__float__", "__int__", "__index__", "__bool__", "__complex__", "item"}
_CONVERSIONS |= {"tolist", "np_asarray", "hooked"}
_REENTRIES = {"convert_to_eager_tensor", "args_to_matching_eager"}


@cache
def is_stateful(op_type: str) -> bool:
    definition = op_def_registry.get(op_type)
    return definition is None or bool(definition.is_stateful)


class Log:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._thread = scene, scene.thread
        self._hooks = Hooks(scene.session.gap)
        self.ops: list[Op] = []
        self.on = False
        self.epoch = 0
        self.whole = True
        """Whether it has been on since the start."""
        self._idle = 0
        self._steps: Counter[Stack] = Counter()
        self._cost: Counter[Stack] = Counter()
        self._site: Stack = ()
        self._owed = 0
        self._lent: Counter[Stack] = Counter()
        self._callback = self._on_op

    def start(self) -> None:
        if self.on or not self._scene.session.active:
            return
        self.on, self._idle = True, 0
        self.epoch += 1
        hooks = self._hooks
        hooks.wrap("tensorflow.python.pywrap_tfe:TFE_Py_FastPathExecute", self._on_fast_path, "eager ops")
        hooks.wrap("tensorflow.python.eager.execute:execute", self._on_slow_path, "eager ops")
        hooks.wrap("tensorflow.python.framework.ops:_EagerTensorBase._numpy", self._on_numpy, "calls of .numpy()")
        if (undo := buffers.watch(ops.EagerTensor, self._on_buffer)) is None:
            hooks.missing("EagerTensor:__buffer__", "NumPy functions that are given a tensor")
        else:
            hooks.on_removal(undo)

    def stop(self) -> None:
        self._hooks.remove()
        self.on, self.whole, self.ops = False, False, []

    def begin(self, tape: OpenTape) -> None:
        """Decide whether to record a fresh eager tape."""
        site = tape.place.stack
        if not self._thread.tapes:
            self._site = site
            self._steps[site] += 1
            steps = self._steps[site]
            if steps <= _FIRST_STEPS or (steps <= _MOST_STEPS and self._cost[site] < _OPS_PER_SITE) or self._owed:
                self._owed = max(self._owed - 1, 0)
                del self.ops[: -_IDLE_OPS - 1]
                self.start()
            elif self.on:
                self.stop()
        tape.epoch, self._idle = self.epoch if self.on else None, 0

    def want(self, site: Stack) -> None:
        """Record the next round of tapes."""
        if self._lent[site] < _EXTRA_STEPS:
            self._lent[site] += 1
            self._owed = max(min(len(self._steps), 8), 1)
            self.start()

    def rest(self) -> None:
        """A staged step has run, so the eager ops around it are of no more interest."""
        if self.on and not self._thread.tapes and not self._owed:
            self.stop()

    @property
    def listening(self) -> bool:
        return self.on and not self._thread.quiet

    def add(
        self, kind: str, inputs: Sequence[Any], outputs: Sequence[Any], attrs: Any = (), detail: Any = None
    ) -> None:
        tapes = self._thread.tapes
        serials = self._scene.open_tapes()
        op = Op(kind, values(inputs), values(outputs), stacks.here(), serials, next(clock), attrs or (), None, detail)
        op.noisy = kinds.is_noisy(kind, outputs)
        self.ops.append(op)
        for tape in tapes if kind != EXIT else ():
            tape.held.update((tensor._id, tensor) for tensor in inputs if tensor._id not in tape.made)
            tape.made.update(value.id for value in op.outputs)
            if is_stateful(kind):
                tape.held.update((tensor._id, tensor) for tensor in outputs)
        self._cost[self._site] += 1
        self._idle += not tapes
        if self._idle > _IDLE_OPS or len(self.ops) > _MOST_OPS:
            self.stop()

    def _on_fast_path(self, original: Callable[..., Any], ctx: Any, *args: Any) -> Any:
        if self._thread.quiet:
            return original(ctx, *args)
        args = tuple(map(_read, args))  # the fast path would read variables unseen
        # Only the callback is told the inputs as tensors, and the attributes that were inferred from them.
        callbacks = ctx._thread_local_data.op_callbacks
        if self._callback in callbacks:  # the op is part of a `py_function`
            return original(ctx, *args)
        callbacks.append(self._callback)
        try:
            return original(ctx, *args)
        finally:
            callbacks.remove(self._callback)

    def _on_slow_path(
        self, original: Callable[..., Any], kind: Any, num_outputs: int, inputs: Any, attrs: Any, *args: Any, **kw: Any
    ) -> Any:
        outputs = original(kind, num_outputs, inputs, attrs, *args, **kw)
        if original is execute.quick_execute or self._callback not in context.context().op_callbacks:
            self._on_op(kind, inputs, attrs, outputs)
        return outputs

    def _on_op(self, kind: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, graph: Any = None, **__: Any) -> None:
        if self.listening and graph is None:
            with self._scene.session.guard:
                tensors = [tensor for tensor in inputs if isinstance(tensor, ops.EagerTensor)]
                self.add(kind.decode() if isinstance(kind, bytes) else kind, tensors, outputs or (), attrs)

    def _on_numpy(self, original: Callable[..., Any], tensor: Any) -> Any:
        self._on_exit(tensor, sys._getframe(1))
        return original(tensor)

    def _on_buffer(self, tensor: Any) -> None:
        self._on_exit(tensor, sys._getframe(2))

    def _on_exit(self, tensor: Any, frame: Any) -> None:
        if not self.listening:
            return
        with self._scene.session.guard:
            while frame.f_code.co_name in _CONVERSIONS and frame.f_back is not None:
                frame = frame.f_back
            if not _is_internal(frame) and (tensor.dtype.is_numeric or tensor.dtype.is_bool):
                self.add(EXIT, [tensor], (), detail=host.digest(tensor._numpy_internal()))


def _is_internal(frame: Any) -> bool:
    """gradmend and TensorFlow look at values for their own ends, but a few of TensorFlow's functions hand them on."""
    if stacks.is_in_gradmend(frame):
        return True
    if not frame.f_code.co_filename.startswith(_TENSORFLOW) or frame.f_code.co_name in _REENTRIES:
        return False
    while frame.f_back is not None and frame.f_back.f_code.co_filename.startswith(_TENSORFLOW):
        frame = frame.f_back
    return frame.f_code.co_name not in ("constant_value", "make_tensor_proto", "__reduce__")


def _read(argument: Any) -> Any:
    if isinstance(argument, BaseResourceVariable):
        return tf.convert_to_tensor(argument)
    if type(argument) in (list, tuple) and any(isinstance(item, BaseResourceVariable) for item in argument):
        return [_read(item) for item in argument]
    return argument
