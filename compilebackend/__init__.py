"""`cb`, a backend for `torch.compile`. Use it as `torch.compile(model, backend="cb")`."""

from __future__ import annotations

import importlib
from typing import Any

from compilebackend.passes import diagnostics

__all__ = ["benchmark", "explain", "graphed", "load_compiled", "replace_inductor", "stats"]

# Imported on first use, so that a compile does not pay for the tools.
_HOMES = {
    "benchmark": "compilebackend.tools.bench.api",
    "explain": "compilebackend.tools.explain.api",
    "graphed": "compilebackend.cudagraphs.eager.graphed",
    "load_compiled": "compilebackend.frontend.shipping",
    "load_graph": "compilebackend.frontend.shipping",
}
_COUNTERS = ("compiles", "kernels", "kernels_compiled", "aten_calls", "cache_hits", "captures", "replays")


def stats() -> dict[str, Any]:
    """This process's counters. `skips` maps each reason for not using a CUDA graph to its count."""
    counts = {name: diagnostics.counters[name] for name in _COUNTERS}
    return {**counts, "skips": dict(diagnostics.skip_reasons)}


def replace_inductor() -> None:
    """From now on, cb serves each `torch.compile` of this process that would have used Inductor."""
    from compilebackend.torch_private.inductor import serve_with

    serve_with(lambda: importlib.import_module("compilebackend.backend").backend)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
