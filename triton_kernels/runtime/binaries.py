"""Compiles a recipe with Triton. This and `launcher` hold every use of Triton's internals."""

from __future__ import annotations

import hashlib
import linecache
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from compilebackend.triton_kernels.emit.recipe import Recipe, Variant
from compilebackend.triton_kernels.plan.blocks import VECTOR_BYTES

MAX_REGISTERS = 128  # per thread: leaves room for 16 warps on a multiprocessor


class Binary(NamedTuple):
    """Machine code and its metadata. A look into Triton's cache would hash all of Triton first."""

    version: str
    key: str
    files: dict[str, bytes]


class _Source(ASTSource):
    """Both methods call `ast.parse`, which is not thread-safe in some releases of Python 3.11 and 3.12."""

    _parsing = threading.RLock()

    def hash(self) -> str:
        with self._parsing:
            return super().hash()

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        with self._parsing:
            return super().make_ir(*args, **kwargs)


def _function(name: str, source: str) -> Any:
    filename = f"<cb kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    # Triton reads a function's text once, when it is decorated.
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, filename, "exec", dont_inherit=True), scope)
    return scope[name]


def _source(recipe: Recipe, variant: Variant) -> ASTSource:
    index = "i64" if variant.wide else "i32"
    signature = {name: index if kind == "index" else kind for name, kind in recipe.parameters}
    divisible = {
        (position,): [["tt.divisibility", VECTOR_BYTES]]
        for position, name in enumerate(signature)
        if name in recipe.aligned and name not in variant.unaligned
    }
    function = _function(recipe.name, recipe.codes[variant.code].source)
    constants = {"INDEX": tl.int64 if variant.wide else tl.int32}
    return _Source(function, signature | {"INDEX": "constexpr"}, constants, divisible)


def compile_variant(recipe: Recipe, variant: Variant) -> CompiledKernel:
    """Needs no device."""
    source, gpu = _source(recipe, variant), recipe.gpu
    options = {
        "num_warps": recipe.codes[variant.code].warps,
        "num_stages": 1,
        "debug": recipe.checks,
        "sanitize_overflow": False,
        "enable_fp_fusion": recipe.contracts,
    }
    if gpu.is_amd:
        return triton.compile(source, GPUTarget("hip", gpu.architecture, gpu.warp_size), options)
    options |= {"enable_reflect_ftz": False, "maxnreg": MAX_REGISTERS}
    target = GPUTarget("cuda", int(gpu.architecture.removeprefix("sm_")), gpu.warp_size)
    return triton.compile(source, target, options)


def packed(compiled: CompiledKernel) -> Binary:
    paths = map(Path, compiled.metadata_group.values())
    files = {f"kernel{p.suffix}": p.read_bytes() for p in paths if p.suffix in (".json", ".cubin", ".hsaco")}
    return Binary(triton.__version__, compiled.hash, files)


def unpacked(recipe: Recipe, binary: Binary) -> CompiledKernel:
    """Of the expected variant."""
    if binary.version != triton.__version__:
        return compile_variant(recipe, recipe.expected)
    with tempfile.TemporaryDirectory() as folder:  # Triton reads a kernel from files only
        for name, content in binary.files.items():
            Path(folder, name).write_bytes(content)
        paths = {name: str(Path(folder, name)) for name in binary.files}
        return CompiledKernel(_source(recipe, recipe.expected), paths, binary.key)
