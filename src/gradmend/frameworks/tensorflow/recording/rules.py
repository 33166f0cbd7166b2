"""Watches `tf.custom_gradient`: what each hand-written rule is given, and what it returns."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tensorflow as tf

from gradmend._usercode import is_user_file
from gradmend.diagnose import source, stacks
from gradmend.diagnose.flow import Cut, Stack
from gradmend.frameworks._definitions import def_line
from gradmend.frameworks.tensorflow.recording import norms, variables
from gradmend.frameworks.tensorflow.recording.crashes import Crashes
from gradmend.frameworks.tensorflow.recording.log import Log
from gradmend.frameworks.tensorflow.recording.rule_calls import RuleCall
from gradmend.frameworks.tensorflow.recording.scene import RULE, Scene

_CAUSE = "bad-custom-gradient"


@dataclass(eq=False)
class Rule:
    """One call of a function with a custom gradient. Its op's inputs are the results, then the arguments."""

    name: str
    stack: Stack
    is_users: bool = False
    results: int = 0
    reads: bool = False
    cuts: dict[int, Cut] = field(default_factory=dict)
    """By the index of the argument."""
    returned: list[Any] = field(default_factory=list)
    """For each argument: None, the norm of its eager gradient, or its symbolic gradient."""

    def fault(self, what: str, label: str, advice: str = "", fault: bool = True) -> Cut:
        return Cut(_CAUSE, RULE, self.stack, f"the gradient of {self.name} {what}", label, advice, fault=fault)

    def miscount(self, gradients: int, inputs: int) -> Cut:
        what = f"returns {_count(gradients, 'gradient')} for {_count(inputs, 'input')}"
        return self.fault(what, "return one gradient for each input, in order")

    def none(self, index: int) -> Cut:
        return self.fault(f"is None for input {index + 1}", "None ends the path", fault=False)

    def closure_cut(self) -> Cut:
        advice = "pass the tensor as an argument, and return a gradient for it"
        what = f"the gradient of {self.name} leaves out a tensor that is not an argument"
        return Cut(_CAUSE, RULE, self.stack, what, "only arguments get a gradient", advice, doubt=2)


def check_registered(scene: Scene, name: str, function: Any, op: Any, returned: list[Any]) -> bool:
    """Check what a rule under `tf.RegisterGradient` returned. False if the rule is TensorFlow's own."""
    rule = Rule(op.type, ())
    locate(rule, function)
    if rule.is_users and len(returned) != len(op.inputs):
        scene.session.blame(rule.miscount(len(returned), len(op.inputs)))
    for index, gradient in enumerate(returned if rule.is_users else ()):
        if gradient is None:
            scene.registered_cuts[name, index] = rule.none(index)
    return rule.is_users


