"""What AOTAutograd would lose of Dynamo's graph: modes, shared memory, the random stream and errors."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import compilebackend
from compilebackend import pipeline
from compilebackend.passes.diagnostics import CompilerWarning
from compilebackend.passes.rewrites import order
from tests.checking import check
from tests.fuzz.outcomes import assert_same_as_eager
from tests.hostile.conftest import moved

long = lambda *values: pytest.param(*values, marks=pytest.mark.long)
on_both = pytest.mark.parametrize("device", ["cpu", long("cuda")], indirect=True)


def same(program, compiles=True):
    """`program(wrap)` gives what a user would see. The generator must end where eager's does, too."""

    def outcome(wrap):
        torch.manual_seed(0)
        seen = program(wrap)
        return seen, torch.rand(2), torch.rand(2, device="cuda") if torch.cuda.is_initialized() else None

    with pipeline.observing() as seen:
        ours = outcome(torch.compile(backend="cb"))
    torch.testing.assert_close(ours, outcome(lambda fn: fn))
    assert seen or not compiles


def test_a_float32_island_has_a_float32_backward(device):
    def island(x, w):
        with torch.autocast(device, enabled=False):
            return x @ w

    def program(wrap):
        x, w = (torch.randn(shape).to(device).requires_grad_() for shape in ((6, 16), (16, 8)))
        with torch.autocast(device, torch.bfloat16):
            result = wrap(island)(x, w)
        return torch.autograd.grad(result, (x, w), torch.randn(6, 8).to(device))

    same(program)


@pytest.mark.parametrize("starts", [(1,), (None, 1, None, 30)], ids=["first", "later"])
@pytest.mark.parametrize("dynamic", [False, long(True)])
def test_two_storages_on_one_memory(device, starts, dynamic):
    fn = lambda a, b: a.copy_(b * 2)
    compiled = torch.compile(fn, backend="cb", dynamic=dynamic)

    def after(fn, start):
        memory = torch.arange(99.0).to(device)
        fn(
            memory[:40].clone() if start is None else torch.from_dlpack(memory[start : start + 40]),
            memory[:40],
        )
        return memory

    with pytest.warns(CompilerWarning, match="overlap with the others"):
        for start in starts:
            torch.testing.assert_close(after(compiled, start), after(fn, start))


def test_one_storage_as_two_dtypes():
    def program(wrap):
        words = torch.arange(12, dtype=torch.int32)
        wrap(lambda a, b: (a.add_(1), b.mul_(2)))(words[2:6], words.view(torch.int16)[8:12])
        return words

    with pytest.warns(CompilerWarning, match="overlap with the others"):
        same(program)


@pytest.mark.filterwarnings("error::compilebackend.passes.diagnostics.CompilerWarning")
def test_arrays_that_only_touch_or_are_only_read_stay_compiled():
    def program(wrap):
        array = np.arange(30, dtype="float32")
        parts = [torch.from_numpy(array[start : start + 10]) for start in (0, 10, 15)]
        return wrap(lambda a, b, c: a.add_(b * c))(*parts)

    same(program)


def test_writes_that_advance_no_version_are_guarded_also_after_a_restart():
    fn = lambda a, b: a.data.add_(1) * b
    hits = compilebackend.stats().get("cache_hits", 0)
    for _ in range(2):
        torch.compiler.reset()
        compiled, x = torch.compile(fn, backend="cb"), torch.ones(4)
        compiled(torch.ones(4), torch.ones(4))
        with warnings.catch_warnings(record=True):
            assert compiled(x, x.data).tolist() == [4.0] * 4
    assert compilebackend.stats()["cache_hits"] > hits


def test_memory_that_only_a_triton_kernel_writes(cuda):
    from tests.hostile.user_kernels import increment

    def fn(a, b):
        before = b + 0
        increment[(1,)](a, 8)
        return before + b

    def program(wrap):
        x, y, call = torch.zeros(8).to(cuda), torch.zeros(8).to(cuda), wrap(fn)
        return call(x, y), call(x, x.data)

    with pytest.warns(CompilerWarning, match="overlap with the others"):
        same(program)


