"""Whole programs: mutation, aliasing, graph breaks, symbolic sizes, devices, and the memory they reuse."""

import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from compilebackend import pipeline
from tests.checking import check

DTYPES = [torch.float64, torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.int32, torch.bool]


def compiled(fn, **keywords):
    return torch.compile(fn, backend="cb", **keywords)


def test_every_dtype_is_read_computed_and_written(device):
    tensors = [(torch.rand(3, 20, device=device) * 9).to(dtype) for dtype in DTYPES]
    check(lambda *xs: [(x * x + x, x.sum(1)) for x in xs], *tensors)


def test_results_alias_each_other_and_the_input_as_in_eager():
    def fn(x):
        y = x + 1
        return y, y[1:].t(), x[0]

    x = torch.zeros(3, 3)
    y, part, row = compiled(fn)(x)
    part.add_(1)
    row.add_(5)
    assert (y[:, 0].tolist(), x[:, 0].tolist()) == ([1, 2, 2], [5, 0, 0])


def test_inputs_that_overlap_are_mutated_in_order(device):
    def fn(a, b):
        a.mul_(2)
        return b.add_(1) + a

    ours, theirs = (torch.arange(9.0, device=device) for _ in range(2))
    torch.testing.assert_close((compiled(fn)(ours[:6], ours[3:]), ours), (fn(theirs[:6], theirs[3:]), theirs))


def test_both_sides_of_a_graph_break_are_compiled():
    def fn(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return (y * x).sum()

    x = torch.randn(9, requires_grad=True)
    with pipeline.observing() as seen:
        ours = torch.autograd.grad(compiled(fn)(x), x)
    torch.testing.assert_close(ours, torch.autograd.grad(fn(x), x))
    assert [bool(each.kernels) for each in seen] == [True] * 4


def test_one_graph_holds_work_for_several_devices(cuda):
    def fn(host, gpu, scale):
        return (gpu * scale + host.exp().to(gpu.device)).cpu().tanh()

    (each,) = check(
        fn, torch.randn(9), torch.randn(9, device=cuda), torch.tensor(2.0), fallbacks=["_to_copy"]
    )
    assert {kernel.device.type for kernel in each.kernels} == {"cpu", "cuda"}


class Block(nn.Module):
    def __init__(self, width=16, heads=2):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


@pytest.mark.parametrize(
    ("where", "shapes"),
    [
        ("cpu", [(3, 5), (2, 2), (2, 512), (512, 2), (17, 33), (64, 64)]),
        pytest.param("cpu", [(5, 3), (512, 512)], marks=pytest.mark.long),
        pytest.param("cuda", [(3, 5), (2, 2), (2, 512), (512, 2), (17, 33)], marks=pytest.mark.long),
    ],
)
def test_one_compile_serves_every_batch_and_length(where, shapes, request):
    block = Block().to(where if where == "cpu" else request.getfixturevalue("cuda"))
    fast = compiled(block, dynamic=True, fullgraph=True)
    with pipeline.observing() as seen:
        for shape in shapes:
            x = torch.randn(*shape, 16, device=where, requires_grad=True)
            seed = torch.randn_like(x) / x.numel() ** 0.5
            ours, theirs = (
                (y := f(x), torch.autograd.grad(y, [x, *block.parameters()], seed)) for f in (fast, block)
            )
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert [(bool(each.kernels), each.fallbacks) for each in seen] == [(True, [])] * 2


@pytest.mark.parametrize("gradient", [lambda y: torch.randn(8, 6).t(), lambda y: torch.ones(()).expand_as(y)])
def test_a_gradient_may_have_any_strides(gradient):
    x = torch.randn(6, 8, requires_grad=True)
    y = compiled(torch.sin)(x)
    seed = gradient(y)
    torch.testing.assert_close(torch.autograd.grad(y, x, seed)[0], seed * x.cos())


def test_hooks_may_lay_saved_tensors_out_anew():
    x = torch.randn(6, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous(), torch.t):
        y = compiled(torch.sin)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos())


