"""Python text for the functions and constant arguments of calls."""

from __future__ import annotations

import keyword
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.values import Expr
from compilebackend.torch_private.operators import HigherOrderOperator, OpOverload, name_of

aten = torch.ops.aten

# Their own bindings take a microsecond less than `torch.ops`.
_BINDINGS = {
    aten.mm.default: "torch.mm",
    aten.addmm.default: "torch.addmm",
    aten.bmm.default: "torch.bmm",
    aten.convolution.default: "torch.convolution",
    torch.Tensor.item: "torch.Tensor.item",
}


def tuple_of(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def sizes_of(values: Sequence[sizes.Size]) -> str:
    return tuple_of([sizes.render(value) for value in values])


def scalar_of(value: Expr) -> tuple[str, str]:
    """A kernel's run-time number, with "q" for an int or "d" for a float."""
    return (f"float({value.attr})", "d") if value.dtype.is_floating_point else (f"int({value.attr})", "q")


def _attribute(owner: str, name: str) -> str:
    plain = name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
    return f"{owner}.{name}" if plain else f"getattr({owner}, {name!r})"


class Literals:
    """Collects what a program has to import, define or be given."""

    def __init__(self) -> None:
        self.imports = {"math", "torch"}
        self.definitions: dict[str, str] = {}  # names, by the expression that each stands for
        self.constants: dict[str, Any] = {}

    def text(self, value: Any) -> str:
        if value is None or value is Ellipsis or type(value) in (bool, int, str, bytes):
            return repr(value)
        if isinstance(value, sizes.Poly):
            return sizes.render(value)
        if type(value) is float:
            sign = "-" * (math.copysign(1, value) < 0)
            return repr(value) if math.isfinite(value) else f"{sign}math.{abs(value)}"
        if type(value) is complex:
            return f"complex({self.text(value.real)}, {self.text(value.imag)})"
        if type(value) is slice:
            return f"slice({', '.join(map(self.text, (value.start, value.stop, value.step)))})"
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
            return str(value)
        if isinstance(value, torch.device):
            return self._defined(
                f"{value.type}{'' if value.index is None else value.index}", f"torch.{value!r}"
            )
        return self._function(value) or self._constant(value)

    def _function(self, target: Any) -> str | None:
        if isinstance(target, OpOverload) or target is torch.Tensor.item:
            if target in _BINDINGS:
                return _BINDINGS[target]
            path = "torch.ops"
            for part in (target.namespace, *target.__name__.split(".")):
                path = _attribute(path, part)
            prefix = "own" if target.namespace == "cb" else target.namespace  # kernels' names begin with cb
            return self._defined(f"{prefix}_{name_of(target)}", path)
        if isinstance(target, HigherOrderOperator):
            name = target.name()
            if getattr(torch.ops.higher_order, name, None) is not target:
                return None
            self.imports.add(type(target).__module__)  # which registers it
            return _attribute("torch.ops.higher_order", name)
        module, name = getattr(target, "__module__", None) or "", getattr(target, "__name__", "")
        module = "operator" if module == "_operator" else module
        known = module.partition(".")[0] in ("builtins", "math", "operator", "torch", "compilebackend")
        if known and getattr(sys.modules.get(module), name, None) is target:
            self.imports.add(module)
            return _attribute(module, name)
        return None

    def _defined(self, hint: str, expression: str) -> str:
        if expression not in self.definitions:
            name = "".join(c if c.isascii() and c.isalnum() else "_" for c in hint)
            self.definitions[expression] = f"{'_' * name[0].isdigit()}{name}_{len(self.definitions)}"
        return self.definitions[expression]

    def _constant(self, value: Any) -> str:
        self.constants[name := f"object{len(self.constants)}"] = value
        return name
