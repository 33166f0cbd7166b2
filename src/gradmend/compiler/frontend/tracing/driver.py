"""Traces a function again and again, until a pass learns nothing new."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gradmend import frameworks
from gradmend.compiler import trees
from gradmend.compiler.complex_values import Parts, joined
from gradmend.compiler.errors import NeedsValue, Unsupported, is_deliberate
from gradmend.compiler.frontend import origins
from gradmend.compiler.frontend.library import Complex, asarray
from gradmend.compiler.frontend.library.values import cast
from gradmend.compiler.frontend.models import Model
from gradmend.compiler.frontend.reading import Reading
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing import chains, loops, outside, overflow, pools
from gradmend.compiler.frontend.tracing.allowance import Allowance
from gradmend.compiler.frontend.tracing.arrays import StagedArray
from gradmend.compiler.frontend.tracing.builder import Builder, Outliner
from gradmend.compiler.frontend.tracing.builder import builder as current_builder
from gradmend.compiler.frontend.tracing.callbacks import StagedCallback
from gradmend.compiler.frontend.tracing.calls import call
from gradmend.compiler.frontend.tracing.effects import Changes, Effects
from gradmend.compiler.frontend.tracing.facts import SHORT_ONES_UNROLLED, UNROLLED, VARYING, CannotRoll, Facts, Restart
from gradmend.compiler.frontend.tracing.graph_writer import TooLong
from gradmend.compiler.frontend.tracing.guards import Guards
from gradmend.compiler.frontend.tracing.inputs import Inputs, is_array, result_model, spec_of
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.objects import up_to_date
from gradmend.compiler.frontend.tracing.open_loop import SHORT
from gradmend.compiler.frontend.tracing.regions import Construct
from gradmend.compiler.frontend.tracing.scouting import Scouting
from gradmend.compiler.frontend.tracing.statements import run_block
from gradmend.compiler.frontend.tracing.stores import Stores, refuse_lost_writes
from gradmend.compiler.frontend.tracing.values import present, settled
from gradmend.compiler.ir import sizes
from gradmend.compiler.ir.graph import Graph, free_values
from gradmend.compiler.ir.sizes import Sym
from gradmend.compiler.ir.text import seal
from gradmend.compiler.ir.types import held_as
from gradmend.compiler.state import LostWrite, Source, Store
from gradmend.compiler.transforms.diagonals import scale_by_diagonals
from gradmend.compiler.transforms.narrowing import narrow
from gradmend.compiler.transforms.selections import spread_selections
from gradmend.compiler.transforms.simplify import simplify

_MOST_PASSES = 400


@dataclass(frozen=True)
class Output:
    """Where a result stands in what the function returned."""

    dtype: np.dtype[Any]


@dataclass
class Captured:
    graph: Graph
    # The tensor or NumPy array behind each input.
    sources: list[Any]
    # For each of the graph's sizes: which input has it, on which axis.
    extents: list[tuple[int, int]]
    structure: Any
    effects: Effects
    # The frameworks whose own functions the graph calls.
    frameworks: set[str]
    # A check stands in for an `except` clause, or guards a guess at a length, so Python must be able to take over.
    needs_fallback: bool
    guards: Guards
    # What it stores outside itself. The graph's last outputs are for these.
    stores: list[Store]
    has_many_small_ops: bool = False
    # What routing has worked out from it. The calls that repeat it have the same types, so they share this.
    memo: dict[Hashable, Any] = field(default_factory=dict)

    def on(self, sources: list[Any]) -> Captured:
        """`dataclasses.replace` is too slow for what every call does."""
        other = object.__new__(Captured)
        vars(other).update(vars(self), sources=sources)
        return other


@dataclass
class Request:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    # For each array among the arguments' leaves, the axes to keep symbolic.
    symbolic: Sequence[Collection[int]] = ()
    is_staging: Callable[[], bool] = lambda: False
    # NumPy arrays among the arguments are constants of the graph, so that Python can branch on them.
    folds_arrays: bool = False
    # Double precision may be dropped everywhere.
    is_single: bool = False
    can_call_host: bool = True
    can_report: bool = True
    is_on_host: bool = False
    outliner: Outliner | None = None
    changes: Changes = field(default_factory=Changes)
    allowance: Allowance = field(default_factory=Allowance)

    @cached_property
    def reading(self) -> Reading:
        return Reading(self.function, self.args, self.kwargs)


def capture(request: Request, facts: Facts) -> Captured:
    """Raises `Unsupported`, with the user's line, where the function cannot be made a graph."""
    # What was learnt at other sizes, such as to unroll a loop, may be what is in the way.
    may_pass = has_old_facts = bool(facts.known)
    while True:
        try:
            return _settled_capture(request, facts)
        except Unsupported as failure:
            failure.may_pass = may_pass = may_pass or failure.may_pass
            if has_old_facts or failure.is_passing or not facts.turn_to_next_resort():
                raise