class Rules:
    def __init__(self, scene: Scene, log: Log, crashes: Crashes) -> None:
        self._scene, self._log, self._crashes = scene, log, crashes
        self.faults = 0
        self._ready: list[RuleCall] = []
        for mode in ("eager", "graph"):
            path = f"tensorflow.python.ops.custom_gradient:_{mode}_mode_decorator"
            scene.session.hooks.wrap(path, self._on_call, "custom gradients")

    def _on_call(self, original: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        if self._scene.thread.quiet or (tf.executing_eagerly() and not self._log.on):
            return original(function, args, kwargs)
        rule = Rule(getattr(function, "__name__", "the function"), stacks.here().stack)
        seen: list[Any] = []
        lacking: list[Any] = []

        @functools.wraps(function)
        def forward(*given: Any, **named: Any) -> Any:
            returned = function(*given, **named)
            if not (isinstance(returned, (tuple, list)) and len(returned) == 2 and callable(returned[1])):
                lacking.append(function)
                return returned
            with self._scene.session.guard:
                seen.extend([returned[0], given])
                met = partial(self._note_call, rule, function, given) if not named else None
                return returned[0], self._watched(rule, returned[1], tf.nest.flatten(given), returned[0], met)
            return returned

        forward.autograph_info__ = None  # type: ignore[attr-defined]
        try:
            outputs = original(forward, args, kwargs)
        except Exception as error:
            if lacking:
                locate(rule, function)
                self._crashes.note(error, rule.fault("is missing", "it must return (value, rule)"))
            elif "keywords arguments" in str(error) and kwargs:
                locate(rule, function)
                self._crashes.note(
                    error, rule.fault("cannot be traced with keywords", "call it with positional arguments")
                )
            elif "'variables'" in str(error) and seen:
                advice = "pass the variable as an argument, or take variables=None and return its gradient too"
                label = "this rule needs a `variables` argument"
                self._crashes.note(error, rule.fault("leaves out the variables that it reads", label, advice))
            raise
        with self._scene.session.guard:
            if seen:
                self._record(rule, seen[0], seen[1], outputs)
        return outputs

    def _record(self, rule: Rule, results: Any, args: Any, outputs: Any) -> None:
        outputs = [tensor for item in tf.nest.flatten(outputs) if (tensor := variables.tensor_of(item)) is not None]
        rule.results = len(outputs)
        if outputs and tf.is_symbolic_tensor(outputs[0]):
            outputs[0].op._gradmend_rule = rule
        elif outputs and self._log.listening:
            # A result that is no tensor stands for itself, and an argument that is none has no gradient to lose.
            inner = [variables.tensor_of(item) for item in tf.nest.flatten(results)]
            inner = [output if item is None else item for item, output in zip(inner, outputs, strict=False)]
            given = [variables.tensor_of(item) for item in tf.nest.flatten(args)]
            given = [self._nothing() if item is None else item for item in given]
            self._log.add(RULE, [*inner, *given], outputs, detail=rule)

    def _nothing(self) -> Any:
        with self._scene.quiet():
            return tf.constant(0)

    def _note_call(self, rule: Rule, function: Any, args: Any, upstream: Any, named: dict[str, Any]) -> None:
        definitions = (*rule.stack[:1], *def_line(function))
        if not rule.is_users or rule.cuts.keys() == set(range(len(args))) or len(definitions) < 2:
            return
        if self._scene.session.wants_rule(definitions):
            call = RuleCall(definitions, function, args, upstream, named)
            graph = next((each.graph for each in upstream if tf.is_symbolic_tensor(each)), None)
            if graph is None:
                self._ready.append(call)
            else:
                graph._gradmend_rule_calls = [*getattr(graph, "_gradmend_rule_calls", ()), call]

    def check(self) -> None:
        """Call once an eager backward pass has ended."""
        while self._ready:
            if self._scene.session.wants_rule((call := self._ready.pop()).definitions):
                call.check(self._scene)

    def _watched(
        self, rule: Rule, backward: Callable[..., Any], args: list[Any], results: Any, met: Callable[..., None] | None
    ) -> Callable[..., Any]:
        locate(rule, backward)
        shapes = [item.shape if _is_dense(item) else None for item in args]
        outputs = len(tf.nest.flatten(results))

        def watched(*upstream: Any, **named: Any) -> Any:
            try:
                returned = backward(*upstream, **named)
            except Exception as error:
                if rule.is_users and not _accepts(backward, upstream, named):
                    label = f"it must take {_count(outputs, 'upstream gradient')}, one for each output"
                    self._crashes.note(error, rule.fault("has the wrong signature", label))
                raise
            with self._scene.session.guard:
                self._inspect(rule, returned, shapes, named.get("variables"))
                if met is not None:
                    met(upstream, named)
            return returned

        # TensorFlow reads the signature to see whether the rule takes `variables`.
        return tf.__internal__.decorator.make_decorator(backward, watched)

    def _inspect(self, rule: Rule, returned: Any, shapes: list[Any], read: Sequence[Any] | None) -> None:
        problem = None
        if read and not (isinstance(returned, (tuple, list)) and len(returned) == 2 and _has(returned[1], len(read))):
            problem = rule.fault(
                "leaves out the variables that it reads", "return (inputs' gradients, variables' gradients)"
            )
        gradients = tf.nest.flatten(returned[0] if read and problem is None else returned)
        if problem is None and len(gradients) != len(shapes):
            problem = rule.miscount(len(gradients), len(shapes))
        if problem is not None:
            if rule.is_users:
                self._scene.session.blame(problem)
            return
        if read:
            rule.reads = True
            gradients, shapes = [*gradients, *returned[1]], [*shapes, *(variable.shape for variable in read)]
        rule.returned = [g if g is None or tf.is_symbolic_tensor(g) else norms.of_any(g) for g in gradients]
        for index, (gradient, shape) in enumerate(zip(gradients, shapes, strict=True)):
            if gradient is None:
                rule.cuts[index] = rule.none(index)
            elif rule.is_users and shape is not None and _misfits(gradient, shape):
                what = f"has shape {tuple(gradient.shape)} for input {index + 1}, of shape {tuple(shape)}"
                rule.cuts[index] = rule.fault(what, "each gradient must have its input's shape")
                self.faults += 1


def locate(rule: Rule, backward: Any) -> None:
    code = getattr(inspect.unwrap(getattr(backward, "func", backward)), "__code__", None)
    position = stacks.at(code, 0) if code is not None and is_user_file(code.co_filename) else None
    if code is not None and position is not None:
        rule.is_users = True
        rule.stack = (
            source.definition(
                position._replace(line=code.co_firstlineno) if position.file == code.co_filename else position
            ),
            *rule.stack,
        )


def _is_dense(value: Any) -> bool:
    return isinstance(value, (tf.Tensor, tf.Variable)) and value.dtype.is_floating and value.shape.rank is not None


def _misfits(gradient: Any, shape: Any) -> bool:
    return isinstance(gradient, tf.Tensor) and not gradient.shape.is_compatible_with(shape)


def _has(value: Any, length: int) -> bool:
    return isinstance(value, (list, tuple)) and len(value) == length


def _accepts(function: Any, args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:
        return True
    return True


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
