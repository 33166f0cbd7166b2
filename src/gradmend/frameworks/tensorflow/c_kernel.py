"""Kernels as one TensorFlow op, which is registered through the C API and whose code llvmlite makes."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_library

from gradmend.compiler.backend import Spec
from gradmend.compiler.backends.cpu import runtime
from gradmend.compiler.backends.cpu.failures import OUT_OF_MEMORY
from gradmend.compiler.backends.cpu.llvm import dispatch
from gradmend.compiler.backends.cpu.llvm.assembly import Function, Module, Reg
from gradmend.compiler.backends.cpu.llvm.dispatch import get, is_null
from gradmend.compiler.backends.cpu.llvm.machine import Library
from gradmend.compiler.backends.cpu.llvm.support import word
from gradmend.compiler.backends.cpu.workspace import view
from gradmend.compiler.direct import DirectCall, can_call, handler_library
from gradmend.compiler.host import HostOp, Residuals

_OP = "GradmendKernel"
_INVALID_ARGUMENT = 3
_POINTER = ("ptr", 1)
# A graph's ops can be copied anywhere, so a call stays for good. Its memory goes with the function that made it.
_kept: list[DirectCall] = []
_calls: weakref.WeakKeyDictionary[Residuals, DirectCall] = weakref.WeakKeyDictionary()


def _create(module: Module) -> None:
    """The kernel's state is the address of its entry."""
    code = Function(module, "create", "ptr", [_POINTER], "external")
    name, entry = code.variable(code.const(int.from_bytes(b"entry", "little"))), code.variable(code.const(0))
    status = code.call("TF_NewStatus", "ptr", 1)
    code.call("TF_OpKernelConstruction_GetAttrInt64", "void", 1, *code.parameters, name.pointer, entry.pointer, status)
    code.call("TF_DeleteStatus", "void", 1, status)
    code.emit(f"ret {entry.get().cast('inttoptr', 'ptr')}")


def _narrow(number: Reg) -> Reg:
    return number.cast("trunc", "i32")


def _compute(module: Module) -> None:
    code = Function(module, "compute", "void", [_POINTER, _POINTER], "external")
    (entry, context), zero = code.parameters, code.const(0)
    inputs, outputs = (
        code.call(f"TF_Num{what}", "i32", 1, context).cast("sext", "i64") for what in ("Inputs", "Outputs")
    )
    status, buffers = code.call("TF_NewStatus", "ptr", 1), dispatch.Buffers(code)
    tensors, made = code.alloca("i64", dispatch.MOST_BUFFERS), code.variable(inputs)

    def note(place: Reg, tensor: Reg) -> None:
        code.store(word(tensors, place), tensor)
        code.store(word(buffers.addresses, place), code.call("TF_TensorData", "ptr", 1, tensor))

    with code.counting(zero, inputs) as (place, _):
        code.call("TF_GetInput", "void", 1, context, _narrow(place), word(tensors, place), status)
        note(place, tensor := get(tensors, place, "ptr"))
        rank = code.call("TF_NumDims", "i32", 1, tensor).cast("sext", "i64")
        buffers.add_shape(rank, lambda axis: code.call("TF_Dim", "i64", 1, tensor, _narrow(axis)))

    failure = dispatch.enter(entry, buffers)
    # For each result, the table has its bytes, its rank and its sizes.
    start = code.variable(code.const(1))
    with code.counting(zero, outputs) as (place, go_on_if):
        go_on_if(failure.get().equals(0))
        result = word(get(entry, dispatch.RESULTS, "ptr"), start.get())
        dtype = code.call("TF_ExpectedOutputDataType", "i32", 1, context, _narrow(place))
        fresh = code.call(
            "TF_AllocateTensor", "ptr", 1, dtype, word(result, 2), _narrow(get(result, 1)), get(result, 0)
        )
        failure.set(is_null(fresh).pick(code.const(OUT_OF_MEMORY, "i32"), 0))
        go_on_if(~is_null(fresh))
        note(inputs + place, fresh)
        made.set(made.get() + 1)
        start.set(start.get() + 2 + get(result, 1))
    with code.when(failure.get().equals(0)):
        failure.set(dispatch.run(entry, buffers))
    with code.when(failure.get().equals(0)), code.counting(zero, outputs) as (place, _):
        code.call("TF_SetOutput", "void", 1, context, _narrow(place), get(tensors, inputs + place, "ptr"), status)
    with code.when(failure.get().differs(0)):
        message = dispatch.recover(entry, buffers, context, failure.get())
        with code.when(~is_null(message)):
            code.call("TF_SetStatus", "void", 1, status, code.const(_INVALID_ARGUMENT, "i32"), message)
            code.call("TF_OpKernelContext_Failure", "void", 1, context, status)
    dispatch.leave(entry)
    with code.counting(zero, made.get()) as (place, _):
        code.call("TF_DeleteTensor", "void", 1, get(tensors, place, "ptr"))
    code.call("TF_DeleteStatus", "void", 1, status)
    code.emit("ret void")


