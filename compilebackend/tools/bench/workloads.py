"""The built-in suites, which download nothing."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch import randn as rand

from compilebackend.tools.bench import models
from compilebackend.tools.bench.cases import Case
from compilebackend.tools.bench.models import Config, Transformer, WithLoss, rotated
from compilebackend.tools.bench.suites import Pick, Suites

SUITES = Suites()
fusion, latency = SUITES.member("fusion"), SUITES.member("latency")
leaf = functools.partial(rand, requires_grad=True)

# Bound by memory. At the large size each moves at least 256 MB in bfloat16, five times an H100's L2 cache.


@fusion
def bias_gelu(pick: Pick) -> Case:
    return Case(lambda x, b: F.gelu(x + b), (rand(pick(2, 1024, 32768), 3072), rand(3072)))


@fusion
def swiglu_train(pick: Pick) -> Case:
    def swiglu(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up

    return Case(swiglu, (leaf(pick(2, 1024, 32768), 3072),), backward=True)


@fusion
def add_layernorm(pick: Pick) -> Case:
    rows = pick(4, 4096, 131072)
    args = (rand(rows, 768), rand(rows, 768), rand(768), rand(768))
    return Case(lambda x, residual, w, b: F.layer_norm(x + residual, (768,), w, b), args)


@fusion
def rmsnorm_train(pick: Pick) -> Case:
    rmsnorm = lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w
    return Case(rmsnorm, (leaf(pick(4, 2048, 65536), 1024), leaf(1024)), backward=True)


@fusion
def masked_softmax(pick: Pick) -> Case:
    length = pick(8, 256, 1024)
    args = (rand(pick(1, 4, 8), 12, length, length), torch.ones(length, length, dtype=torch.bool).triu(1))
    return Case(lambda scores, mask: (scores * 0.125).masked_fill(mask, -torch.inf).softmax(-1), args)


@fusion
def cross_entropy_train(pick: Pick) -> Case:
    rows, classes = pick(4, 128, 4096), pick(500, 32000, 32000)
    args = (leaf(rows, classes), torch.randint(classes, (rows,)))
    return Case(lambda x, labels: F.cross_entropy(x, labels), args, backward=True)


@fusion
def rotary(pick: Pick) -> Case:
    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rotated(q.transpose(1, 2), cos, sin), rotated(k.transpose(1, 2), cos, sin)

    batch, length = pick(1, 4, 32), pick(4, 512, 2048)
    heads = [rand(batch, length, count, 64) for count in (16, 4)]
    return Case(rotate, (*heads, rand(length, 64), rand(length, 64)))


@fusion
def groupnorm_silu(pick: Pick) -> Case:
    side = pick(4, 48, 64)
    args = (rand(pick(1, 4, 64), 256, side, side), rand(256), rand(256))
    return Case(lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)), args)


@fusion
def column_standardize(pick: Pick) -> Case:
    return Case(lambda x: (x - x.mean(0)) / x.std(0), (rand(pick(8, 8192, 262144), 384),))


@fusion
def transpose_add(pick: Pick) -> Case:
    side = pick(48, 1536, 8192)
    return Case(lambda x, y: x + y.t(), (rand(side, side), rand(side, side)))


@fusion
def box_iou(pick: Pick) -> Case:
    def iou(a: Tensor, b: Tensor) -> Tensor:
        area_a, area_b = (a[:, 2:] - a[:, :2]).prod(1), (b[:, 2:] - b[:, :2]).prod(1)
        sides = torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])
        overlap = sides.clamp(min=0).prod(2)
        return overlap / (area_a[:, None] + area_b - overlap)

    corners = torch.rand(2, pick(24, 1200, 12000), 2)
    return Case(iou, tuple(torch.cat((low, low + 0.1 + torch.rand_like(low)), 1) for low in corners))


@fusion
def heat_stencil(pick: Pick) -> Case:
    def diffuse(u: Tensor) -> Tensor:
        p = F.pad(u, (1, 1, 1, 1))
        return u + 0.1 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u)

    side = pick(48, 1536, 8192)
    return Case(diffuse, (rand(side, side),))


# Bound by the cost of a call and of a launch.


@latency
def tiny_pointwise(pick: Pick) -> Case:
    return Case(lambda x, y: torch.sigmoid(x * y + 1) - y, (rand(64), rand(64)))


@latency
def policy_mlp(pick: Pick) -> Case:
    layers = [m for _ in range(pick(1, 4, 4)) for m in (nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh())]
    return Case(nn.Sequential(*layers, nn.Linear(64, 8), nn.Softmax(-1)).eval(), (rand(1, 64),))


@latency
def lstm_steps(pick: Pick) -> Case:
    def lstm(xs: Tensor, h: Tensor, c: Tensor, wx: Tensor, wh: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        for x in xs:
            i, f, g, o = (x @ wx + h @ wh + b).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return h, c

    weights = (rand(64, 256) / 8, rand(64, 256) / 8, rand(256))
    return Case(lstm, (rand(pick(2, 16, 16), 4, 64), rand(4, 64), rand(4, 64), *weights))


# Whole models. The large ones have the sizes of GPT-2, BERT-base, Llama 3.2 1B, ViT-B/16 and ResNet-50.


def _gpt(pick: Pick, **changes: Any) -> Config:
    sizes = pick((1, 32, 2, 64, 101, 32), (4, 384, 6, 1536, 8193), (12, 768, 12, 3072, 50257))
    return dataclasses.replace(Config(*sizes), **changes)


def _llama(pick: Pick, halved: bool = False) -> Config:
    """Halved, it leaves room on one GPU for six contenders' optimizers."""
    large = (8, 2048, 32, 8192, 32000, 1024, 8) if halved else (16, 2048, 32, 8192, 128256, 1024, 8)
    sizes = pick((1, 32, 4, 64, 96, 32, 2), (4, 576, 9, 1536, 8192, 256, 3), large)
    return dataclasses.replace(Config(*sizes), llama=True)


