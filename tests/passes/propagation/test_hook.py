"""The hook reaches cb's compiles and no others."""

import pytest
import torch
from torch import Tensor

from compilebackend.backend import backend
from compilebackend.frontend import hook
from compilebackend.passes.diagnostics import CompilerWarning
from compilebackend.passes.propagation import propagator


def twice(x: Tensor) -> Tensor:
    return x * 2


@pytest.mark.parametrize("other", ["eager", "aot_eager"])
def test_other_backends_are_not_helped(operators, other):
    op, x = operators.custom(twice), torch.ones(2)
    assert torch.compile(lambda x: op(x), backend=backend, fullgraph=True)(x).tolist() == [2, 2]

    with pytest.raises(Exception, match="no fake impl registered"):
        torch.compile(lambda x: op(x), backend=other, fullgraph=True)(x)


def test_other_backends_get_no_twin_operators(operators):
    op = operators.define("double_(Tensor(a!) x) -> Tensor(a!)", lambda x: x.mul_(2), Meta=lambda x: x)
    assert torch.compile(lambda x: op(x), backend="cb", fullgraph=True)(torch.ones(2)).tolist() == [2, 2]

    with pytest.raises(Exception, match="alias annotations"):
        torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True)(torch.ones(2))


def test_a_bad_setting_is_still_reported():
    with pytest.raises(Exception, match="ValueError: cb has no option 'colour'"):
        torch.compile(twice, backend="cb", options={"colour": 1})(torch.ones(2))


def test_installing_again_changes_nothing():
    before = torch._dynamo.output_graph.OutputGraph.__init__
    hook.install(backend)
    assert torch._dynamo.output_graph.OutputGraph.__init__ is before


def test_a_moved_name_is_reported_once_and_compiling_goes_on(monkeypatch, recwarn):
    monkeypatch.delattr(propagator, "instrument")
    for size in (2, 3):
        assert torch.compile(twice, backend="cb", dynamic=False)(torch.ones(size)).tolist() == [2] * size
    with monkeypatch.context() as patch:
        patch.delattr(torch._dynamo.output_graph, "OutputGraph")
        hook.install(backend)
    assert [
        "has moved a private name" in str(w.message) for w in recwarn if w.category is CompilerWarning
    ] == [True]


def test_resetting_the_compiler_forgets_what_was_inferred(operators):
    copies = [2]
    op = operators.define("tiled(Tensor x) -> Tensor", lambda x: x.repeat(copies[0]))
    for copies[0] in (2, 3):
        torch.compiler.reset()
        assert torch.compile(lambda x: len(op(x)) * x, backend="cb")(torch.ones(1)).item() == copies[0]
