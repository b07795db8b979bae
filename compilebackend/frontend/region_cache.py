"""Keeps compiled regions, by their ATen graphs.

This serves the graphs that AOTAutograd has to trace again. Whatever the user's code did during that trace,
a custom operator's backward for one, is in the ATen graph and so in the key.
"""

from __future__ import annotations

from typing import Any

from compilebackend import pipeline
from compilebackend.cache import environment
from compilebackend.cache.fingerprint import Fingerprint, giving_up
from compilebackend.frontend.executable import Executable
from compilebackend.passes.context import Context
from compilebackend.passes.diagnostics import counters, log
from compilebackend.passes.ir.steps import Strided
from compilebackend.passes.regions import Region, Role
from compilebackend.settings import Settings
from compilebackend.torch_private.dynamo import size_guards


def compiled_or_found(region: Region, context: Context, cached: bool) -> Executable:
    key = region_key(region, context.settings) if cached else None
    if key and (found := context.memo.get("region", key)):
        counters["cache_hits"] += 1
        log("cache", f"{region.role.value} region hit")
        return found
    relied_on = len(size_guards())
    compiled = pipeline.compile_region(region, context)
    outputs = compiled.graph.outputs if region.role is Role.FORWARD else []
    executable = Executable(region.role, compiled.program, tuple(map(_static_strides, outputs)))
    if key and not context.warnings and len(size_guards()) == relied_on:  # a hit would repeat neither
        context.memo.put("region", key, executable)
    return executable


def region_key(region: Region, settings: Settings) -> object | None:
    with giving_up(f"{region.role.value} region not cached"):
        # A backward tells gradients, inputs and saved activations apart by their names.
        placeholders = region.module.graph.find_nodes(op="placeholder")
        names = [node.name.partition("_")[0].rstrip("0123456789") for node in placeholders]
        (fingerprint := Fingerprint()).add(environment.flags(settings), region, names)
        return fingerprint.digest(), fingerprint.hints
    return None


def _static_strides(output: Any) -> Any:
    strides = output.final_strides if isinstance(output, Strided) else None
    return strides if strides is not None and all(isinstance(step, int) for step in strides) else None