def _settled_capture(request: Request, facts: Facts) -> Captured:
    first_failure: Unsupported | None = None
    scouting = Scouting()
    for _ in range(_MOST_PASSES):
        request.allowance.require_some_left()
        builder = Builder(facts, Effects(), request.changes)
        builder.detours, facts.has_changed = dict(scouting.detours), False
        try:
            with builder.running():
                captured = _trace(builder, request)
            if not facts.has_changed and not builder.detours:
                simplify(captured.graph)
                if narrow(captured.graph, builder.inputs.extents, request.is_single):
                    simplify(captured.graph)
                if spread_selections(captured.graph.body) | scale_by_diagonals(captured.graph.body):
                    simplify(captured.graph)
                _drop_unread_variables(captured, request)
                seal(captured.graph)
                return captured
        except Restart:
            pass
        except Exception as error:
            if isinstance(error, LostWrite) and not facts.has_changed and not builder.detours:
                builder.effects.undo()
                raise
            if not facts.has_changed and not scouting.goes_round(error, builder.regions) and not builder.detours:
                failure = _as_failure(error, builder)
                first_failure = first_failure or failure
                if not _unroll_something(error, builder):
                    request.allowance.charge(builder)
                    builder.effects.undo()
                    raise _explained(first_failure, error, builder) from error
        except BaseException:
            builder.effects.undo()
            raise
        request.allowance.charge(builder)
        if scouting.detours == builder.detours:
            scouting.end(has_learnt=facts.has_changed)
        builder.effects.undo()
    raise first_failure or Unsupported("the types of the function's variables do not settle")


def _drop_unread_variables(captured: Captured, request: Request) -> None:
    """A weight that `get_weights()` lists and nothing uses must get no gradient, rather than zeros."""
    graph, sources = captured.graph, captured.sources
    arguments = set(map(id, trees.leaves((tuple(request.args), dict(request.kwargs)))))
    stored = (
        leaf.key for leaf in trees.leaves([[*store[:2]] for store in captured.stores]) if isinstance(leaf, Source)
    )
    read = {*free_values(graph.body), *graph.outputs, *stored, *(graph.inputs[which] for which, _ in captured.extents)}
    kept = [n for n, value in enumerate(graph.inputs) if value in read or id(sources[n]) in arguments]
    if any(frameworks.owner(sources[n]) for n in kept):
        graph.inputs, captured.sources = [graph.inputs[n] for n in kept], [sources[n] for n in kept]
        captured.extents = [(kept.index(which), axis) for which, axis in captured.extents]


def _as_failure(error: Exception, builder: Builder) -> Unsupported:
    if isinstance(error, Unsupported):
        failure = Unsupported(error.reason, error.site or builder.site)
        failure.is_passing = error.is_passing
    elif isinstance(error, RecursionError):
        failure = Unsupported("the function calls itself to a depth that depends on the data", builder.site)
    else:
        failure = Unsupported(f"tracing met {type(error).__name__}: {error}", builder.site)
        # The user's own error may be caught, or lie on a path that is not taken.
        failure.fault = None if builder.catching or (len(builder.regions) > 1 and is_deliberate(error)) else error
    failure.may_pass = type(error) not in (Unsupported, TooLong)
    return failure