def _adam(ps, gs):
    moments = [[torch.zeros_like(p) for p in ps] for _ in range(2)]
    steps = [torch.ones((), device=p.device) for p in ps]
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.1, "eps": 1e-8}
    torch._fused_adamw_(ps, gs, *moments, [], steps, **options, amsgrad=False, maximize=False)


WEIGHT = 0.25 if torch.__version__ >= "2.14" else [0.25] * 3  # earlier, Dynamo itself rewrites the first
LISTS = {
    "tied": lambda a, b, c: torch._foreach_lerp_([a, b, a], [c, c, c], WEIGHT),
    "chained": lambda a, b, c: torch._foreach_add_([a, b, c], [c, a, b]),
    "views": lambda a, b, c: torch._foreach_mul_([a[:3], a[1:], b], [2.0, 3.0, 4.0]),
    "fused": lambda a, b, c: _adam([a, a], [b, c]),
}


@pytest.mark.parametrize("name", ["tied", "chained", *map(long, ["views", "fused"])])
def test_lists_that_share_tensors_are_updated_in_order(device, name):
    fn = lambda *tensors: (LISTS[name](*tensors), tensors[0] + 1)[1]
    ours, theirs = (moved(torch.arange(12.0).view(3, 4).unbind(), each) for each in (device, "cpu"))
    ours = [each.clone() for each in ours]
    result = torch.compile(fn, backend="cb", fullgraph=True)(*ours)
    torch.testing.assert_close((result, ours), (fn(*theirs), list(theirs)), check_device=False)


def _augmented(w, keep):
    w.data *= keep


def _assigned(w, keep):
    w.data = w.data * keep


def _own_result(w, keep):
    w.data = w.data.mul_(keep).clamp_(-0.3, 0.3)


def _indexed(w, keep):
    w.data[keep == 0] = 0


def _assigned_then_written(w, keep):
    w.data = w.data * keep
    w.data += 1


def _written_then_assigned(w, keep):
    w.data += 1
    w.data = w.data * keep


@on_both
@pytest.mark.parametrize("first", [True, long(False)], ids=["before", "after"])
@pytest.mark.parametrize(
    "change",
    [
        _augmented,
        _assigned,
        *map(long, [_own_result, _indexed, _assigned_then_written, _written_then_assigned]),
    ],
)
def test_a_weight_changed_through_data(device, change, first):
    def program(wrap):
        layer, keep = nn.Linear(4, 4).to(device), torch.ones(4, 4).tril().to(device)
        old = layer.weight.detach()

        def masked(x):
            result = None if first else layer(x)
            change(layer.weight, keep)
            return (layer(x) if first else result).tanh()

        x, call = torch.randn(2, 4).to(device).requires_grad_(), wrap(masked)
        result = x @ layer.weight + call(x)
        return result, torch.autograd.grad(result.sum(), (x, layer.weight)), layer.weight, old

    swaps = change is _assigned and first and hasattr(torch.ops.aten, "shallow_copy_data_")
    compiles = change in (_augmented, _own_result, _indexed) or swaps
    with warnings.catch_warnings(record=True) as caught:
        same(program, compiles)
    assert any("uncompiled" in str(each.message) for each in caught) != compiles


def test_memory_is_written_before_data_replaces_it():
    def fn(x):
        x.mul_(2)
        x.data = x + 1

    def program(wrap):
        x = torch.ones(3)
        old = x[:]
        wrap(fn)(x)
        return x, old

    with pytest.warns(CompilerWarning, match="replaces `.data`"):
        same(program, compiles=False)


def test_inference_mode_is_entered_inside(device):
    def program(wrap):
        with torch.inference_mode():
            total = torch.zeros(3).to(device)

        def fn(x):
            with torch.inference_mode():
                return total.add_(x) * 2, total[1:]

        call = wrap(fn)
        results = [
            *call(torch.ones(3).to(device).requires_grad_()),
            *call(torch.ones(3).to(device).requires_grad_()),
        ]
        return results, [each.is_inference() for each in results]

    same(program)


