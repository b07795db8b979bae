"""Artifacts, and the generated functions that launch them without Triton's per-call dispatch."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton

from compilebackend.passes import diagnostics
from compilebackend.triton_kernels.emit.recipe import Recipe, Variant
from compilebackend.triton_kernels.runtime.binaries import Binary, compile_variant, packed, unpacked

Launch = Callable[..., None]

MAX_THREADS = 16  # beyond this, Triton's Python front end is the bottleneck

# What follows the grid, the stream and the function in a call of Triton's launcher.
_PORTABLE_CALL = "metadata, None, None, None, {}"
# The same for the C function inside its CUDA launcher, whose Python wrapper only allocates scratch memory.
_DIRECT_CALLS = {
    "3.6": "False, False, None, None, metadata, None, None, None, {}",
    "3.8": "False, False, metadata, None, None, None, None, None, kinds, signature, ({})",
}

# Triton unloads code when its object dies, and nothing tells whether somebody's CUDA graph still launches it.
_loaded: dict[tuple[str, int], Any] = {}


@dataclasses.dataclass(frozen=True)
class Artifact:
    """A compiled kernel, as data that can be pickled."""

    recipe: Recipe
    device: int
    binary: Binary  # of the expected variant

    @property
    def name(self) -> str:
        return self.recipe.name

    @property
    def source(self) -> str:
        return self.recipe.codes[0].source

    def load(self) -> Launch:
        """The function to call with the stream, the pointers, the symbols and the scalars."""
        recipe = self.recipe
        variants = _Variants(self)
        expected = recipe.expected
        usual = [name for name in recipe.aligned if name not in expected.unaligned]
        surprises = [f"({' | '.join(usual)}) & 15"] * bool(usual)
        surprises += [f"not {name} & 15" for name in expected.unaligned]
        if recipe.wide not in ("True", "False"):
            surprises.append(f"not {recipe.wide}" if expected.wide else recipe.wide)
        first, last = recipe.codes[0], recipe.codes[-1]
        surprises += [f"not ({first.condition})"] * (first is not last)
        code = "0" if first is last else f"0 if {first.condition} else 1"
        misses = "".join(f"not {name} & 15, " for name in recipe.aligned)
        detour = f"variants[{code}, {recipe.wide}, {misses}](stream, {_names(recipe)})"
        prologue = f"if {' or '.join(surprises)}: return {detour}" if surprises else ""
        return _launch_function(self, expected, prologue, {"variants": variants})


def compile_all(recipes: Sequence[Recipe], device: int) -> list[Artifact]:
    """Several at a time. No thread outlives the call."""

    def one(recipe: Recipe) -> Artifact:
        compiled = compile_variant(recipe, recipe.expected)
        with torch.cuda.device(device):
            compiled.run  # noqa: B018  Triton 3.6 runs a C compiler for each signature, better done here
        return Artifact(recipe, device, packed(compiled))

    if len(recipes) < 2:
        return [one(recipe) for recipe in recipes]
    first = one(recipes[0])  # alone, since Triton sets up its driver and its keys without a lock
    with ThreadPoolExecutor(min(MAX_THREADS, len(os.sched_getaffinity(0)))) as pool:
        return [first, *pool.map(one, recipes[1:])]


class _Variants(dict):
    """Launch functions by code, index width and alignment, compiled when first needed."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact

    def __missing__(self, key: tuple) -> Launch:
        code, wide, *aligned = key
        unaligned = tuple(name for name, holds in zip(self.artifact.recipe.aligned, aligned) if not holds)
        diagnostics.counters["kernel_variants_compiled"] += 1
        self[key] = _launch_function(self.artifact, Variant(code, wide, unaligned), "", {})
        return self[key]


def _names(recipe: Recipe) -> str:
    return ", ".join(name for name, _ in recipe.parameters)


def _resident(binary: Any, device: int) -> Any:
    """The same kernel, loaded once for the life of the process."""
    if (key := (binary.hash, device)) not in _loaded:
        with torch.cuda.device(device):
            binary.run  # noqa: B018  loads it
    return _loaded.setdefault(key, binary)


def _launch_function(artifact: Artifact, variant: Variant, prologue: str, scope: dict[str, Any]) -> Launch:
    recipe = artifact.recipe
    binary = (
        unpacked(recipe, artifact.binary) if variant == recipe.expected else compile_variant(recipe, variant)
    )
    binary = _resident(binary, artifact.device)
    run = binary.run
    call = _DIRECT_CALLS.get(".".join(triton.__version__.split(".")[:2]))
    scratch = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")
    if call is None or recipe.gpu.is_amd or any(getattr(run, name, 0) for name in scratch):
        call = _PORTABLE_CALL
    else:
        scope |= {
            "kinds": getattr(run, "arg_annotations", ()),
            "signature": getattr(run, "kernel_signature", ()),
        }
        run = run.launch
    scope |= {"run": run, "function": binary.function, "metadata": binary.packed_metadata}
    text = f"""def launch(stream, {_names(recipe)}):
    {prologue}
    programs = {recipe.codes[variant.code].programs}
    if programs > 0:
        run(programs, 1, 1, stream, function, {call.format(_names(recipe) + ", None")})
"""
    exec(compile(text, f"<launch of {recipe.name}>", "exec"), scope)
    return scope["launch"]
