"""Lets Ctrl-C stop machine code.

Python's own handler only notes the signal, for the interpreter to act on later. A native handler in front of it also
sets a flag, which long loops poll. It stands there only while the signal means `KeyboardInterrupt`.
"""

import ctypes
import signal
from functools import cache

from gradmend.compiler.backends.cpu import runtime
from gradmend.compiler.backends.cpu.llvm.assembly import Function, Module
from gradmend.compiler.backends.cpu.llvm.support import word

# The flag, and the handler that was there before.
_words = (ctypes.c_int64 * 2)()
FLAG = ctypes.addressof(_words)

# Own prototypes, so as not to change those of `ctypes.pythonapi`.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(("PyOS_setsig", ctypes.pythonapi))


@cache
def _handler() -> int:
    code = Function(Module(""), "on_interrupt", "void", [("i32", 1)], "external")
    words = code.const(FLAG).cast("inttoptr", "ptr")
    # Python's comes first, so that the interpreter knows by the time that machine code returns to it.
    code.emit(f"call void {code.load(word(words, 1), 'ptr').name}({code.parameters[0]})")
    code.store(words, code.const(1))
    code.emit("ret void")
    return runtime.compiled(str(code.module), {}).address("on_interrupt")


def watch() -> None:
    """`signal.signal` removes the handler, as a notebook does before each cell, so each call asks again."""
    present = _get_handler(signal.SIGINT)
    # Another library's handler may lead to this one, and must not be led back to.
    if present > 1 and _words[1] in (0, present) and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        handler = _handler()
        _words[1] = present
        _set_handler(signal.SIGINT, handler)
