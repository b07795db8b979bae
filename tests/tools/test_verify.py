"""CB_VERIFY names the first wrong kernel, and stays silent on right ones."""

import re
import runpy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from compilebackend import stats
from compilebackend.passes.diagnostics import CompilerError
from compilebackend.passes.ir import values
from compilebackend.verify.reference import Excerpt
from tests.fuzz.planting import planted


def verifying(fn, dynamic=None, **options):
    return torch.compile(
        fn, backend="cb", fullgraph=True, dynamic=dynamic, options={"verify": True, **options}
    )


@pytest.fixture
def comparisons():
    with mock.patch.object(
        Excerpt, "wrong_elements", autospec=True, side_effect=Excerpt.wrong_elements
    ) as spy:
        yield spy


def layers(x, weight):
    called = torch.special.hermite_polynomial_h(x.sin(), 2)
    squashed = (called * weight).tanh()
    return torch.special.hermite_polynomial_h(squashed, 2).tanh()


def test_a_planted_miscompile_is_named_and_reproduced(device, tmp_path, capsys):
    arguments = torch.randn(6, 20, device=device), torch.randn(20, device=device)
    with planted("tanh", lambda value: value * 1.01):
        with pytest.raises(CompilerError) as raised:
            verifying(layers, dump=tmp_path)(*arguments)
        report = str(raised.value)
        assert "in the kernel cb_mul_tanh." in report
        assert "Operators: aten.mul.Tensor, aten.tanh.default\n" in report
        assert re.search(r"test_verify.py:\d+: squashed = ", report) and "x.sin()" not in report
        script = report.rpartition("python ")[2]
        assert script.startswith(str(tmp_path))
        with pytest.raises(CompilerError, match="cb_mul_tanh"), mock.patch("tempfile.tempdir", str(tmp_path)):
            runpy.run_path(script)
    runpy.run_path(script)
    assert capsys.readouterr().out == "cb agrees with ATen\n"


def test_one_wrong_element_in_a_backward_is_found(tmp_path):
    x = torch.rand(40, 33)
    x[39, 32] = 2
    with planted("cos", lambda value: values.where(value < 0, -value, value)):
        y = verifying(lambda x: x.sin().sum(), dump=tmp_path)(x.requires_grad_())
        with pytest.raises(CompilerError, match=r"1 of the 1320 elements.*at \[39, 32\]"):
            y.backward()


def test_a_wrong_copy_for_a_library_call_is_found(tmp_path):
    with planted("exp", lambda value: value + 1), pytest.raises(CompilerError, match=r"aten\.exp"):
        verifying(lambda x: x.exp()[:, ::2].mode().values, dump=tmp_path)(torch.randn(5, 12))


def test_a_wrong_update_in_place_is_found(tmp_path):
    def fn(cache, position, row):
        cache[position] = row.exp()

    with planted("exp", lambda value: value + 1), pytest.raises(CompilerError, match=r"aten\.index_put"):
        verifying(fn, dump=tmp_path)(torch.zeros(9, 4), torch.tensor([3]), torch.randn(1, 4))


@pytest.mark.parametrize("dtype, dynamic", [(torch.float32, True), (torch.bfloat16, False)])
def test_right_training_steps_pass_and_only_the_first_is_compared(comparisons, dtype, dynamic):
    def step(x, weight, labels, seen):
        hidden = F.dropout(F.layer_norm(x @ weight, weight.shape[1:]).relu(), 0.2)
        seen.add_(hidden.argmax(1).sum())
        return F.cross_entropy(hidden * 3, labels)

    def run(fn):
        torch.manual_seed(0)
        x, weight = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((24, 16), (16, 20)))
        loss = fn(x, weight, torch.arange(24) % 20, seen := torch.tensor(0))
        return loss, seen, torch.autograd.grad(loss, (x, weight))

    compiled = verifying(step, dynamic)
    watched, count = run(compiled), comparisons.call_count
    operators = {str(node.target) for call in comparisons.call_args_list for node in call.args[0].graph.nodes}
    assert {"aten.argmax.default", "aten.native_layer_norm_backward.default"} <= operators
    torch.testing.assert_close(run(compiled), watched, rtol=0, atol=0)
    assert comparisons.call_count == count


def test_constants_branches_and_sizes_from_data_are_followed(comparisons):
    def fn(x):
        scaled = x * torch.tensor([1.0, 2.0, 3.0]) + torch.tensor(0.5)
        chosen = torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (scaled,))
        return chosen[chosen > 0].exp().sum(), torch.fft.fft(chosen).real + 1

    x = torch.randn(7, 3)
    torch.testing.assert_close(verifying(fn)(x), fn(x))
    assert comparisons.call_count >= 4


def test_rounding_that_flips_a_comparison_is_no_fault(comparisons):
    def fn(x):
        return (x.exp().log() > x).float(), (x.half() * 300).square() / 9e4

    x = torch.randn(500)
    assert not torch.equal(verifying(fn)(x)[0], fn(x)[0])
    assert comparisons.call_count == 2


def test_later_calls_replay_as_cuda_graphs(cuda, comparisons):
    compiled, x = verifying(lambda x: x.exp() + 1, cudagraphs="strict"), torch.randn(9, device=cuda)
    before = stats()["replays"]
    for _ in range(5):
        torch.testing.assert_close(compiled(x), x.exp() + 1)
    assert comparisons.call_count == 1 and stats()["replays"] > before
