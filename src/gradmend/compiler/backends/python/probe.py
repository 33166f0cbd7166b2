"""Finds what a staged graph must know ahead of time, by running the function on made-up values.

Nothing is extrapolated: a size that differs between two probes is left unknown, and one that agrees is checked
again at every call.
"""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gradmend import frameworks
from gradmend._usercode import user_line
from gradmend.compiler import trees
from gradmend.compiler.backend import Spec, backend_for
from gradmend.compiler.backends.python.framework_calls import tensors_in
from gradmend.compiler.backends.python.hooks import ProbeTimeout
from gradmend.compiler.backends.python.record import Gap, Invocation, Record
from gradmend.compiler.backends.python.surroundings import Pinned
from gradmend.compiler.errors import NotDifferentiableError
from gradmend.compiler.frontend import origins
from gradmend.compiler.ir.types import FLOAT64

Sampler = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
# CPU seconds that a probe's `while` loops may take, and past which one probe of fixed shapes is enough.
_PATIENCE = 30.0
_SLOW = 2.0
_QUICK = 0.05


class Plan(NamedTuple):
    structure: Any
    outputs: list[Spec]
    tensors: list[Any]
    pinned: Pinned
    spoilt: dict[int, Exception]
    # A run that shows what the function stores.
    record: Record | None


