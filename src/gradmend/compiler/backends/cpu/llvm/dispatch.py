"""The machine code through which a framework calls a kernel without Python. See `docs/internals/calls.md`.

A framework's handler gathers the shapes and the addresses of its buffers. `enter` checks the shapes against those
that an *entry* was prepared for, and `run` writes the addresses into the entry's records and takes its *steps*.
Each step is a function of one record, which gives zero or the code of a failure.
"""

from collections.abc import Callable

from gradmend.compiler.backends.cpu.llvm.assembly import Function, Module, Reg, Variable
from gradmend.compiler.backends.cpu.llvm.support import word

# The words of an entry. Each table has its length in front.
ENTRY_WORDS, (LOCK, SHAPES, RESULTS, BINDINGS, STEPS) = 5, range(5)
PREPARE, RECOVER = "gradmend_prepare", "gradmend_recover"
# They fit the stack of a framework's thread.
MOST_BUFFERS, MOST_SHAPE_WORDS = 128, 1024


def get(record: Reg, place: Reg | int, element: str = "i64") -> Reg:
    return record.code.load(word(record, place), element)


def is_null(pointer: Reg) -> Reg:
    return pointer.cast("ptrtoint", "i64").equals(0)


def call_step(function: Reg, record: Reg) -> Reg:
    return function.code.new("i32", 1, f"call i32 {function.name}({record})")


class Buffers:
    """The addresses of a call's buffers, and the rank and sizes of each operand."""

    def __init__(self, code: Function) -> None:
        self.code = code
        self.addresses, self.shapes = code.alloca("i64", MOST_BUFFERS), code.alloca("i64", MOST_SHAPE_WORDS)
        self._length = code.variable(code.const(0))

    def add_shape(self, rank: Reg, size: Callable[[Reg], Reg]) -> None:
        code, start = self.code, self._length.get() + 1
        code.store(word(self.shapes, start), rank)
        with code.counting(code.const(0), rank) as (axis, _):
            code.store(word(self.shapes, start + 1 + axis), size(axis))
        self._length.set(start + rank)
        code.store(self.shapes, start + rank)


def enter(entry: Reg, buffers: Buffers) -> Variable:
    """Takes the entry's lock. Gives zero if the entry is ready for these shapes."""
    code = entry.code
    code.call("PyThread_acquire_lock", "i32", 1, get(entry, LOCK, "ptr"), code.const(1, "i32"))
    known, failure = get(entry, SHAPES, "ptr"), code.variable(code.const(0, "i32"))
    differs = code.variable(get(known, 0).differs(get(buffers.shapes, 0)))
    with code.counting(code.const(1), get(buffers.shapes, 0) + 1) as (place, go_on_if):
        go_on_if(~differs.get())
        differs.set(get(known, place).differs(get(buffers.shapes, place)))
    with code.when(differs.get()):
        failure.set(code.call(PREPARE, "i32", 1, entry, buffers.shapes))
    return failure


def run(entry: Reg, buffers: Buffers) -> Reg:
    code = entry.code
    bindings, steps = get(entry, BINDINGS, "ptr"), get(entry, STEPS, "ptr")
    with code.counting(code.const(1), get(bindings, 0) + 1, 2) as (place, _):
        code.store(get(bindings, place, "ptr"), get(buffers.addresses, get(bindings, place + 1)))
    failure = code.variable(code.const(0, "i32"))
    with code.counting(code.const(1), get(steps, 0) + 1, 2) as (place, go_on_if):
        failure.set(call_step(get(steps, place, "ptr"), get(steps, place + 1, "ptr")))
        go_on_if(failure.get().equals(0))
    return failure.get()


def recover(entry: Reg, buffers: Buffers, context: Reg, failure: Reg) -> Reg:
    """Python makes the call. Gives null, or the text of an error, which lasts until `leave`."""
    return entry.code.call(RECOVER, "ptr", 1, entry, buffers.shapes, buffers.addresses, context, failure)


def leave(entry: Reg) -> None:
    entry.code.call("PyThread_release_lock", "void", 1, get(entry, LOCK, "ptr"))


def _copy(code: Function, record: Reg) -> None:
    """Target, source, bytes."""
    operands = get(record, 0, "ptr"), get(record, 1, "ptr"), get(record, 2), code.const(0, "i1")
    code.call("llvm.memcpy.p0.p0.i64", "void", 1, *operands)


def _widen(code: Function, record: Reg) -> None:
    """Target, source, count: from 32 to 64 bits."""
    with code.counting(code.const(0), get(record, 2)) as (place, _):
        narrow = code.load(code.address(get(record, 1, "ptr"), "i32", place), "i32")
        code.store(word(get(record, 0, "ptr"), place), narrow.cast("sext", "i64"))


def _clear(code: Function, record: Reg) -> None:
    """Target, bytes."""
    code.call("memset", "ptr", 1, get(record, 0, "ptr"), code.const(0, "i32"), get(record, 1))


def _stamp(code: Function, record: Reg) -> None:
    """Ticket, the ticket of the tape, the latest ticket. Hands out the next."""
    serial = (get(get(record, 2, "ptr"), 0) - 1) | -(2**30)
    code.store(get(record, 0, "ptr"), serial.cast("trunc", "i32"))
    for place in (1, 2):
        code.store(get(record, place, "ptr"), serial)


def _unless_taped(code: Function, record: Reg) -> None:
    """Ticket, the ticket of the tape, a function and its record. Runs it unless the tape is this ticket's."""
    ticket, taped = code.load(get(record, 0, "ptr"), "i32").cast("sext", "i64"), get(record, 1, "ptr")
    with code.when(ticket.equals(0) | ticket.differs(get(taped, 0))):
        code.store(taped, code.const(0))
        failure = call_step(get(record, 2, "ptr"), get(record, 3, "ptr"))
        code.return_if(failure.differs(0), failure)
        code.store(taped, ticket)


def steps_module() -> str:
    module = Module("")
    for define in (_copy, _widen, _clear, _stamp, _unless_taped):
        code = Function(module, f"step{define.__name__}", "i32", [("ptr", 1)], "external")
        define(code, *code.parameters)
        code.emit("ret i32 0")
    return str(module)
