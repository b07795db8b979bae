"""Runs and times kernels on scratch memory, so that tuning never touches a tensor of the user's."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.sizes import hint
from compilebackend.torch_private.fakes import real_tensors
from compilebackend.triton_kernels.runtime.launcher import GpuArtifact

Trial = Callable[[], object]

MAX_ROUNDS = 15
BUDGET_SECONDS = 0.003  # of device time for each candidate, after which no new round starts
FLUSH_CACHES = 4  # times the L2 cache. Clearing that much also outlasts the host's time to launch
SAME = {2: 1e-2, 4: 1e-3, 8: 1e-9}  # by item size: the relative distance that reordering a sum may cause


@contextlib.contextmanager
def on_real_device(device: torch.device) -> Iterator[None]:
    """A compile runs among fake tensors."""
    with real_tensors(), torch.no_grad(), torch.cuda.device(device):
        yield


class Scratch:
    """Random memory for the buffers of some kernels, at their hinted sizes."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.device = device = kernels[0].device
        generator = torch.Generator(device).manual_seed(0)
        storages = dict.fromkeys(storage for kernel in kernels for storage, _ in kernel.pointers)
        self.memory = {storage: _random(storage, generator) for storage in storages}
        stores = [store for kernel in kernels for nest in kernel.nests for store in nest.stores]
        self.start = {store.buffer.storage: self.memory[store.buffer.storage].clone() for store in stores}
        self.partial = {store.buffer.storage for store in stores if store.mode == "partial"}

    def bound(self, kernel: Kernel, artifact: GpuArtifact) -> Trial:
        pointers = [self.memory[storage].data_ptr() for storage, _ in kernel.pointers]
        sizes = [symbol.hint for symbol in kernel.symbols]
        scalars = [0.5 if value.dtype.is_floating_point else 1 for value in kernel.scalars]
        stream = torch.cuda.current_stream(self.device).cuda_stream
        return functools.partial(artifact.load(), stream, *pointers, *sizes, *scalars)

    def results(self, run: Trial) -> list[Tensor]:
        """What one run leaves, from the same start every time. Plans may group partial sums differently."""
        for storage, values in self.start.items():
            self.memory[storage].copy_(values)
        run()
        return [
            self.memory[each].view(hint(each.shape[0]), -1).sum(0)
            if each in self.partial
            else self.memory[each].clone()
            for each in self.start
        ]


def _random(storage: Buffer, generator: torch.Generator) -> Tensor:
    """Floats are positive, and integers 0 or 1, which suits most domains."""
    count, device = max(hint(storage.span), 1), storage.device
    if storage.dtype.is_floating_point and storage.dtype.itemsize > 1:
        return torch.empty(count, dtype=storage.dtype, device=device).uniform_(0.25, 1, generator=generator)
    return torch.randint(2, (count,), generator=generator, dtype=torch.uint8, device=device).to(storage.dtype)


def agree(ours: Tensor, theirs: Tensor) -> bool:
    if not ours.is_floating_point() or ours.itemsize == 1:
        return torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
    share = SAME[ours.itemsize]
    scale = float(theirs.nan_to_num(0, 0, 0).abs().max())
    return bool(torch.isclose(ours, theirs, share, share * scale, equal_nan=True).all())


def seconds(runs: Sequence[Trial], device: torch.device) -> list[float]:
    """The median device time of each, from a cold cache, taken in turns."""
    size = FLUSH_CACHES * torch.cuda.get_device_properties(device).L2_cache_size
    flush = torch.empty(size // 8, dtype=torch.int64, device=device)
    times: list[list[float]] = [[] for _ in runs]
    while len(times[0]) < MAX_ROUNDS and min(map(sum, times)) < BUDGET_SECONDS:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in runs]
        for run, (start, end) in zip(runs, events):
            flush.zero_()
            start.record()
            run()
            end.record()
        events[-1][1].synchronize()
        for own, (start, end) in zip(times, events):
            own.append(start.elapsed_time(end) / 1000)
    return [statistics.median(own) for own in times]
