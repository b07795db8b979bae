"""The private names behind CUDA graphs still do what cb takes them to do."""

import sys

import pytest
import torch

from compilebackend.torch_private import cuda as private
from compilebackend.torch_private import readers, switches


def test_the_fast_getters_agree_with_the_public_ones(cuda):
    with torch.cuda.stream(stream := private.unshared_stream(0)):
        assert private.current_device() == torch.cuda.current_device()
        assert private.stream_handle(0) == stream.cuda_stream
        assert private.is_capturing() is False
    assert stream not in [torch.cuda.Stream() for _ in range(33)]


def test_addresses_are_compared_at_the_given_positions(cuda):
    tensors = [torch.empty(1), torch.empty(1)]
    assert private.same_addresses(tensors, [None, tensors[1].data_ptr()], [1])
    assert not private.same_addresses(tensors, [None, tensors[0].data_ptr()], [1])


def test_only_a_pool_that_is_being_captured_into_can_be_abandoned(cuda):
    torch.cuda.init()
    assert not private.abandon_capture(0, torch.cuda.graph_pool_handle())
    assert callable(torch._C._cuda_releasePool)


def test_one_stream_s_workspace_can_be_cleared(cuda):
    assert private.clear_workspace or torch.__version__ < "2.14" or torch.version.hip


def test_record_stream_is_heard(cuda):
    readers.listen()
    tensor, stream = torch.empty(4, device=cuda), torch.cuda.Stream()
    assert not readers.has_readers(tensor.untyped_storage())
    tensor.record_stream(stream)
    assert readers.take_readers(tensor.untyped_storage()) == [stream]
    assert not readers.has_readers(tensor.untyped_storage())


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
        (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
        (torch.backends.cuda.matmul, "allow_fp16_accumulation"),
        (torch.backends.cudnn, "deterministic"),
        (torch.backends.cudnn, "enabled"),
    ],
)
def test_a_public_switch_shows_in_the_kernel_choices(owner, name, monkeypatch):
    monkeypatch.setattr(
        sys.modules["torch.backends"].m, "__allow_nonbracketed_mutation_flag", True
    )  # OpInfo clears it
    before = switches.kernel_choices()
    setattr(owner, name, not getattr(owner, name))
    after = switches.kernel_choices()
    setattr(owner, name, not getattr(owner, name))
    assert after != before == switches.kernel_choices()


def test_the_choice_of_attention_and_function_modes_show_in_the_operator_choices(cuda):
    seen = {switches.operator_choices()}
    backends = torch.nn.attention.SDPBackend
    for backend in (backends.MATH, backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION):
        with torch.nn.attention.sdpa_kernel(backend):
            seen.add(switches.operator_choices())
    with torch.device("cpu"):
        seen.add(switches.operator_choices())
    assert len(seen) == 5


def test_transforms_are_noticed():
    seen = [switches.transformed()]
    torch.vmap(lambda x: seen.append(switches.transformed()) or x)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        seen.append(switches.transformed())
    assert seen == [False, True, True]


def test_a_reset_clears_a_client_once():
    class Client:
        cleared = 0

        def clear(self):
            self.cleared += 1

    switches.clear_on_reset(client := Client())
    torch.compiler.reset()
    torch.compiler.reset()
    assert client.cleared == 1
