"""One captured graph, with the transfers around it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from compilebackend.cudagraphs.engine.device import Device
from compilebackend.cudagraphs.engine.facts import Facts
from compilebackend.cudagraphs.engine.inputs import Inputs
from compilebackend.cudagraphs.engine.outputs import Outputs
from compilebackend.cudagraphs.engine.pools import Pool
from compilebackend.passes.diagnostics import counters
from compilebackend.program.program import Boxed

_same_addresses: Any = getattr(
    torch._C, "_tensors_data_ptrs_at_indices_equal", None
)  # absent from CPU builds


class Recording:
    """Used under the device's lock. It keeps no argument alive, and no memory but its share of the pool."""

    def __init__(
        self,
        function: Boxed,
        args: Sequence[Any],
        facts: Facts,
        in_place: Collection[int],
        device: Device,
        pool: Pool,
    ) -> None:
        self.pool, self.replays = pool, 0
        self._device = device
        self._spared = pool.make_room()
        self._inputs = Inputs(args, in_place, facts.mutated)
        with device.capture(pool) as graph:
            standing = self._inputs.stand_in(args, device.index)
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
        if inputs.in_place and not _same_addresses(args, inputs.addresses, inputs.in_place):
            return False
        return not (inputs.may_conflict and inputs.conflict(args))

    def fits(self, args: list[Any]) -> bool:
        """Whether it takes the arguments, and a replay would leave every live lease intact."""
        return self.takes(args) and (not self.pool.lent or self.pool.admits(self._spared))

    def replay(self, args: list[Any]) -> list[Any]:
        if torch.is_grad_enabled():
            torch._C._set_grad_enabled(False)  # a tenth of the cost of `no_grad`
            try:
                return self.replay(args)
            finally:
                torch._C._set_grad_enabled(True)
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
