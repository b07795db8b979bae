"""Runs nests that were built by hand on CPU tensors."""

import dataclasses

import pytest

from compilebackend.cpu_kernels.build import build
from compilebackend.cpu_kernels.llvm.host import Host, this_host
from compilebackend.cpu_kernels.runtime.runs import Argument, Launch, Run
from compilebackend.passes.ir.kernels import Kernel
from tests.triton_kernels import handmade
from tests.triton_kernels.handmade import Loops

__all__ = ["AVX2", "AVX512", "NEON", "SSE2", "Loops", "Memory", "runnable"]

SSE2 = Host("x86_64-unknown-linux-gnu", "x86-64", frozenset({"sse2"}))
AVX2 = dataclasses.replace(SSE2, features=frozenset({"avx2", "fma", "f16c"}))
AVX512 = dataclasses.replace(SSE2, features=AVX2.features | {"avx512f", "avx512bw", "avx512dq", "avx512vl"})
NEON = Host("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))


def runnable(host):
    if not host.features <= this_host().features:
        pytest.skip("this processor cannot run that code")
    return dataclasses.replace(host, triple=this_host().triple)


class Memory(handmade.Memory):
    def __init__(self, host=None):
        super().__init__()
        self.host = host

    def run(self, nest, symbols=None, scalars=()):
        kernel = Kernel((nest,))
        tensors = {buffer: tensor for tensor, buffer in self.buffers.items()}
        given = [tensors[buffer] for buffer, _ in kernel.pointers]
        kinds = (
            "t" * len(given)
            + "q" * len(kernel.symbols)
            + "".join("qd"[isinstance(s, float)] for s in scalars)
        )
        given += [*(symbols[symbol.text] for symbol in kernel.symbols), *scalars]
        (artifact,) = build([kernel], self.host)
        Run((Launch(artifact, tuple(map(Argument, range(len(given))))),), kinds).load()(*given)
        return artifact
