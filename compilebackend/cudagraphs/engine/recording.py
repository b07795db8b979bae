"""One captured graph, with the transfers around it."""

from __future__ import annotations

import dataclasses
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compilebackend.cudagraphs.engine.device import Device
from compilebackend.cudagraphs.engine.pools import Pool
from compilebackend.cudagraphs.engine.transfers import Inputs, Outputs
from compilebackend.passes.diagnostics import counters
from compilebackend.program.program import Boxed
from compilebackend.torch_private.cuda import same_addresses
from compilebackend.torch_private.gradients import set_grad_enabled


@dataclasses.dataclass(frozen=True)
class Facts:
    """Plain data about a boxed function all of whose work can be captured. Numbers are positions."""

    device: int
    static: frozenset[int] = frozenset()  # inputs expected to stay where they are, such as parameters
    mutated: frozenset[int] = frozenset()
    visible: frozenset[int] = frozenset()  # outputs that the user may keep, which are copied out of the pool
    leases: bool = False  # there are other outputs: activations, or values for the rest of a program
    saved: tuple[int, ...] = ()  # those of them that a backward will read
    backward: bool = False
    launches: int = 0
    traffic: int = 0  # a lower bound on the bytes that the launches read and write


class Recording:
    """Used under the device's lock. It keeps no argument alive, and no memory but its share of the pool."""

    def __init__(
        self, function: Boxed, args: Sequence[Any], facts: Facts, inputs: Inputs, device: Device, pool: Pool
    ) -> None:
        self.pool, self.replays = pool, 0
        self._device, self._inputs, self._spared = device, inputs, pool.make_room()
        with device.capture(pool) as graph:
            standing = inputs.stand_in(args, device.index)
            results = function(list(standing))
        self._outputs = Outputs(standing, results, facts.visible, pool)
        self._graph = graph
        self._watches: list[weakref.ref[torch.UntypedStorage]] = []

    def watch(self, args: Sequence[Any], on_death: Callable[[object], None]) -> None:
        """Calls `on_death` when memory that is read in place is freed."""
        self._watches = [weakref.ref(args[i].untyped_storage(), on_death) for i in self._inputs.in_place]

    def is_stale(self) -> bool:
        return any(watch() is None for watch in self._watches)

    def takes(self, args: list[Any]) -> bool:
        """Whether the arguments are where the capture expects them."""
        inputs = self._inputs
        if inputs.in_place and not same_addresses(args, inputs.addresses, inputs.in_place):
            return False
        return not (inputs.may_conflict and inputs.conflict(args))

    def fits(self, args: list[Any]) -> bool:
        """Whether it takes the arguments, and a replay would leave every live lease intact."""
        return self.takes(args) and (not self.pool.lent or self.pool.admits(self._spared))

    def replay(self, args: list[Any]) -> list[Any]:
        if torch.is_grad_enabled():
            set_grad_enabled(False)
            try:
                return self.replay(args)
            finally:
                set_grad_enabled(True)
        inputs, outputs = self._inputs, self._outputs
        inputs.load(args)
        self._graph.replay()
        if inputs.may_conflict:
            inputs.write_back(args)
        if outputs.lease is not None:
            self.pool.lent[outputs.lease] = self._device.stream
        self.replays += 1
        counters["replays"] += 1
        return outputs.collect(args)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting() and hasattr(self, "_graph") and torch.cuda.is_current_stream_capturing():
            self._device.doomed.append((self._graph, self.pool))
