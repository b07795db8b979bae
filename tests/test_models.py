"""Small versions of the benchmarks' kernels and of real models: against eager, and compiled for each GPU."""

import functools

import pytest
import torch
from torch import nn

import compilebackend
from compilebackend import pipeline
from compilebackend.tools.bench.accuracy import Judge
from compilebackend.tools.bench.cases import Case, Step
from compilebackend.tools.bench.workloads import SUITES

ARCHITECTURES = ("sm_80", "sm_90", "sm_100", "gfx942")
VOCABULARY = 99


class Wrapped(nn.Module):
    def __init__(self, model, training):
        super().__init__()
        self.model = model.train(training)

    def forward(self, ids):
        result = self.model(ids, labels=ids if self.model.training else None, use_cache=False)
        return result.loss if self.model.training else result.logits


def gpt2(training):
    transformers = pytest.importorskip("transformers")
    off = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=16, n_embd=32, n_layer=2, n_head=2, **off
    )
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return Wrapped(model, training), torch.randint(VOCABULARY, (2, 12))


def llama(training):
    transformers = pytest.importorskip("transformers")
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=32, intermediate_size=48, num_hidden_layers=2, **heads
    )
    return Wrapped(transformers.LlamaForCausalLM(config), training), torch.randint(VOCABULARY, (2, 12))


def resnet(training):
    timm = pytest.importorskip("timm")
    sizes = {"layers": (1, 1, 1, 1), "channels": (64, 16, 16, 16), "num_classes": 10, "zero_init_last": False}
    model = timm.models.ResNet(timm.models.resnet.BasicBlock, **sizes)
    model.layer3 = model.layer4 = nn.Identity()
    return model.train(training), torch.randn(8, 3, 16, 16)


def model_case(make, training, device, dtype):
    model, example = make(training)
    return Case(model.to(device), (example.to(device),), backward=training).cast(dtype)


CASES = {name: functools.partial(each.case, "tiny") for name, each in SUITES["fusion"].items()}
for _make in (gpt2, llama, resnet):
    CASES[_make.__name__] = functools.partial(model_case, _make, False)
    CASES[f"{_make.__name__}_train"] = functools.partial(model_case, _make, True)


def agrees(case, graphs):
    """Returns the kernels."""
    replays = compilebackend.stats()["replays"]
    with torch.set_grad_enabled(case.trains), pipeline.observing() as seen:
        judge = Judge(case)
        step = Step(case, lambda fn: torch.compile(fn, backend="cb", options={"cudagraphs": graphs}))
        for _ in range(3 if graphs == "1" else 1):
            assert judge.verdict(step, own_random_stream=False)[1] is None
    assert (compilebackend.stats()["replays"] > replays) == (graphs == "1")
    assert not [call.origin for each in seen for call in each.fallbacks]
    kernels = {kernel.text: kernel for each in seen for kernel in each.kernels}
    assert kernels
    return list(kernels.values())


def compile_everywhere(kernels):
    from compilebackend.triton_kernels.runtime.offline import compile_offline

    for architecture in ARCHITECTURES:
        assert kernels and all(compile_offline(kernel, architecture).registers for kernel in kernels)


def matrix(quick):
    """Every case in both dtypes. Those for which `quick` is false are long."""
    return pytest.mark.parametrize(
        ("name", "dtype"),
        [
            pytest.param(name, dtype, marks=() if quick(name, dtype) else pytest.mark.long)
            for name in CASES
            for dtype in ("float32", "bfloat16")
        ],
    )


@matrix(lambda name, dtype: name in SUITES["fusion"] or (dtype == "float32" and "train" in name))
def test_on_a_cpu(name, dtype):
    agrees(CASES[name](torch.device("cpu"), getattr(torch, dtype)), "auto")


@matrix(lambda name, dtype: dtype == "bfloat16" and name in (*SUITES["fusion"], "llama_train", "resnet"))
def test_on_a_gpu_with_graphs_off_and_on(name, dtype, cuda):
    for graphs in ("0", "1"):
        torch.compiler.reset()
        agrees(CASES[name](torch.device(cuda), getattr(torch, dtype)), graphs)


@matrix(lambda name, dtype: (name, dtype) == ("rmsnorm_train", "bfloat16"))
def test_every_kernel_compiles_for_every_architecture(name, dtype, cuda):
    compile_everywhere(agrees(CASES[name](torch.device(cuda), getattr(torch, dtype)), "0"))
