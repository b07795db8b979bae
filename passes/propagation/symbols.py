"""Carries symbolic sizes between shape environments, through symbols that belong to none."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from compilebackend.passes.propagation.signature import TensorSpec, plain
from compilebackend.torch_private import trees
from compilebackend.torch_private.mocking import new_symbol

_LEAST_SYMBOLIC_SIZE = 2  # Dynamo compiles sizes 0 and 1 separately


def substitute(tree: Any, change: Callable[[sympy.Basic], Any]) -> Any:
    """Applies `change` to every symbolic expression in described arguments or results."""

    def leaf(value: Any) -> Any:
        if isinstance(value, TensorSpec):
            return value.map(leaf)
        return change(value) if isinstance(value, sympy.Basic) else value

    return trees.tree_map(leaf, tree)


def rename(tree: Any, names: dict[Any, Any]) -> Any:
    return substitute(tree, lambda expression: plain(expression.xreplace(names)))


def symbols_in(tree: Any) -> list[sympy.Symbol]:
    """In order of first appearance."""
    found: list[sympy.Symbol] = []
    substitute(tree, lambda expression: found.extend(sorted(expression.free_symbols, key=str)))
    return list(dict.fromkeys(found))


def number(expression: sympy.Basic, env: ShapeEnv) -> Any:
    if expression.is_Integer:
        return int(expression)
    return env.create_symintnode(expression, hint=None)


def materialize(tree: Any, env: ShapeEnv) -> Any:
    """Described values as tensors and SymInts. A fake mode has to be active."""

    def tensor(spec: TensorSpec) -> torch.Tensor:
        return torch.empty_strided(spec.sizes, spec.strides, dtype=spec.dtype, device=spec.device)

    return trees.tree_map_only(TensorSpec, tensor, substitute(tree, lambda size: number(size, env)))


@dataclasses.dataclass(frozen=True)
class NeutralSymbol:
    """An input's symbol under a neutral name, which spells out all that a mocked run may assume of it."""

    neutral: sympy.Symbol
    outer: sympy.Symbol
    hint: sympy.Integer | None

    @staticmethod
    def of(index: int, outer: sympy.Symbol, env: ShapeEnv) -> NeutralSymbol:
        least, hint = env.var_to_range[outer].lower, env.backed_var_to_val.get(outer)
        if hint is not None and least >= _LEAST_SYMBOLIC_SIZE:
            neutral = sympy.Symbol(f"size{index}", integer=True, positive=True)
        elif hint is not None:
            neutral = sympy.Symbol(f"int{index}", integer=True)
        else:
            neutral = sympy.Symbol(f"data{index}", integer=True, nonnegative=True if least >= 0 else None)
        return NeutralSymbol(neutral, outer, hint)

    def create_in(self, env: ShapeEnv) -> sympy.Symbol:
        return new_symbol(env, self.neutral.name, self.hint, bool(self.neutral.is_nonnegative))
