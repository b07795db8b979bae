"""Operands that a product computes slab by slab, and ATen's quantised products."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import rand, randint, randn

from compilebackend.cpu_kernels.llvm.host import Host, compiling
from compilebackend.cpu_kernels.products import routine
from compilebackend.cpu_kernels.products.problem import RegisterTile
from compilebackend.cpu_kernels.routes import matmul, operands
from compilebackend.passes.ir.steps import Call
from tests.checking import check
from tests.cpu_kernels.products.conftest import calls, products

aten = torch.ops.aten
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def int8(*shape):
    return randint(-128, 128, shape, dtype=torch.int8)


def int8_linear(x, weight, scales):
    return F.linear(x, weight.to(x.dtype)) * scales


def int4_linear(x, packed, scales):
    nibbles = torch.stack((packed & 15, packed >> 4), -1).view(len(packed), -1, 64)
    return F.linear(x, ((nibbles.to(x.dtype) - 8) * scales).flatten(1))


def int8_weights(outputs, depth):
    return int8(outputs, depth), rand(outputs) / 2000


def int4_weights(outputs, depth):
    return randint(256, (outputs, depth // 2), dtype=torch.uint8), rand(outputs, depth // 64, 1) / 100


def assert_never_written(seen, elements):
    made = [
        b
        for each in seen
        for s in each.graph.steps
        for b in (s.produces if isinstance(s, Call) else s.writes)
    ]
    assert made and all(each.bytes_hint < elements for each in made), [each.shape for each in made]


@pytest.mark.parametrize("rows", [3, 17])
@pytest.mark.parametrize(("linear", "weights"), [(int8_linear, int8_weights), (int4_linear, int4_weights)])
def test_a_dequantised_weight_is_never_written(linear, weights, rows):
    assert_never_written(check(linear, randn(rows, 832), *weights(211, 832), **CLOSE), 211 * 832)


def test_one_program_serves_any_rows_and_threads():
    weights, first, threads = int4_weights(1100, 448), randn(9, 448), torch.get_num_threads()
    compiled = torch.compile(int4_linear, backend="cb", fullgraph=True)
    torch._dynamo.mark_dynamic(first, 0)
    try:
        for x, count in ((first, 1), (randn(2, 448), 3), (randn(401, 448), 2), (randn(0, 448), 1)):
            torch.set_num_threads(count)
            torch.testing.assert_close(compiled(x, *weights), int4_linear(x, *weights), **CLOSE)
    finally:
        torch.set_num_threads(threads)


def test_a_square_result_is_transposed_back():
    assert products(check(lambda x, w: x @ (w / 500), randn(64, 300), int8(300, 64), **CLOSE))[0].prologue


@pytest.mark.parametrize("columns", [1, 9])
def test_the_weight_may_come_first(columns):
    seen = check(lambda w, x: ((w / 500) @ x).cumsum(0), int8(100, 300), randn(300, columns), **CLOSE)
    assert_never_written(seen, 100 * 300)


def test_batches_symbolic_sizes_and_odd_strides():
    fn = lambda x, cache, scales: x @ (cache[1:, :, 3::2] * scales)
    args = randn(2, 5, 150), int8(3, 150, 263), rand(2, 150, 1) / 500
    (product,) = products(check(fn, *args, dynamic=True, **CLOSE))
    assert product.prologue


@pytest.mark.parametrize(("linear", "weights"), [(int8_linear, int8_weights), (int4_linear, int4_weights)])
def test_the_gradient_reads_the_quantised_weight_too(linear, weights):
    seen = check(linear, randn(8, 320, requires_grad=True), *weights(200, 320), **CLOSE)
    assert [bool(each.prologue) for each in products(seen)] == [True, True]


def test_a_weight_is_read_as_it_was_when_it_was_converted():
    def fn(x, weight):
        wide = weight.float() / 500
        weight.add_(1)
        return x @ wide.T, x @ (weight / 500).T

    check(fn, randn(8, 300), int8(100, 300), **CLOSE)


def test_a_frozen_weight_stays_quantised():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.scales = (torch.nn.Parameter(x, False) for x in int8_weights(600, 512))

        def forward(self, x):
            return int8_linear(x, self.weight, self.scales)

    with torch.no_grad():
        (product,) = products(check(Layer(), randn(8, 512), options={"freeze": True}, **CLOSE))
    assert product.prologue


@pytest.fixture
def all_are_large(monkeypatch):
    from compilebackend import devices

    usual = devices._target(torch.device("cpu"))
    monkeypatch.setattr(devices, "_target", lambda device: dataclasses.replace(usual, wide_bytes=1 << 16))
    monkeypatch.setattr(operands, "MIN_BYTES", 0)


def test_a_norm_and_a_gather_run_inside_a_narrow_product(all_are_large):
    fn = lambda x, w, bias: F.linear(F.layer_norm(x, x.shape[1:]), w, bias).relu()
    seen = check(fn, randn(500, 400), randn(24, 400) / 20, randn(24), **CLOSE)
    assert_never_written(seen, 500 * 400)
    assert all(each.prologue and each.epilogue for each in products(seen))

    gather, table, weight = lambda table, rows, w: table[rows] @ w, randn(90, 100), randn(100, 24)
    assert products(check(gather, table, randint(90, (300,)), weight, kernels=0, **CLOSE))[0].prologue
    for fn in (gather, lambda table, rows, w: table[rows][:-1] @ w):
        with pytest.raises(IndexError):
            torch.compile(fn, backend="cb")(table, torch.arange(300).eq(299) * 90, weight)


def test_a_few_rows_read_a_plain_weight_in_place():
    fn = lambda x, w, bias: F.linear(x, w, bias).relu()
    check(fn, randn(16, 700), randn(301, 700) / 26, randn(301), **CLOSE)


@pytest.mark.parametrize("rows", [1, 19])
def test_int8_activations_are_multiplied_exactly(rows):
    a, b = int8(rows, 2050), int8(70, 2050)
    a[0], b[0] = -128, -128  # beyond float32's integers
    b[0, 0] = a[0, 0] = 127
    seen = check(lambda a, b: torch._int_mm(a, b.T) + 1, a, b)
    assert not calls(seen) if rows == 1 else products(seen)


@pytest.mark.long
@pytest.mark.parametrize(("feature", "instruction"), [("avx2", "vpmaddwd"), ("avxvnni", "vpdpwssd")])
def test_pairs_use_the_best_instruction(feature, instruction):
    host = Host("x86_64-linux-gnu", "x86-64-v3", frozenset(["avx2", "fma", feature]))
    with compiling(routine.source(torch.int32, RegisterTile.of(host), host), host) as (machine, module):
        assembly = machine.emit_assembly(module)
    assert instruction in assembly and "vpmulld" not in assembly


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float32), (9, torch.float32), (9, torch.bfloat16)])
def test_the_packed_operators_of_aten(rows, dtype):
    codes = aten._convert_weight_to_int4pack_for_cpu(randint(16, (192, 640), dtype=torch.int32), 1)
    weight, scales = int8_weights(192, 640)

    def fn(x, codes, groups, weight, scales):
        return aten._weight_int4pack_mm_for_cpu(x, codes, 64, groups), aten._weight_int8pack_mm(
            x, weight, scales
        )

    args = randn(rows, 640).to(dtype), codes, (randn(10, 192, 2) / 100).to(dtype), weight, scales.to(dtype)
    seen = check(fn, *args, **(CLOSE if dtype == torch.float32 else {"atol": 0.05, "rtol": 0.02}))
    assert_never_written(seen, 192 * 640)
    assert not calls(seen) if rows == 1 else len(products(seen)) == 2


def test_operands_that_eager_refuses_raise():
    x, (weight, scales) = randn(8, 64), int8_weights(32, 64)
    for args in ((x, weight, scales[1:]), (x[:, 16:], weight, scales), (x, int8(64, 32).T, scales)):
        for fn in (
            aten._weight_int8pack_mm,
            torch.compile(lambda *a: aten._weight_int8pack_mm(*a), backend="cb"),
        ):
            with pytest.raises(RuntimeError):
                fn(*args)


@pytest.mark.long
@pytest.mark.parametrize("form", ["int8", "int4", "activations"])
def test_the_models_that_torchao_makes(form):
    ao = pytest.importorskip("torchao.quantization")
    config = {
        "int8": ao.Int8WeightOnlyConfig,
        "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "activations": ao.Int8DynamicActivationInt8WeightConfig,
    }[form]()
    model = torch.nn.Sequential(torch.nn.Linear(512, 300)).requires_grad_(False)
    ao.quantize_(model, config)
    seen = check(lambda x: model(x), randn(8, 512), **CLOSE)
    assert_never_written(seen, 512 * 300)
    assert products(seen)[0].prologue


@pytest.mark.long
def test_the_tiles_of_avx512_read_the_same_slabs(monkeypatch):
    monkeypatch.setattr(matmul, "tile", lambda: RegisterTile(4, 16))
    fn = lambda x, packed, scales, a, b: (int4_linear(x, packed, scales), torch._int_mm(a, b))
    seen = check(fn, randn(37, 832), *int4_weights(211, 832), int8(35, 1030), int8(1030, 50), **CLOSE)
    assert [each.tile.lanes for each in products(seen)] == [16, 16]
