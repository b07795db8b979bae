"""Other processors get vector code too, which calls nothing that might be missing."""

import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F

from compilebackend import pipeline
from compilebackend.cpu_kernels import build as building
from compilebackend.cpu_kernels.build import build
from compilebackend.cpu_kernels.llvm.host import compiling, object_code, this_host
from compilebackend.passes import memo
from tests.cpu_kernels.compiled import plans, threads
from tests.cpu_kernels.handmade import AVX2, AVX512, NEON

HOSTS = {"avx512": AVX512, "neon": NEON, "avx2": AVX2}
VECTOR_REGISTER = {"avx512": r"%zmm", "neon": r"\bv\d+\.\d+[bhsd]\b|\bq\d+\b", "avx2": r"%ymm"}
CALL = r"^\s+(?:callq?|bl)\s+(\w+)"


def varied(x, half, index, boxes):
    return (
        F.gelu(x[0]).to(torch.bfloat16),
        F.layer_norm(half, half.shape[1:]).softmax(1),
        x[1] + x[2].t(),
        F.pad(x[3], (1, 1))[:, 2:] - x[3],
        x[4].std(0),
        x[5].cumsum(1),
        x[6].argmax(1),
        x[7].gather(1, index).double().exp().half(),
        x[:3, :50].permute(1, 2, 0).contiguous(),
        torch.max(boxes[:, :1], boxes[:, 2]) > 0,
        x[8, :4, :32] @ x[9, :32, :64],
    )


def arguments():
    torch.manual_seed(0)
    return (
        torch.randn(10, 100, 100),
        torch.randn(9, 301).half(),
        torch.randint(100, (100, 70)),
        torch.randn(90, 4),
    )


@pytest.fixture(scope="module")
def kernels():
    with pipeline.observing() as seen:
        torch.compile(varied, backend="cb", fullgraph=True, dynamic=False)(*arguments())
    return seen[0].kernels


@pytest.mark.parametrize("name", ["avx512", "neon", pytest.param("avx2", marks=pytest.mark.long)])
def test_kernels_are_vector_code_that_needs_only_the_allocator(kernels, name):
    host = dataclasses.replace(HOSTS[name], cache_bytes=1 << 14)
    for artifact in build(kernels, host):
        with compiling(artifact.source, host) as (machine, module):
            text = machine.emit_assembly(module)
        assert artifact.code.startswith(b"\x7fELF")
        assert re.search(VECTOR_REGISTER[name], text), artifact.name
        assert set(re.findall(CALL, text, re.MULTILINE)) <= {"work", "malloc", "free"}, artifact.name


@pytest.mark.parametrize("other", [AVX512, NEON], ids=["avx512", "neon"])
def test_code_planned_for_another_processor_gives_eagers_values(other, monkeypatch):
    """LLVM splits its vectors to fit this one."""
    monkeypatch.setenv("CB_CACHE", "0")
    monkeypatch.setitem(memo.held, "kernel", {})
    monkeypatch.setattr(building, "object_code", lambda source, _: object_code(source, this_host()))
    host = other if this_host().is_arm else dataclasses.replace(other, cache_bytes=1 << 14)
    plans(varied, *arguments(), host=host, atol=1e-4, rtol=1e-2)


def test_threads_compile_the_same_code_as_one_does(kernels, monkeypatch):
    results = []
    for count in (1, 3):
        monkeypatch.setitem(memo.held, "kernel", {})
        with threads(count):
            results.append(build(kernels[:6]))
    assert results[0] == results[1]
