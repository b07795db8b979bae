"""The processor that code is generated for, and LLVM's compiler and linker for it."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from compilebackend.passes.diagnostics import CompilerError
from compilebackend.torch_private.native import unlocked

LIBM_PREFIX = "libm."  # hides the names from LLVM, which would fold or replace the calls
TYPICAL_CACHE_BYTES = 32 << 20  # where the system does not tell


@dataclasses.dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: frozenset[str]
    cache_bytes: int = TYPICAL_CACHE_BYTES  # of the last level, in all

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_mask_registers(self) -> bool:
        return {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= self.features

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_mask_registers else 32 if "avx2" in self.features else 16

    @property
    def registers(self) -> int:
        return 32 if self.has_mask_registers or self.is_arm else 16

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or "f16c" in self.features


@functools.cache
def llvm() -> Any:
    import llvmlite.binding as binding

    if binding.llvm_version_info[0] < 20:
        binding.initialize()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def llvm_version() -> int:
    return llvm().llvm_version_info[0]


@functools.cache
def this_host() -> Host:
    try:
        features = frozenset(name for name, present in llvm().get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot list them on every system; the processor's name then implies them
        features = frozenset()
    return Host(llvm().get_process_triple(), llvm().get_host_cpu_name(), features, _last_cache_bytes())


def _last_cache_bytes() -> int:
    """A processor made of several dies has one on each."""

    def total(cache: Path) -> int:
        sharers = int((cache / "shared_cpu_map").read_text().replace(",", ""), 16).bit_count()
        size = int((cache / "size").read_text().strip().removesuffix("K")) << 10
        return size * max((os.cpu_count() or 1) // max(sharers, 1), 1)

    try:
        return max(map(total, Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")))
    except (OSError, ValueError):
        return TYPICAL_CACHE_BYTES


@functools.cache
def host_key(host: Host | None = None) -> str:
    """Equal wherever the same code would be generated. By default it is this processor's."""
    host = host or this_host()
    features = hashlib.sha256(",".join(sorted(host.features)).encode()).hexdigest()[:16]
    version = ".".join(map(str, llvm().llvm_version_info))
    return f"llvm-{version} {host.triple} {host.cpu} {features} {host.cache_bytes}"


def _new_machine(host: Host) -> Any:
    flags = [f"+{name}" for name in sorted(host.features)]
    if host.features and host == this_host():
        # A hypervisor may hide features that the processor's name implies.
        flags[:0] = [f"-{name}" for name, present in llvm().get_host_cpu_features().items() if not present]
    target = llvm().Target.from_triple(host.triple)
    return target.create_target_machine(host.cpu, ",".join(flags), opt=2, reloc="pic", codemodel="small")


def _parse(source: str) -> Any:
    binding = llvm()
    if llvm_version() < 17:  # opaque pointers are not the default yet
        context = binding.ContextRef(binding.ffi.lib.LLVMPY_ContextCreate(True))
    else:
        context = binding.create_context()
    try:
        module = binding.parse_assembly(source, context)
        module.verify()
    except RuntimeError as error:
        raise CompilerError(f"LLVM refuses a generated kernel: {error}") from None
    return module


@functools.cache
def _idle_machines(host: Host) -> list[Any]:
    return []


@contextlib.contextmanager
def compiling(source: str, host: Host) -> Iterator[tuple[Any, Any]]:
    """A target machine and the parsed module, which no other thread shares."""
    try:
        machine = _idle_machines(host).pop()
    except IndexError:
        machine = _new_machine(host)
    with _parse(source) as module:
        module.triple, module.data_layout = host.triple, str(machine.target_data)
        yield machine, module
    _idle_machines(host).append(machine)


def object_code(source: str, host: Host) -> bytes:
    """No pass runs before instruction selection: the emitter has vectorised, hoisted and shared already."""
    ffi = llvm().ffi
    emit = unlocked(ffi.lib.LLVMPY_TargetMachineEmitToMemory)
    with compiling(source, host) as (machine, module), ffi.OutputString() as problem:
        if not (buffer := emit(machine, module, 1, problem)):
            raise CompilerError(f"LLVM cannot compile a generated kernel: {problem}")
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


@dataclasses.dataclass(frozen=True, eq=False)
class Linked:
    """Its code is unmapped when it is collected, since a process may have only so many mappings."""

    addresses: list[int]
    library: Any


_library_numbers = itertools.count()
_link_lock = threading.Lock()


@functools.cache
def _linker() -> Any:
    """JITLink maps an object in one piece. The default linker maps code and constants apart, and aborts the
    process when they land further from each other than a 32-bit offset reaches."""
    return llvm().create_lljit_compiler(use_jit_link=True)


def link(code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> Linked:
    """Maps object code, and gives the addresses of `exports`.

    Symbols outside `imports` come from the process. One that is missing is an error here, not a crash later.
    """
    names = list(exports)
    builder = llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in names:
        builder.export_symbol(name)
    with _link_lock:
        try:
            library = builder.link(_linker(), f"cb{next(_library_numbers)}")
        except RuntimeError as error:
            raise CompilerError(f"a generated kernel cannot be linked: {error}") from None
    return Linked([library[name] for name in names], library)
