"""A random program as data, which prints as Python."""

import dataclasses
import enum
import os
import re

import torch

from tests.fences import fenced

FENCES = "FUZZ_FENCES"  # if this variable is set, a kernel that leaves a CPU input crashes
NAME = re.compile(r"\b[xv]\d+\b")


class Kind(enum.Enum):
    """What a statement does to rounding errors."""

    MOVE = "passes them on and adds none"
    KINK = "passes them on, but its gradient jumps"
    JUMP = "is discontinuous, so it may only see exact values"
    RING = "adds and multiplies, which is exact in any order while the numbers are short"
    SMOOTH = "rounds"
    FREE = "is part of a chain of products, which has an oracle of its own"


def tensor(shape, dtype, seed, order=None, step=1, margin=0, nan=False, requires_grad=False, device="cpu"):
    """Small multiples of 1/2. `order` lists the dimensions from the slowest; the fastest may have gaps."""
    order = order or range(len(shape))
    stored = [shape[dim] for dim in order]
    padded = [*stored[:-1], stored[-1] * step + margin] if shape else []
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(-7, 8, padded, generator=generator)
    data = data / 2 if dtype.is_floating_point else data > 0 if dtype == torch.bool else data
    if nan:
        for odd in (torch.nan,) if seed % 2 else (torch.inf, -torch.inf):
            data[torch.rand(padded, generator=generator) < 2 / (data.numel() + 4)] = odd
    data = data.to(dtype).to(device)
    data = fenced(data, at_the_end=seed % 4 > 0) if os.environ.get(FENCES) else data
    data = data[..., margin::step] if shape else data
    return (
        data.permute([order.index(dim) for dim in range(len(shape))]).detach().requires_grad_(requires_grad)
    )


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    shapes: tuple[tuple[int, ...], ...]  # one for each call
    dtype: torch.dtype
    seed: int
    options: dict = dataclasses.field(default_factory=dict)  # keywords of `tensor`

    def make(self, call, device):
        return tensor(self.shapes[call], self.dtype, self.seed, **self.options, device=device)

    def source(self, call, device):
        options = self.options if device == "cpu" else {**self.options, "device": device}
        keywords = "".join(f", {key}={value!r}" for key, value in options.items())
        return f"tensor({self.shapes[call]}, {self.dtype}, {self.seed}{keywords})"


@dataclasses.dataclass(frozen=True)
class Statement:
    name: str | None  # None if it updates its first operand in place
    code: str
    kind: Kind

    @property
    def operands(self):
        return NAME.findall(self.code)

    def __str__(self):
        return f"{self.name} = {self.code}" if self.name else self.code


def namespace():
    return {"torch": torch, "F": torch.nn.functional}


@dataclasses.dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]
    direct: bool = False  # it is compiled without Dynamo and AOTAutograd
    chunk: int | None = None  # every longer reduction is split, as only very long ones are otherwise
    block: tuple[int, int] | None = None  # for a chain of products: the bytes and the least length of a block

    @property
    def calls(self):
        return len(self.inputs[0].shapes)

    @property
    def dynamic(self):
        return self.calls > 1

    @property
    def names(self):
        return [each.name for each in self.inputs]

    def arguments(self, call, device):
        return tuple(each.make(call, device) for each in self.inputs)

    def source(self):
        lines = [*self.statements, f"return [{', '.join(self.outputs)}]"]
        return f"def program({', '.join(self.names)}):\n" + "".join(f"    {line}\n" for line in lines)

    def function(self):
        exec(self.source(), scope := namespace())
        return scope["program"]

    def script(self, device):
        """A file that shows the failure when run from the repository's root."""
        calls = "".join(
            f"        ({''.join(each.source(call, device) + ', ' for each in self.inputs).rstrip()}),\n"
            for call in range(self.calls)
        )
        check = f"assert_same_as_eager(program, calls{', dynamic=True' * self.dynamic})"
        return (
            "import torch\nimport torch.nn.functional as F\n\n"
            "from tests.fuzz.outcomes import assert_same_as_eager\nfrom tests.fuzz.programs import tensor\n"
            "from tests.fuzz.trial import conditions\n\n\n"
            f"{self.source()}\n\ndef calls():\n    return [\n{calls}    ]\n\n\n"
            f"with conditions(chunk={self.chunk}, block={self.block}):\n    {check}\n"
        )
