import dataclasses
import pickle

import pytest
import torch
import triton

from compilebackend.passes.diagnostics import counters
from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Origin
from compilebackend.triton_kernels.build import build
from compilebackend.triton_kernels.plan.target import target_for
from tests.triton_kernels.handmade import Loops, Memory, launch


def row_sums(x, out, rows, width, stride):
    memory, loops = Memory(), Loops([rows], [width])
    total = values.reduce("sum", [memory.load(x, *loops.coords, strides=(stride, 1))])
    return Kernel((loops.nest(memory.store(out, loops.coords[:1], total)),))


def test_one_artifact_serves_every_size_and_alignment(cuda):
    data, out = torch.randn(9000, device=cuda), torch.empty(8, device=cuda)
    rows, width = sizes.symbol("rows", 4), sizes.symbol("width", 32)
    (artifact,) = build([row_sums(data, out, rows, width, width)], data.device)
    artifact = pickle.loads(pickle.dumps(artifact))
    for count, length, offset in [(4, 32, 0), (7, 32, 1), (3, 19, 0), (0, 32, 0), (2, 0, 0), (5, 1500, 3)]:
        x = data[offset : offset + count * length].view(count, length)
        launch(artifact, data[offset:].data_ptr(), out.data_ptr(), count, length)
        torch.testing.assert_close(out[:count], x.sum(1), rtol=1e-4, atol=1e-4)


def test_indices_widen_when_a_size_needs_it(cuda):
    memory, loops, out = Memory(), Loops([5]), torch.empty(5, dtype=torch.int64, device=cuda)
    position = values.index_value(loops.coords[0] * sizes.symbol("step", 16))
    (artifact,) = build([Kernel((loops.nest(memory.store(out, loops.coords, position)),))], out.device)
    for step in (16, 2**30, 2**40):
        launch(artifact, out.data_ptr(), step)
        assert out.tolist() == [i * step for i in range(5)]


def test_several_nests_share_a_launch(cuda):
    x, y = torch.randn(6, 9000, device=cuda), torch.randn(3000, device=cuda)
    sums, doubled, single = torch.empty(6, device=cuda), torch.empty_like(y), torch.empty((), device=cuda)
    memory, rows, flat, once = Memory(), Loops([6], [9000]), Loops([sizes.symbol("n", 2048)]), Loops([])
    total = values.reduce("sum", [memory.load(x, *rows.coords)])
    memory.run(
        flat.nest(memory.store(doubled, flat.coords, memory.load(y, *flat.coords) * 2)),
        once.nest(memory.store(single, [], memory.load(y, 7))),
        rows.nest(memory.store(sums, rows.coords[:1], total)),
        scalars=[3000],
    )
    torch.testing.assert_close((sums, doubled, single), (x.sum(1), y * 2, y[7]), rtol=1e-4, atol=1e-3)


def test_equal_kernels_compile_once(cuda):
    x, before = torch.empty(1, device=cuda), counters["kernels_compiled"]
    artifacts = build([row_sums(x, x.clone(), 3, width, 77) for width in (11, 12, 11, 13)], x.device)
    assert artifacts[0] is artifacts[2] is build([row_sums(x, x.clone(), 3, 11, 77)], x.device)[0]
    assert counters["kernels_compiled"] == before + 3


def test_the_source_quotes_the_user_s_line_as_a_comment(cuda):
    x = torch.empty(1, device=cuda)
    (nest,) = row_sums(x, x.clone(), 3, 5, 78).nests
    nest = dataclasses.replace(nest, origins=(Origin("aten.sum.default", "y = x.sum(\n\r  1)  # größe\\"),))
    (artifact,) = build([Kernel((nest,))], x.device)
    assert "# aten.sum.default  <-  y = x.sum(    1)  # größe" in artifact.source


def test_an_unknown_architecture_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"sm_80, .* sm_90, .* gfx942"):
        target_for("sm_9")


def test_an_artifact_loads_without_triton_s_cache(cuda, monkeypatch):
    x, out = torch.randn(3, 79, device=cuda), torch.empty(3, device=cuda)
    (artifact,) = build([row_sums(x, out, 3, 79, 79)], x.device)
    monkeypatch.setattr(triton, "compile", lambda *args: pytest.fail("it compiled again"))
    launch(pickle.loads(pickle.dumps(artifact)), x.data_ptr(), out.data_ptr())
    torch.testing.assert_close(out, x.sum(1))
