"""Triton's compiler and launcher still take their arguments as cb passes them."""

import pytest
import torch

from compilebackend.torch_private import triton as private
from compilebackend.triton_kernels.plan.gpu import gpu_of

triton = pytest.importorskip("triton")

FILL = """import triton
import triton.language as tl

@triton.jit
def fill(out, number, COUNT: tl.constexpr):
    tl.store(out + tl.program_id(0) * COUNT + tl.arange(0, COUNT), number)
"""


def source(aligned=frozenset({"out"})):
    return private.parsed("fill", FILL, {"out": "*i32", "number": "i32"}, {"COUNT": 128}, aligned)


def test_alignment_reaches_the_compiler():
    ptx = lambda *how: private.compile_for(source(*how), "sm_90", 32, {"num_warps": 1}).asm["ptx"]
    assert "st.global.v4" in ptx() and "st.global.v4" not in ptx(set())


def test_this_release_has_a_direct_call():
    release = ".".join(triton.__version__.split(".")[:2])
    assert release in private.DIRECT_CALLS, "launches take the slower portable call: add this release's order"


@pytest.mark.parametrize("direct", [True, False])
def test_a_packed_kernel_launches(cuda, direct, monkeypatch):
    if not direct:
        monkeypatch.setattr(private, "DIRECT_CALLS", {})
    out = torch.zeros(384, dtype=torch.int32, device=cuda)
    gpu = gpu_of(out.device)
    binary = private.packed(private.compile_for(source(), gpu.architecture, gpu.warp_size, {}), 0)
    statement, scope = private.launch_statement(private.unpacked(source(), binary), 0, "out, 7, None")
    exec(
        statement,
        scope,
        {"programs": 2, "stream": torch.cuda.current_stream().cuda_stream, "out": out.data_ptr()},
    )
    assert out.tolist() == [7] * 256 + [0] * 128


def test_a_user_s_launch_is_heard_only_meanwhile(cuda):
    out, heard = torch.zeros(128, dtype=torch.int32, device=cuda), []
    with private.on_each_launch(heard.append):
        source().fn[(1,)](out, 7, 128)
    source().fn[(1,)](out, 7, 128)
    assert len(heard) == 1