def _decode(pick: Pick, family: Callable[[Pick], Config], rows: int = 1) -> Case:
    config = family(pick)
    args = (torch.randint(config.vocabulary, (rows, 1)), torch.tensor([config.length // 2]))
    return Case(Transformer(config, cached_rows=rows).eval(), args)


def _language(pick: Pick, family: Callable[..., Config], trains: bool = False, **changes: Any) -> Case:
    config = family(pick, **changes)
    ids, labels = (torch.randint(config.vocabulary, pick((2, 8), (2, 128), (8, 1024))) for _ in range(2))
    if not trains:
        return Case(Transformer(config).eval(), (ids,))
    adamw = functools.partial(torch.optim.AdamW, foreach=True)
    return Case(WithLoss(Transformer(config)), (ids, labels), optimizer=adamw)


def _images(pick: Pick) -> Tensor:
    side = pick(16, 128, 224)
    return rand(pick(2, 4, 64), 3, side, side)


def _vit(pick: Pick) -> Case:
    return Case(models.VisionTransformer(_gpt(pick, causal=False, length=197)).eval(), (_images(pick),))


def _resnet(pick: Pick, trains: bool = False) -> Case:
    model, images = models.resnet(*pick(((1,), 8), ((1, 1, 1, 1), 32), ((3, 4, 6, 3), 64))), _images(pick)
    if not trains:
        return Case(model.eval(), (images,))
    sgd = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, foreach=True)
    return Case(WithLoss(model), (images, torch.randint(1000, images.shape[:1])), optimizer=sgd)


SUITES.add("decode", "gpt_decode", _decode, family=_gpt)
SUITES.add("decode", "llama_decode", _decode, family=_llama)
SUITES.add("decode", "llama_decode_4_rows", _decode, family=_llama, rows=4)
SUITES.add("inference", "gpt_forward", _language, family=_gpt)
SUITES.add("inference", "bert_forward", _language, family=_gpt, causal=False)
SUITES.add("inference", "llama_forward", _language, family=_llama)
SUITES.add("inference", "vit_forward", _vit)
SUITES.add("inference", "resnet_forward", _resnet)
SUITES.add("training", "gpt_step", _language, family=_gpt, trains=True)
SUITES.add("training", "gpt_dropout_step", _language, family=_gpt, trains=True, dropout=0.1)
SUITES.add("training", "llama_step", _language, family=_llama, trains=True, halved=True)
SUITES.add("training", "resnet_step", _resnet, trains=True)


# The model code of transformers and timm, built from configurations: four layers, and dropout off.


def _transformers(pick: Pick, family: str, backward: bool = False, one_token: bool = False) -> Case:
    import transformers

    layers = {"num_hidden_layers": pick(1, 4, 4)}
    ids = torch.randint(1000, 20000, (1, 1) if one_token else pick((1, 8), (1, 128), (8, 512)))
    if family == "bert":
        model = transformers.BertModel(transformers.BertConfig(**layers), add_pooling_layer=False)
    elif family == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**layers))
        model.loss_type = "ForCausalLM"
    else:
        widths = {"hidden_size": 576, "intermediate_size": 1536}
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**layers, **widths, **heads))
    output = "last_hidden_state" if family == "bert" else "loss" if backward else "logits"
    return Case(models.OneOutput(model, output), (ids,), backward=backward)


def _timm(pick: Pick, backward: bool) -> Case:
    import timm

    side = pick(32, 128, 224)
    images = rand(pick(2, 4, 32), 3, side, side)
    return Case(timm.create_model("resnet18").train(backward), (images,), backward=backward)


_library = functools.partial(SUITES.add, "libraries", needs="transformers")
for _backward, _kind in ((False, "forward"), (True, "backward")):
    for _family in ("gpt2", "bert", "llama"):
        _library(f"hf_{_family}_{_kind}", _transformers, family=_family, backward=_backward)
    _library(f"timm_resnet18_{_kind}", _timm, needs="timm", backward=_backward)
_library("hf_llama_one_token", _transformers, family="llama", one_token=True)
