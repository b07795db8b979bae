"""What a program in the folder of `CB_DUMP` needs to run by itself."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from compilebackend.passes.ir.values import Fault

PARTS = "parts.pickle"


def load_parts(program_file: str) -> dict[str, Any]:
    """The kernels and constants that the program names."""
    program = pickle.loads(Path(program_file).with_name(PARTS).read_bytes())
    return {**program.constants, **{name: each.load() for name, each in program.loadables.items()}}


def example(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: str) -> torch.Tensor:
    """Values that most operators accept: floats between 0 and 1, and indices of 0."""
    if dtype is torch.uint8 and tuple(shape) == (state := torch.get_rng_state()).shape:
        return state  # which a checkpoint saves for its dropout
    span = 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides))
    continuous = dtype.is_floating_point or dtype.is_complex
    memory = torch.rand(span) if continuous else torch.full((span,), dtype is torch.bool)
    return memory.to(device, dtype).as_strided(shape, strides)


def demonstrate(call: Callable[[list[Any]], Sequence[Any]], make_inputs: Callable[[], list[Any]]) -> None:
    try:
        results = call(make_inputs())
    except RuntimeError as error:
        if Fault.ZERO_DIVISION.message not in str(error):
            raise
        is_whole = lambda x: isinstance(x, torch.Tensor) and not (x.is_floating_point() or x.is_complex())
        results = call([each.fill_(1) if is_whole(each) else each for each in make_inputs()])
    for position, each in enumerate(results):
        is_tensor = isinstance(each, torch.Tensor)
        shown = f"{each.dtype} {list(each.shape)} on {each.device}" if is_tensor else each
        print(f"result {position}: {shown}")
