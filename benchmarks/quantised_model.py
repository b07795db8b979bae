"""Generates text with SmolLM2-135M, in float32 and quantised by torchao, and compares the time per token.

python -m benchmarks.quantised_model [--form int8] [--tokens 32] [--layers N]

The exit status is 1 if a compiled model's tokens are not those that it generates in eager.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

HUB = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = range(100, 116)  # tokens
FORMS: dict[str, Callable[[Any], Any]] = {
    "int8": lambda ao: ao.Int8WeightOnlyConfig(),
    "int4": lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "int8-activations": lambda ao: ao.Int8DynamicActivationInt8WeightConfig(),
}


def generate(model: Any, step: Any, prompt: torch.Tensor, cache: Any, count: int) -> tuple[list[int], float]:
    """Greedy tokens, and the median seconds for one. The prompt runs in eager, and the rest by `step`."""
    cache.reset()
    token = model(prompt, past_key_values=cache).logits[:, -1:].argmax(-1)
    tokens, clock = [int(token)], [time.perf_counter()]
    for _ in range(count):
        token = step(model, token, cache)
        tokens.append(int(token))
        clock.append(time.perf_counter())
    return tokens, statistics.median(end - start for start, end in itertools.pairwise(clock))


def next_token(model: Any, token: torch.Tensor, cache: Any) -> torch.Tensor:
    return model(token, past_key_values=cache).logits[:, -1:].argmax(-1)


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> int:
    import transformers
    from torchao import quantization

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--form", choices=FORMS, default="int8")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, help="keep only the first so many")
    options = parser.parse_args(arguments)
    cut = {"num_hidden_layers": options.layers} if options.layers else {}
    plain = transformers.AutoModelForCausalLM.from_pretrained(HUB, dtype=torch.float32, **cut)
    prompt = torch.tensor([PROMPT])
    models = {"float32": plain, options.form: copy.deepcopy(plain)}
    head = models[options.form].lm_head
    head.weight = torch.nn.Parameter(head.weight.clone())  # the embedding that it was tied to stays as it is
    quantization.quantize_(models[options.form], FORMS[options.form](quantization))

    compiled, wrong = torch.compile(next_token, backend="cb", fullgraph=True), set()
    cache = transformers.StaticCache(plain.config, max_cache_len=prompt.shape[1] + options.tokens + 1)
    eager = {name: generate(each, next_token, prompt, cache, options.tokens) for name, each in models.items()}
    times: dict[str, list[float]] = {name: [] for name in models}
    for _, (name, model) in itertools.product(range(options.rounds), models.items()):
        tokens, seconds = generate(model, compiled, prompt, cache, options.tokens)
        times[name].append(seconds)
        wrong |= {name} if tokens != eager[name][0] else set()
    best = {name: 1e3 * min(seconds) for name, seconds in times.items()}
    for name in models:
        verdict = "OTHER TOKENS than eager's" if name in wrong else "eager's tokens"
        print(f"{name:17} ms per token: eager {eager[name][1] * 1e3:6.1f}, cb {best[name]:6.1f}; {verdict}")
    print(f"in cb, {options.form} is {best['float32'] / best[options.form]:.2f} times as fast as float32")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
