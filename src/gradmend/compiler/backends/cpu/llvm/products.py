"""A large matrix product, by Goto and van de Geijn's scheme.

Blocks of both factors are copied into narrow panels that suit the caches, and a tile of registers runs along a pair of
panels. It takes the place of BLAS, whose threads would fight the pool's for the cores, and which only Python can call.
"""

from __future__ import annotations

from typing import NamedTuple

from gradmend.compiler.backends.cpu.llvm.access import Access
from gradmend.compiler.backends.cpu.llvm.assembly import BYTES, Function, Module, Reg, Variable
from gradmend.compiler.backends.cpu.llvm.machine import Target
from gradmend.compiler.backends.cpu.llvm.support import word

# The terms, rows and columns of a block. A panel of the right factor stays in the first cache, and the block of the
# left one in the second.
_DEPTH, _ROWS, _COLUMNS = 256, 96, 512
SCRATCH = _DEPTH * (_ROWS + _COLUMNS)
# The terms that repay another thread, and the rows from which parts are cut finer to balance the threads.
_LEAST_PART, _MOST_ROWS = 2**19, 1024
_UNROLLED = 4
_POINTER, _INTEGER = ("ptr", 1), ("i64", 1)


class _Job(NamedTuple):
    """`target = left @ right`. A factor has a stride along its own side of the target, and one along the sum."""

    target: Reg
    left: Reg
    right: Reg
    rows: Reg
    columns: Reg
    depth: Reg
    target_stride: Reg
    left_across: Reg
    left_along: Reg
    right_across: Reg
    right_along: Reg
    adds: Reg
    # 1 or 2 if that factor is a cotangent, whose zeros give zero whatever they meet.
    cotangent: Reg
    is_upper: Reg
    row_parts: Reg
    column_parts: Reg

    @classmethod
    def read(cls, record: Reg) -> _Job:
        return cls(*(record.code.load(word(record, n), "ptr" if n < 3 else "i64") for n in range(len(cls._fields))))


def part_counts(rows: Reg, columns: Reg, depth: Reg, threads: Reg) -> tuple[Reg, Reg]:
    """Nearly square parts, as many for each thread."""
    code = rows.code
    team = (rows * columns * depth / _LEAST_PART).apply("smin", threads).apply("smax", 1)
    down = code.variable((team > 1).pick(_ceiling(rows, _MOST_ROWS), 1).apply("smax", 1))
    across = code.variable(_ceiling(columns, _COLUMNS).apply("smax", 1))
    with code.repeat() as go_on_if:
        go_on_if(code.binary("srem", down.get() * across.get(), team).differs(0))
        is_tall = (rows * across.get() > columns * down.get()).cast("zext", "i64")
        down.set(down.get() + is_tall)
        across.set(across.get() + 1 - is_tall)
    return down.get(), across.get()


def _ceiling(count: Reg, step: Reg | int) -> Reg:
    return (count + step - 1) / step


def _share_of(count: Reg, grain: int, part: Reg, parts: Reg) -> tuple[Reg, Reg]:
    first, last = (_ceiling(count, grain) * edge / parts * grain for edge in (part, part + 1))
    return first, last.apply("smin", count)


