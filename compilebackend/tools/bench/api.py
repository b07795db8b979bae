"""`compilebackend.benchmark`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from compilebackend.passes.propagation.signature import tensors_in
from compilebackend.tools.bench.cases import Case
from compilebackend.tools.bench.compare import compare, progress_bar
from compilebackend.tools.bench.contenders import choose
from compilebackend.tools.bench.results import Comparison
from compilebackend.torch_private import dynamo


def benchmark(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Checks and times `fn(*args, **kwargs)` in eager, under Inductor and under cb.

    The backward pass is included if a result requires a gradient; call this under `torch.no_grad()` to time
    inference. The tensors among the arguments, and a module's buffers, are copied first. The result has
    `str()`, `.to_dict()` and `.save_chart(path)`.
    """
    if not callable(fn):
        raise TypeError(f"benchmark takes a function or a module first, and got {type(fn).__name__}")
    fn = dynamo.before_compile(fn)  # or a compiled module would be timed as "eager"
    given = Case(fn, args, kwargs)
    case = dataclasses.replace(given.copied(share_parameters=True), backward=_has_backward(given))
    name = getattr(fn, "__name__", type(fn).__name__)
    with progress_bar(name) as progress:
        return compare(name, case, choose(None, case.device), progress=progress)


def _has_backward(case: Case) -> bool:
    if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in case.tensors):
        return False
    trial = case.copied(share_parameters=True)
    with torch.random.fork_rng([case.device] * (case.device.type == "cuda")):
        return any(output.requires_grad for output in tensors_in(trial.fn(*trial.args, **trial.kwargs)))
