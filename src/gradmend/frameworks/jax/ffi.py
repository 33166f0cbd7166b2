"""Kernels as custom calls of XLA, through one FFI handler that llvmlite makes."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.interpreters import mlir

from gradmend.compiler.backends.cpu.llvm import dispatch
from gradmend.compiler.backends.cpu.llvm.assembly import Function, Module, Reg
from gradmend.compiler.backends.cpu.llvm.dispatch import get, is_null
from gradmend.compiler.backends.cpu.llvm.machine import Library
from gradmend.compiler.backends.cpu.llvm.support import word
from gradmend.compiler.backends.cpu.workspace import view
from gradmend.compiler.direct import DirectCall, can_call, handler_library
from gradmend.compiler.host import HostOp, Residuals

_TARGET = "gradmend"
# Places in the structs of `xla/ffi/api/c_api.h`, in words. XLA refuses the handler if it drops this version of them.
_MAJOR, _MINOR = 0, 1
_EXTENSION, _API, _ARGUMENTS, _RESULTS, _ATTRIBUTES = 1, 2, 5, 10, 15  # XLA_FFI_CallFrame
_COUNT, _BUFFERS, _VALUES = 2, 4, 5  # XLA_FFI_Args, XLA_FFI_Rets and XLA_FFI_Attrs
_DATA, _RANK, _SIZES = 3, 4, 5  # XLA_FFI_Buffer
_SCALAR, _METADATA, _VERSION, _ERROR_CREATE = 1, 3, 3, 6
_ERROR_BYTES, _INVALID_ARGUMENT = 28, 3

# Copies of an op that share their tickets share their residuals.
_calls: WeakKeyDictionary[Residuals, DirectCall] = WeakKeyDictionary()


def _error(frame: Reg, message: Reg) -> Reg:
    code, arguments = frame.code, frame.code.alloca("i64", 4)
    for place, value in enumerate(
        (code.const(_ERROR_BYTES), code.const(0), message, code.const(_INVALID_ARGUMENT, "i32"))
    ):
        code.store(word(arguments, place), value)
    return code.new("ptr", 1, f"call ptr {get(get(frame, _API, 'ptr'), _ERROR_CREATE, 'ptr').name}({arguments})")


def _source() -> str:
    code = Function(Module(""), "handler", "ptr", [("ptr", 1)], "external")
    (frame,), null = code.parameters, Reg(code, "null", "ptr")
    extension = get(frame, _EXTENSION, "ptr")
    with code.when(~is_null(extension)):
        version = word(get(extension, _METADATA, "ptr"), _VERSION)
        for half, number in enumerate((_MAJOR, _MINOR)):
            code.store(code.address(version, "i32", half), code.const(number, "i32"))
    code.return_if(~is_null(extension), null)

    entry = get(get(get(get(frame, _ATTRIBUTES + _VALUES, "ptr"), 0, "ptr"), _SCALAR, "ptr"), 0, "ptr")
    buffers, first = dispatch.Buffers(code), code.const(0)
    for group in (_ARGUMENTS, _RESULTS):
        with code.counting(code.const(0), get(frame, group + _COUNT)) as (place, _):
            buffer = get(get(frame, group + _BUFFERS, "ptr"), place, "ptr")
            code.store(word(buffers.addresses, first + place), get(buffer, _DATA))
            if group == _ARGUMENTS:
                buffers.add_shape(get(buffer, _RANK), partial(get, get(buffer, _SIZES, "ptr")))
        first = get(frame, group + _COUNT)

    failure, error = dispatch.enter(entry, buffers), code.variable(null)
    with code.when(failure.get().equals(0)):
        failure.set(dispatch.run(entry, buffers))
    with code.when(failure.get().differs(0)):
        message = dispatch.recover(entry, buffers, null, failure.get())
        with code.when(~is_null(message)):
            error.set(_error(frame, message))
    dispatch.leave(entry)
    code.emit(f"ret {error.get()}")
    return str(code.module)


@cache
def _handler() -> Library | None:
    library = handler_library(_source(), {})
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(library.address("handler"))
    try:
        jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(function), platform="cpu")
    except RuntimeError:
        return None
    return library


def serves(op: HostOp, has_64_bits: bool) -> bool:
    return can_call(op, has_64_bits) and _handler() is not None


def _deliver(context: int, addresses: Sequence[int], results: list[np.ndarray]) -> None:
    for address, result in zip(addresses, results, strict=True):
        view(address, result.shape, result.dtype)[...] = result


def lowered(context: Any, operands: Sequence[Any], op: HostOp, is_backward: bool) -> Any:
    if op.residuals not in _calls:
        _calls[op.residuals] = DirectCall(op, _deliver)
    call = _calls[op.residuals]
    # XLA keeps its host callbacks alive until the last run of the program is over.
    context.module_context.add_host_callback(call.release)
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in context.avals_out]
    entry = np.int64((call.backward if is_backward else call.forward).address)
    return mlir.lower_fun(partial(jax.ffi.ffi_call(_TARGET, types), entry=entry))(context, *operands)
