"""What the search needs to know about JAX's primitives, by name, and the wording of their cuts."""

from typing import Any

from gradmend.diagnose import roles
from gradmend.diagnose.flow import Cut, Role, Stack
from gradmend.frameworks._definitions import def_line
from gradmend.frameworks.jax.recording.program import Op

_MEANS = {"max": "maximum", "min": "minimum", "copy": "identity"}  # the other frameworks mean other ops by these
_STEPS = {"round", "floor", "ceil", "sign"}
_COMPARISONS = {"gt", "ge", "lt", "le"}
_TESTS = {"eq", "ne", "is_finite"}
CALLBACK_ADVICE = "put @gradmend.differentiable on the function and call it directly, or wrap it in gradmend.opaque"
RULE_ADVICE = "return a tuple with one gradient per argument, in its shape; gradmend.custom_gradient checks this"
LOOP_ADVICE = "use lax.scan, or fori_loop with bounds that are Python integers"


def dtype_name(slot: Any) -> str:
    return str(getattr(slot.aval, "dtype", ""))


def is_float(slot: Any) -> bool:
    return dtype_name(slot).startswith(("float", "bfloat", "complex")) and dtype_name(slot) != "float0"


def label(op: Op) -> str:
    """The primitive, or the function that has a rule of its own."""
    functions = op.params.get("subfuns")
    return functions[0].debug_info.func_name if functions and op.name.startswith("custom_") else op.name


def role(name: str) -> Role:
    return roles.role(_MEANS.get(name, name))


def cut(op: Op, given: Any, result: Any) -> Cut | None:
    """The cut between one input and one result of an op. `result` is None if the op raised."""
    name, stack = op.name, op.place.blame
    if not is_float(given):
        return None
    if name.endswith("callback") and not name.startswith("debug"):
        return Cut("python-callback", name, stack, f"jax.{name}", help=CALLBACK_ADVICE)
    if name == "stop_gradient" or (name == "custom_jvp_call" and _is_stop(op)):
        advice = "remove it; to freeze weights on purpose, stop the weights themselves or do not differentiate them"
        return Cut("stop-gradient", "stop_gradient", stack, help=advice)
    if result is None or (is_float(result) and name not in _STEPS):
        return None
    if name in _COMPARISONS or name in _TESTS:
        words = f"{dtype_name(given)} becomes bool here"
        return Cut("discrete-op", name, stack, "the comparison", words, doubt=2 * (name in _TESTS), minor=True)
    if name == "convert_element_type":
        words = f"{dtype_name(given)} becomes {dtype_name(result)} here"
        return Cut("discrete-op", name, stack, "the integer cast", words, minor=True)
    return Cut("discrete-op", name, stack, label(op))


def _is_stop(op: Op) -> bool:
    return "stop_gradient" in op.params["subfuns"][1].debug_info.func_src_info


def no_reverse_mode(op: Op) -> Cut:
    words = "a loop of unknown length has no reverse-mode derivative"
    return Cut("no-gradient-op", "while_loop", op.place.blame, "the while_loop", words, LOOP_ADVICE, fault=True)


def backward_position(op: Op) -> Stack:
    """The `def` line of a `custom_vjp`'s backward rule, if the user wrote it."""
    return def_line(op.params["subfuns"][2].f) if op.name == "custom_vjp_call" else ()
