"""The insides of tensors, modules, autograd and the profiler are still as replays and kernels expect."""

import pytest
import torch
from torch import nn

from compilebackend.cpu_kernels.llvm.host import llvm
from compilebackend.torch_private import gradients, modules, native, storages
from compilebackend.torch_private.operators import composite_kernel
from compilebackend.torch_private.trees import SUPPORTED_NODES


def test_a_borrowed_storage_shares_bytes_and_holds_nothing():
    tensor = torch.zeros(4)
    count = storages.holder_counter([tensor], [storage := tensor.untyped_storage()])
    idle, borrowed = count(), storages.borrow_storage(storage)
    assert (borrowed.data_ptr(), borrowed.nbytes(), count()) == (tensor.data_ptr(), 16, idle)
    view = tensor[1:]
    assert count() > idle and storages.view_base(view) is storages.view_base(tensor) is tensor


def test_writes_flags_and_batched_copies():
    tensors = [torch.tensor([1j]), torch.tensor([2j])]
    clones = storages.clone_all(tensors)
    storages.set_lazy_flags(clones[0], True, False)
    storages.set_lazy_flags(clones[1], False, True)
    assert clones[0].is_conj() and clones[1].is_neg()
    storages.copy_all(tensors, [torch.tensor([3j]), torch.tensor([4j])])
    assert [each.item() for each in (*tensors, *clones)] == [3j, 4j, -1j, -2j]
    before = storages.version(tensors[0])
    assert storages.version(tensors[0].add_(1)) == before + 1


def test_autograd_numbers_its_nodes_and_its_runs():
    leaf, first, runs = torch.ones(1, requires_grad=True), gradients.next_node_number(), []
    result = leaf.sin()
    assert gradients.node_number(result.grad_fn) == first
    assert isinstance(result.grad_fn.next_functions[0][0], gradients.AccumulateGrad)
    leaf.register_hook(lambda _: runs.append(gradients.running_backward()))
    result.backward()
    assert runs[0] >= 0 > gradients.running_backward()


def test_autograd_s_switch_and_hooks():
    with torch.enable_grad():
        gradients.set_grad_enabled(False)
        assert not torch.is_grad_enabled()
    assert gradients.saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert gradients.saved_tensor_hooks() == (abs, repr)


def test_a_module_keeps_its_members_and_hooks_in_the_listed_tables():
    module = nn.Sequential(nn.BatchNorm1d(2))
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        getattr(module, f"register_{kind}_hook")(print)
    assert [len(vars(module)[name]) for name in modules.STRUCTURE_TABLES] == [1] * 5
    assert [len(vars(module[0])[name]) for name in modules.TENSOR_TABLES] == [2, 3]
    proxy = modules.ModuleProxy(module).double().eval()
    assert module[0].weight.dtype == torch.float64 and not module.training
    assert list(dict(proxy.named_parameters())) == ["0.weight", "0.bias"]


@pytest.mark.parametrize("change", [torch.Tensor.t, torch.Tensor.double, torch.Tensor.requires_grad_])
def test_tensor_guards_see_a_change(change):
    guards = modules.tensor_guards([torch.ones(2, 2)])
    assert guards.check(torch.zeros(2, 2)) and not guards.check(change(torch.zeros(2, 2)))


def test_only_a_composite_operator_has_a_composite_kernel():
    assert composite_kernel(torch.ops.aten.mm.default) is None
    assert composite_kernel(torch.ops.aten.square.default)(torch.tensor(3)) == 9


def test_a_registered_container_comes_apart_and_together():
    node = SUPPORTED_NODES[dict]
    assert node.unflatten_fn(*node.flatten_fn({"a": 1})) == {"a": 1}


def test_the_profiler_is_noticed_and_takes_a_range():
    assert not native.profiling[native.IS_ON]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert native.profiling[native.IS_ON]
        with native.named_range("a kernel"):
            pass
    assert "a kernel" in [event.name for event in profile.events()]


def test_native_libraries_are_reached():
    assert hasattr(native.library, "GOMP_parallel") or not torch.backends.openmp.is_available()
    locked = llvm().ffi.lib.LLVMPY_TargetMachineEmitToMemory
    assert native.unlocked(locked) is not locked, "llvmlite's lock would let one kernel compile at a time"