def _unused(x):
    F.dropout(x, 0.5), torch.rand_like(x), torch.randn(20, device=x.device), torch.randperm(5)
    first = F.dropout(x * 2, 0.5)
    torch.multinomial(x.exp(), 2), torch.empty_like(x).uniform_(), F.rrelu(x, training=True)
    return first * torch.zeros_like(torch.rand_like(x)).cos() * torch.rand_like(x)


class _NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(torch.rand_like(x))
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        first, _, last = (torch.rand(30, device=grad.device) for _ in range(3))
        return grad * last * ctx.saved_tensors[0] + first


UNUSED = {
    "plain": _unused,
    "checkpoint": lambda x: checkpoint(_unused, x, use_reentrant=False).exp(),
    "for_the_backward": lambda x: _NoisyGradient.apply(x) * torch.rand_like(x),
    "branch": lambda x: torch.cond(x.sum() < 99, _unused, torch.sin, (x,)),
    "unused_branch": lambda x: (torch.cond(x.sum() < 99, torch.rand_like, torch.sin, (x,)), x * 2)[1],
}


@on_both
@pytest.mark.filterwarnings("error::compilebackend.passes.diagnostics.CompilerWarning")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["plain", *map(long, list(UNUSED)[1:])])
def test_unused_random_numbers_are_drawn_in_order(device, name, training):
    def program(wrap):
        x = torch.randn(30).to(device).requires_grad_(training)
        result = wrap(UNUSED[name])(x)
        return result, torch.rand(3, device=device), training and torch.autograd.grad(result.sum(), x)

    same(program)


def test_unused_random_numbers_may_be_fused():
    fn = torch.compile(lambda x: (F.dropout(x), x * 2)[1], backend="cb", options={"rng": "fused"})
    assert fn(torch.ones(3, requires_grad=True)).tolist() == [2.0] * 3


FILLS = (
    lambda x: x.normal_(),
    lambda x: x.uniform_(2, 3),
    lambda x: x.bernoulli_(0.4),
    lambda x: x.bernoulli_(torch.full_like(x, 0.3)),
    lambda x: x.exponential_(),
    lambda x: x.cauchy_(),
    lambda x: x.log_normal_(),
    lambda x: x.geometric_(0.2),
    lambda x: torch.ops.aten.random_(x, 7),
    lambda x: torch.ops.aten.random_(x, 3, None),
    lambda x: F.dropout(x.fill_(1), 0.5, inplace=True),
    torch.randn_like,
    lambda x: torch.bernoulli(x, 0.3),
)
VIEWS = {
    "slice": lambda x: x[:, 1:4],
    "permuted": lambda x: x.t(),
    "both": lambda x: (x * 2).t()[::2],
}


@on_both
@pytest.mark.parametrize(
    ("view", "dynamic"), [("slice", False), long("permuted", False), long("both", False), long("slice", True)]
)
def test_random_fills_of_strided_tensors(device, view, dynamic):
    fn = lambda x: [fill(VIEWS[view](x)) + 0 for fill in FILLS]
    assert_same_as_eager(fn, lambda: [(torch.zeros(9, 6).to(device),)], dynamic)


