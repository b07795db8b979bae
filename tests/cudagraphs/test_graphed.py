"""`graphed` takes any pytree, tells signatures apart, and is differentiable."""

import collections
import contextlib
import copy
import dataclasses
import itertools
import pickle
import types

import numpy
import pytest
import torch
from torch import nn
from torch.utils import _pytree

from compilebackend import graphed
from tests.cudagraphs.models import WARM, WIDTH, batch, close, grads, mlp, randn, twins

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Registered:
    value: torch.Tensor
    label: str


_pytree.register_dataclass(Registered)


def test_any_pytree_goes_in_and_out(meter):
    @graphed
    def function(tree, *, scale, nothing=None):
        pair, record = tree["pair"], tree["more"][0]
        total = pair.left * scale + pair.right + record.value
        return {"z": Pair(total, [None, 3, 2.5]), "a": Registered(-total, record.label), "none": nothing}

    for _ in range(WARM):
        a, b, c = batch(), batch(), batch()
        found = function({"pair": Pair(a, b), "more": [Registered(c, "name")]}, scale=2)
        assert list(found) == ["z", "a", "none"] and found["none"] is None
        assert type(found["z"]) is Pair and found["z"].right == [None, 3, 2.5] and found["a"].label == "name"
        close([found["z"].left, found["a"].value], [a * 2 + b + c, -(a * 2 + b + c)])
    assert (meter.captures, meter.replays) == (1, 2)


def test_dicts_may_come_in_any_key_order(meter):
    fast = graphed(lambda named: torch.cat([named["a"] - named["b"], *named.values()]))
    for keys in ["ab", "ba"] * WARM:
        named = {key: batch() for key in keys}
        close(fast(named), fast.__wrapped__(named))
    assert meter.replays == 4


def test_a_hugging_face_model_trains(meter):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model, control = twins(lambda: transformers.LlamaForCausalLM(config).cuda())
    fast = graphed(model)
    for _ in range(WARM):
        meter.reset()
        ids = torch.randint(16, (2, 4), device="cuda")
        found, expected = fast(input_ids=ids, labels=ids), control(input_ids=ids, labels=ids)
        (found.loss + expected.loss).backward()
    assert type(found) is type(expected) and list(found) == list(expected)
    close([found.logits, grads(model)], [expected.logits, grads(control)])
    close(found.past_key_values.layers[0].keys, expected.past_key_values.layers[0].keys)
    assert meter.replays == 2


@pytest.mark.parametrize(
    "other",
    [
        lambda: (batch(5), 2),
        lambda: (randn(WIDTH, 4).T, 2),
        lambda: (batch(dtype=torch.float64), 2),
        lambda: (batch(), 3),
        lambda: (batch(), 2.0),
        lambda: (batch(), batch()),
    ],
    ids=["shape", "stride", "dtype", "value", "type", "structure"],
)
def test_each_signature_gets_its_own_recording(meter, other):
    fast = graphed(lambda x, y: (x * y).tanh())
    for _ in range(WARM):
        for args in [(batch(), 2), other()]:
            close(fast(*args), fast.__wrapped__(*args))
    assert meter.captures == 2


def test_one_tensor_passed_twice_is_another_signature(meter):
    fast = graphed(lambda x, y: x.add_(1) * y)
    for same in [True, False] * WARM:
        x, y = batch(), batch()
        expected = (x + 1) * (x + 1 if same else y)
        close(fast(x, x if same else y), expected)
    assert meter.captures == 2


@contextlib.contextmanager
def switched(change):
    change(True)
    try:
        yield
    finally:
        change(False)


@pytest.mark.parametrize(
    "setting",
    [
        lambda model: switched(model.train),
        lambda _: torch.autocast("cuda", torch.bfloat16),
        lambda _: switched(lambda on: torch.set_float32_matmul_precision("high" if on else "highest")),
        lambda _: switched(lambda on: torch.use_deterministic_algorithms(on, warn_only=True)),
    ],
    ids=["train", "autocast", "tf32", "deterministic"],
)
@torch.no_grad()
def test_each_setting_gets_its_own_recording(meter, setting):
    model = nn.Sequential(mlp(), nn.Dropout()).eval()
    fast = graphed(model)
    for _ in range(WARM):
        for context in (contextlib.nullcontext(), setting(model)):
            with context:
                x, state = batch(), torch.cuda.get_rng_state()
                found = fast(x)
                torch.cuda.set_rng_state(state)
                close(found, model(x))
    assert meter.captures == 2


