"""Who multiplies matrices on this host: our own routine, unless a library is clearly faster."""

from __future__ import annotations

import enum
import time
from collections.abc import Callable
from typing import Any

import torch

from compilebackend.cpu_kernels.llvm.host import host_key, this_host
from compilebackend.cpu_kernels.products.problem import Problem, Tile
from compilebackend.cpu_kernels.products.product import Product, ResultType
from compilebackend.passes import context
from compilebackend.torch_private.fakes import real_tensors

TRIAL = (128, 512, 512)  # rows, depth and columns: a linear layer that takes under a millisecond
ROUNDS = 12  # a library has to win every one, which noise does not bring about
MARGIN = 1.1  # what our epilogues and lower cost per call are worth
# With these instructions the libraries multiply the dtype as it is, where ours would widen it.
_NATIVE = {
    torch.bfloat16: {"avx512bf16", "amx-bf16", "bf16"},
    torch.float16: {"avx512fp16", "amx-fp16", "fullfp16"},
}


class Multiplier(enum.Enum):
    OWN = "own"
    BLAS = "blas"
    ONEDNN = "onednn"


def multiplier(dtype: torch.dtype) -> Multiplier:
    host = this_host()
    if dtype in _NATIVE:
        widens = dtype == torch.bfloat16 or host.converts_float16
        return Multiplier.OWN if widens and _NATIVE[dtype].isdisjoint(host.features) else Multiplier.BLAS
    if dtype != torch.float32:
        return Multiplier.BLAS
    if torch.are_deterministic_algorithms_enabled():  # no timing may decide the order of a sum
        return Multiplier.OWN if {"avx2", "fma"} <= host.features else Multiplier.BLAS
    onednn = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    key = "multiplier", host_key(), onednn
    return context.current().memo.remembered("tuning", key, lambda: _measure(onednn))


def _measure(onednn: bool) -> Multiplier:
    rows, depth, columns = TRIAL
    problem = Problem(rows, columns, depth, depth, 1, 1, depth, columns)
    result = ResultType((rows, columns), (columns, 1), torch.float32)
    own = Product("cb_trial", torch.float32, Tile.of(this_host()), problem, (result,)).built().load()
    with real_tensors(), torch.autocast("cpu", enabled=False):
        x, weight = (torch.ones(n, depth, dtype=torch.float32, device="cpu") for n in (rows, columns))
        trials = {Multiplier.OWN: lambda: own(x, weight), Multiplier.BLAS: lambda: torch.mm(x, weight.t())}
        if onednn:
            linear = torch.ops.mkldnn._linear_pointwise.default
            trials[Multiplier.ONEDNN] = lambda: linear(x, weight, None, "none", [], "")
        return fastest({name: lambda trial=trial: _seconds(trial) for name, trial in trials.items()})  # type: ignore[misc]


def _seconds(trial: Callable[[], Any]) -> float:
    start = time.perf_counter()
    trial()
    return time.perf_counter() - start


def fastest(timers: dict[Multiplier, Callable[[], float]]) -> Multiplier:
    """Each library's best time so far has to stay ahead of ours, from the second round to the last."""
    best = {name: timer() for name, timer in timers.items()}
    for _ in range(ROUNDS):
        best = {name: min(seconds, timers[name]()) for name, seconds in best.items()}
        ours = best[Multiplier.OWN]
        best = {name: seconds for name, seconds in best.items() if seconds * MARGIN < ours}
        if not best:
            return Multiplier.OWN
        best[Multiplier.OWN] = ours
    return min(best, key=best.__getitem__)
