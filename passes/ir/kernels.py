"""Kernels: the loop nests of one launch, with their parameters and a printed form that identifies them."""

from __future__ import annotations

import dataclasses
import functools

import torch

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.index import symbols_in
from compilebackend.passes.ir.nests import Nest, Origin
from compilebackend.passes.ir.printing import kernel_text
from compilebackend.passes.ir.sizes import Symbol
from compilebackend.passes.ir.values import Expr

_MINOR = "add sub mul div neg clone copy to_copy lift_fresh_copy full zeros ones scalar_tensor arange"


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """Nests that do not depend on each other. It is called with its pointers, symbols and scalars."""

    nests: tuple[Nest, ...]

    @property
    def device(self) -> torch.device:
        return self.nests[0].device

    @property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys(origin for nest in self.nests for origin in nest.origins))

    @property
    def name(self) -> str:
        """An identifier made of its most telling operators."""
        operators = (origin.operator.split(".")[1].strip("_") for origin in self.origins)
        names = list(dict.fromkeys(name.removeprefix("native_") for name in operators))
        chosen = sorted(names, key=_MINOR.split().__contains__)[:4]
        text = "_".join(["cb", *(name for name in names if name in chosen)])
        return "".join(c if c.isascii() and c.isalnum() else "_" for c in text)[:64]

    @functools.cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for nest in self.nests for buffer in nest.reads))

    @functools.cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for nest in self.nests for buffer in nest.writes))

    @property
    def variables(self) -> list[str]:
        return [value.attr for value in self.scalars]

    @functools.cached_property
    def pointers(self) -> dict[tuple[Buffer, torch.dtype], int]:
        """The position of each storage, once for each dtype that it is accessed as."""
        keys = dict.fromkeys((buffer.storage, buffer.dtype) for buffer in self.reads + self.writes)
        return {key: position for position, key in enumerate(keys)}

    def pointer(self, buffer: Buffer) -> int:
        return self.pointers[buffer.storage, buffer.dtype]

    @functools.cached_property
    def symbols(self) -> dict[Symbol, str]:
        """The parameter name of each symbolic size."""
        found = []
        for nest in self.nests:
            extents = [var.extent for var in nest.outer + nest.inner]
            extents += [store.buffer.strides[0] for store in nest.stores if store.mode == "partial"]
            found += [s for extent in extents for s in sizes.symbols(extent)]
            found += [s for index in nest.indices for s in symbols_in(index)]
        return {symbol: f"s{position}" for position, symbol in enumerate(dict.fromkeys(found))}

    @functools.cached_property
    def scalars(self) -> dict[Expr, str]:
        """The parameter name of each run-time number. They are float64 or int64."""
        found = dict.fromkeys(value for nest in self.nests for value in nest.values if value.op == "scalar")
        return {value: f"c{position}" for position, value in enumerate(found)}

    @functools.cached_property
    def text(self) -> str:
        """Kernels with equal text can share their code."""
        return kernel_text(self)
