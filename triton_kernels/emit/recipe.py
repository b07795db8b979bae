"""Recipes: all that compiling and launching a planned kernel takes, as plain data with no IR in it."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.sizes import Size, Symbol
from compilebackend.triton_kernels.emit.kernel import emit
from compilebackend.triton_kernels.emit.precision import may_contract
from compilebackend.triton_kernels.emit.spelling import signature
from compilebackend.triton_kernels.plan.access import magnitude, step, upper_bound
from compilebackend.triton_kernels.plan.blocks import VECTOR_BYTES, Choice, KernelPlan
from compilebackend.triton_kernels.plan.gpu import Gpu
from compilebackend.triton_kernels.plan.planner import plan_kernel

NARROW_LIMIT = 2**31 - 2**24  # the largest index for int32, with room for a block that sticks out


class PrintedPlan(NamedTuple):
    """One plan. `condition` and `programs` are Python expressions in the symbols."""

    source: str
    warps: int
    condition: str  # under which it is right
    programs: str
    tile_stages: int = 0  # of the loads that feed its products, if it has any


class Variant(NamedTuple):
    """What one binary may assume."""

    code: int  # a position in `Recipe.codes`
    wide: bool  # 64-bit indices
    unaligned: tuple[str, ...]  # those of `Recipe.aligned` that are not multiples of 16


@dataclasses.dataclass(frozen=True)
class Recipe:
    name: str
    gpu: Gpu
    codes: tuple[PrintedPlan, ...]  # the last is right for all sizes
    parameters: tuple[tuple[str, str], ...]  # names and Triton types; a symbol's is "index"
    aligned: tuple[str, ...]  # the parameters whose divisibility by 16 allows vector accesses
    wide: str  # a Python expression: whether indices need 64 bits
    expected: Variant
    checks: bool
    contracts: bool  # whether a multiplication and an addition may become one operation


def recipe_for(kernel: Kernel, gpu: Gpu, choice: Choice = Choice()) -> Recipe:  # noqa: B008
    plans = [plan_kernel(kernel, gpu, choice)]
    if plans[0].limits:
        plans.append(plan_kernel(kernel, gpu, choice._replace(any_size=True)))
    parameters = [
        (f"p{position}", "*" + signature(dtype)) for (_, dtype), position in kernel.pointers.items()
    ]
    parameters += [(name, "index") for name in kernel.symbols.values()]
    parameters += [(name, signature(value.dtype)) for value, name in kernel.scalars.items()]
    symbols = _aligned_symbols(kernel, plans[0])
    wide, expects_wide = _needs_64_bits(kernel, plans)
    return Recipe(
        name=kernel.name,
        gpu=gpu,
        codes=tuple(_code(kernel, plan) for plan in plans),
        parameters=tuple(parameters),
        aligned=(*_aligned_pointers(kernel), *(kernel.symbols[symbol] for symbol in symbols)),
        wide=wide,
        expected=Variant(0, expects_wide, tuple(kernel.symbols[s] for s in symbols if s.hint % VECTOR_BYTES)),
        checks=any(nest.has("check") for nest in kernel.nests),
        contracts=may_contract(kernel),
    )


def _code(kernel: Kernel, plan: KernelPlan) -> PrintedPlan:
    def text(size: Size) -> str:
        return sizes.render(size, kernel.symbols)

    limits = [f"0 < {text(axis.var.extent)} <= {axis.block}" for axis in plan.limits]
    static, terms = 0, []
    for nest in plan.nests:
        if isinstance(nest.programs, int):
            static += nest.programs
        else:
            counts = [f"(({text(a.var.extent)} + {a.block - 1}) // {a.block})" for a in nest.grid_axes]
            terms.append(" * ".join(counts + [str(nest.nest.parts)] * bool(nest.nest.parts)))
    programs = " + ".join(terms + [str(static)] * bool(static or not terms))
    stages = plan.nests[0].stages if plan.nests[0].nest.has("dot") else 0
    return PrintedPlan(emit(kernel, plan), plan.warps, " and ".join(limits) or "True", programs, stages)


def _aligned_pointers(kernel: Kernel) -> list[str]:
    moving = {kernel.pointer(load.buffer) for nest in kernel.nests for load in nest.loads if load.index.free}
    moving |= {kernel.pointer(s.buffer) for nest in kernel.nests for s in nest.stores if s.index.free}
    return [f"p{position}" for position in sorted(moving)]


def _aligned_symbols(kernel: Kernel, plan: KernelPlan) -> list[Symbol]:
    """Each costs a second binary when its divisibility changes, so only those that can split a vector."""
    found: list[Size] = []
    for nest in plan.nests:
        indices = nest.nest.indices
        found += [size for index in indices for size in index.sizes()]
        for axis in nest.axes:
            if axis.block > 1 and any(step(index, axis.var) == 1 for index in indices):
                found.append(axis.var.extent)
    matter = {s for size in found for names, factor in sizes.terms(size) if factor % 8 for s in names}
    return [symbol for symbol in kernel.symbols if symbol in matter]


def _needs_64_bits(kernel: Kernel, plans: list[KernelPlan]) -> tuple[str, bool]:
    """The test that a launch makes, and its result for the hints."""
    bounds: list[Size] = [sizes.symbol(*symbol) for symbol in kernel.symbols]
    for nest in kernel.nests:
        bounds += [magnitude(form) for index in nest.indices for form in index.forms()]
        bounds += [nest.outer_size, nest.inner_size]
        partial = [store for store in nest.stores if store.mode == "partial"]
        bounds += [magnitude(s.index) + nest.parts * s.buffer.strides[0] for s in partial]
    for plan in plans:
        bounds += [size for nest in plan.nests for index in nest.nest.indices for size in index.sizes()]
    bound = upper_bound(*bounds)
    if not set(sizes.symbols(bound)) <= set(kernel.symbols):  # an index from data, into an unknown size
        return "True", True
    if isinstance(bound, int):
        return str(bound > NARROW_LIMIT), bound > NARROW_LIMIT
    names = {symbol: name if symbol.lower >= 0 else f"abs({name})" for symbol, name in kernel.symbols.items()}
    return f"{sizes.render(bound, names)} > {NARROW_LIMIT}", abs(sizes.hint(bound)) > NARROW_LIMIT