def test_autocast_sees_updated_weights(meter):
    model, control = twins()
    fast = graphed(model)
    for _ in range(WARM + 1):
        x = batch()
        for function, owner in ((fast, model), (control, control)):
            with torch.autocast("cuda", torch.bfloat16):
                function(x).float().sum().backward()
            owner[0].weight.detach().mul_(0.5)
        close(grads(model), grads(control))
    assert meter.captures == 2


def test_python_runs_only_at_warm_up_and_capture(meter):
    calls = itertools.count()

    @graphed
    def function(x):
        next(calls)
        return x + 1

    for _ in range(6):
        function(batch())
    assert (next(calls), meter.replays) == (3, 4)


SCALE = 2.0


def scaled(x):
    return x * SCALE


@pytest.mark.parametrize(
    "change",
    [
        "globals()['SCALE'] = -SCALE",
        "model[1].p = 0.0",
        "model[0].forward = torch.sin",
        "given.negative_slope = 0.5",
        "options.act = torch.cos",
        "options.shifts[0] = 3",
        "options.shifts.append(3)",
        "options.named['bias'] = batch()",
        "options.norm.eps = 0.5",
        "options.table[1] = 5",
    ],
)
@torch.no_grad()
def test_a_changed_python_value_is_noticed(meter, change):
    model, given = nn.Sequential(mlp(), nn.Dropout(1.0)), nn.LeakyReLU()
    norm, bias = nn.LayerNorm(WIDTH, device="cuda"), batch()
    options = types.SimpleNamespace(act=torch.tanh, shifts=[1], named={"bias": bias}, norm=norm)
    options.table = numpy.ones(2)

    def function(x, last):
        y = model(x) + model[0](x) + scaled(x) + sum(options.shifts) + options.named["bias"]
        return last(options.norm(options.act(y))) * options.table.sum()

    fast = graphed(function)
    for statement in "", change:
        exec(statement)
        meter.reset()
        for _ in range(WARM):
            x = batch()
            close(fast(x, given), function(x, given))
        assert meter.replays == WARM - 2


def test_an_optimizer_follows_its_learning_rate(meter):
    weight = torch.zeros(4, device="cuda", requires_grad=True)
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], lr=1.0)
    step = graphed(lambda: optimizer.step())
    for rate in [1.0] * WARM + [0.5] * WARM + [1.0]:
        optimizer.param_groups[0]["lr"] = rate
        step()
    close(weight, torch.full((4,), -1.5 * WARM - 1))
    assert (meter.captures, meter.replays) == (2, 2 * (WARM - 2) + 1)


def test_a_hook_that_keeps_a_log_goes_on_running(meter):
    model, log = mlp(), []
    model[1].register_forward_hook(lambda _module, _inputs, output: log.append(output.shape))
    fast = graphed(model)
    for _ in range(3 * WARM):
        fast(batch())
    assert len(log) == 3 * WARM and meter.skips == {"Python side effect"}


def test_closure_tensors_are_read_in_place_and_get_gradients(meter):
    weight = batch(requires_grad=True)
    fast = graphed(lambda x: (x * weight).tanh())
    for _ in range(WARM + 1):
        x = batch()
        close(*(torch.autograd.grad(f(x).sum(), weight) for f in (fast, fast.__wrapped__)))
        weight.detach().mul_(0.5)
    assert meter.captures == 2