def _well_conditioned(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Positive definite if it is square, else positive and rising along its last axis."""
    values = rng.uniform(0.1, 0.9, shape)
    if len(shape) > 1 and shape[-1] == shape[-2]:
        return (values + np.swapaxes(values, -1, -2)) / (2 * shape[-1] or 1) + np.eye(shape[-1])
    return np.sort(values) if shape else values


# What stands for an unknown size, and how floats are drawn. The later ones are for functions that reject the first.
_TRIALS: tuple[tuple[int, Sampler], ...] = (
    (4, lambda rng, shape: rng.uniform(0.1, 0.9, shape)),
    (6, lambda rng, shape: rng.normal(size=shape)),
    (2, lambda rng, shape: rng.uniform(0.5, 2.0, shape)),
    (12, _well_conditioned),
    (32, _well_conditioned),
    (1, lambda rng, shape: rng.dirichlet(np.ones(shape[-1]), shape[:-1]) if shape else rng.uniform(size=())),
)


def spec_of(tensor: Any) -> Spec:
    backend = backend_for(frameworks.owner(tensor) or "")
    return backend.spec(backend.read(tensor))


def _argument_shapes(invocation: Invocation) -> list[tuple[int | None, ...]]:
    leaves = trees.leaves((tuple(invocation.args), invocation.kwargs))
    arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray) or frameworks.owner(leaf)]
    return [array.shape if isinstance(array, np.ndarray) else spec_of(array).shape for array in arrays]


def _trials(invocation: Invocation) -> list[tuple[int, Sampler]]:
    """Last come the sizes that are known, in case an unknown one has to match."""
    shapes = _argument_shapes(invocation)
    known = [size for shape in shapes for size in shape if size] if any(None in shape for shape in shapes) else []
    return [*_TRIALS, *((size, _TRIALS[0][1]) for size in dict.fromkeys(known))]


def _made_up(trial: int, unknown: int, draw: Sampler) -> Callable[[Any], np.ndarray]:
    rng = np.random.default_rng(trial)

    def fetch(tensor: Any) -> np.ndarray:
        known = backend_for(frameworks.owner(tensor) or "").concrete(tensor)
        if known is not None:
            return known
        sizes, dtype = spec_of(tensor)
        shape = tuple(unknown if size is None else size for size in sizes)
        if dtype.kind == "f":
            return np.asarray(draw(rng, shape), dtype)
        # Small, so that they serve as indices; and a scalar, which may be a count, differs between trials.
        return np.asarray(rng.integers(0, 2, shape) if shape or dtype.kind == "b" else 1 + trial % 3, dtype)

    return fetch


@contextmanager
def _random_state_kept() -> Iterator[None]:
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


def _probes(invocation: Invocation, wanted: int) -> list[tuple[Record, Any]]:
    """Each run with its failure, if any, until `wanted` have succeeded."""
    runs: list[tuple[Record, Any]] = []
    for trial, (unknown, draw) in enumerate(_trials(invocation)):
        if trial >= len(_TRIALS) and any(failure is None for _, failure in runs):
            break
        record, started = (
            Record(invocation, _made_up(trial, unknown, draw), patience=_PATIENCE),
            time.thread_time(),
        )
        try:
            with _random_state_kept():
                record.run()
        except NotDifferentiableError:
            raise
        except (Exception, ProbeTimeout) as failure:
            runs.append((record, failure))
            if isinstance(failure, ProbeTimeout):
                break
            continue
        runs.append((record, None))
        is_fixed = all(None not in spec_of(tensor).shape for tensor in record.tensors)
        took, successes = time.thread_time() - started, sum(failure is None for _, failure in runs)
        # Two lengths that depend on values can agree by chance, so a quick function gets further probes.
        if successes >= (wanted * 2 if wanted > 1 and took < _QUICK else wanted) or (is_fixed and took > _SLOW):
            break
    return runs


def plan(invocation: Invocation, output_shape: Any) -> Plan:
    runs = _probes(invocation, 2 if output_shape is None else 1)
    good = [record for record, failure in runs if failure is None]
    pinned: Pinned = {}
    spoilt: dict[int, Exception] = {}
    found = invocation.tensors()
    for run, _ in runs:
        pinned |= run.surroundings.pins()
        spoilt |= run.spoilt
        found += run.tensors
    # Other values may take a branch that reads a variable which no probe read.
    framework = frameworks.first_owner(found)
    found += tensors_in([list(values.values()) for _, values in pinned.values()])
    tensors = list({id(each): each for each in found if _can_enter(each, framework)}.values())
    record = good[0] if good else None
    if output_shape is not None:
        return Plan(*declared(invocation, output_shape, record), tensors, pinned, spoilt, record)
    if record is None:
        raise _unprobed(invocation, runs[0][1])
    return Plan(record.structure, _agreed(invocation, good), tensors, pinned, spoilt, record)


def _can_enter(tensor: Any, framework: str | None) -> bool:
    try:
        return frameworks.owner(tensor) == framework and spec_of(tensor).dtype.kind in "biuf"
    except (TypeError, ValueError):
        # A leftover of another graph, which the function did not read.
        return False


def _unprobed(invocation: Invocation, failure: BaseException) -> Exception:
    error = failure if isinstance(failure, Exception) else ValueError(str(failure))
    error.add_note(
        f"gradmend ran `{origins.name_of(invocation.function)}` on made-up values, to find the shapes that it returns "
        "for a staged graph. If it is only those values that it rejects, give the shapes with `output_shape=`."
    )
    return error


def _agreed(invocation: Invocation, records: list[Record]) -> list[Spec]:
    if len({tuple(output.ndim for output in record.outputs) for record in records}) > 1:
        raise NotDifferentiableError(
            f"{user_line()}: the number or the rank of the arrays that `{origins.name_of(invocation.function)}` "
            "returns depends on its input, and a staged graph must know both. Stack them into one array."
        )
    varied = len(records) > 1 or all(None not in spec_of(tensor).shape for tensor in records[0].tensors)
    specs = []
    for place, outputs in enumerate(zip(*(record.outputs for record in records), strict=True)):
        sizes = zip(*(output.shape for output in outputs), strict=True)
        shape = tuple(seen[0] if varied and len(set(seen)) == 1 else None for seen in sizes)
        is_float = any(out.dtype.kind == "f" for out in outputs) or all(each.bare_zeros[place] for each in records)
        specs.append(Spec(shape, FLOAT64 if is_float else np.result_type(*outputs)))
    return specs


def declared_shapes(invocation: Invocation, output_shape: Any) -> tuple[bool, list[tuple[int | None, ...]]]:
    """Whether `output_shape` lists several shapes, and the shapes. A function is given those of the array arguments."""
    if callable(output_shape):
        output_shape = output_shape(*_argument_shapes(invocation))
    try:
        several = any(isinstance(entry, Sequence) for entry in output_shape)
        shapes = output_shape if several else [output_shape]
        return several, [tuple(None if size in (None, -1) else size.__index__() for size in each) for each in shapes]
    except (TypeError, AttributeError):
        raise TypeError(
            f"{user_line()}: `output_shape` must be a shape such as (None, 3), a list of shapes, or a function of the "
            f"arguments' shapes that returns one of those, not {output_shape!r}"
        ) from None


def declared(invocation: Invocation, output_shape: Any, record: Record | None) -> tuple[Any, list[Spec]]:
    """The result's structure and types. Without a `record` to read them from, they are floats in a tuple."""
    several, shapes = declared_shapes(invocation, output_shape)
    specs = [] if record is None else _agreed(invocation, [record])
    stored = specs[record.result_count :] if record else []
    if record is None or record.result_count != len(shapes):
        return (Gap,) * len(shapes) if several else Gap, [*(Spec(shape, FLOAT64) for shape in shapes), *stored]
    return record.structure, [*(Spec(shape, spec.dtype) for shape, spec in zip(shapes, specs, strict=False)), *stored]
