"""Statements as LLVM IR.

A loop with lanes runs that many iterations side by side, inner loops and branches included. Where the
lanes disagree on a branch or a count, both ways run under a mask, and only while some lane is active.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from gradmend.compiler.backends.cpu.failures import INTERRUPTED
from gradmend.compiler.backends.cpu.llvm import products
from gradmend.compiler.backends.cpu.llvm.arithmetic import LONG, compute
from gradmend.compiler.backends.cpu.llvm.assembly import Function, Module, Reg
from gradmend.compiler.backends.cpu.llvm.frame import Frame, Place, Unit
from gradmend.compiler.backends.cpu.llvm.machine import Target
from gradmend.compiler.backends.cpu.llvm.merging import winning_iteration
from gradmend.compiler.backends.cpu.llvm.support import SHARE, SLOT_WORDS, START, word
from gradmend.compiler.backends.cpu.llvm.transposes import transpose
from gradmend.compiler.backends.loops.estimates import constant_bound
from gradmend.compiler.backends.loops.schedule.lanes import Lanes
from gradmend.compiler.backends.loops.schedule.searches import Search, searches_in
from gradmend.compiler.backends.loops.statements import (
    Alloc,
    Block,
    Call,
    Check,
    For,
    Grow,
    If,
    Let,
    Load,
    Memory,
    Product,
    Store,
    dtype_of,
    typed,
)
from gradmend.compiler.backends.loops.traversal import free_in, has_loop, rewrite, walk, written_in
from gradmend.compiler.ir.graph import Value
from gradmend.compiler.ir.sizes import Dim, remainder, symbol
from gradmend.compiler.ir.types import INT

# A longer body is written once, with a mask, in place of once for whole vectors and once for the rest.
_LONGEST_COPIED = 250
_LONGEST_UNGUARDED = 16
# The words of the record that a pass is called with. The arrays' addresses follow.
HEADER_WORDS, (SLOTS, ROW_LENGTH, KEPT, POOL, THREADS, CALLBACK, INTERRUPT) = 7, range(7)
# A loop of fewer steps, with no loop in it, is over before anyone can wait for it.
_LONG_COUNT = 2**20


def _is_harmless(block: Block) -> bool:
    """Whether running it with no lane active is safe, and cheaper than a test."""
    statements = list(walk(block))
    return len(statements) <= _LONGEST_UNGUARDED and all(
        isinstance(s, If)
        or (s.op not in LONG if isinstance(s, Let) else isinstance(s, (Load, Store)) and s.memory.is_cell)
        for s in statements
    )


def _may_run_long(loop: For, depth: int) -> bool:
    """Whether it looks for Ctrl-C. The two innermost loops of a deeper nest leave that to those around them."""
    most = None if loop.count is None else constant_bound(loop.count)
    inner = [s for s in walk(loop.body) if isinstance(s, For)]
    if most is not None and most < _LONG_COUNT and not inner:
        return False
    return loop.count is None or not depth or (most or 0) >= _LONG_COUNT or any(has_loop(s.body) for s in inner)


def _noting(loop: For, search: Search, found_at: Memory) -> For:
    """`loop`, with the iteration noted whenever the search stores."""
    note = Store(found_at, (), symbol(loop.index))
    body = rewrite(loop.body, lambda s: [s, note] if isinstance(s, Store) and s.memory is search.best else None)
    return replace(loop, body=body)


class _Emitter(Frame):
    def __init__(self, unit: Unit, code: Function, call: Reg, worker: Reg, is_backward: bool) -> None:
        row = worker * code.load(word(call, ROW_LENGTH), "i64")
        super().__init__(unit, code, word(code.load(word(call, SLOTS), "ptr"), row))
        self.call, self.is_backward = call, is_backward
        self._interrupt = self._given(INTERRUPT)
        # The loops around the statement that is being written, apart from those in lanes.
        self._depth = 0

    def _given(self, place: int, element: str = "ptr") -> Reg:
        return self.code.load(word(self.call, place), element)

    def block(self, block: Block) -> None:
        for statement in block:
            match statement:
                case Let(out, "threads"):
                    self.values[out] = self._given(THREADS, "i64")
                case Let(out, name, args):
                    self.values[out] = compute(name, [self.reg(typed(arg, dtype_of(*args))) for arg in args])
                case Alloc(memory):
                    self._bring_in(memory)
                case Grow(memory, rows):
                    self.reserve(memory, (rows, *memory.shape[1:]), keeps=True)
                case Load(out, memory, at):
                    self._define(out, self.load(memory, at))
                case Store(memory, at, value, is_streamed=True) if self.mask is None:
                    self.stream(memory, at, self.reg(typed(value, memory.dtype)))
                case Store(memory, at, value, add):
                    self.store(memory, at, self.reg(typed(value, memory.dtype)), add)
                case Check(holds, failure):
                    self.fail_if(self.code.any(self._within_mask(~self.reg(holds))), failure)
                case Call():
                    self._call_out(statement)
                case Product():
                    self._multiply(statement)
                case If():
                    self._branch(statement)
                case For(threaded=True):
                    self._share(statement)
                case For(is_transposing=True):
                    self._loop(replace(statement, backwards=False), self._transpose(statement))
                case For(lanes=1):
                    self._loop(statement)
                case For(is_search=True) if not searches_in(statement):
                    # Simplifying it has hidden the pattern.
                    self._loop(statement)
                case For():
                    self._vector_loop(statement)
            if isinstance(statement, Let):
                self._define(statement.out, self.values[statement.out])

    def _define(self, value: Value, reg: Reg) -> None:
        self.values[value] = self.code.widen(reg, self.width) if self.lanes and value in self.lanes.varying else reg

    def _bring_in(self, memory: Memory) -> None:
        if memory.argument is not None:
            self.adopt(memory, self._given(HEADER_WORDS + memory.argument))
        elif memory.kept is not None and self.is_backward:
            self.adopt(memory, self.code.load(word(self._given(KEPT), SLOT_WORDS * memory.kept + START), "ptr"))
        else:
            self.allocate(memory)

    def _call_out(self, call: Call) -> None:
        code, words = self.code, []
        for memory in (*call.operands, *call.results):
            words += [self.places[memory].variable.get(), *map(self.reg, memory.shape)]
        record = code.alloca("i64", len(words))
        for place, reg in enumerate(words):
            code.store(word(record, place), reg)
        callback = self._given(CALLBACK)
        failure = code.new("i32", 1, f"call i32 {callback.name}({code.const(call.number)}, {record})")
        code.return_if(failure.differs(0), failure)

    def _within_mask(self, condition: Reg) -> Reg:
        # Unlike `and`, a selection is defined whatever an idle lane holds.
        return condition if self.mask is None or condition.width == 1 else self.mask.pick(condition, 0)

    def _under(self, mask: Reg | None, block: Block) -> None:
        outer, self.mask = self.mask, mask
        self.block(block)
        self.mask = outer

    def _branch(self, branch: If) -> None:
        condition = self.reg(branch.condition)
        for holds, block in ((condition, branch.then), (~condition, branch.otherwise)):
            if block and holds.width == 1:
                with self.code.when(holds):
                    self.block(block)
            elif block:
                mask = self._within_mask(holds)
                with nullcontext() if _is_harmless(block) else self.code.when(self.code.any(mask)):
                    self._under(mask, block)

    def _transpose(self, loop: For) -> Reg | None:
        """Does the first iterations in whole squares, and gives their number."""
        load, store = loop.body
        assert isinstance(load, Load) and isinstance(store, Store) and self.lanes and loop.count is not None
        is_inward = store.memory in self.lanes.inside
        self.values[loop.index] = self.code.const(0)
        rows, vectors = (self._access(s.memory, s.at) for s in ((load, store) if is_inward else (store, load)))
        if vectors.width == 1 or rows.offsets is not None:
            return None
        how = "in" if is_inward else "adds" if store.add else "out"
        return transpose(rows, vectors, self.reg(loop.count), how, loop.backwards, self.unit.target.vector_bytes)

    def _loop(self, loop: For, done: Reg | None = None) -> None:
        code, start = self.code, done or self.code.const(0)
        count = None if loop.count is None else self.reg(loop.count)
        stop = code.const(2**63 - 1) if loop.count is None else self.largest(loop.count)
        with code.counting(*((stop - 1, -1, -1) if loop.backwards else (start, stop))) as (index, go_on_if):
            self.values[loop.index] = index
            tests = [self.load(loop.running)] if loop.running else []
            tests += [index < count] if count and count.width > 1 else []
            mask = self.mask
            for test in tests:
                if test.width == 1:
                    go_on_if(test)
                else:
                    mask = test if mask is None else mask.pick(test, 0)
            if loop.running and mask is not None and mask is not self.mask:
                go_on_if(code.any(mask))
            self._depth += 1
            self._under(mask, loop.body)
            self._depth -= 1
            if _may_run_long(loop, self._depth):
                # At the end, where it keeps nothing in the body from being moved out of the loop.
                self.fail_if(code.new("i64", 1, f"load volatile i64, {self._interrupt}").differs(0), INTERRUPTED)

    def _vector_loop(self, loop: For) -> None:
        assert loop.count is not None and self.lanes is None
        count, done = self.reg(loop.count), self.code.const(0)
        divides = remainder(loop.count, loop.lanes) == 0
        is_short = (most := constant_bound(loop.count)) is not None and most < loop.lanes
        width = min(loop.lanes, self.unit.width)
        longest = 0 if self.unit.optimises_for_size and width == loop.lanes else _LONGEST_COPIED
        if divides or not (is_short or sum(1 for _ in walk(loop.body)) > longest):
            done = count.apply("smax", 0) & -loop.lanes
            self._vectors(loop, loop.lanes, self.code.const(0), done, masks=False)
        if not divides:
            self._vectors(loop, width, done, count, masks=True)

    def _vectors(self, loop: For, width: int, start: Reg, stop: Reg, masks: bool) -> None:
        code = self.code
        searches = [(search, Memory(INT)) for search in (searches_in(loop) if loop.is_search else ())]
        competing = {cell for search, _ in searches for cell in search.cells}
        # Any other cell from outside is only added to. Either way, each lane keeps one of its own.
        written = written_in(loop.body)
        outer = {m: self.places[m] for m in free_in([loop]) if isinstance(m, Memory) and m.is_cell and m in written}
        for cell, place in outer.items():
            first = place.variable.get() if cell in competing else code.const(0, place.variable.element)
            self.places[cell] = Place(code.variable(code.widen(first, width)), width)
        for search, found_at in searches:
            self.places[found_at] = Place(code.variable(code.const(-1, "i64", width)), width)
            loop = _noting(loop, search, found_at)
        self.lanes, self.width = Lanes(loop), width
        with code.counting(start, stop, width) as (self.first, _):
            self.values[loop.index] = code.ramp(width) + self.first
            left = (stop - self.first).apply("smin", width).cast("trunc", "i32")
            self._under(code.ramp(width, "i32") < left if masks else None, loop.body)
        self.lanes, self.width = None, 1
        for search, found_at in searches:
            iteration = winning_iteration(search, self.load(search.best), self.load(found_at))
            with code.when(iteration >= 0):
                for cell in search.cells:
                    lanes = self.places[cell].variable.get()
                    winner = code.new(lanes.element, 1, f"extractelement {lanes}, {iteration - start & width - 1}")
                    outer[cell].variable.set(winner)
        for cell, place in outer.items():
            total = None if cell in competing else code.total(self.load(cell))
            self.places[cell] = place
            if total is not None:
                self.store(cell, (), total, add=True)

    def _part(self, name: str) -> _Emitter:
        """A function that the pool's threads call with an environment, whose first word is the call, and a part."""
        code = Function(self.unit.module, name, "i32", [("ptr", 1), ("i64", 1), ("i64", 1)])
        given, _, worker = code.parameters
        return _Emitter(self.unit, code, code.load(given, "ptr"), worker, self.is_backward)

    def _run_parts(self, name: str, regs: list[Reg], count: Reg) -> None:
        code = self.code
        environment = code.alloca("i64", len(regs) + 1)
        for place, reg in enumerate([self.call, *regs]):
            code.store(word(environment, place), reg)
        if (entry := f"{name}.entry") not in self.unit.module.functions:
            _entry(self.unit, name, self.unit.module.functions[name], entry)
        pool = self._given(POOL), self._given(THREADS, "i64")
        failure = code.call(SHARE, "i32", 1, *pool, Reg(code, f"@{entry}", "ptr"), environment, count)
        code.return_if(failure.differs(0), failure)

    def _share(self, loop: For) -> None:
        assert loop.count is not None
        free = [each for each in free_in(loop.body) if each is not loop.index]
        regs = [self.values[each] if isinstance(each, Value) else self.places[each].variable.get() for each in free]
        inner = self._part(name := f"part{len(self.unit.module.functions)}")
        given, inner.values[loop.index], _ = inner.code.parameters
        for place, (each, reg) in enumerate(zip(free, regs, strict=True), 1):
            received = inner.code.load(word(given, place), reg.element)
            if isinstance(each, Value):
                inner.values[each] = received
            else:
                inner.adopt(each, received)
        inner.block(loop.body)
        inner.code.emit("ret i32 0")
        self._run_parts(name, regs, self.reg(loop.count))

    def _multiply(self, product: Product) -> None:
        code, element = self.code, self.unit.element(product.target.memory)
        if (name := f"product.{element}") not in self.unit.module.functions:
            inner = self._part(name)
            inner.allocate(scratch := Memory(product.target.memory.dtype, (products.SCRATCH,)))
            given, part, _ = inner.code.parameters
            room = inner.places[scratch].variable.get()
            inner.code.call(products.routine_name(element), "void", 1, word(given, 1), part, room)
            inner.code.emit("ret i32 0")
        starts = [
            code.address(self.places[x.memory].variable.get(), element, self.reg(x.start)) for x in product.matrices
        ]
        rows, columns, depth = (self.reg(size).apply("smax", 0) for size in product.sizes)
        numbers: tuple[Dim, ...] = product.target.across, *product.left[2:], *product.right[2:]
        numbers += int(product.adds), product.cotangent, int(product.is_upper)
        down, across = products.part_counts(rows, columns, depth, self._given(THREADS, "i64"))
        # The top rows of a triangle are the longest, so it is cut finer.
        down = (down * across > 1).pick(2 * down, down) if product.is_upper else down
        self._run_parts(name, [*starts, rows, columns, depth, *map(self.reg, numbers), down, across], down * across)


