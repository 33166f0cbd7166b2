"""The machine code that all kernels share: memory on request, and handing the parts of a loop to threads.

Locks and memory come from Python's C API, which has them on every platform and needs no interpreter lock for them.
"""

import sys

from gradmend.compiler.backends.cpu.llvm.assembly import Function, Module, Reg

PYTHON_API = ("PyMem_RawMalloc", "PyMem_RawFree", "PyThread_acquire_lock", "PyThread_release_lock")
RESERVE, SHARE, SERVE, JOIN = "gradmend_reserve", "gradmend_share", "gradmend_serve", "gradmend_join"
ALIGNMENT = 64
# Huge pages spare a long tape most of its page faults and address translations. NumPy asks for them at this size too.
_LEAST_HUGE, _PAGE, _MADV_HUGEPAGE = 2**22, 2**16, 14

# Each record is a row of 64-bit words. A slot holds one array of a kernel.
SLOT_WORDS, (START, CAPACITY, ALLOCATION) = 3, range(3)
# The pool's first row, then a row for each worker. A row fills a cache line.
ROW_WORDS, (BUSY, JOB, OVER), (WAKE, DONE, STATE, SIGNALLED) = 8, range(3), range(4)
_JOB_WORDS, (_FUNCTION, _ENVIRONMENT, _PARTS, _NEXT, _CODE) = 5, range(5)
# A pass that runs on an OpenMP team: its function and record, the pool and its size, those who have come, the result.
VISIT_WORDS, (PASS, RECORD, POOL, THREADS, ARRIVED, RESULT) = 6, range(6)
_IDLE, _OFFERED = range(2)
# How often the caller looks whether a worker has finished before it goes to sleep.
_LOOKS = 4000
# Some tens of microseconds, which bridges the gap between the sweeps of a time loop.
_LOOKS_FOR_A_JOB = 80_000

_POINTER, _INTEGER = ("ptr", 1), ("i64", 1)


def word(record: Reg, place: Reg | int) -> Reg:
    return record.code.address(record, "i64", place)


def _get(record: Reg, place: int, element: str = "i64") -> Reg:
    return record.code.load(word(record, place), element)


def _atomic(how: str, record: Reg, place: int, value: Reg | int) -> Reg:
    """Gives what the word held before."""
    code = record.code
    operand = value if isinstance(value, Reg) else code.const(value)
    return code.new("i64", 1, f"atomicrmw {how} {word(record, place)}, {operand} seq_cst")


def _acquire(row: Reg, lock: int, wait: bool) -> Reg:
    code = row.code
    return code.call("PyThread_acquire_lock", "i32", 1, _get(row, lock, "ptr"), code.const(wait, "i32")).differs(0)


def _release(row: Reg, lock: int) -> None:
    row.code.call("PyThread_release_lock", "void", 1, _get(row, lock, "ptr"))


def _reserve(module: Module) -> None:
    """Gives a slot more bytes, or null. Memory that keeps its contents doubles, so that growing is cheap."""
    code = Function(module, RESERVE, "ptr", [_POINTER, _INTEGER, _INTEGER], "external")
    slot, wanted, keeps = code.parameters
    capacity = keeps.differs(0).pick(wanted * 2, wanted)
    allocation = code.call("PyMem_RawMalloc", "ptr", 1, capacity + ALIGNMENT)
    address = allocation.cast("ptrtoint", "i64")
    code.return_if(address.equals(0), allocation)
    start = code.address(allocation, "i8", -address & (ALIGNMENT - 1))
    if sys.platform == "linux":
        with code.when(capacity >= _LEAST_HUGE):
            page = code.address(allocation, "i8", -address & (_PAGE - 1))
            code.call("madvise", "i32", 1, page, capacity - _PAGE & -_PAGE, code.const(_MADV_HUGEPAGE, "i32"))
    kept = keeps * _get(slot, CAPACITY)
    code.call("llvm.memcpy.p0.p0.i64", "void", 1, start, _get(slot, START, "ptr"), kept, code.const(0, "i1"))
    code.call("PyMem_RawFree", "void", 1, _get(slot, ALLOCATION, "ptr"))
    for place, value in ((START, start), (CAPACITY, capacity), (ALLOCATION, allocation)):
        code.store(word(slot, place), value)
    code.emit(f"ret {start}")


def _take_parts(job: Reg, worker: Reg) -> None:
    code = job.code
    with code.repeat() as go_on_if:
        part = _atomic("add", job, _NEXT, 1)
        go_on_if(part < _get(job, _PARTS))
        function, environment = _get(job, _FUNCTION, "ptr"), _get(job, _ENVIRONMENT, "ptr")
        failure = code.new("i32", 1, f"call i32 {function.name}({environment}, {part}, {worker})")
        with code.when(failure.differs(0)):
            _atomic("xchg", job, _CODE, failure.cast("sext", "i64"))


