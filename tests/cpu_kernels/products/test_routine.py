"""The native routine against float64, at every edge of its tiles and blocks."""

import concurrent.futures
import itertools
import pickle
import random

import pytest
import torch

from compilebackend.cpu_kernels.llvm.host import Host, object_code, this_host
from compilebackend.cpu_kernels.products import routine
from compilebackend.cpu_kernels.products.problem import MAX_DEPTH, Form, Problem, RegisterTile, blocking
from compilebackend.cpu_kernels.products.product import Product, ResultType
from compilebackend.cpu_kernels.runtime.runs import Argument, Run

NATIVE = RegisterTile.of(this_host())
# LLVM splits wider vectors, so any host can check the tiles of AVX2 and AVX-512.
TILES = [RegisterTile(2, 8), RegisterTile(4, 16)]


def product(a, b, tile=NATIVE, **changes):
    rows, columns = a.shape[0], b.shape[1]
    problem = Problem(rows, columns, a.shape[1], *a.stride(), *b.stride(), columns)._replace(**changes)
    result = ResultType((rows, columns), (columns, 1), torch.float32)
    built = Product("cb_matmul", a.dtype, tile, problem, (result,)).built()
    return Run((built.launch([*map(Argument, range(3))], None),), "ttt")


def multiply(run, a, b, columns=None):
    memory = torch.full((len(a) + 1, columns or b.shape[1]), 7.0)
    run.load()(a, b, memory)
    assert memory[-1].eq(7).all()
    return memory[:-1]


def among_nans(rows, columns, layout, dtype=torch.float32):
    """A read outside the matrix would spoil the result."""
    if layout == "columns":
        return among_nans(columns, rows, "rows", dtype).t()
    step = 1 if layout == "rows" else 2
    memory = torch.full((rows + 2, step * columns + 5), torch.nan, dtype=dtype)
    return memory[1:-1, 3 : 3 + step * columns : step].normal_()


def prepacked(b, tile):
    padded = torch.nn.functional.pad(b, (0, -b.shape[1] % tile.columns))
    return padded.unflatten(1, (-1, tile.columns)).transpose(0, 1).contiguous()


def assert_is_product(actual, a, b):
    torch.testing.assert_close(actual.double(), a.double() @ b.double(), atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("tile", TILES)
def test_any_sizes_in_any_layouts(tile):
    choose = random.Random(0).choice
    for layouts in list(itertools.product(("rows", "columns", "gaps"), repeat=2)) * 12:
        rows = choose([*range(1, 15), 47, 49, 101])
        depth, columns = choose([1, 3, 4, 17, 255, 390, 771]), choose([1, 7, 16, 31, 33, 64, 300, 1030])
        a, b = among_nans(rows, depth, layouts[0]), among_nans(depth, columns, layouts[1])
        assert_is_product(multiply(product(a, b, tile), a, b), a, b)
        packed = product(a, b, tile, form=Form.PACKED_B, b_channel=tile.columns, b_column=depth)
        assert_is_product(multiply(packed, a, prepacked(b, tile), columns), a, b)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_are_widened(dtype):
    for layouts in itertools.product(("rows", "columns", "gaps"), repeat=2):
        a, b = among_nans(13, 301, layouts[0], dtype), among_nans(301, 43, layouts[1], dtype)
        assert_is_product(multiply(product(a, b), a, b), a, b)


@pytest.mark.parametrize(("rows", "columns"), [(100, 90), (2500, 40), (20, 1500)])
def test_the_result_is_the_same_for_any_number_of_threads(rows, columns):
    a, b = torch.randn(rows, 700), torch.randn(700, columns)
    run, before, results = product(a, b), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(multiply(run, a, b))
    finally:
        torch.set_num_threads(before)
    assert_is_product(results[0], a, b)
    assert all(torch.equal(results[0], other) for other in results)


def test_a_pickled_product_can_be_called_from_several_threads():
    inputs, b = torch.randn(8, 40, 300), torch.randn(300, 50)
    run = pickle.loads(pickle.dumps(product(inputs[0], b)))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_is_product(torch.stack(list(pool.map(lambda a: multiply(run, a, b), inputs))), inputs, b)


@pytest.mark.parametrize("threads", [1, 2, 6, 64])
def test_blocks_fit_their_memory_and_keep_the_threads_busy(threads):
    for tile, (rows, columns), channels, taps in itertools.product(
        TILES,
        ((128, 3072), (6272, 64), (512, 50257)),
        (64, 200, 2048),
        (1, 9, 49, 64),
    ):
        plan = blocking(Problem(rows, columns, channels, 0, 0, 0, 0, 0, taps=taps), tile, 4, threads)
        assert 0 < plan.block_channels * taps <= MAX_DEPTH
        assert plan.block_bytes <= 1 << 20
        assert plan.shares >= threads * 3 // 4


@pytest.mark.long
def test_it_compiles_for_other_processors():
    avx512 = frozenset(["avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"])
    for host in (
        Host("x86_64-linux-gnu", "x86-64-v4", avx512),
        Host("aarch64-linux-gnu", "generic", frozenset()),
    ):
        assert object_code(routine.source(torch.bfloat16, RegisterTile.of(host), host), host)