class _Multiplier:
    """The functions for one float type."""

    def __init__(self, module: Module, target: Target, element: str) -> None:
        self.module, self.element = module, element
        self.lanes = target.vector_bytes // BYTES[element]
        # Two vectors for each row, and four registers for the factors.
        self.rows, self.columns = 6 if target.registers < 32 else 12, 2 * self.lanes
        self._pack_left, self._pack_right = self._packer("left", self.rows), self._packer("right", self.columns)
        self._tile = self._tile_function()

    def _function(self, name: str, *parameters: tuple[str, int]) -> tuple[str, Function]:
        code = Function(self.module, name := f"product.{name}.{self.element}", "void", list(parameters))
        code.header += " noinline"
        return name, code

    def _at(self, pointer: Reg, offset: Reg | int) -> Reg:
        return pointer.code.address(pointer, self.element, offset)

    def _packer(self, side: str, width: int) -> str:
        """Copies `count` lines into panels of `width`. The last line fills up the last panel."""
        name, code = self._function(side, _POINTER, _POINTER, *[_INTEGER] * 4)
        panels, source, count, depth, across, along = code.parameters
        zero = code.const(0)
        side_by_side = across.equals(1).pick(count / width * width, 0)
        with code.counting(zero, depth) as (step, _), code.counting(zero, side_by_side, width) as (first, _):
            vector = code.load(self._at(source, step * along + first), self.element, width)
            code.store(self._at(panels, first * depth + step * width), vector)
        with code.counting(side_by_side, count, width) as (first, _):
            lines = [self._at(source, (first + n).apply("smin", count - 1) * across) for n in range(width)]
            with code.counting(zero, depth) as (step, _):
                vector, offset = code.const(0, self.element, width), step * along
                for n, line in enumerate(lines):
                    one = code.load(self._at(line, offset), self.element)
                    vector = code.new(self.element, width, f"insertelement {vector}, {one}, i64 {n}")
                code.store(self._at(panels, first * depth + step * width), vector)
        code.emit("ret void")
        return name

    def _add_terms(self, sums: list[list[Variable]], left: Reg, right: Reg, step: Reg, cotangent: Reg | None) -> None:
        code, row_start = step.code, self._at(left, step * self.rows)
        starts = (self._at(right, step * self.columns + n * self.lanes) for n in range(2))
        vectors = [code.load(start, self.element, self.lanes) for start in starts]
        for n, row in enumerate(sums):
            factor = code.widen(code.load(self._at(row_start, n), self.element), self.lanes)
            for total, vector in zip(row, vectors, strict=True):
                new = factor.apply("fmuladd", vector, total.get())
                if cotangent is not None:
                    new = cotangent.equals(1).pick(factor, vector).equals(0).pick(total.get(), new)
                total.set(new)

    def _tile_function(self) -> str:
        name, code = self._function("tile", *[_POINTER] * 3, *[_INTEGER] * 6)
        target, left, right, depth, rows, columns, stride, adds, cotangent = code.parameters
        zero, zeros = code.const(0), code.const(0, self.element, self.lanes)
        sums = [[code.variable(zeros) for _ in range(2)] for _ in range(self.rows)]
        for n in range(self.rows):
            for column in (0, self.columns - 1):
                hints = (code.const(hint, "i32") for hint in (1, 3, 1))
                code.call("llvm.prefetch.p0", "void", 1, self._at(target, stride * n + column), *hints)
        with code.counting(zero, depth & -_UNROLLED, _UNROLLED) as (step, _):
            for n in range(_UNROLLED):
                self._add_terms(sums, left, right, step + n, None)
        with code.counting(depth & -_UNROLLED, depth) as (step, _):
            self._add_terms(sums, left, right, step, None)
        whole = sum((row[0].get() + row[1].get() for row in sums), zeros)
        with code.when(code.any(whole.differs(whole)) & cotangent.differs(0)):
            for total in (total for row in sums for total in row):
                total.set(zeros)
            with code.counting(zero, depth) as (step, _):
                self._add_terms(sums, left, right, step, cotangent)
        self._write(sums, target, (rows, columns, stride), adds.differs(0))
        code.emit("ret void")
        return name

    def _write(self, sums: list[list[Variable]], target: Reg, form: tuple[Reg, Reg, Reg], adds: Reg) -> None:
        code, (rows, columns, stride) = target.code, form
        is_whole = (rows >= self.rows) & (columns >= self.columns)
        for is_added, holds in ((True, adds), (False, ~adds)):
            with code.when(is_whole & holds):
                for n, row in enumerate(sums):
                    for column, total in zip((0, self.lanes), row, strict=True):
                        place = self._at(target, stride * n + column)
                        Access(place, self.element, "", self.lanes, 1).store(total.get(), is_added)
        with code.when(~is_whole):
            spilled = code.alloca(self.element, self.rows * self.columns)
            for n, total in enumerate(total for row in sums for total in row):
                code.store(self._at(spilled, n * self.lanes), total.get())
            with (
                code.counting(code.const(0), rows.apply("smin", self.rows)) as (row_number, _),
                code.counting(code.const(0), columns.apply("smin", self.columns)) as (place_in_row, _),
            ):
                place = self._at(target, stride * row_number + place_in_row)
                value = code.load(self._at(spilled, row_number * self.columns + place_in_row), self.element)
                code.store(place, adds.pick(code.load(place, self.element) + value, value))

    def one_part(self, job: _Job, part: Reg, scratch: Reg) -> None:
        code, zero = part.code, part.code.const(0)
        top, bottom = _share_of(job.rows, self.rows, part / job.column_parts, job.row_parts)
        start, end = _share_of(job.columns, self.columns, code.binary("srem", part, job.column_parts), job.column_parts)
        is_upper = job.is_upper.differs(0)
        start = is_upper.pick(start.apply("smax", top & -self.columns), start)
        lefts, rights = scratch, self._at(scratch, _DEPTH * _ROWS)
        # A sum of no terms still clears the target.
        with code.counting(zero, job.depth.apply("smax", 1), _DEPTH) as (done, _):
            depth, adds = (job.depth - done).apply("smin", _DEPTH).apply("smax", 0), job.adds | done
            source = self._at(job.right, start * job.right_across + done * job.right_along)
            code.call(
                self._pack_right, "void", 1, rights, source, end - start, depth, job.right_across, job.right_along
            )
            with code.counting(top, bottom, _ROWS) as (block, _):
                count = (bottom - block).apply("smin", _ROWS)
                source = self._at(job.left, block * job.left_across + done * job.left_along)
                code.call(self._pack_left, "void", 1, lefts, source, count, depth, job.left_across, job.left_along)
                with (
                    code.counting(start, end, self.columns) as (column, _),
                    code.counting(zero, count, self.rows) as (row, go_on_if),
                ):
                    go_on_if(~is_upper | (block + row < column + self.columns))
                    target = self._at(job.target, (block + row) * job.target_stride + column)
                    panels = self._at(lefts, row * depth), self._at(rights, (column - start) * depth)
                    form = count - row, end - column, job.target_stride
                    code.call(self._tile, "void", 1, target, *panels, depth, *form, adds, job.cotangent)


def routine_name(element: str) -> str:
    return f"gradmend_product_{element}"


def routine_module(target: Target, element: str) -> str:
    """Its function takes the record of a job, the number of a part, and `SCRATCH` elements of the thread's own."""
    module = Module(target.attributes)
    code = Function(module, routine_name(element), "void", [_POINTER, _INTEGER, _POINTER], "external")
    record, part, scratch = code.parameters
    _Multiplier(module, target, element).one_part(_Job.read(record), part, scratch)
    code.emit("ret void")
    return str(module)
