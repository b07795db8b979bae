"""The last vector of a loop touches nothing beyond its tensor."""

import pytest
import torch

from compilebackend import pipeline
from compilebackend.cpu_kernels import build
from tests.cpu_kernels.handmade import AVX2, SSE2, runnable
from tests.fences import fenced


def with_gaps(pairs, triples, fours):
    return pairs.amax(1), triples.amax(1), fours.amax(1), fours.flip(0)[:, 1] + 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("host", [AVX2, pytest.param(SSE2, marks=pytest.mark.long)], ids=["avx2", "sse2"])
def test_loads_with_gaps_stay_inside(host, dtype, monkeypatch):
    host = runnable(host)
    monkeypatch.setattr(build, "this_host", lambda: host)
    compiled = torch.compile(with_gaps, backend="cb", fullgraph=True, dynamic=False)
    for rows in (10, 15):
        args = [torch.randint(100, (rows, step)).to(dtype) for step in (2, 3, 4)]
        with pipeline.observing() as seen:
            for at_the_end in (True, False):
                actual = compiled(*(fenced(each, at_the_end) for each in args))
                torch.testing.assert_close(actual, with_gaps(*args))
        assert seen[0].kernels and not seen[0].fallbacks


NARROWINGS = [(torch.float32, torch.bfloat16), (torch.int64, torch.int32), (torch.int32, torch.uint8)]


@pytest.mark.parametrize("wide, narrow", NARROWINGS, ids=str)
def test_a_narrowed_store_of_one_lane_leaves_its_neighbours(wide, narrow):
    def fill(targets, sources):
        for target, source in zip(targets, sources):
            target[:, :-8] = (source * 3).to(narrow)

    lengths = (9, 17, 33, 65)
    sources = [torch.randint(50, (5, length)).to(wide) for length in lengths]
    ours, theirs = ([torch.full((5, length + 8), 7, dtype=narrow) for length in lengths] for _ in range(2))
    with pipeline.observing() as seen:
        torch.compile(fill, backend="cb", fullgraph=True)(ours, sources)
    fill(theirs, sources)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert seen[0].kernels and not seen[0].fallbacks
