"""What a rehearsal has found out about one signature of an eager function."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from compilebackend.cudagraphs.engine.facts import Facts
from compilebackend.cudagraphs.engine.skips import Skip


@dataclasses.dataclass(eq=False)
class Plan:
    """Positions count through the arguments' tensors, then the modules' tensors, then `outside`."""

    facts: Facts
    outside: tuple[Callable[[], Tensor | None], ...]  # tensors of globals and closures, held weakly
    bumped: tuple[int, ...]  # inputs whose version counter the function advances
    differentiable: tuple[int, ...]  # inputs that a result's gradient reaches
    saved: tuple[tuple[Any, ...], ...]  # what autograd saves, which a checkpoint's second run has to match
    swap: bool  # an `autograd.Function` takes a parameter, where no torch function mode can see it
    backward_threads: set[int]  # those that have run the backward, and so have warmed up for it
    refusal: Skip | None = None  # set if the backward turns out not to be capturable


def describe_saved(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