@cache
def _api() -> ctypes.CDLL | None:
    """The library that TensorFlow has loaded. Its builds for Windows have none."""
    found = sorted(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework*"))
    return ctypes.CDLL(str(found[0])) if found else None


def _call(name: str, *arguments: int | bytes | None) -> Any:
    """For the functions of the C API whose arguments all fit a word."""
    types = [ctypes.c_char_p if isinstance(each, bytes) else ctypes.c_void_p for each in arguments]
    return ctypes.CFUNCTYPE(ctypes.c_void_p, *types)(runtime.address(getattr(_api(), name)))(*arguments)


@cache
def _registered() -> Library | None:
    module = Module("")
    for define in (_create, _compute):
        define(module)
    names = [
        name for name in (*module.declarations, "TF_ShapeInferenceContextSetUnknownShape") if name.startswith("TF_")
    ]
    if (api := _api()) is None or not all(hasattr(api, name) for name in names):
        return None
    imports = {name: runtime.address(getattr(api, name)) for name in names}
    library, status = handler_library(str(module), imports), _call("TF_NewStatus")
    definition = _call("TF_NewOpDefinitionBuilder", _OP.encode())
    _call("TF_OpDefinitionBuilderAddInput", definition, b"operands: Tin")
    _call("TF_OpDefinitionBuilderAddOutput", definition, b"results: Tout")
    for attribute in (b"entry: int", b"Tin: list(type)", b"Tout: list(type)"):
        _call("TF_OpDefinitionBuilderAddAttr", definition, attribute)
    _call("TF_OpDefinitionBuilderSetShapeInferenceFunction", definition, imports[names[-1]])
    _call("TF_RegisterOpDefinition", definition, status)
    kernel = _call("TF_NewKernelBuilder", _OP.encode(), b"CPU", *map(library.address, ("create", "compute")), None)
    _call("TF_RegisterKernelBuilder", _OP.encode(), kernel, status)
    _call("TF_DeleteStatus", status)
    return library


def serves(op: HostOp) -> bool:
    return can_call(op) and _registered() is not None


def _deliver(context: int, _: Sequence[int], results: list[np.ndarray]) -> None:
    status = _call("TF_NewStatus")
    for place, result in enumerate(results):
        sizes, dtype = np.array(result.shape, np.int64), tf.as_dtype(result.dtype).as_datatype_enum
        tensor = _call("TF_AllocateTensor", dtype, sizes.ctypes.data, result.ndim, result.nbytes)
        if tensor is None:
            raise MemoryError
        view(_call("TF_TensorData", tensor), result.shape, result.dtype)[...] = result
        _call("TF_SetOutput", context, place, tensor, status)
        _call("TF_DeleteTensor", tensor)
    _call("TF_DeleteStatus", status)


def staged(op: HostOp, operands: Sequence[Any], specs: Sequence[Spec], function: Any, is_backward: bool) -> list[Any]:
    """One pass of `op`, in a graph that `function` is or contains."""
    if op.residuals not in _calls:
        _kept.append(_calls.setdefault(op.residuals, DirectCall(op, _deliver)))
    call = _calls[op.residuals]
    weakref.finalize(function, call.release).atexit = False
    if is_backward:
        call.keep_tape()
    results = op_def_library.apply_op(
        _OP,
        operands=list(operands),
        entry=(call.backward if is_backward else call.forward).address,
        Tout=[tf.as_dtype(spec.dtype) for spec in specs],
        name="gradmend_backward" if is_backward else "gradmend_forward",
    )
    return list(results)
