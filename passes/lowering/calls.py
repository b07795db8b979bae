"""Operators that are not lowered: each becomes a call, with its tensors laid out as in eager."""

from __future__ import annotations

from typing import Any

import torch

from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.steps import Binding, Call, Strided, Variable, leaves
from compilebackend.passes.lowering import layouts
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.operators import is_plain
from compilebackend.torch_private.operators import (
    HigherOrderOperator,
    OpOverload,
    by_name,
    name_of,
    schema_of,
)

_NUMBER_DTYPES = (
    ((bool, torch.SymBool), torch.bool),
    ((int, torch.SymInt), torch.int64),
    ((float, torch.SymFloat), torch.float64),
)


def name_value(cx: Builder, fake: Any, bindings: list[Binding], prefix: str = "") -> tuple[Any, Any]:
    """Names a value that the program receives. Gives its name or names, and its lowered form."""
    if isinstance(fake, (list, tuple)):
        named = [name_value(cx, item, bindings) for item in fake]
        return [name for name, _ in named], [value for _, value in named]
    if isinstance(fake, torch.Tensor):
        buffer = Buffer(cx.name(prefix or "b"), *cx.meta(fake))
        bindings += cx.symbols.bind(fake, buffer.name)
        if not is_plain(cx, fake):
            cx.opaque.add(buffer)
        return buffer, Array.of(buffer)
    dtype = next((dtype for types, dtype in _NUMBER_DTYPES if isinstance(fake, types)), None)
    variable = Variable(cx.name(prefix or "v"), dtype)
    bindings += cx.symbols.bind(fake, variable.name)
    if isinstance(fake, torch.SymInt) and cx.symbols.is_bound(fake):
        return variable, cx.symbols.size(fake)
    return variable, variable


def exposed(cx: Builder, value: Any, fake: Any, shared: bool) -> Any:
    """Arrays as real tensors. `shared` keeps them views of the same memory as in eager."""
    if isinstance(value, (list, tuple)) and not isinstance(value, Variable):
        items = [exposed(cx, item, each, shared) for item, each in zip(value, fake)]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: exposed(cx, item, fake[key], shared) for key, item in value.items()}
    if not isinstance(value, Array):
        return value
    if value.buffer in cx.opaque:
        return Strided(value)
    return (layouts.as_in_eager if shared else layouts.readable)(cx, value, cx.meta(fake).strides)


def _mutated(target: Any, args: Any, kwargs: Any) -> list[Strided]:
    if isinstance(target, OpOverload):
        pairs = zip(schema_of(target).arguments, by_name(target, args, kwargs).values())
        written = [value for argument, value in pairs if argument.alias_info and argument.alias_info.is_write]
    else:
        written = [args, kwargs] if "mutation" in getattr(target, "__name__", "") else []
    return [leaf for leaf in leaves(written) if isinstance(leaf, Strided)]


def add_call(cx: Builder, node: torch.fx.Node, lowered: Any, fakes: Any, reason: str) -> Any:
    """`lowered` and `fakes` are the node's `(args, kwargs)` in both forms."""
    target = node.target
    is_operator = isinstance(target, (OpOverload, HigherOrderOperator))
    builtin = isinstance(target, OpOverload) and target.namespace in ("aten", "prims")
    aliases = isinstance(target, OpOverload) and any(r.alias_info for r in schema_of(target).returns)
    aliases = aliases or (builtin and ("unsafe_" in name_of(target) and "index" not in name_of(target)))
    pure = builtin and not (aliases or schema_of(target).is_mutable or "as_strided" in name_of(target))
    args, kwargs = exposed(cx, lowered, fakes, shared=not pure)
    arrays = [leaf.array for leaf in leaves((args, kwargs)) if isinstance(leaf, Strided)]
    writes = tuple(cx.mutated(leaf.array).buffer for leaf in _mutated(target, args, kwargs))

    bindings: list[Binding] = []
    fake = node.meta.get("val", node.meta.get("example_value"))
    results, value = name_value(cx, fake, bindings) if fake is not None or node.users else (None, None)
    if aliases and arrays:
        first = cx.current(arrays[0]).buffer
        for buffer in (leaf for leaf in leaves(results) if isinstance(leaf, Buffer)):
            buffer.alias_of, buffer.version = first, first.version
    random = builtin and torch.Tag.nondeterministic_seeded in target.tags
    ordered = bool(writes or bindings) or random or (is_operator and not builtin) or node.is_impure(False)
    trusted = builtin or not is_operator
    if not pure:
        cx.foreign.update(leaf for leaf in leaves(results) if isinstance(leaf, Buffer))
    cx.graph.steps.append(
        Call(target, args, kwargs, results, cx.origin, reason, writes, ordered, tuple(bindings), trusted)
    )
    return value
