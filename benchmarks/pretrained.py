"""The suites `infer` and `train`: pretrained models, which are downloaded from the Hugging Face Hub.

Each has one input, whatever the size. A training step is forward and backward, with dropout off so that
gradients can be compared.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from compilebackend.tools.bench.cases import Case
from compilebackend.tools.bench.models import OneOutput
from compilebackend.tools.bench.suites import Pick, Suites

SUITES = Suites()
HIDDEN = "last_hidden_state"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def _example(shape: tuple[int, ...]) -> Tensor:
    """Tokens or images."""
    return torch.randint(1000, 20000, shape) if len(shape) == 2 else torch.randn(shape)


def _transformers(pick: Pick, hub: str, output: str, shape: tuple[int, ...], backward: bool = False) -> Case:
    import transformers

    loader = transformers.AutoModel if output == HIDDEN else transformers.AutoModelForCausalLM
    with torch.device("cpu"):  # loading straight to a GPU would need accelerate
        model = loader.from_pretrained(hub, dtype=torch.float32)
    x = _example(shape)
    return Case(OneOutput(model.to(x.device), output), (x,), backward=backward)


def _timm(pick: Pick, hub: str, shape: tuple[int, ...], backward: bool = False) -> Case:
    import timm

    return Case(
        timm.create_model(hub, pretrained=True).train(backward), (_example(shape),), backward=backward
    )


_infer = functools.partial(SUITES.add, "infer", build=_transformers, needs="transformers")
_infer("minilm", hub=MINILM, output=HIDDEN, shape=(8, 64))
_infer("bert_base", hub="google-bert/bert-base-uncased", output=HIDDEN, shape=(1, 128))
_infer("gpt2", hub="openai-community/gpt2", output="logits", shape=(1, 128))
_infer("smollm2", hub="HuggingFaceTB/SmolLM2-135M-Instruct", output="logits", shape=(1, 32))
_infer("vit_base", hub="google/vit-base-patch16-224", output=HIDDEN, shape=(1, 3, 224, 224))
_infer("resnet50", build=_timm, needs="timm", hub="resnet50.a1_in1k", shape=(2, 3, 224, 224))

_train = functools.partial(SUITES.add, "train", build=_transformers, needs="transformers", backward=True)
_train("distilgpt2_train", hub="distilbert/distilgpt2", output="loss", shape=(2, 64))
_train("minilm_train", hub=MINILM, output=HIDDEN, shape=(8, 64))
_train("resnet18_train", build=_timm, needs="timm", hub="resnet18.a1_in1k", shape=(8, 3, 128, 128))
