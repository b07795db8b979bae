"""Turns kernels into artifacts, each distinct one once."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
import triton

from compilebackend.passes import context, diagnostics
from compilebackend.passes.ir.index import Indirect
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.triton_kernels.emit.recipe import recipe_for
from compilebackend.triton_kernels.plan.blocks import Choice
from compilebackend.triton_kernels.plan.gpu import device_index, gpu_of
from compilebackend.triton_kernels.runtime.launcher import GpuArtifact, compile_all
from compilebackend.triton_kernels.runtime.tuning import tuned_choice


def build(kernels: Sequence[Kernel], device: torch.device, autotune: bool = False) -> list[GpuArtifact]:
    """One artifact for each kernel."""
    index, gpu, memo = device_index(device), gpu_of(device), context.current().memo
    choices = [tuned_choice(kernel) if autotune else Choice() for kernel in kernels]
    keys = [
        (kernel.text, _data_extents(kernel), choice, gpu, triton.__version__)
        for kernel, choice in zip(kernels, choices)
    ]
    found, recipes = {}, {}
    for key, kernel, choice in zip(keys, kernels, choices):
        if key in found or key in recipes:
            continue
        if (stored := memo.get("kernel", key)) is not None:
            found[key] = stored if stored.device == index else dataclasses.replace(stored, device=index)
        else:
            recipes[key] = recipe_for(kernel, gpu, choice)
    for key, artifact in zip(recipes, compile_all(list(recipes.values()), index)):
        found[key] = artifact
        memo.put("kernel", key, artifact)
    diagnostics.counters["kernels_compiled"] += len(recipes)
    return [found[key] for key in keys]


def _data_extents(kernel: Kernel) -> tuple:
    """The ranges of computed indices, which decide the index width and are not in a kernel's text."""
    forms = [
        form for nest in kernel.nests for index in nest.indices if index.values for form in index.forms()
    ]
    return tuple(atom.extent for form in forms for atom, _ in form.terms if isinstance(atom, Indirect))
