"""The bridge from torch's sympy expressions to sizes, and the only user of sympy."""

from __future__ import annotations

from typing import Any

import sympy
import torch

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.sizes import Size
from compilebackend.passes.ir.steps import Binding
from compilebackend.torch_private.decompositions import PythonPrinter

UNKNOWN_SIZE_HINT = 1024  # elements: what heuristics assume of a size that depends on data


class Symbols:
    """Converts one graph's symbolic integers, and tracks which symbols the program has bound so far."""

    def __init__(self) -> None:
        self._sizes: dict[sympy.Expr, Size] = {}
        self._bound: set[sympy.Symbol] = set()

    def size(self, value: int | torch.SymInt) -> Size:
        if not isinstance(value, torch.SymInt):
            return int(value)
        return self._convert(value.node.expr, value.node.shape_env)

    def sizes(self, values: Any) -> tuple[Size, ...]:
        return tuple([value if type(value) is int else self.size(value) for value in values])

    def is_bound(self, value: Any) -> bool:
        return not isinstance(value, torch.SymInt) or value.node.expr.free_symbols <= self._bound

    def bind(self, value: Any, source: str) -> list[Binding]:
        """Takes whatever symbols are still unbound from `value`, whose Python text is `source`."""
        if isinstance(value, torch.Tensor):
            parts = [(size, f"{source}.size({dim})") for dim, size in enumerate(value.shape)]
            if value.layout == torch.strided:
                parts += [(step, f"{source}.stride({dim})") for dim, step in enumerate(value.stride())]
                parts.append((value.storage_offset(), f"{source}.storage_offset()"))
            return [found for part, text in parts if type(part) is not int for found in self.bind(part, text)]
        if not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            return []
        expr = value.node.expr
        if len(unbound := expr.free_symbols - self._bound) != 1:
            return []
        (symbol,) = unbound
        if isinstance(value, torch.SymBool):
            if not (isinstance(expr, sympy.Eq) and expr.args == (symbol, 1)):
                return []
            source = f"int({source})"
        elif expr is not symbol:
            offset, scaled = expr.as_coeff_Add()
            factor, rest = scaled.as_coeff_Mul()
            if rest is not symbol or not factor.is_Integer:
                return []
            source = f"({source} - {offset}) // {factor}"
        self._bound.add(symbol)
        return [Binding(symbol.name, source)]

    def _convert(self, expr: sympy.Expr, env: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._sizes:
            self._sizes[expr] = self._polynomial(expr, env)
        return self._sizes[expr]

    def _polynomial(self, expr: sympy.Expr, env: Any) -> Size:
        if (expr.is_Add or expr.is_Mul) and all(arg.is_integer for arg in expr.args):
            parts = [self._convert(arg, env) for arg in expr.args]
            return sum(parts) if expr.is_Add else sizes.product(parts)
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return sizes.product([self._convert(expr.base, env)] * int(expr.exp))
        lower = getattr(env.bound_sympy(expr), "lower", -sympy.oo)  # a jagged size has no bounds
        lower = int(lower) if lower.is_Integer and lower >= 0 else -1
        if isinstance(expr, sympy.Max) and lower < 0 and any(a.is_Integer and a >= 0 for a in expr.args):
            lower = 0
        if any(map(env.is_unbacked_symint, expr.free_symbols)):
            lower = min(lower, 0)  # a higher bound rests on an assertion, which may not have run yet
        known = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
        hint = expr.xreplace({s: sympy.sympify(known.get(s, UNKNOWN_SIZE_HINT)) for s in expr.free_symbols})
        text = expr.name if expr.is_Symbol else f"({PythonPrinter().doprint(expr)})"
        return sizes.symbol(text, int(hint) if hint.is_Integer else UNKNOWN_SIZE_HINT, lower)
