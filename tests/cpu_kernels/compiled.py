"""Compiles functions for a chosen processor, and tells how their kernels were planned."""

import contextlib
from unittest import mock

import torch

from compilebackend.cpu_kernels import build
from compilebackend.cpu_kernels.llvm.host import this_host
from compilebackend.cpu_kernels.plan.planner import plan
from tests.checking import check


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def plans(fn, *args, host=None, **how):
    """Checks `fn` against eager, on three threads, and gives the plan of each kernel."""
    host = host or this_host()
    torch.compiler.reset()
    with mock.patch.object(build, "this_host", lambda: host), threads(3):
        seen = check(fn, *args, **how)
    return [plan(kernel.nests[0], host) for each in seen for kernel in each.kernels]
