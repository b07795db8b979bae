"""Which emitter serves which device. Each is imported only once a graph has a tensor there."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from compilebackend.passes import diagnostics
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.lowering.registry import Lowering
from compilebackend.passes.target import Target
from compilebackend.settings import Settings

_GENERATORS = {"cpu": "llvmlite", "cuda": "Triton"}  # the package that each needs


@functools.cache
def _target(device: torch.device) -> Target | None:
    if device.type not in _GENERATORS or not importlib.util.find_spec(_GENERATORS[device.type].lower()):
        return None
    if device.type == "cpu":
        from compilebackend.cpu_kernels.plan import target as cpu
        from compilebackend.cpu_kernels.routes.matmul import multiply, needs_library

        return dataclasses.replace(cpu.target_for(), multiply=multiply, needs_library=needs_library)
    from compilebackend.triton_kernels.products import target as gpu

    return gpu.target_for(device)


def target(device: torch.device) -> Target | None:
    """None where no code can be generated."""
    found = _target(device)
    if found is None and device.type != "meta":
        package = _GENERATORS.get(device.type)
        cause = f"{package} is not installed" if package else "it has no code generator for them"
        message = f"operators on {device.type} tensors run as ATen calls, since {cause}."
        diagnostics.warn_once((__name__, device.type), message)
    return found


def targets(settings: Settings) -> Callable[[torch.device], Any]:
    """`target`, for a compile with these settings."""
    return _invariant_target if settings.batch_invariant else _timed_target if settings.autotune else target


def _invariant_target(device: torch.device) -> Target | None:
    if (found := target(device)) is None:
        return None
    if device.type == "cpu":
        from compilebackend.cpu_kernels.routes.matmul import multiply_invariantly
    else:
        from compilebackend.triton_kernels.products.matmuls import multiply_invariantly
    never = lambda *sizes: False
    return dataclasses.replace(found, invariant=True, inlines_matmul=never, multiply=multiply_invariantly)


def _timed_target(device: torch.device) -> Target | None:
    found = target(device)
    if found is None or device.type != "cuda":
        return found
    from compilebackend.triton_kernels.products.timing import multiply

    return dataclasses.replace(found, multiply=multiply)


def library(device: torch.device) -> Mapping[Any, Lowering]:
    if device.type != "cpu" or _target(device) is None:
        return {}
    from compilebackend.cpu_kernels.routes.table import routes

    return routes()


def build(kernels: Iterable[Kernel], settings: Settings) -> dict[Kernel, Any]:
    """The artifact of each kernel."""
    by_device: dict[torch.device, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        by_device[kernel.device].append(kernel)
    artifacts: dict[Kernel, Any] = {}
    for device, group in by_device.items():
        if device.type == "cpu":
            from compilebackend.cpu_kernels import build as cpu

            artifacts |= zip(group, cpu.build(group))
        else:
            from compilebackend.triton_kernels import build as gpu

            tunes = settings.autotune and not settings.batch_invariant
            artifacts |= zip(group, gpu.build(group, device, tunes))
    return artifacts
