"""Pretrained DistilGPT-2 trains and generates in bfloat16, through Triton kernels and CUDA graphs."""

import copy

import pytest
import torch

import compilebackend
from tests import simgpu
from tests.conftest import SIMULATED

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.long

NAME = "distilbert/distilgpt2"
STEPS, NEW_TOKENS, PROMPT = 3, 8, 4
# The model continues what it has just learnt. Logits in bfloat16 are a quarter apart, so on a text that it
# is unsure of, rounding would choose the token.
TEXT = "The quick brown fox jumps over the lazy dog and runs into the forest"


def replays():
    return compilebackend.stats()["replays"]


def train(model, ids):
    """The losses, and the graphs that each step replayed."""
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-4)
    losses, replayed = [], []
    for _ in range(STEPS):
        before = replays()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        replayed.append(replays() - before)
    return losses, replayed


def generate(model, prompt):
    return model.eval().generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        cache_implementation="static",
        disable_compile=True,  # or transformers would compile it with Inductor
        pad_token_id=model.config.eos_token_id,
    )[0, PROMPT:]


def test_distilgpt2_trains_and_generates_like_eager(cuda, seen):
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids.to(cuda)
    # On a GPU, transformers would otherwise replace layers with kernels that it downloads.
    eager = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16, use_kernels=False)
    model = copy.deepcopy(eager.to(cuda))
    model.forward = torch.compile(model.forward, backend="cb", mode="reduce-overhead")

    (losses, replayed), (expected, _) = train(model, ids), train(eager, ids)
    print(f"losses {losses}, eager's {expected}, replays {replayed}")
    assert losses == pytest.approx(expected, rel=0.02, abs=0.05) and losses[-1] < losses[0]
    assert replayed[-1] >= 2, "the forward and the backward replay"
    trained, before = len(seen), replays()

    tokens, expected = (generate(each, ids[:, :PROMPT]).tolist() for each in (model, eager))
    print(f"tokens {tokens}, eager's {expected}, replays {replays() - before}")
    assert tokens == expected and len(tokens) == NEW_TOKENS and len(set(tokens)) > NEW_TOKENS // 2
    assert replays() - before >= NEW_TOKENS // 2
    for graphs in seen[:trained], seen[trained:]:
        assert any(kernel.device.type == "cuda" for each in graphs for kernel in each.kernels)
    if SIMULATED:
        counts = simgpu.counts()
        assert counts.triton_launches and counts.replayed_triton_launches
