"""Compiles recipes, and generates the functions that launch them without Triton's per-call dispatch."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
import triton.language as tl

from compilebackend.passes import diagnostics
from compilebackend.torch_private.triton import (
    Packed,
    compile_for,
    launch_statement,
    packed,
    parsed,
    unpacked,
)
from compilebackend.triton_kernels.emit.recipe import Recipe, Variant

Launch = Callable[..., None]

MAX_THREADS = 16  # beyond this, Triton's Python front end is the bottleneck
MAX_REGISTERS = 128  # per thread: leaves room for 16 warps on a multiprocessor
TENSOR_COLUMNS = 512  # of Blackwell's tensor memory


@dataclasses.dataclass(frozen=True)
class GpuArtifact:
    """A compiled kernel, as data that can be pickled."""

    recipe: Recipe
    device: int
    binary: Packed  # of the expected variant

    @property
    def name(self) -> str:
        return self.recipe.name

    @property
    def source(self) -> str:
        return self.recipe.codes[0].source

    def load(self) -> Launch:
        """The function to call with the stream, the pointers, the symbols and the scalars."""
        recipe, expected = self.recipe, self.recipe.expected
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
        return _launch_function(self, expected, prologue)


def _source(recipe: Recipe, variant: Variant) -> Any:
    index, constant = ("i64", tl.int64) if variant.wide else ("i32", tl.int32)
    types = {name: index if kind == "index" else kind for name, kind in recipe.parameters}
    aligned = set(recipe.aligned).difference(variant.unaligned)
    return parsed(recipe.name, recipe.codes[variant.code].source, types, {"INDEX": constant}, aligned)


def compile_variant(recipe: Recipe, variant: Variant) -> Any:
    code, gpu, source = recipe.codes[variant.code], recipe.gpu, _source(recipe, variant)
    options: dict[str, Any] = {"num_warps": code.warps}
    options |= {"debug": recipe.checks, "sanitize_overflow": False, "enable_fp_fusion": recipe.contracts}
    if not gpu.is_amd:
        options |= {"enable_reflect_ftz": False, "maxnreg": None if code.tile_stages else MAX_REGISTERS}
    # A plan can only estimate what Triton will stage. Two warps multiply without tensor memory.
    attempts = [{"num_stages": stages} for stages in range(code.tile_stages or 1, 0, -1)]
    for attempt in [*attempts, {"num_stages": 1, "num_warps": 2}]:
        compiled = compile_for(source, gpu.architecture, gpu.warp_size, options | attempt)
        columns = getattr(compiled.metadata, "tmem_size", None) or 0
        if not code.tile_stages or (
            compiled.metadata.shared <= gpu.shared_bytes and columns <= TENSOR_COLUMNS
        ):
            break
    return compiled


def compile_all(recipes: Sequence[Recipe], device: int) -> list[GpuArtifact]:
    """Several at a time. No thread outlives the call."""

    def one(recipe: Recipe) -> GpuArtifact:
        return GpuArtifact(recipe, device, packed(compile_variant(recipe, recipe.expected), device))

    if len(recipes) < 2:
        return [one(recipe) for recipe in recipes]
    first = one(recipes[0])  # alone, since Triton sets up its driver and its keys without a lock
    with ThreadPoolExecutor(min(MAX_THREADS, len(os.sched_getaffinity(0)))) as pool:
        return [first, *pool.map(one, recipes[1:])]


class _Variants(dict):
    """Launch functions by code, index width and alignment, compiled when first needed."""

    def __init__(self, artifact: GpuArtifact) -> None:
        self.artifact = artifact

    def __missing__(self, key: tuple) -> Launch:
        code, wide, *aligned = key
        unaligned = tuple(name for name, holds in zip(self.artifact.recipe.aligned, aligned) if not holds)
        diagnostics.counters["kernel_variants_compiled"] += 1
        self[key] = _launch_function(self.artifact, Variant(code, wide, unaligned))
        return self[key]


def _names(recipe: Recipe) -> str:
    return ", ".join(name for name, _ in recipe.parameters)


def _launch_function(artifact: GpuArtifact, variant: Variant, prologue: str = "") -> Launch:
    recipe = artifact.recipe
    if variant == recipe.expected and artifact.binary.version == triton.__version__:
        compiled = unpacked(_source(recipe, variant), artifact.binary)
    else:
        compiled = compile_variant(recipe, variant)
    statement, scope = launch_statement(compiled, artifact.device, f"{_names(recipe)}, None")
    scope["variants"] = _Variants(artifact)
    text = f"""def launch(stream, {_names(recipe)}):
    {prologue}
    programs = {recipe.codes[variant.code].programs}
    if programs > 0:
        {statement}
"""
    exec(compile(text, f"<launch of {recipe.name}>", "exec"), scope)
    return scope["launch"]
