"""The backward sweep: a load adds to the adjoint memory, and a store takes from it and leaves zero.

Each reversed block opens by defining again the forward values that it needs. Arithmetic is redone, a
load is redone if nothing overwrote its element, and any other load is saved on a tape. A loop whose tape
would be large may be *replayed*: each iteration runs forwards again, on a tape of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from gradmend.compiler.backends.loops.builder import Builder
from gradmend.compiler.backends.loops.estimates import trips, volume
from gradmend.compiler.backends.loops.flow import Holder, finite_values, gradient_edges, reached
from gradmend.compiler.backends.loops.overlap import Timeline
from gradmend.compiler.backends.loops.reverse.partials import pulled_back
from gradmend.compiler.backends.loops.reverse.preaccumulation import preaccumulated
from gradmend.compiler.backends.loops.reverse.replays import (
    as_replay,
    checkpoints,
    is_costly_batch,
    is_quick_to_replay,
    is_worth_replaying,
)
from gradmend.compiler.backends.loops.reverse.tape import Path, TapePlan
from gradmend.compiler.backends.loops.schedule.costs import in_simple_steps
from gradmend.compiler.backends.loops.statements import (
    Alloc,
    Block,
    Call,
    For,
    If,
    Let,
    Load,
    Memory,
    Scalar,
    Statement,
    Store,
)
from gradmend.compiler.backends.loops.traversal import blocks_of, free_in, has_loop, made_by, rewrite, values_of
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from gradmend.compiler.ir.sizes import Dim, symbol
from gradmend.compiler.ir.types import INT

# Elements that a loop may save within a replayed iteration before it is replayed too.
_REPLAY_ALLOWANCE = 1024
# Elements that stay in the caches, where reading them back is cheaper than any replay.
_SHORT_TAPE = 250_000
# Elements that come back from main memory.
_LONG_TAPE = 2_000_000
_LONG_FUNCTION = 20


def _lasting(block: Block) -> list[Memory]:
    """The memory that is still there when a sweep of `block` turns back. Cells stay in registers."""
    return [s.memory for s in block if isinstance(s, Alloc) and not s.memory.is_cell]


class _Primal:
    """The forward program and what is known of it."""

    def __init__(self, block: Block, sources: dict[int, int], results: dict[int, int]) -> None:
        self.trips: dict[Value, Dim] = {}
        # What names each differentiable call's pullback.
        self.tokens: dict[Call, Dim] = {}
        self.block = rewrite(rewrite(block, self._count_trips), self._read_token)
        self.timeline = Timeline(self.block)
        self._intact: dict[Load | Store, bool] = {}
        arguments = [s.memory for s in self.block if isinstance(s, Alloc) and s.memory.kind == "float"]
        edges = list(gradient_edges(self.block))
        varied = reached(edges, [memory for memory in arguments if memory.argument in sources])
        useful = reached((edge[::-1] for edge in edges), [memory for memory in arguments if memory.argument in results])
        self.active = varied & useful
        self.finite = finite_values(self.block)
        lasting = _lasting(self.block)
        self.block, self.slopes = preaccumulated(
            self.block, self.active, self.finite, lambda load: load.memory in lasting and self.is_intact(load)
        )
        self.places = sources | results
        self.replayed: set[For] = set()
        # Loops that keep their tape, laid out for lanes.
        self.batches: set[For] = set()

    def _count_trips(self, loop: Statement) -> Block | None:
        if not isinstance(loop, For) or loop.running is None:
            return None
        b = Builder()
        counter = b.cell(0)
        b.emit(replace(loop, body=[Store(counter, (), symbol(loop.index) + 1), *loop.body]))
        self.trips[loop.index] = b.load(counter)
        return b.block

    def _read_token(self, call: Statement) -> Block | None:
        if not isinstance(call, Call) or not (call.is_differentiable and call.has_token):
            return None
        b = Builder()
        self.tokens[call] = b.load(call.results[0], (0,))
        return [call, *b.block]

    def is_active(self, scalar: Scalar) -> bool:
        return isinstance(scalar, Value) and scalar in self.active

    def is_intact(self, access: Load | Store) -> bool:
        """Whether nothing overwrites its element later."""
        if access not in self._intact:
            stores = self.timeline.stores_near(access)
            self._intact[access] = not any(self.timeline.may_follow(access, store) for store in stores)
        return self._intact[access]

    def overwrites_gradient(self, store: Store) -> bool:
        stores = self.timeline.stores_near(store)
        return any(self.is_active(other.value) and self.timeline.may_follow(other, store) for other in stores)


@dataclass
class _Shared:
    """What the sweeps of one attempt have in common."""

    program: _Primal
    # For a value, the cell in which nested blocks add up its adjoint.
    adjoints: dict[Holder, Memory] = field(default_factory=dict)
    worth_replaying: set[For] = field(default_factory=set)
    batches: set[For] = field(default_factory=set)

    def adjoint(self, holder: Holder) -> Memory:
        if holder not in self.adjoints:
            argument = holder.argument if isinstance(holder, Memory) else None
            place = None if argument is None else self.program.places[argument]
            self.adjoints[holder] = Memory(holder.dtype, holder.shape, place)
        return self.adjoints[holder]


class _Sweep:
    """The reversal of the whole program or of one replayed iteration."""

    def __init__(self, shared: _Shared, block: Block, outer: _Sweep | None = None) -> None:
        self.shared, self.program, self.block = shared, shared.program, block
        self.is_replay = outer is not None
        self.tape = TapePlan(self.program.timeline, self.program.batches)
        own = _lasting(block)
        self.lasting: set[Memory] = {*own, *(outer.lasting if outer else ())}
        # For each checkpoint of the replays around this sweep, the load from their tape.
        self.substitutes: dict[Load, Load] = dict(outer.substitutes) if outer else {}
        self.allowance = _REPLAY_ALLOWANCE if outer else sum(volume(memory.shape) for memory in own)

    def backward(self) -> Block:
        block = self._reversed(self.block, ())
        # Checkpoints come first, since they may leave too little on the tape for any other replay to pay.
        self._choose_replays(self.block, (), lambda loop, _: loop.is_checkpointed)
        if not self.shared.worth_replaying:
            self._choose_replays(self.block, (), self._saves_much)
        return block

    def _choose_replays(self, block: Block, path: Path, is_candidate: Callable[[For, Path], bool]) -> None:
        for s in (statement for statement in block if statement not in self.program.replayed):
            if isinstance(s, For) and not (path or self.is_replay) and is_costly_batch(s, self.tape):
                self.shared.batches.add(s)
            elif (
                isinstance(s, For)
                and is_candidate(s, path)
                and is_worth_replaying(s, self._checkpoints((*path, s)), self.tape)
            ):
                self.shared.worth_replaying.add(s)
            else:
                for inner in blocks_of(s):
                    self._choose_replays(inner, (*path, s), is_candidate)

    def _saves_much(self, loop: For, around: Path) -> bool:
        saved = self.tape.nested_volumes[loop]
        is_long = saved > (_SHORT_TAPE if is_quick_to_replay(loop, saved) else _LONG_TAPE)
        if saved > self.allowance or (is_long and not self._checkpoints((*around, loop))):
            return True
        # The loops around it could not be replayed, so its own few values are saved for each of their iterations.
        runs = math.prod(trips(outer) for outer in around if isinstance(outer, For))
        return runs > 1 and has_loop(loop.body) and runs * self.tape.volumes[loop] > max(self.allowance, _SHORT_TAPE)

    def _can_reload(self, load: Load) -> bool:
        return load in self.substitutes or (load.memory in self.lasting and self.program.is_intact(load))

    def _checkpoints(self, path: Path) -> dict[Load, Path]:
        return checkpoints(path, self._can_reload)

    def _reversed(self, block: Block, path: Path) -> Block:
        b = Builder()
        # The adjoint so far of each value that this block makes.
        sums: dict[Any, Scalar | None] = dict.fromkeys(map(made_by, block))

        def give(value: Any, share: Scalar) -> None:
            if value not in sums:
                b.store(self.shared.adjoint(value), (), share, add=True)
            else:
                sums[value] = share if sums[value] is None else b.op("add", sums[value], share)

        def take(value: Value) -> Scalar | None:
            if value in self.shared.adjoints:
                give(value, b.load(self.shared.adjoints[value]))
            return sums[value]

        for statement in reversed(block):
            match statement:
                case Let(out) if out in self.program.slopes and (cotangent := take(out)) is not None:
                    for source, factor in self.program.slopes[out].items():
                        give(source, b.op("strong_multiply", cotangent, factor))
                case Let(out, name, args) if (cotangent := take(out)) is not None:
                    for n, (arg, slope) in enumerate(zip(args, ELEMENTWISE[name].partials, strict=True)):
                        if slope and self.program.is_active(arg):
                            give(arg, pulled_back(b, statement, n, cotangent, self.program.finite))
                case Load(out, memory, at) if (cotangent := take(out)) is not None:
                    b.store(self.shared.adjoint(memory), at, cotangent, add=True)
                case Store(memory, at, value, add) if memory in self.program.active:
                    if self.program.is_active(value):
                        give(value, b.load(self.shared.adjoint(memory), at))
                    if not add and self.program.overwrites_gradient(statement):
                        b.store(self.shared.adjoint(memory), at, 0.0)
                case Call(_, operands, is_differentiable=True) if not self.program.active.isdisjoint(operands):
                    self._pull_back(b, statement)
                case For() if body := self._reversed_iteration(statement, (*path, statement)):
                    count = self.program.trips.get(statement.index, statement.count)
                    b.emit(For(statement.index, count, body, backwards=True))
                case If(condition):
                    sides = [self._reversed(inner, (*path, statement)) for inner in blocks_of(statement)]
                    b.block += [If(condition, *sides)] if any(sides) else []
        return self._opening(block, path, b.block) + b.block

    def _pull_back(self, b: Builder, call: Call) -> None:
        """Calls the pullback with the token and the float results' adjoints, for the float operands' gradients."""
        active, adjoint = self.program.active, self.shared.adjoint
        given = [b.array((), INT, lambda _: self.program.tokens[call])] if call.has_token else []
        for result in (each for each in call.results if each.kind == "float"):
            given.append(adjoint(result) if result in active else b.array(result.shape, result.dtype, lambda _: 0.0))
        floats = [each for each in call.operands if each.kind == "float"]
        gradients = b.call(-1 - call.number, given, [(each.shape, each.dtype) for each in floats])
        for operand, gradient in zip(floats, gradients, strict=True):
            if operand in active:
                with b.loops(operand.shape) as at:
                    b.store(adjoint(operand), at, b.load(gradient, at), add=True)

    def _reversed_iteration(self, loop: For, path: Path) -> Block:
        if loop not in self.program.replayed:
            return self._reversed(loop.body, path)
        sweep = _Sweep(self.shared, loop.body, self)
        sweep.substitutes |= {load: self.tape.save(load, way) for load, way in self._checkpoints(path).items()}
        backward = sweep.backward()
        return as_replay(sweep.tape.recording(loop.body), sweep.substitutes) + backward

    def _opening(self, block: Block, path: Path, backward: Block) -> Block:
        """What defines the values, memory and zeroed adjoints that `backward` takes from `block`."""
        needed = set(free_in(backward))
        parts: list[Block] = []
        copies = self._stored_results(block)
        for statement in reversed(block):
            b, made = Builder(), made_by(statement)
            if made is not None and (adjoint := self.shared.adjoints.get(made)) in needed:
                b.alloc(adjoint)
                if adjoint.is_local:
                    b.clear(adjoint)
            if path or not self.is_replay:
                b.block[:0] = self._again(copies.get(statement, statement), (*path, statement), needed)
            needed.update(free_in(b.block))
            parts.append(b.block)
        return [statement for part in reversed(parts) for statement in part]

    def _stored_results(self, block: Block) -> dict[Statement, Load]:
        """For each long function whose result is still in an array, the load that spares working it out again."""
        made = {made_by(s): s for s in block}
        return {
            let: Load(let.out, s.memory, s.at)
            for s in block
            if isinstance(s, Store) and not s.add and s.memory in self.lasting and s.memory.argument is None
            if isinstance(s.value, Value) and isinstance(let := made.get(s.value), Let)
            if in_simple_steps(let) > _LONG_FUNCTION and made.keys().isdisjoint((s.memory, *values_of(*s.at)))
            if self.program.is_intact(s)
        }

    def _again(self, statement: Statement, path: Path, needed: set[Holder]) -> Block:
        first_rows = self.tape.first_rows.get(statement, ())
        again: Block = [self.tape.save(first, path) for first in first_rows if first.out in needed]
        if not isinstance(statement, For) and made_by(statement) in needed:
            again.append(
                self._reloaded(statement, path) if statement is path[-1] and isinstance(statement, Load) else statement
            )
        return [*map(Alloc, self.tape.memories.get(statement, ())), *again]

    def _reloaded(self, load: Load, path: Path) -> Load:
        return self.substitutes.get(load, load) if self._can_reload(load) else self.tape.save(load, path)


def _without_surrogate(s: Statement) -> Block | None:
    """Once the gradient is written, nothing has to compute the value that only lent it."""
    return [Let(s.out, "stop_gradient", s.args[:1])] if isinstance(s, Let) and s.op == "straight_through" else None


def differentiate(block: Block, sources: dict[int, int], results: dict[int, int]) -> tuple[Block, Block]:
    """The forward and the backward pass, both in need of `simplify`.

    `sources` and `results` map the argument number of each input and output to that of its adjoint.
    """
    program = _Primal(block, sources, results)
    while True:
        sweep = _Sweep(_Shared(program), program.block)
        backward = sweep.backward()
        if not sweep.shared.worth_replaying and sweep.shared.batches <= program.batches:
            break
        program.batches |= sweep.shared.batches
        program.replayed |= sweep.shared.worth_replaying
    forward = sweep.tape.recording(program.block)
    made_forward = {s.memory for s in forward if isinstance(s, Alloc) and s.memory.is_local}
    for place, memory in enumerate(s.memory for s in backward if isinstance(s, Alloc) and s.memory in made_forward):
        memory.kept = place
    return rewrite(forward, _without_surrogate), rewrite(backward, _without_surrogate)