def _serve(module: Module) -> None:
    """A worker, until `OVER` is set. It looks only briefly for the next job, lest it starve a framework's threads."""
    code = Function(module, SERVE, "i32", [_POINTER, _INTEGER], "external")
    pool, worker = code.parameters
    row = word(pool, worker * ROW_WORDS)

    def take_offer() -> None:
        with code.when(_atomic("xchg", row, STATE, _IDLE).equals(_OFFERED)):
            _take_parts(_get(pool, JOB, "ptr"), worker)
            _release(row, DONE)

    def peek(record: Reg, place: int) -> Reg:
        return code.new("i64", 1, f"load volatile i64, {word(record, place)}")

    done = code.const(0, "i32")
    with code.repeat():
        looks = code.variable(code.const(0))
        with code.repeat() as go_on_if:
            go_on_if(looks.get() < _LOOKS_FOR_A_JOB)
            code.return_if(peek(pool, OVER).differs(0), done)
            looks.set(looks.get() + 1)
            with code.when(peek(row, STATE).equals(_OFFERED)):
                take_offer()
                looks.set(code.const(0))
        # From here on an offer, or the end, comes with a signal. Either may have come just before.
        _atomic("xchg", row, SIGNALLED, 0)
        take_offer()
        with code.when(_atomic("add", pool, OVER, 0).differs(0)):
            _signal(row)
        _acquire(row, WAKE, wait=True)
    code.emit(f"ret {done}")


def _signal(row: Reg) -> None:
    with row.code.when(_atomic("xchg", row, SIGNALLED, 1).equals(0)):
        _release(row, WAKE)


def _join(module: Module) -> None:
    """What each thread of an OpenMP team runs. The first makes the pass, and the others are its workers."""
    code = Function(module, JOIN, "void", [_POINTER], "external")
    (visit,) = code.parameters
    pool, threads, number = _get(visit, POOL, "ptr"), _get(visit, THREADS), _atomic("add", visit, ARRIVED, 1)
    with code.when(number.equals(0)):
        result = code.new("i32", 1, f"call i32 {_get(visit, PASS, 'ptr').name}({_get(visit, RECORD, 'ptr')})")
        code.store(word(visit, RESULT), result.cast("sext", "i64"))
        _atomic("xchg", pool, OVER, 1)
        with code.counting(code.const(1), threads) as (worker, _):
            _signal(word(pool, worker * ROW_WORDS))
    with code.when((number > 0) & (number < threads)):
        code.call(SERVE, "i32", 1, pool, number)
    code.emit("ret void")


def _await(row: Reg) -> None:
    code = row.code
    looks = code.variable(code.const(0))
    with code.repeat() as go_on_if:
        go_on_if(~_acquire(row, DONE, wait=False))
        looks.set(looks.get() + 1)
        with code.when(looks.get() > _LOOKS):
            _acquire(row, DONE, wait=True)
            go_on_if(code.const(0, "i1"))


def _share(module: Module) -> None:
    """Runs `function(environment, part, worker)` for every part, and gives a failure's code or zero.

    The caller takes parts too, and waits only for workers that took up the offer. So a pool that another
    call is using, or whose threads get no core, costs no time.
    """
    code = Function(module, SHARE, "i32", [_POINTER, _INTEGER, _POINTER, _POINTER, _INTEGER], "external")
    pool, threads, function, environment, parts = code.parameters
    job, zero = code.alloca("i64", _JOB_WORDS), code.const(0)
    for place, value in enumerate((function, environment, parts, zero, zero)):
        code.store(word(job, place), value)
    team = code.variable(code.const(1))
    with code.when((parts > 1) & (threads > 1)), code.when(_atomic("xchg", pool, BUSY, 1).equals(0)):
        team.set(parts.apply("smin", threads))
        code.store(word(pool, JOB), job)
    with code.counting(code.const(1), team.get()) as (worker, _):
        row = word(pool, worker * ROW_WORDS)
        _atomic("xchg", row, STATE, _OFFERED)
        _signal(row)
    _take_parts(job, zero)
    with code.counting(code.const(1), team.get()) as (worker, _):
        row = word(pool, worker * ROW_WORDS)
        with code.when(_atomic("xchg", row, STATE, _IDLE).differs(_OFFERED)):
            _await(row)
    with code.when(team.get() > 1):
        _atomic("xchg", pool, BUSY, 0)
    code.emit(f"ret {_get(job, _CODE).cast('trunc', 'i32')}")


def support_module() -> str:
    module = Module("")
    for define in (_reserve, _serve, _share, _join):
        define(module)
    return str(module)
