"""Times a few plans of a kernel on the device, and remembers the fastest of those that give its results."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
import triton

from compilebackend.passes import context
from compilebackend.passes.diagnostics import counters, log, warn_once
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.schedule.traffic import bytes_moved
from compilebackend.triton_kernels.emit.recipe import Recipe, recipe_for
from compilebackend.triton_kernels.plan.blocks import MAX_THREADS, Choice
from compilebackend.triton_kernels.plan.gpu import device_index, gpu_of
from compilebackend.triton_kernels.runtime import trials
from compilebackend.triton_kernels.runtime.launcher import compile_all

T = TypeVar("T")

WORTHWHILE_BYTES = 1 << 20  # a kernel that moves less takes as long as its launch, whatever its plan
MARGIN = 0.97  # of the default plan's time: a smaller gain is noise


def remembered(question: tuple, device: torch.device, measure: Callable[[], T], default: T) -> T:
    """What `measure` answered on this kind of device, in this process or an earlier one."""

    def measured() -> T:
        with trials.on_real_device(device):
            answer = measure()
        counters["tunings"] += 1
        return answer

    key = (*question, torch.cuda.get_device_name(device), triton.__version__)
    try:
        return context.current().memo.remembered("tuning", key, measured)
    except torch.OutOfMemoryError:
        warn_once((__name__, "memory"), "some kernels are not tuned, for lack of GPU memory to try them in.")
        return default


def tuned_choice(kernel: Kernel) -> Choice:
    if not _can_gain(kernel):
        return Choice()
    return remembered(("plan", kernel.text), kernel.device, lambda: _fastest(kernel), Choice())


def _can_gain(kernel: Kernel) -> bool:
    """Random data says nothing about a scatter's collisions, and a size that depends on data is a guess."""
    scatters = any(store.scatters for nest in kernel.nests for store in nest.stores)
    guessed = any(re.search(r"\bu\d", symbol.text) for symbol in kernel.symbols)
    return sum(map(bytes_moved, kernel.nests)) >= WORTHWHILE_BYTES and not scatters and not guessed


def candidates(kernel: Kernel) -> dict[Choice, Recipe]:
    """The default first, and each distinct code once."""
    gpu = gpu_of(kernel.device)
    warps = recipe_for(kernel, gpu).codes[0].warps
    choices = [Choice(), Choice(work=0.5), Choice(work=2), Choice(looped=True)]
    choices += [
        Choice(count) for count in (warps // 2, warps * 2) if 0 < count * gpu.warp_size <= MAX_THREADS
    ]
    found: dict[Hashable, tuple[Choice, Recipe]] = {}
    for choice in choices:
        recipe = recipe_for(kernel, gpu, choice)
        found.setdefault(recipe.codes[0], (choice, _unchecked(recipe)))
    return dict(found.values())


def _unchecked(recipe: Recipe) -> Recipe:
    """Random data may fail an assertion, and that ends the use of the GPU. Indices stay in range anyway."""
    codes = (
        code._replace(source=re.sub(r"(?m)^ *tl\.device_assert\(.*\n", "", code.source))
        for code in recipe.codes
    )
    return dataclasses.replace(recipe, codes=tuple(codes), checks=False)


def _fastest(kernel: Kernel) -> Choice:
    recipes = candidates(kernel)
    if len(recipes) == 1:
        return Choice()
    artifacts = compile_all(list(recipes.values()), device_index(kernel.device))
    scratch = trials.Scratch([kernel])
    runs = {choice: scratch.bound(kernel, artifact) for choice, artifact in zip(recipes, artifacts)}
    expected = scratch.results(runs[Choice()])
    for choice in list(runs)[1:]:
        if not all(map(trials.agree, scratch.results(runs[choice]), expected)):
            log("autotune", f"{kernel.name}: {choice} gives other results, and is left out")
            del runs[choice]
    times = dict(zip(runs, trials.seconds(list(runs.values()), kernel.device)))
    best = min(times, key=lambda choice: times[choice] * (MARGIN if choice == Choice() else 1))
    spent = f"{times[best] * 1e6:.1f} us, and the default {times[Choice()] * 1e6:.1f} us"
    log("autotune", f"{kernel.name}: the best of {len(times)} plans, {best}, takes {spent}")
    return best
