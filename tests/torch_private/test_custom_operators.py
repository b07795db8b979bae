"""What cb assumes of torch's registries, its fake modes and its shortcuts past the dispatcher."""

import pytest
import torch

from compilebackend.torch_private import aot_autograd, mocking, per_call, registrations
from compilebackend.torch_private.tensors import without_transforms


def test_what_an_operator_registered_can_be_read_back():
    library, cpu = torch.library.Library("read_back", "FRAGMENT"), torch.device("cpu")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CPU")
    op = torch.ops.read_back.twice.default
    assert registrations.is_custom(op) and not registrations.can_functionalize(op)
    assert not registrations.has_fake_kernel(op) and not registrations.has_traced_kernel(op)
    assert registrations.python_body(op, cpu)[0](torch.ones(1)) == 2
    library.impl("twice", torch.empty_like, "Meta")
    library.impl("twice", lambda x: x, "AutocastCPU")
    assert registrations.python_meta_kernel(op) and registrations.has_traced_kernel(op)
    assert "twice(Tensor x)" in registrations.declaration(op)[0]
    registrations.unregister(library)
    assert not hasattr(torch.ops.read_back, "twice")


def test_a_custom_op_shows_its_body_and_its_fake_kernel():
    body = lambda x: x * 2
    defined = torch.library.custom_op("read_back::own", body, mutates_args=(), schema="(Tensor x) -> Tensor")
    op = torch.ops.read_back.own.default
    assert registrations.python_body(op, torch.device("cpu"))[0](torch.ones(1)) == 2
    assert not registrations.has_fake_kernel(op)
    defined.register_fake(torch.empty_like)
    assert registrations.has_fake_kernel(op) and registrations.is_composite(torch.ops.aten.linear.default)


def test_a_failed_attempt_leaves_no_symbol_and_a_mocked_tensor_has_no_memory():
    env = (mode := mocking.IsolatedMode()).shape_env
    assert mocking.new_symbol(env, "n", 7, is_size=True).is_positive
    with pytest.raises(mocking.NEEDS_DATA), mocking.attempt(mode), mode:
        bool(torch.empty(3).sum())
    assert not env.pending_fresh_unbacked_symbols
    assert env.var_to_range[mocking.new_symbol(env, "m", None, is_size=True)].lower == 0
    with pytest.raises(RuntimeError), mode:
        torch.empty(3).data_ptr()


def test_tritons_launchers_are_where_the_mocks_go():
    pytest.importorskip("triton")
    mocks = mocking.triton_mocks(print)
    assert len(mocks) >= 4 and all(name in vars(owner) for owner, name, _ in mocks)


def test_the_shortcuts_do_what_the_public_functions_do():
    x = per_call.empty_cpu((2, 3), (1, 2), torch.int16)
    assert (x.shape, x.stride(), x.dtype) == ((2, 3), (1, 2), torch.int16) and per_call.has_storage(x)
    alone = per_call.holders(x)
    view = per_call.view(x, (2,), (1,), 1)
    assert view.storage_offset() == 1 and per_call.holders(x) != alone
    assert per_call.storage_address(view) == per_call.storage_address(x)
    assert aot_autograd.overlapping([x, view], symbolic=False) == {0, 1}
    per_call.advance_versions([x])
    assert per_call.version_of(x) == 1
    with torch.autocast("cpu"):
        assert per_call.is_any_autocast_enabled()
        with per_call.autocast_disabled():
            assert not per_call.is_any_autocast_enabled()


def test_a_batched_tensor_unwraps():
    seen, x = [], torch.ones(2, 3)
    torch.vmap(lambda row: (seen.append(without_transforms(row)), row)[1])(x)
    assert seen[0] is x and without_transforms(x) is x