def test_changing_a_saved_weight_before_the_backward_is_an_error():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8, requires_grad=True)
    y = compiled(layer)(x).sum()
    with torch.no_grad():
        layer.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_a_backward_overwrites_a_saved_activation_only_if_nothing_else_holds_it():
    fn = lambda x, w: F.gelu(x @ w)
    x, w = torch.randn(512, 16, requires_grad=True), torch.randn(16, 256)
    seed, kept = torch.randn(512, 256), []
    expected = torch.autograd.grad(fn(x, w), x, seed)
    with pipeline.observing() as seen:
        y = compiled(fn)(x, w)
        for retain in (True, True, False):
            torch.testing.assert_close(
                torch.autograd.grad(y, x, seed, retain_graph=retain), expected, atol=1e-3, rtol=1e-3
            )
    assert any(buffer.donor for kernel in seen[1].kernels for buffer in kernel.writes)

    def keep(tensor):
        kept.append((tensor.detach(), tensor.detach().clone()))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        y = compiled(fn)(x, w)
    torch.autograd.grad(y, x, seed)
    assert kept and all(torch.equal(*pair) for pair in kept)


def test_a_call_keeps_none_of_its_tensors():
    x = torch.randn(9)
    fast = compiled(lambda x: torch.special.hermite_polynomial_h(x.sin(), 2) + 1)
    fast(torch.randn(9))
    alive = [weakref.ref(x), weakref.ref(fast(x))]
    del x
    assert [ref() for ref in alive] == [None, None]


def test_a_program_survives_pickling():
    x = torch.randn(4, 9)
    (each,) = check(lambda x: x.softmax(-1) * torch.tensor([1.0, 2.0, 3.0] * 3), x)
    (result,) = pickle.loads(pickle.dumps(each.program)).load()([x])
    torch.testing.assert_close(result, x.softmax(-1) * torch.tensor([1.0, 2.0, 3.0] * 3))


@pytest.mark.parametrize("early", [False, True])
def test_the_backward_sees_a_mutated_input_as_the_forward_did(early):
    def fn(w, steps):
        if early:
            steps.add_(1)
        result = (w * (steps.t() + 1)).sin()
        if not early:
            steps.add_(1)
        return result

    check(fn, torch.randn(3, 5, requires_grad=True), torch.randn(5, 3))


def test_a_backward_ignores_an_autocast_around_it(device):
    fn = lambda x, w: (x.sin() @ w).sum(1).sin().sum()
    x, w = (torch.randn(32, 32, device=device, requires_grad=True) for _ in range(2))
    loss = compiled(fn)(x, w)
    with torch.autocast(device, torch.bfloat16):
        ours = torch.autograd.grad(loss, (x, w))
    torch.testing.assert_close(ours, torch.autograd.grad(fn(x, w), (x, w)), atol=1e-3, rtol=1e-3)


def test_a_returned_view_may_change_before_the_backward():
    layer, x, labels = nn.Linear(8, 8), torch.randn(2, 4, 8), torch.randint(8, (8,))

    def fn(x):
        logits = layer(x.flatten(0, 1)).view(2, 4, 8)
        return logits, F.cross_entropy(logits.view(-1, 8), labels)

    def gradient(f):
        logits, loss = f(x)
        logits.detach().div_(2)
        return torch.autograd.grad(loss, layer.weight)

    torch.testing.assert_close(gradient(compiled(fn)), gradient(fn))


def test_one_of_two_equal_results_is_mutated_by_a_custom_operator():
    @torch.library.custom_op("programs_test::increment", mutates_args=("x",))
    def increment(x: torch.Tensor) -> None:
        x.add_(1)

    def fn(x, w):
        first, second = x.max(1).values, x.max(1).values
        increment(first)
        return first * w + second

    check(fn, torch.randn(4, 5), torch.randn(4, requires_grad=True), fallbacks=["increment"])
