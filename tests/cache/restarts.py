"""Compiles a function as a new process would, and says where its code came from."""

import os
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from torch._functorch import aot_autograd

from compilebackend.cache.folder import Folder
from compilebackend.passes import diagnostics
from tests.checking import _run


def store():
    return Folder.at(Path(os.environ["CB_CACHE_DIR"]))


def restart(fn, *args, then=(), dynamic=False, options=None, **tolerances):
    """Checks results, mutations and gradients against eager's, on `args` and on each of `then`.

    Gives "graph" if nothing was traced to ATen, "regions" if nothing was compiled, and else "compiled".
    """
    torch.compiler.reset()
    parameters = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    compiled = torch.compile(fn, backend="cb", fullgraph=True, dynamic=dynamic, options=options)
    before = Counter(diagnostics.counters)
    stage = aot_autograd.aot_stage2_compile
    with mock.patch.object(aot_autograd, stage.__name__, wraps=stage) as traced:
        for each in (args, *then):
            torch.testing.assert_close(
                _run(compiled, each, parameters), _run(fn, each, parameters), **tolerances
            )
    counts = diagnostics.counters - before
    if counts["compiles"]:
        return "compiled"
    assert counts["cache_hits"] and not counts["kernels_compiled"]
    return "regions" if traced.called else "graph"