def _explained(first: Unsupported, last: Exception, builder: Builder) -> Unsupported:
    """The first failure is the cause. If unrolling would have got past it, say which loop was too long for that."""
    if not isinstance(last, (CannotRoll, TooLong)):
        return _as_failure(last, builder)
    open_loops = [region.construct for region in builder.regions if region.construct.is_loop]
    if isinstance(last, TooLong) and first.reason != last.reason:
        first.reason += f" (and {last})"
    elif open_loops and open_loops[-1].count is not None and (count := sizes.pinned(open_loops[-1].count)):
        limit = f"has {count} iterations, and at most {loops.MOST_UNROLLED} are unrolled"
        first.reason += f" (the loop at {open_loops[-1].site} {limit})"
    return first


def _unroll_something(error: Exception, builder: Builder) -> bool:
    """Note a loop to unroll in the next pass, if that might get past `error`."""
    facts = builder.facts
    if builder.has_float_powers and isinstance(error, (TypeError, IndexError, CannotRoll)):
        facts.start_afresh(overflow.POWERS_ARE_INTEGERS)
        return True
    if isinstance(error, Unsupported) and not isinstance(error, (CannotRoll, NeedsValue)):
        return False
    open_loops = [region.construct for region in reversed(builder.regions) if region.construct.is_loop]
    if isinstance(error, NeedsValue):
        open_loops = [loop for loop in open_loops if loop.index in error.values]
    elif not isinstance(error, CannotRoll):
        open_loops = []
    loop = next(filter(_can_unroll, open_loops), None)
    if loop is not None and not facts.get(UNROLLED, loop.key):
        facts.learn(UNROLLED, loop.key)
    elif builder.has_short_loops and not facts.get(SHORT_ONES_UNROLLED):
        facts.learn(SHORT_ONES_UNROLLED)
    return facts.has_changed


def _can_unroll(loop: Construct) -> bool:
    count = SHORT if loop.count is None else sizes.pinned(loop.count)
    return count is not None and count <= loops.MOST_UNROLLED


