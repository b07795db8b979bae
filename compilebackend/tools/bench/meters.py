"""Measures time, launches, memory and bandwidth from the outside, in the same way for every contender."""

from __future__ import annotations

import functools
import itertools
import os
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

COPY_BYTES = {"cuda": 1 << 30, "cpu": 1 << 28}  # far beyond any cache
COPY_REPEATS = 5


def seconds_per_call(step: Callable[[], Any], calls: int, device: torch.device) -> float:
    """By the host's clock, so that the time to launch counts wherever the device has to wait for it."""
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait(device)
    return (time.perf_counter() - start) / calls


@functools.cache
def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written per second, in the fastest of a few large copies."""
    source = torch.ones(COPY_BYTES[device.type] // 4, dtype=torch.float32, device=device)
    target = source.clone()
    best = min(seconds_per_call(lambda: target.copy_(source), 2, device) for _ in range(COPY_REPEATS))
    return 2 * source.nbytes / best


def _events(step: Callable[[], Any], device: torch.device) -> list[Any]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * on_gpu
    with profile(activities=activities, profile_memory=not on_gpu) as recording:
        seconds_per_call(step, 1, device)
    return sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())


def gpu_launches(step: Callable[[], Any], device: torch.device) -> int | None:
    """Kernels and copies, those inside CUDA graphs too. None if the profiler cannot see the device."""
    on_device = [e for e in _events(step, device) if e.device_type() == torch.autograd.DeviceType.CUDA]
    return sum(not event.is_user_annotation() for event in on_device) or None


def cpu_memory_growth(step: Callable[[], Any]) -> int:
    """The most bytes that the tensors made by one step hold at a time."""
    changes = (event.nbytes() for event in _events(step, torch.device("cpu")) if event.name() == "[memory]")
    return max(itertools.accumulate(changes, initial=0))


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    facts = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else []
    threads = torch.get_num_threads()
    return f"{names[0] if names else platform.machine()}, {threads} thread{'s' * (threads > 1)}"
