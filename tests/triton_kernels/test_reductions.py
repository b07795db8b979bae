import math

import pytest
import torch

from compilebackend.passes.ir import values
from compilebackend.passes.ir.reducers import softmax_shift
from compilebackend.triton_kernels.plan.target import target_for
from compilebackend.triton_kernels.runtime.offline import compile_offline
from tests.triton_kernels.binaries import load_bits
from tests.triton_kernels.handmade import Loops, Memory

# Rows, their length, and whether a row is strided: persistent, looped, peeled, and both kinds of columns.
LAYOUTS = [(37, 50, False), (2, 40000, False), (3, 33001, False), (40, 9, True), (24, 2100, True)]


def matrix(cuda, rows, width, strided, dtype=torch.float32):
    x = torch.randn(rows, width, device=cuda).to(dtype)
    return x.t().contiguous().t() if strided else x


@pytest.mark.parametrize("layout", [*LAYOUTS, (5, 1, False)])
def test_every_reducer_matches_eager(cuda, layout):
    x = matrix(cuda, *layout)
    x[1, layout[1] // 2] = math.nan
    memory, loops = Memory(), Loops(x.shape[:1], x.shape[1:])
    row, column = loops.coords
    value = memory.load(x, row, column)
    one, nothing = values.const(1, x.dtype), values.const(-0.0, x.dtype)
    peak, total = (values.reduce("softmax", [value, one], which) for which in (0, 1))
    pairs = [
        (values.reduce("sum", [value]), x.sum(1)),
        (values.reduce("min", [value]), x.amin(1)),
        (values.reduce("max", [value > 2]), (x > 2).any(1)),
        (values.reduce("argmax", [value, values.index_value(column)], 1), x.argmax(1)),
        (values.reduce("welford", [one, value, nothing], 2) / x.shape[1], x.var(1, correction=0)),
        (values.apply("log", total) + softmax_shift(peak), x.logsumexp(1)),
    ]
    outputs = [torch.empty_like(wanted) for _, wanted in pairs]
    memory.run(loops.nest(*(memory.store(out, [row], pair[0]) for out, pair in zip(outputs, pairs))))
    torch.testing.assert_close(outputs, [wanted for _, wanted in pairs], equal_nan=True, rtol=1e-4, atol=1e-4)


def softmax_in_place(memory, x):
    loops = Loops(x.shape[:1], x.shape[1:])
    value = memory.load(x, *loops.coords)
    peak, total = (values.reduce("softmax", [value, values.const(1, x.dtype)], which) for which in (0, 1))
    result = values.apply("exp", value - softmax_shift(peak)) / total
    return loops.nest(memory.store(x, loops.coords, result, inner=True))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_later_pass_overwrites_its_input(cuda, layout):
    x, memory = matrix(cuda, *layout), Memory()
    wanted = x.softmax(1)
    memory.run(softmax_in_place(memory, x))
    torch.testing.assert_close(x, wanted, rtol=1e-5, atol=0)


@pytest.mark.parametrize("width", [4096, 32000])
def test_wide_rows_stay_in_registers(cuda, width):
    x, memory = matrix(cuda, 2, width, False, torch.bfloat16), Memory()
    wanted = x.softmax(1)
    report = compile_offline(memory.run(softmax_in_place(memory, x)), "sm_90")
    torch.testing.assert_close(x, wanted)
    assert report.plans[0].startswith("persistent") and load_bits(report) == {128}
    assert report.resident_warps >= 16 and not report.spilled_bytes


def test_an_empty_row_gives_the_identity(cuda):
    memory, loops, out = Memory(), Loops([3], [0]), torch.empty(3, device=cuda)
    value = memory.load(torch.ones(3, 4, device=cuda), *loops.coords)
    memory.run(loops.nest(memory.store(out, loops.coords[:1], values.reduce("prod", [value + 1]))))
    assert out.tolist() == [1, 1, 1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scans_carry_from_block_to_block(cuda, layout):
    x = matrix(cuda, *layout).mul(3).to(torch.int16)
    memory, loops = Memory(), Loops(x.shape[:1], x.shape[1:])
    value, sums, peaks = memory.load(x, *loops.coords), torch.empty_like(x), torch.empty_like(x)
    stores = [
        memory.store(out, loops.coords, values.scan(reducer, value), inner=True)
        for out, reducer in ((sums, "sum"), (peaks, "max"))
    ]
    memory.run(loops.nest(*stores))
    assert torch.equal(sums, x.cumsum(1).to(x.dtype)) and torch.equal(peaks, x.cummax(1).values)


@pytest.mark.parametrize("centres", [True, False])
@pytest.mark.parametrize(("rows", "width", "parts"), [(70, 300, 3), (2, 5000, 4)])
def test_one_pass_sums_along_both_axes(cuda, centres, rows, width, parts):
    x = matrix(cuda, rows, width, False)
    memory, loops = Memory(), Loops([rows], [width])
    value, out, sums = memory.load(x, *loops.coords), torch.empty_like(x), x.new_empty(parts, width)
    result = value - values.reduce("max", [value]) if centres else value + 1
    memory.run(
        loops.nest(
            memory.store(out, loops.coords, result, inner=True),
            memory.store(sums, [0, loops.coords[1]], result * value, inner=True, mode="partial"),
            parts=parts,
        )
    )
    wanted = x - x.amax(1, keepdim=True) if centres else x + 1
    torch.testing.assert_close((out, sums.sum(0)), (wanted, (wanted * x).sum(0)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("layout", "splits"),
    [
        ((1, 1 << 22, False), True),
        ((768, 4096, True), True),
        ((4096, 768, False), False),
        ((4, 999, False), False),
    ],
)
def test_only_reductions_that_leave_the_gpu_idle_are_split(layout, splits):
    x, memory, loops = matrix("meta", *layout), Memory(), Loops(layout[:1], layout[1:2])
    total = values.reduce("sum", [memory.load(x, *loops.coords)])
    nest = loops.nest(memory.store(x.new_empty(len(x)), loops.coords[:1], total))
    assert (target_for("sm_90").split_length(nest) is not None) == splits