@pytest.mark.parametrize("order", [2, 3])
def test_higher_derivatives_are_eagers(meter, order):
    def derivatives(function, model, x):
        torch.manual_seed(1)
        value = function(x.sin(), x)[0].square().sum()
        function(x * 2, x)  # which must not overwrite the first call's activations
        for _ in range(order - 1):
            value = torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
        return torch.autograd.grad(value, [x, *model.parameters()])

    model = nn.Sequential(mlp(), nn.Dropout())
    function = lambda a, b: (model(a) * b, a.exp())
    fast = graphed(function)
    for _ in range(WARM):
        meter.reset()
        x = batch(requires_grad=True)
        close(derivatives(fast, model, x), derivatives(function, model, x))
    assert meter.replays == 3  # both forwards, and the last backward


def test_unused_inputs_and_outputs_give_no_gradient(meter):
    fast = graphed(lambda a, b, c: (a.tanh(), b.exp(), a.argmax(), a.detach() + 1))
    for _ in range(WARM):
        a, b, c = (batch(requires_grad=True) for _ in range(3))
        found = fast(a, b, c)
        found[0].sum().backward()
        assert [t.requires_grad for t in found] == [True, True, False, False]
        close([a.grad, b.grad, c.grad], [1 - a.tanh() ** 2, None, None])
    assert meter.captures == 2


@pytest.mark.parametrize("written", [0, 1])
def test_autograd_follows_a_write_to_results_that_share_memory(meter, written):
    def function(x):
        y = x * 2
        return y[:-1], y[1:]

    def gradient(function, x):
        results = function(x)
        results[written].mul_(3)
        return torch.autograd.grad(results[1 - written].sum(), x)

    fast = graphed(function)
    for _ in range(WARM):
        x = batch(requires_grad=True)
        close(gradient(fast, x), gradient(function, x))
    assert meter.captures == 2


def test_an_autograd_function_may_take_a_parameter(meter):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            return None, grad * ctx.saved_tensors[0]

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(batch())

        def forward(self, x):
            return Scale.apply(x, self.weight)

    model = Model()
    fast = graphed(model)
    for _ in range(WARM):
        x = batch()
        close(torch.autograd.grad(fast(x).sum(), model.weight)[0], x)
    assert meter.captures == 2


def test_checkpointing_inside_the_function_gives_eagers_gradients(cuda):
    model, control = twins()
    fast = graphed(lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False))
    for _ in range(WARM + 1):
        x = batch()
        (fast(x).sum() + control(x).sum()).backward()
        close(grads(model), grads(control))


def test_parameter_hooks_run_once_for_each_backward(meter):
    model, seen = mlp(), []
    model[0].weight.register_hook(lambda grad: seen.append(None) or grad * 0)
    fast = graphed(model)
    for _ in range(WARM + 1):
        fast(batch()).sum().backward()
    assert len(seen) == WARM + 1 and not model[0].weight.grad.any() and meter.captures == 2


def test_cpu_tensors_just_call_the_function(meter):
    model = nn.Linear(2, 2)
    fast, x = graphed(model), torch.randn(2)
    for _ in range(WARM):
        close(fast(x), model(x))
    assert (meter.captures, meter.skips) == (0, set())


def test_a_graphed_module_stands_in_for_the_module(cuda):
    model = mlp()
    fast = graphed(model)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert list(map(id, fast.parameters())) == list(map(id, model.parameters()))
    assert not fast.eval().training and not model.training
    x = batch()
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        close(other(x), model(x))


def test_a_method_may_be_decorated(meter):
    class Model(nn.Linear):
        @graphed
        def forward(self, x):
            return super().forward(x).tanh()

    models = [Model(WIDTH, 2, device="cuda") for _ in range(2)]
    for model in models * WARM:
        x = batch()
        close(model(x), nn.functional.linear(x, model.weight, model.bias).tanh())
    assert meter.captures == 2


def test_graphed_functions_may_nest(meter):
    inner = graphed(lambda x: x.tanh())
    outer = graphed(lambda x: inner(x) * 2)
    for _ in range(WARM):
        x = batch()
        close([inner(x), outer(x)], [x.tanh(), x.tanh() * 2])
    assert meter.captures == 2


def test_only_callables_are_taken():
    with pytest.raises(TypeError, match="function or a module"):
        graphed(3)
