"""Matmuls through our own routine, with their epilogues, and the choice among the routes."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from compilebackend import pipeline
from compilebackend.cpu_kernels.llvm.host import Host
from compilebackend.cpu_kernels.products.product import Product
from compilebackend.cpu_kernels.routes import choice
from compilebackend.passes.ir.products import ProductShape
from tests.checking import check
from tests.cpu_kernels.products.conftest import calls, products

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize("dynamic", [False, True])
def test_bias_activation_and_residual_need_no_kernel(dynamic):
    def block(x, up, bias, down):
        return x + F.gelu(F.linear(x, up, bias)) @ down

    args = randn(3, 20, 40), randn(300, 40) / 6, randn(300), randn(300, 40) / 16
    assert len(products(check(block, *args, kernels=0, dynamic=dynamic, **CLOSE))) == 2


def test_one_program_serves_other_sizes_even_none():
    weight, bias = randn(24, 40), randn(24)
    layer = lambda x: F.linear(x, weight, bias).relu()
    compiled, first = torch.compile(layer, backend="cb", fullgraph=True), randn(50, 40)
    torch._dynamo.mark_dynamic(first, 0)
    for x in (first, randn(2, 40), randn(333, 40), randn(0, 40)):
        torch.testing.assert_close(compiled(x), layer(x), **CLOSE)


def test_a_result_that_others_read_is_not_overwritten():
    def fn(x, w):
        y = x @ w
        return y, y.relu(), (y * 2).half(), y.sum(1)

    check(fn, randn(50, 30), randn(30, 30), atol=1e-2, rtol=1e-3)


def test_an_epilogue_may_read_the_operands_and_memory_that_is_mutated_later():
    def fn(x, w, state):
        y = (x @ w) * x + state
        state.mul_(2)
        return y, (y @ w + state).relu_().add_(w[0])

    check(fn, randn(50, 30), randn(30, 30), randn(50, 30), **CLOSE)


def test_a_nest_that_reads_across_rows_stays_a_kernel():
    fn = lambda x, w, other: ((x @ w).t() + other, (x @ w.t()).flip(0) * 2)
    check(fn, randn(40, 30), randn(30, 30), randn(30, 40), **CLOSE)


def test_gradients_of_gated_and_batched_products():
    def fn(x, gate, up, c):
        y = F.silu(x @ gate) * (x @ up)
        return torch.baddbmm(c, y, y.mT, beta=0.5, alpha=0.1)

    args = randn(2, 12, 20), randn(20, 24) / 4, randn(20, 24) / 4, randn(12)
    assert len(products(check(fn, *(each.requires_grad_() for each in args), **CLOSE))) == 9


def test_bfloat16_is_summed_in_float32():
    args = (each.bfloat16() for each in (randn(20, 600), randn(24, 600) / 24, randn(24)))
    assert products(check(F.linear, *args, kernels=0))


def test_a_few_rows_are_a_kernel_whatever_the_size_of_the_weight():
    fn = lambda x, weight, bias: F.linear(x, weight, bias).relu()
    assert not calls(check(fn, randn(2, 600), randn(1000, 600) / 24, randn(1000), kernels=1, **CLOSE))


def test_an_update_to_a_weight_is_seen():
    layer, x = torch.nn.Linear(40, 24).requires_grad_(False), randn(20, 40)
    compiled = torch.compile(layer, backend="cb")
    compiled(x)
    layer.weight.data.mul_(2)
    torch.testing.assert_close(compiled(x), layer(x), **CLOSE)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
def test_the_route_follows_from_the_processor_and_the_sizes(monkeypatch):
    def on(cpu, *features):
        host = Host("x86_64-linux-gnu", cpu, frozenset(["avx2", "fma", "f16c", *features]))
        monkeypatch.setattr(choice, "this_host", lambda: host)
        large, layer = ProductShape(1, 2048, 2048, 2048, False), ProductShape(1, 128, 3072, 768, False)
        own = [not choice.library_is_faster(shape, torch.float32) for shape in (large, layer)]
        return [*own, *map(choice.has_routine, (torch.bfloat16, torch.int8, torch.float64))]

    assert on("znver3") == [True, True, True, True, False]
    assert on("skylake") == [False, True, True, True, False]
    assert on("sapphirerapids", "avx512bf16", "avx512vnni") == [False, True, False, False, False]


def test_the_blocks_of_a_loop_share_one_plan(monkeypatch):
    plans, plan = [], Product._plan
    monkeypatch.setattr(Product, "_plan", lambda *args: plans.append(args) or plan(*args))
    fn = lambda x, centres, weights: ((x @ centres.T) * weights[:, None]).softmax(1).amax(1)
    seen = check(fn, randn(4096, 8) / 4, randn(1024, 8), randn(4096), atol=1e-2, rtol=1e-4)
    assert calls(seen)[0].target.name == "cb_blocks" and 0 < len(plans) <= 2


def test_only_the_build_stage_compiles_a_product_and_its_epilogue(monkeypatch):
    scheduled, build = [], pipeline.build_routines
    monkeypatch.setattr(
        pipeline, "build_routines", lambda graph: scheduled.extend(graph.steps) or build(graph)
    )
    (built,) = products(check(lambda x, w: (x @ w).relu(), randn(8, 24), randn(24, 32), kernels=0, **CLOSE))
    (call,) = scheduled
    assert call.target.epilogue and not call.target.code
    assert len(built.code) == 2 and built.epilogue.kernel is None
