"""What the rewrites and the lowering assume of torch's private names. Each test is named for one."""

import pytest
import sympy
import torch
from torch._functorch import config, partitioners
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from compilebackend.torch_private import (
    decompositions,
    fakes,
    grad_state,
    higher_order,
    operators,
    tensors,
    trees,
)
from compilebackend.torch_private.partitioner import min_cut
from compilebackend.torch_private.registrations import is_composite

aten = torch.ops.aten
PLAIN = torch.ones(2), torch.ones(2)

_library = torch.library.Library("cb_private", "DEF")
_library.define("fill(Tensor x, Tensor(a!) out) -> ()", tags=[torch.Tag.needs_contiguous_strides])
_library.define("read(Tensor x) -> Tensor")


def dynamo_targets(fn, *args):
    seen = []
    torch.compile(fn, backend=lambda module, _: seen.extend(module.graph.nodes) or module)(*args)
    return [node.target for node in seen if node.op == "call_function"]


def test_an_overload_has_a_name_and_a_schema():
    op = aten.add.Tensor
    assert isinstance(op, operators.OpOverload) and isinstance(aten.add, operators.OpOverloadPacket)
    assert isinstance(torch.ops.higher_order.cond, operators.HigherOrderOperator)
    assert (operators.name_of(op), operators.name_of(torch.add)) == ("add", "")
    assert operators.schema_of(aten.add_.Tensor).is_mutable
    named = operators.by_name(op, (1,), {"other": 2})
    assert list(named.items()) == [("self", 1), ("other", 2), ("alpha", 1)]
    assert operators.as_called(op, named) == ((1, 2), {"alpha": 1})


def test_pytrees_flatten_map_and_rebuild():
    leaves, shape = trees.tree_flatten(tree := {"a": [1, 2.0], "b": (3,)})
    assert leaves == trees.tree_leaves(tree) == [1, 2.0, 3] and trees.tree_unflatten(leaves, shape) == tree
    assert trees.tree_map(str, [1]) == ["1"] and trees.tree_map_only(int, str, [1, 2.0]) == ["1", 2.0]


def test_real_tensors_escapes_the_fake_mode_and_every_other():
    class Refusing(fakes.TorchDispatchMode):
        def __torch_dispatch__(self, *_, **__):
            raise AssertionError("a mode saw the operator")

    with fakes.FakeTensorMode() as mode:
        fake = torch.ones(2)
        with Refusing(), fakes.real_tensors():
            assert torch.ones(2).tolist() == [1, 1]
    assert isinstance(fake, fakes.FakeTensor) and fakes.detect_fake_mode([fake]) is mode


def test_storage_id_tells_the_views_of_a_fake_tensor():
    with fakes.FakeTensorMode():
        x, y = torch.ones(4), torch.ones(4)
        assert tensors.storage_id(x[1:]) == tensors.storage_id(x) != tensors.storage_id(y)


def test_is_zero_tensor_is_about_memory_and_not_values():
    assert tensors.is_zero_tensor(torch._efficientzerotensor(2)) and not tensors.is_zero_tensor(
        torch.zeros(2)
    )


def test_decompositions_are_found_by_overload():
    x = torch.randn(3)
    torch.testing.assert_close(decompositions.decomposition_table[aten.silu.default](x), aten.silu(x))
    assert is_composite(aten.linear.default) and not is_composite(aten.mm.default)
    assert decompositions.is_dispatched(aten.add.Tensor) and not decompositions.is_dispatched(aten.add.int)


def test_undecomposed_records_the_operator_s_own_backward():
    loss = decompositions.undecomposed(aten.multi_margin_loss.default)
    assert (
        "MultiMarginLoss" in loss(torch.ones(2, 3, requires_grad=True), torch.tensor([0, 1])).grad_fn.name()
    )


def test_the_rules_for_resizing_are_eager_s():
    x = torch.ones(1, 2, 5, 7).contiguous(memory_format=torch.channels_last)
    expected = torch.nn.functional.interpolate(x, scale_factor=1.5).shape[2:]
    assert decompositions.upsample_compute_output_size(x.shape, None, [1.5, 1.5]) == list(expected)
    assert decompositions.suggest_memory_format(x) is torch.channels_last


def test_the_python_printer_gives_text_that_python_evaluates():
    text = decompositions.PythonPrinter().doprint(sympy.Max(sympy.Symbol("n", integer=True), 3))
    assert eval(text, {"n": 5}) == 5


def test_dynamo_spells_data_and_inference_mode_with_these_targets():
    def fn(x):
        with torch.inference_mode():
            return x.data

    expected = [grad_state.ENTER_INFERENCE_MODE, grad_state.DATA_ATTRIBUTE, grad_state.EXIT_INFERENCE_MODE]
    assert dynamo_targets(fn, torch.ones(2)) == expected


def test_versions_kept_hides_a_write():
    with grad_state.versions_kept((x := torch.ones(2),)):
        assert grad_state.is_written(x.add_(1))
    assert not grad_state.is_written(x)


def test_a_functional_tensor_gives_up_its_tensor_and_its_storage():
    with FunctionalTensorMode():
        x, y = (FunctionalTensor.to_functional(each) for each in PLAIN)
        view = x[1:]
    storage = grad_state.functional_storage
    assert storage(view) == storage(x) != storage(y) and storage(PLAIN[0]) is None
    assert grad_state.unwrapped(x) is PLAIN[0]


def test_a_mutating_operator_s_views_are_described_by_their_bases():
    op = torch.ops.cb_private.fill.default
    assert higher_order.wants_contiguous(op) and not higher_order.wants_contiguous(
        torch.ops.cb_private.read.default
    )
    names, types = higher_order.get_mutable_args(op)
    spellings = {
        higher_order.SliceViewInfo: {"slice_dim": 0, "slice_start": 1, "slice_end": 2},
        higher_order.AsStridedViewInfo: {"size": (1,), "stride": (1,), "storage_offset": 1},
    }
    for kind, fields in spellings.items():
        given = {f"_out_{name}": value for name, value in {"base_index": 0, **fields}.items()}
        view = higher_order.read_view_information_from_args(names, types, given, PLAIN)["out"]
        assert isinstance(view, kind) and not given
        assert {name: getattr(view, name.removeprefix("slice_")) for name in fields} == fields


def test_the_associative_scan_is_a_higher_order_operator():
    assert higher_order.associative_scan_op.name() == "associative_scan"


def test_the_side_table_returns_what_tracing_left_there():
    table, kernel = higher_order.kernel_side_table, object()
    assert table.get_kernel(table.add_kernel(kernel)) is kernel
    assert table.get_constant_args(table.add_constant_args({"n": 1})) == {"n": 1}


def test_a_tensor_descriptor_keeps_its_block():
    pytest.importorskip("triton")
    assert higher_order.tensor_descriptor(torch.ones(16, 16), (8, 8)).block_shape == [8, 8]


def test_the_partitioner_asks_for_our_lists_and_only_meanwhile():
    from functorch.compile import aot_function, nop

    stock, saved = partitioners.get_default_op_list, []
    for cheap in ([], [aten.cumsum]):

        def partition(joint, inputs, cheap=cheap, **details):
            forward, backward = min_cut(joint, inputs, details, [], cheap, [])
            saved.append(sum(node.target is aten.cumsum.default for node in backward.graph.nodes))
            return forward, backward

        aot_function(lambda x: x.cumsum(0).sin(), nop, partition_fn=partition)(
            torch.ones(9, requires_grad=True)
        )
    assert saved == [1, 2]  # the gradient's own, and then the forward's again
    assert partitioners.get_default_op_list is stock and config.cse