def _trace(builder: Builder, request: Request) -> Captured:
    inputs = builder.inputs = Inputs(builder)
    builder.reading = request.reading
    builder.caller, builder.run_block, builder.staged_callback = call, run_block, StagedCallback
    builder.can_report = request.can_report
    builder.can_call_host, builder.outliner = request.can_call_host, request.outliner
    builder.before_write = overflow.require_floats
    builder.is_on_host = request.is_on_host
    builder.packages.add(origins.package_of(request.function))
    symbolic = iter(request.symbolic)

    def take(leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        axes = next(symbolic, ())
        if request.folds_arrays and isinstance(leaf, np.ndarray):
            return settled(asarray(leaf)._copied())
        return inputs.take(leaf, axes, is_argument=not frameworks.is_keras_variable(leaf))

    originals, lists = (tuple(request.args), dict(request.kwargs)), list[Any]()
    outside.open_variables()
    args, kwargs = joined(trees.mapped(take, originals), Complex)
    with builder.within("arguments"):
        args = _owned(args, originals[0], lists)
        kwargs = {name: _owned(value, originals[1][name], lists) for name, value in kwargs.items()}
    results: list[StagedArray] = []
    pools.open_pools()
    chains.open_stores()
    structure = _with_outputs(call(request.function, args, kwargs), results)
    stores = Stores(request.is_staging)
    stores.of_places()
    stores.of_containers()
    for each in lists:
        stores.of_list(*each)
    unwritable = list(stores.of_inputs())
    taken = list(inputs.taken.values())
    sources = [each.source for each in taken]
    given = list(filter(is_array, trees.leaves((tuple(request.args), dict(request.kwargs)))))
    model = result_model(given, sources, bool(builder.frameworks))
    dtype = held_as(spec_of(model).dtype)
    outputs = [(cast(each, dtype) if each.kind == "float" else each).read() for each in results]
    for finish in builder.region.construct.afterwards:
        finish()
    outputs += stores.outputs
    refuse_lost_writes(unwritable, builder.region.block, outputs)
    varies = bool(builder.facts.get(VARYING))
    # In a staged graph the next attempt takes NumPy arguments as constants, which may settle the shape.
    may_fold = any(isinstance(each.source, np.ndarray) for each in taken) and request.is_staging()
    if (varies or may_fold) and any(inputs.portable(size) is None for output in outputs for size in output.shape):
        raise NeedsValue("the shape of a result depends on the data")
    inputs.release_sizes()
    constant = {each.value for each in taken if isinstance(each.source, np.ndarray) or each.value.kind != "float"}
    graph = Graph(list(inputs.sizes), [each.value for each in taken], builder.region.block, outputs, constant)
    extents = list(inputs.sizes.values())
    effects, guards = builder.effects, builder.guards
    guards.is_repeatable &= not (effects or request.folds_arrays)
    needs_fallback = builder.has_caught or varies
    return Captured(
        graph,
        sources,
        extents,
        structure,
        effects,
        builder.frameworks,
        needs_fallback,
        guards,
        stores.finished(graph.body, graph.inputs),
        builder.has_many_small_ops,
    )


def _owned(copy: Any, original: Any, lists: list[Any]) -> Any:
    """An argument in the containers that tracing knows. `lists` gets each list with its original and its items."""
    if type(copy) in (list, tuple):
        items = [_owned(item, given, lists) for item, given in zip(copy, original, strict=True)]
        if type(copy) is tuple:
            return tuple(items)
        lists.append((original, Listed(items), items))
        return lists[-1][1]
    if isinstance(copy, (list, tuple, dict)) and copy is not original:
        _note_copies(copy)
    return copy


def _note_copies(container: Any) -> None:
    current_builder().argument_copies.add(id(container))
    for item in container.values() if isinstance(container, dict) else container:
        if isinstance(item, (list, tuple, dict)):
            _note_copies(item)


def _with_outputs(result: Any, outputs: list[StagedArray]) -> Any:
    result = settled(present(result))
    if isinstance(result, Model) and hasattr(result, "_as_array"):
        result = asarray(result)
    if isinstance(result, Listed):
        is_stacked = result.is_staged and (sizes.pinned(result.length) or 1 + loops.MOST_UNROLLED) > loops.MOST_UNROLLED
        if not is_stacked:
            return [_with_outputs(item, outputs) for item in result]
        result = asarray(result)
    if isinstance(result, dict):
        return {key: _with_outputs(item, outputs) for key, item in up_to_date(result).items()}
    if isinstance(result, (tuple, list)):
        items = [_with_outputs(item, outputs) for item in result]
        return items if isinstance(result, list) else getattr(result, "_make", tuple)(items)
    if result is None or isinstance(result, str):
        return result
    if not isinstance(result, (Surface, Sym, int, float, complex, np.ndarray, np.generic)):
        raise Unsupported(f"the function returns a {type(result).__name__}")
    array = asarray(result)
    if isinstance(array, Complex):
        return Parts(*(_with_outputs(part, outputs) for part in array.parts))
    outputs.append(array._copied())
    return Output(array.dtype)


def capture_graph(function: Callable[..., Any], *args: Any, batch: bool = True) -> tuple[Graph, list[Any], list[int]]:
    """The graph of a function of NumPy arrays, with its inputs and sizes. Every float input gets a gradient."""
    arrays = list(filter(is_array, trees.leaves(args)))
    first = arrays[0].shape[:1] if arrays and batch else None
    symbolic = [(0,) if first and array.shape[:1] == first else () for array in arrays]
    request = Request(function, args, {}, symbolic)
    captured = capture(request, Facts())
    captured.graph.constant = {value for value in captured.graph.inputs if value.kind != "float"}
    captured.graph.text = None
    return captured.graph, captured.sources, [captured.sources[which].shape[axis] for which, axis in captured.extents]
