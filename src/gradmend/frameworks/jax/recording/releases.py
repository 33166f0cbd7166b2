"""One spelling for the parts of a jaxpr that differ among the supported releases of JAX."""

from typing import Any

from jax.extend import core

_TAKES_FUNCTIONS_AS_ARGUMENTS = isinstance(core.Primitive("gradmend_query").get_bind_params({}), tuple)


def bind_params(eqn: Any) -> dict[str, Any]:
    """The keywords for `bind`, with the functions of a custom rule under `subfuns`."""
    params = eqn.primitive.get_bind_params(eqn.params)
    if _TAKES_FUNCTIONS_AS_ARGUMENTS:
        functions, params = params
        return {**params, "subfuns": tuple(functions)} if functions else dict(params)
    return dict(params)


def bind(primitive: Any, /, *values: Any, **params: Any) -> Any:
    functions = params.pop("subfuns", ()) if _TAKES_FUNCTIONS_AS_ARGUMENTS else ()
    return primitive.bind(*functions, *values, **params)


def scan_layout(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many after those are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def is_closed(value: Any) -> bool:
    """Whether it is a wrapper around a jaxpr and its constants. From JAX 0.11, a jaxpr holds them itself."""
    return not isinstance(value, core.Jaxpr) and isinstance(getattr(value, "jaxpr", None), core.Jaxpr)
