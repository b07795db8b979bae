"""Transformers and ResNets in plain torch, so that benchmarks need no other package and no download."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    width: int
    heads: int
    hidden: int
    vocabulary: int = 0
    length: int = 1024  # the most positions
    key_heads: int | None = None
    llama: bool = False  # RMS norms, rotary positions, a gated MLP and no biases; else as GPT-2
    causal: bool = True
    dropout: float = 0.0

    def norm(self) -> nn.Module:
        return nn.RMSNorm(self.width, 1e-5) if self.llama else nn.LayerNorm(self.width)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


class Attention(nn.Module):
    def __init__(self, config: Config, cached_rows: int) -> None:
        super().__init__()
        self.config, self.depth = config, config.width // config.heads
        key_heads = config.key_heads or config.heads
        self.widths = [config.width, key_heads * self.depth, key_heads * self.depth]
        self.qkv = nn.Linear(config.width, sum(self.widths), not config.llama)
        self.out = nn.Linear(config.width, config.width, not config.llama)
        for name in ("keys", "values") * bool(cached_rows):
            self.register_buffer(name, torch.randn(cached_rows, key_heads, config.length, self.depth))

    def forward(self, x: Tensor, angles: Sequence[Tensor], position: Tensor | None) -> Tensor:
        config = self.config
        q, k, v = (
            t.unflatten(-1, (-1, self.depth)).transpose(1, 2) for t in self.qkv(x).split(self.widths, -1)
        )
        if angles:
            q, k = rotated(q, *angles), rotated(k, *angles)
        if position is not None:
            return self.out(self._from_cache(q, k, v, position).reshape(x.shape))
        if config.key_heads:
            k, v = (t.repeat_interleave(config.heads // config.key_heads, 1) for t in (k, v))
        dropout = config.dropout * self.training
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=config.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _from_cache(self, q: Tensor, k: Tensor, v: Tensor, position: Tensor) -> Tensor:
        """For one token. The heads that share a key attend as if they were several queries."""
        self.keys.index_copy_(2, position, k)
        self.values.index_copy_(2, position, v)
        seen = torch.arange(self.config.length, device=q.device) <= position
        return F.scaled_dot_product_attention(
            q.reshape(*k.shape[:2], -1, self.depth), self.keys, self.values, seen[None]
        )


class Block(nn.Module):
    def __init__(self, config: Config, cached_rows: int = 0) -> None:
        super().__init__()
        self.gated = config.llama
        self.norms = nn.ModuleList([config.norm(), config.norm()])
        self.attention = Attention(config, cached_rows)
        self.up = nn.Linear(config.width, config.hidden * (1 + self.gated), not config.llama)
        self.down = nn.Linear(config.hidden, config.width, not config.llama)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, angles: Sequence[Tensor] = (), position: Tensor | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.norms[0](x), angles, position))
        hidden = self.up(self.norms[1](x))
        if self.gated:
            gate, hidden = hidden.chunk(2, -1)
            return x + self.dropout(self.down(F.silu(gate) * hidden))
        return x + self.dropout(self.down(F.gelu(hidden, approximate="tanh")))


class Transformer(nn.Module):
    """Logits if it is causal, else hidden states. With `cached_rows` it decodes one token at `position`."""

    def __init__(self, config: Config, cached_rows: int = 0) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Parameter(torch.randn(config.vocabulary, config.width) * 0.02)
        if config.llama:
            depth = config.width // config.heads
            angles = torch.arange(config.length)[:, None] * 1e4 ** (torch.arange(0, depth, 2) / -depth)
            self.register_buffer("cos", angles.cos().repeat(1, 2))
            self.register_buffer("sin", angles.sin().repeat(1, 2))
        else:
            self.positions = nn.Parameter(torch.randn(config.length, config.width) * 0.02)
        self.blocks = nn.ModuleList(Block(config, cached_rows) for _ in range(config.layers))
        self.norm = config.norm()

    def forward(self, ids: Tensor, position: Tensor | None = None) -> Tensor:
        at = slice(ids.shape[1]) if position is None else position
        x, angles = F.embedding(ids, self.tokens), []
        if self.config.llama:
            angles = [self.cos[at], self.sin[at]]
        else:
            x = x + self.positions[at]
        for block in self.blocks:
            x = block(x, angles, position)
        return F.linear(self.norm(x), self.tokens) if self.config.causal else self.norm(x)


class VisionTransformer(nn.Module):
    def __init__(self, config: Config, patch: int = 16) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, config.width, patch, patch)
        self.summary = nn.Parameter(torch.randn(1, 1, config.width) * 0.02)
        self.positions = nn.Parameter(torch.randn(config.length, config.width) * 0.02)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.head = nn.Sequential(config.norm(), nn.Linear(config.width, 1000))

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat((self.summary.expand(x.shape[0], -1, -1), x), 1)
        return self.head(self.blocks(x + self.positions[: x.shape[1]])[:, 0])


def _convolution(inputs: int, outputs: int, window: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        steps = [_convolution(inputs, width, 1), nn.ReLU(), _convolution(width, width, 3, stride), nn.ReLU()]
        self.path = nn.Sequential(*steps, _convolution(width, 4 * width, 1))
        self.shortcut = nn.Identity() if inputs == 4 * width else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.path(x) + self.shortcut(x))


def resnet(depths: Sequence[int], width: int = 64) -> nn.Module:
    """ResNet-50 has the depths 3, 4, 6 and 3."""
    layers, inputs = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for position in range(depth):
            layers.append(Bottleneck(inputs, width << stage, 2 if stage and not position else 1))
            inputs = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class WithLoss(nn.Module):
    """The cross-entropy of a model's logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(x).flatten(0, -2).float(), labels.flatten())


class OneOutput(nn.Module):
    """The "last_hidden_state", "logits" or "loss" of a model of transformers, with dropout off."""

    def __init__(self, model: nn.Module, output: str) -> None:
        super().__init__()
        self.model, self.output = model.eval(), output

    def forward(self, x: Tensor) -> Tensor:
        if self.output == "last_hidden_state":
            return self.model(x).last_hidden_state
        if self.output == "loss" and self.model.dtype == torch.float64:  # the reference: its own is float32
            logits = self.model(x, use_cache=False).logits
            return F.cross_entropy(logits[:, :-1].flatten(0, 1), x[:, 1:].flatten())
        labels = x if self.output == "loss" else None
        return getattr(self.model(x, labels=labels, use_cache=False), self.output)
