"""Turns kernels into artifacts, each distinct one once."""

from __future__ import annotations

import dataclasses
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence

import torch
import triton

from compilebackend.passes import diagnostics, memo
from compilebackend.passes.ir.index import Indirect
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.triton_kernels.emit.recipe import recipe_for
from compilebackend.triton_kernels.plan.blocks import Choice
from compilebackend.triton_kernels.plan.gpu import device_index, gpu_of
from compilebackend.triton_kernels.runtime.launcher import Artifact, compile_all
from compilebackend.triton_kernels.runtime.tuning import tuned_choice

REMEMBERED_KERNELS = 2048  # some tens of kilobytes each

_built: OrderedDict[Hashable, Artifact] = OrderedDict()
_lock = threading.Lock()


def build(kernels: Sequence[Kernel], device: torch.device, autotune: bool = False) -> list[Artifact]:
    """One artifact for each kernel."""
    index, gpu, kept = device_index(device), gpu_of(device), memo.current()
    choices = [tuned_choice(kernel) if autotune else Choice() for kernel in kernels]
    keys = [
        (kernel.text, _data_extents(kernel), choice, gpu, triton.__version__)
        for kernel, choice in zip(kernels, choices)
    ]
    with _lock:
        found = {key: _built[key, index] for key in keys if (key, index) in _built}
    recipes = {}
    for key, kernel, choice in zip(keys, kernels, choices):
        if key in found or key in recipes:
            continue
        if (stored := kept.get("kernel", key)) is not None:
            found[key] = dataclasses.replace(stored, device=index)
        else:
            recipes[key] = recipe_for(kernel, gpu, choice)
    for key, artifact in zip(recipes, compile_all(list(recipes.values()), index)):
        found[key] = artifact
        kept.put("kernel", key, artifact)
    diagnostics.counters["kernels_compiled"] += len(recipes)
    with _lock:
        for key, artifact in found.items():
            _built[key, index] = artifact
            _built.move_to_end((key, index))
        while len(_built) > REMEMBERED_KERNELS:
            _built.popitem(last=False)
    return [found[key] for key in keys]


def _data_extents(kernel: Kernel) -> tuple:
    """The ranges of computed indices, which decide the index width and are not in a kernel's text."""
    forms = [
        form for nest in kernel.nests for index in nest.indices if index.values for form in index.forms()
    ]
    return tuple(atom.extent for form in forms for atom, _ in form.terms if isinstance(atom, Indirect))
