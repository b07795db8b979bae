"""The ways of running a function that a benchmark compares."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from compilebackend.backend import backend
from compilebackend.tools.bench.cases import Case, Step
from compilebackend.torch_private import dynamo


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str  # the compiler, then a colon and what differs from its defaults
    mode: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    needs_gpu: bool = False

    @property
    def compiler(self) -> str:
        return self.name.partition(":")[0]

    @property
    def has_own_random_stream(self) -> bool:
        return self.compiler == "inductor" or self.options.get("rng") == "fused"

    def step(self, case: Case, dynamic: bool = False) -> Step:
        def compiled(fn: Callable[..., Any]) -> Callable[..., Any]:
            if self.compiler == "inductor":
                return torch.compile(fn, mode=self.mode, dynamic=dynamic)
            # Strict, or a fault of the compiler would be timed as if it were its code.
            return torch.compile(fn, backend=backend, options={"strict": 1, **self.options}, dynamic=dynamic)

        if self.compiler == "eager":
            return Step(case)
        return (_MarkedStep if self.compiler == "inductor" and self.mode else Step)(case, compiled)

    def compiling(self) -> contextlib.AbstractContextManager[Any]:
        if self.compiler == "inductor" and self.options:
            return dynamo.inductor_configured(dict(self.options))
        return contextlib.nullcontext()


class _MarkedStep(Step):
    """Inductor's CUDA graphs have to be told that the last step's results are no longer needed."""

    def __call__(self) -> tuple[Any, list[torch.Tensor]]:
        torch.compiler.cudagraph_mark_step_begin()
        return super().__call__()


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender("eager"),
        Contender("inductor"),
        Contender("inductor:reduce-overhead", "reduce-overhead", needs_gpu=True),
        Contender("inductor:max-autotune", "max-autotune"),
        Contender("inductor:freezing", options={"freezing": True}),
        Contender("cb"),
        Contender("cb:graphs", options={"cudagraphs": 1}, needs_gpu=True),
        Contender("cb:no-graphs", options={"cudagraphs": 0}, needs_gpu=True),
        Contender("cb:max-autotune", options={"cudagraphs": 1, "autotune": 1}),
        Contender("cb:freezing", options={"freeze": 1}),
        Contender("cb:invariant", options={"batch_invariant": 1}),
        Contender("cb:fused-rng", options={"rng": "fused"}),
    )
}
RIVALS = ("inductor", "inductor:reduce-overhead")  # the faster of these is the mark to beat
_DEFAULTS = ("eager", *RIVALS, "cb", "cb:graphs", "cb:no-graphs")


def choose(names: Sequence[str] | None, device: torch.device) -> list[Contender]:
    """Eager always runs, and runs first. A name that starts with "+" is an addition to the defaults."""
    on_gpu = device.type == "cuda"
    asked = [name.removeprefix("+") for name in names or ()]
    for name in asked:
        if name not in CONTENDERS:
            raise ValueError(f"there is no contender {name!r}; valid ones are {', '.join(CONTENDERS)}")
        if CONTENDERS[name].needs_gpu and not on_gpu:
            raise ValueError(f"the contender {name} needs a GPU, and the device is {device.type}")
    defaults = [name for name in _DEFAULTS if on_gpu or not CONTENDERS[name].needs_gpu]
    adds = all(name.startswith("+") for name in names or ())
    return [CONTENDERS[name] for name in dict.fromkeys(["eager", *defaults * adds, *asked])]
