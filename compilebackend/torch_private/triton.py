"""Triton's compiler and launcher, below the `@triton.jit` call, whose dispatch outlasts a small kernel.

Triton is imported only by the functions that need it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import linecache
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

# What follows the grid, the stream and the function in a call of Triton's launcher.
PORTABLE_CALL = "metadata, None, None, None, {}"
# The same for the C function inside its CUDA launcher, whose Python wrapper only allocates scratch memory.
DIRECT_CALLS = {
    "3.6": "False, False, None, None, metadata, None, None, None, {}",
    "3.8": "False, False, metadata, None, None, None, None, None, kinds, signature, ({})",
    "3.9": "False, False, metadata, None, None, None, None, None, kinds, signature, ({})",
}

# Triton unloads code when its object dies, and nothing tells whether somebody's CUDA graph still launches it.
_loaded: dict[tuple[str, int], Any] = {}


class Packed(NamedTuple):
    """Machine code and its metadata. A look into Triton's cache would hash all of Triton first."""

    version: str
    key: str
    files: dict[str, bytes]


@functools.cache
def _source_class() -> type:
    from triton.compiler import ASTSource

    class Source(ASTSource):
        """Both methods call `ast.parse`, which is not thread-safe in some releases of 3.11 and 3.12."""

        parsing = threading.RLock()

        def hash(self) -> str:
            with self.parsing:
                return super().hash()

        def make_ir(self, *args: Any, **kwargs: Any) -> Any:
            with self.parsing:
                return super().make_ir(*args, **kwargs)

    return Source


def parsed(name: str, text: str, types: dict[str, str], constants: dict[str, Any], aligned: set[str]) -> Any:
    """The function `name` in `text`, for arguments of `types`. The `aligned` ones are multiples of 16."""
    filename = f"<cb kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (
        len(text),
        None,
        text.splitlines(True),
        filename,
    )  # `triton.jit` reads it there
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, filename, "exec", dont_inherit=True), scope)
    hints = {(at,): [["tt.divisibility", 16]] for at, each in enumerate(types) if each in aligned}
    return _source_class()(scope[name], types | dict.fromkeys(constants, "constexpr"), constants, hints)


def compile_for(source: Any, architecture: str, warp_size: int, options: dict[str, Any]) -> Any:
    """Needs no device. The result has `asm`, by stage, and `metadata`."""
    import triton
    from triton.backends.compiler import GPUTarget

    target = ("cuda", int(architecture[3:])) if architecture.startswith("sm_") else ("hip", architecture)
    return triton.compile(source, GPUTarget(*target, warp_size), options)


def packed(compiled: Any, device: int) -> Packed:
    with torch.cuda.device(device):
        compiled.run  # noqa: B018  Triton 3.6 runs a C compiler for each signature, better done while compiling
    paths = map(Path, compiled.metadata_group.values())
    files = {f"kernel{p.suffix}": p.read_bytes() for p in paths if p.suffix in (".json", ".cubin", ".hsaco")}
    return Packed(sys.modules["triton"].__version__, compiled.hash, files)


def unpacked(source: Any, binary: Packed) -> Any:
    from triton.compiler import CompiledKernel

    with tempfile.TemporaryDirectory() as folder:  # Triton reads a kernel from files only
        for name, content in binary.files.items():
            Path(folder, name).write_bytes(content)
        return CompiledKernel(source, {name: str(Path(folder, name)) for name in binary.files}, binary.key)


def launch_statement(compiled: Any, device: int, arguments: str) -> tuple[str, dict[str, Any]]:
    """Python that starts `programs` programs on `stream`, and its globals. `arguments` include constants."""
    if (key := (compiled.hash, device)) not in _loaded:
        with torch.cuda.device(device):
            compiled.run  # noqa: B018  loads it
    compiled = _loaded.setdefault(key, compiled)
    run = compiled.run
    scope = {"run": run, "function": compiled.function, "metadata": compiled.packed_metadata}
    call = DIRECT_CALLS.get(".".join(sys.modules["triton"].__version__.split(".")[:2]))
    scratch = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")
    if call is None or torch.version.hip or any(getattr(run, name, 0) for name in scratch):
        call = PORTABLE_CALL
    else:
        scope["run"], scope["kinds"] = run.launch, getattr(run, "arg_annotations", ())
        scope["signature"] = getattr(run, "kernel_signature", ())
    return f"run(programs, 1, 1, stream, function, {call.format(arguments)})", scope


def cuobjdump() -> str:
    """The path of the copy that comes with Triton."""
    return sys.modules["triton"].knobs.nvidia.cuobjdump.path


@contextlib.contextmanager
def on_each_launch(hook: Callable[[Any], None]) -> Iterator[None]:
    """Of the user's Triton kernels meanwhile, which no dispatch mode sees."""
    with contextlib.ExitStack() as stack:
        if triton := sys.modules.get("triton"):
            triton.knobs.runtime.launch_enter_hook.add(hook)
            stack.callback(triton.knobs.runtime.launch_enter_hook.remove, hook)
        yield