@contextmanager
def _own_float_mode(unit: Unit, code: Function) -> Iterator[None]:
    """Every thread must round as NumPy does, whatever mode a framework left it in."""
    if unit.target.architecture == "x86_64":
        saved, wanted = code.alloca("i32"), code.variable(code.const(0x1F80, "i32"))
        code.call("llvm.x86.sse.stmxcsr", "void", 1, saved)
        code.call("llvm.x86.sse.ldmxcsr", "void", 1, wanted.pointer)
        yield
        code.call("llvm.x86.sse.ldmxcsr", "void", 1, saved)
    elif unit.target.architecture == "aarch64":
        saved = code.call("llvm.aarch64.get.fpcr", "i64", 1)
        code.call("llvm.aarch64.set.fpcr", "void", 1, code.const(0))
        yield
        code.call("llvm.aarch64.set.fpcr", "void", 1, saved)
    else:
        yield


def _entry(unit: Unit, callee: str, function: Function, name: str, linkage: str = "internal") -> None:
    function.header += " noinline"
    code = Function(unit.module, name, "i32", [(p.element, 1) for p in function.parameters], linkage)
    with _own_float_mode(unit, code):
        failure = code.call(callee, "i32", 1, *code.parameters)
    code.emit(f"ret {failure}")


def emit(forward: Block, backward: Block, width: int, target: Target, optimises_for_size: bool) -> tuple[str, int]:
    """A module with the functions `forward` and `backward`, and the number of slots that they use."""
    statements = list(walk([*forward, *backward]))
    kept = [s.memory.kept for s in statements if isinstance(s, Alloc) and s.memory.kept is not None]
    unit = Unit(Module(target.attributes), target, width, max(kept, default=-1) + 1, optimises_for_size)
    unit.growing = {s.memory for s in statements if isinstance(s, Grow)}
    for name, block in (("forward", forward), ("backward", backward)):
        code = Function(unit.module, f"{name}.body", "i32", [("ptr", 1)])
        code.store(code.load(word(code.parameters[0], INTERRUPT), "ptr"), code.const(0))
        _Emitter(unit, code, code.parameters[0], code.const(0), name == "backward").block(block)
        code.emit("ret i32 0")
        _entry(unit, f"{name}.body", code, name, "external")
    return str(unit.module), unit.slots
