"""The processor, and the steps from LLVM IR to code that can be called."""

import ctypes
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from gradmend.compiler.backends.cpu.llvm import typed_pointers

# In lines of IR. The schedule leaves so little to optimise that above the first, a few passes take the place of all.
# The code generator takes seconds over the second, and above the third it gives up optimising too.
_SHORT_MODULE, LONG_MODULE, _HUGE_MODULE = 6000, 26_000, 70_000
_lock = threading.RLock()
_LLVM = llvm.llvm_version_info[0]


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512vl") else 32 if self.has("avx2") else 16

    @property
    def registers(self) -> int:
        return 32 if self.has("avx512vl") or self.architecture == "aarch64" else 16

    @property
    def attributes(self) -> str:
        bits = 8 * self.vector_bytes
        return f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'

    def machine(self, effort: int = 2) -> Any:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        relocation = "static" if self.architecture == "x86_64" else "default"
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=effort, reloc=relocation, codemodel="jitdefault", jit=True
        )

    def __str__(self) -> str:
        return f"llvmlite {llvmlite.__version__} {self.triple} {self.cpu} {self.features}"


@cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@cache
def _context() -> Any:
    """Numba may be using the global one. It is never freed, since the collector could do that before its modules."""
    if _LLVM == 15:  # It reads opaque pointers on request, and llvmlite's public switch for that is Numba's too.
        return llvm.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True))
    return llvm.create_context()


def _parsed(text: str) -> Any:
    return llvm.parse_assembly(typed_pointers.rewritten(text) if _LLVM < 15 else text, _context())


def optimised(text: str, machine: Any) -> Any:
    module = _parsed(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    (_optimise if _LLVM > 15 else _optimise_with_legacy_passes)(module, machine, text.count("\n") > _SHORT_MODULE)
    return module


def _optimise(module: Any, machine: Any, is_long: bool) -> None:
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # The schedule has made these choices already.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, tuning)
    if is_long:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_always_inliner_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_aggressive_dce_pass()
        passes.add_simplify_cfg_pass()
    else:
        passes = builder.getModulePassManager()
    passes.run(module, builder)


def _optimise_with_legacy_passes(module: Any, machine: Any, is_long: bool) -> None:
    passes = llvm.create_module_pass_manager()
    machine.add_analysis_passes(passes)
    passes.add_sroa_pass()
    if is_long:
        passes.add_aggressive_dead_code_elimination_pass()
        passes.add_cfg_simplification_pass()
    else:
        builder = llvm.create_pass_manager_builder()
        builder.opt_level, builder.inlining_threshold, builder.disable_unroll_loops = 2, 225, True
        builder.loop_vectorize = builder.slp_vectorize = False
        builder.populate(passes)
    passes.run(module)


def object_code(text: str, target: Target) -> bytes:
    with _lock:
        machine = target.machine(0 if text.count("\n") > _HUGE_MODULE else 2)
        return bytes(machine.emit_object(optimised(text, machine)))


class Library:
    """Object code in this process's memory, where it stays for as long as this object lives."""

    def __init__(self, code: bytes, imports: dict[str, int]) -> None:
        with _lock:
            for name, address in imports.items():
                llvm.add_symbol(name, address)
            self._code = code
            # The global context is never freed. One of its own could be collected before the engine.
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host().machine())
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        with _lock:
            return int(self._engine.get_function_address(name))

    def function(self, name: str, *parameters: Any) -> Any:
        """It returns a 32-bit integer, and runs without the interpreter's lock."""
        return ctypes.CFUNCTYPE(ctypes.c_int32, *parameters)(self.address(name))
