"""What the search needs to know about PyTorch's functions, by name, and the wording of their cuts."""

from gradmend.diagnose.flow import Cut, Role, Stack
from gradmend.diagnose.roles import role


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


EXITS = _names("item numpy tolist __array__ __float__ __int__ __index__ __bool__ __complex__ __dlpack__")
ALIASES = _names("detach data")
COPIES = _names("tensor new_tensor as_tensor asarray")
_STEPS = _names("round floor ceil trunc fix sign sgn heaviside floor_divide floordiv rfloordiv histc histogram")
_DRAWS = _names("bernoulli multinomial poisson normal binomial")
_COMPARISONS = _names("gt ge lt le greater greater_equal less less_equal")
_TESTS = _names("eq ne isnan isinf isfinite isclose any all")
_READS_NO_VALUE = _names(
    "zeros_like ones_like empty_like full_like rand_like randn_like randint_like new new_zeros new_ones new_empty "
    "new_full new_tensor zero fill uniform"
)
_SECOND_GIVES_SHAPE = _names("view_as reshape_as expand_as type_as resize_as to")
_PAST_THE_CUT = "requires_grad_() on the result only hides the error"
LEAVING = "compute it with PyTorch's ops, or put @gradmend.differentiable on the function and pass it the tensor"
_SAMPLING = "use gradmend.surrogates.straight_through, or train on log_prob(sample) * reward"


def plain_name(name: str) -> str:
    """`add` for `add_` and `__add__`."""
    return name.strip("_")


def initialises(name: str) -> bool:
    return name.endswith(("uniform_", "normal_", "orthogonal_"))


def writes_in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or name in _AUGMENTED


_AUGMENTED = _names("__iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__ __ifloordiv__ __imod__")


def reads_value(op: str, index: int) -> bool:
    """Whether the op's result depends on the values of its `index`-th tensor."""
    return not (op in _READS_NO_VALUE and index == 0) and not (op in _SECOND_GIVES_SHAPE and index == 1)


def is_discrete(op: str) -> bool:
    return op in _STEPS or op in _DRAWS


def discrete(op: str, stack: Stack, before: str, after: str) -> Cut:
    if op in _DRAWS:
        return sampled(op, stack, op == "normal")
    if op in _COMPARISONS or op in _TESTS:
        label = f"{before} becomes bool here"
        return Cut("discrete-op", op, stack, "the comparison", label, doubt=2 * (op in _TESTS), minor=True)
    if role(op) is Role.MOVE or op in ("int", "long", "bool", "byte", "short", "char"):
        return Cut("discrete-op", op, stack, "the integer cast", f"{before} becomes {after} here", minor=True)
    return Cut("discrete-op", op, stack, f"the index that {op} returns" if op in ("max", "min", "topk", "sort") else op)


def detached(op: str, stack: Stack) -> Cut:
    what = {"data": ".data", "grad": "autograd.grad without create_graph=True"}.get(op, f"{op}()")
    remedy = "pass create_graph=True" if op == "grad" else f"remove it; {_PAST_THE_CUT}"
    advice = f"{remedy}. If the cut is meant, leave those parameters out of the optimizer"
    if op == "grad":  # never meant for a term of the loss, unlike a detached target
        return Cut("left-framework", op, stack, what, "the result is a constant", remedy)
    return Cut("stop-gradient", op, stack, what, "the result is cut off from the graph", advice)


def copied(op: str, stack: Stack) -> Cut:
    advice = f"join tensors with torch.stack or torch.cat, and convert them with .to(); {_PAST_THE_CUT}"
    return Cut("left-framework", op, stack, f"torch.{op}()", "this copies the numbers and not their history", advice)


def left(op: str, stack: Stack) -> Cut:
    what = {"array": "the conversion to NumPy", "bool": "the branch on a value"}.get(op, f"{op}()")
    return Cut("left-framework", op, stack, what, "the value leaves PyTorch here", f"{LEAVING}; {_PAST_THE_CUT}")


def written(op: str, stack: Stack) -> Cut:
    advice = "pass the computed weight to torch.nn.functional or torch.func.functional_call instead"
    what = "wrapping it in a new Parameter" if op == "Parameter" else "writing to a parameter"
    return Cut("state-write", op, stack, what, "a parameter keeps the value, not where it came from", advice)


def no_derivative(op: str, stack: Stack) -> Cut:
    return Cut("no-gradient-op", op, stack, op, "PyTorch has no derivative for it")


def sampled(op: str, stack: Stack, is_reparameterisable: bool) -> Cut:
    what, advice = "sample()" if op == "sample" else "sampling", _SAMPLING
    if is_reparameterisable:
        advice = "use rsample()" if op == "sample" else "write it as mean + std * torch.randn_like(std)"
    return Cut(
        "discrete-op", op, stack, what, "a draw has no slope", advice, facts={"reparameterisable": is_reparameterisable}
    )