DROPPED = {
    "unused": lambda x, i: (x.index_select(0, i), x + 1)[1],
    "shape_only": lambda x, i: torch.zeros_like(x[i]) + x.sum(),
    "cropped_by_a_pad": lambda x, i: F.pad(x[i], (0, 0, 1, -1)),
    "cropped_from_a_cat": lambda x, i: torch.cat([x[i], x])[4:] * 2,
    "cropped_and_repeated": lambda x, i: x[i][:2].repeat(2, 1),
    "indexed_again": lambda x, i: x[i][i * 0],
    "overwritten": lambda x, i: x[i].fill_(1) * x.sum(),
    "scatter": lambda x, i: (x.index_add(0, i, x), x + 1)[1],
    "loss": lambda x, i: (F.cross_entropy(x, i), x + 1)[1],
    "division": lambda x, i: (i // (i - 9), x + 1)[1],
    "left_to_aten": lambda x, i: (F.multi_margin_loss(x, i), x + 1)[1],
    "assertion": lambda x, i: (torch._assert_async(i.max() < 9), x + 1)[1],
    "factorization": lambda x, i: (torch.linalg.cholesky((5.0 - i).diag()), x + 1)[1],
}


@pytest.mark.parametrize("training", [False, long(True)])
@pytest.mark.parametrize("name", [*list(DROPPED)[:4], *map(long, list(DROPPED)[4:])])
def test_an_operator_raises_though_its_result_is_dropped(name, training):
    x, good = torch.randn(4, 4, requires_grad=training), torch.tensor([0, 1, 2, 3])
    compiled = torch.compile(DROPPED[name], backend="cb", fullgraph=True)
    torch.testing.assert_close(compiled(x, good), DROPPED[name](x, good))
    for fn in (DROPPED[name], compiled):
        with pytest.raises((IndexError, RuntimeError)):
            fn(x, torch.tensor([0, 1, 2, 9]))


@pytest.mark.parametrize("training", [False, True])
def test_a_singular_matrix_raises(device, training):
    compiled = torch.compile(lambda x: torch.linalg.inv(x * 2) + 1, backend="cb", fullgraph=True)
    x = torch.eye(3, device=device, requires_grad=training)
    for _ in range(4):
        torch.testing.assert_close(compiled(x), x / 2 + 1)
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        compiled(torch.zeros_like(x, requires_grad=training))


def test_lookups_that_are_read_whole_are_not_stored():
    def fn(wide, narrow, ids):
        return torch.cat([F.pad(wide[ids], (1, 2)), narrow[ids]], 1).sum(0), wide[ids].t().flatten().exp()

    (seen,) = check(fn, torch.randn(9, 20), torch.randn(9, 5), torch.randint(9, (30,)))
    assert seen.program.listing.count("empty_cpu(") == 2


def test_a_custom_operator_that_lends_only_its_shape_is_checked():
    @torch.library.custom_op("hostile::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x.repeat(2)

    doubled.register_fake(lambda x: torch.empty_like(x))
    with pytest.raises(RuntimeError, match="does not match its fake kernel"):
        torch.compile(lambda x: x * len(doubled(x)), backend="cb")(torch.ones(3))


def test_an_unused_index_trips_a_device_assertion(simulator):
    compiled = torch.compile(DROPPED["unused"], backend="cb", options={"cudagraphs": "0"})
    with pytest.raises(Exception, match="index out of range"):
        compiled(*moved((torch.ones(4, 4), torch.tensor([0, 9])), "cuda"))
    simulator.reset_counts()


def test_a_graph_that_cannot_be_traced_runs_as_it_is(device, monkeypatch):
    def program(wrap):
        x = torch.randn(30).to(device).requires_grad_()
        result = wrap(lambda x: checkpoint(lambda x: F.dropout(x).exp(), x, use_reentrant=False))(x)
        return result, torch.autograd.grad(result.sum(), x)

    monkeypatch.setattr(order, "merge_duplicates", lambda graph: {}["planted"])
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="planted"):
        same(program)
    monkeypatch.delenv("CB_STRICT")
    torch.compiler.reset()
    with pytest.warns(CompilerWarning, match=r"test_tracing.py.*KeyError: 'planted'") as caught:
        same(program, compiles=False)
    assert sum(each.category is CompilerWarning for each in caught) == 1


def test_inputs_that_aot_autograd_refuses(monkeypatch):
    def program(wrap):
        x = torch.randn(6)
        return wrap(lambda a, b: a.mul_(2).sum() + b)(x, x.view(torch.int32)), x

    monkeypatch.delenv("CB_STRICT")
    with pytest.warns(CompilerWarning, match="uncompiled"):
        same(program, compiles=False)
