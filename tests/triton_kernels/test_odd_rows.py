"""Rows of odd length are read and written in whole vectors between their ragged ends."""

import torch

from compilebackend.triton_kernels.runtime.offline import compile_offline
from tests.checking import check
from tests.triton_kernels.binaries import ARCHITECTURE, load_bits


def test_a_long_odd_row_moves_128_bits_at_a_time(cuda):
    x = torch.randn(9, 8209).bfloat16()
    x[torch.arange(9), torch.tensor([0, 1, 2, 3, 4, 8192, 8200, 8207, 8208])] = 9  # in the heads and tails
    (compiled,) = check(lambda x: (x.log_softmax(-1), x.argmax(-1)), x.to(cuda), kernels=1)
    used = compile_offline(compiled.kernels[0], ARCHITECTURE)
    assert "tl.multiple_of" in used.source and 128 in load_bits(used) and "st.global.v4" in used.assembly
