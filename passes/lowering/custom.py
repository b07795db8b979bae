"""Calls of the user's own code: custom operators and Triton kernels, with their mutations put back."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.arrays import Array, replaced
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.nests import Origin
from compilebackend.passes.ir.steps import Binding, Call, Strided, leaves
from compilebackend.passes.lowering import layouts
from compilebackend.passes.lowering.builder import Builder, Meta
from compilebackend.passes.lowering.calls import exposed, name_value
from compilebackend.passes.lowering.ops.views import strided_view
from compilebackend.passes.lowering.registry import Unsupported, overloads, require
from compilebackend.passes.lowering.user_kernels import UserKernel
from compilebackend.passes.propagation.aliasing import original
from compilebackend.passes.propagation.checks import checked_call
from compilebackend.passes.rewrites.editing import base_of
from compilebackend.torch_private import higher_order
from compilebackend.torch_private.operators import OpOverload, schema_of
from compilebackend.torch_private.registrations import is_collective, is_custom
from compilebackend.torch_private.trees import tree_leaves

aten = torch.ops.aten

_EMPTY = frozenset(overloads("empty.memory_format empty_like new_empty empty_strided new_empty_strided"))
_REASON = "a custom operator"


def lower_user_call(cx: Builder, node: Node, lowered: Any, fakes: Any) -> Any:
    """`lowered` and `fakes` are the node's `(args, kwargs)`. Gives NotImplemented for any other node."""
    name = getattr(node.target, "__name__", "")
    op = node.args[0] if name.startswith("auto_functionalized") else node.target
    if name == "triton_kernel_wrapper_functional":
        route: Any = _user_kernel
    elif isinstance(op, OpOverload) and is_custom(op) and not is_collective(op):
        cx.origin = Origin(str(original(op)), cx.origin.line)
        routes = {"auto_functionalized": _by_arguments, "auto_functionalized_v2": _by_bases}
        route = _functional if op is node.target else routes[name]
    else:
        return NotImplemented
    if _is_all_meta(cx, node):
        return _on_meta(cx, node.meta["val"])
    undo = cx.checkpoint()
    try:
        return route(cx, node, lowered, fakes)
    except Unsupported:
        undo()
        return NotImplemented


def _is_all_meta(cx: Builder, node: Node) -> bool:
    """Then the fake results are the results, even those that were inferred or repaired."""
    results = [each for each in tree_leaves(node.meta.get("val")) if each is not None]
    on_meta = all(isinstance(each, torch.Tensor) and each.is_meta for each in results)
    if not (results and on_meta and all(each.layout is torch.strided for each in results)):
        return False
    numbers = [number for each in results for number in (*each.shape, *each.stride())]
    return all(type(number) is int or cx.symbols.is_bound(number) for number in numbers)


def _on_meta(cx: Builder, fake: Any) -> Any:
    if isinstance(fake, dict):
        return {name: _on_meta(cx, each) for name, each in fake.items()}
    if not isinstance(fake, torch.Tensor):
        return fake and [_on_meta(cx, each) for each in fake]
    result = cx.empty(cx.meta(fake))
    cx.opaque.add(result.buffer)
    return result


def _functional(cx: Builder, node: Node, lowered: Any, fakes: Any) -> Any:
    op: Any = node.target
    schema = schema_of(op)
    require(all(each.alias_info is None for each in (*schema.arguments, *schema.returns)), "aliases")
    args, kwargs = _readable(cx, op, lowered, fakes)
    return _call(cx, op, args, kwargs, {}, node.meta.get("val"))


def _by_arguments(cx: Builder, node: Node, lowered: Any, fakes: Any) -> list[Any]:
    """`auto_functionalized` takes the operator's arguments, and returns the mutated ones anew."""
    op, given = lowered[0][0], lowered[1]
    names, _ = higher_order.get_mutable_args(op)
    written = {name: _writable(cx, node, node.kwargs[name], given[name]) for name in names}
    others = _readable(cx, op, {k: v for k, v in given.items() if k not in written}, fakes[1])
    results = _mutating_call(cx, op, others, written, node.meta["val"])
    return [*results, *(_after(cx, each) for each in written.values())]


def _by_bases(cx: Builder, node: Node, lowered: Any, fakes: Any) -> list[Any]:
    """`auto_functionalized_v2` takes and returns the bases of the mutated arguments, which it describes."""
    op, given = lowered[0][0], dict(lowered[1])
    names, types = higher_order.get_mutable_args(op)
    bases = _writable(cx, node, node.kwargs["_all_bases"], given.pop("_all_bases"))
    if only_writes := f"_{names[0]}_dtype" in given:  # it is tagged `out`
        parts = ("size", "stride", "dtype", "device")
        metas = {name: Meta(*(given.pop(f"_{name}_{part}") for part in parts)) for name in names}
        require(all(cx.options.target(meta.device) for meta in metas.values()), "no allocator")
        written = {name: _uninitialised(cx, meta) for name, meta in metas.items()}
    else:
        starts = [cx.symbols.size(fake.storage_offset()) for fake in fakes[1]["_all_bases"]]
        views = higher_order.read_view_information_from_args(names, types, given, bases)
        written = {name: _view(cx, view, bases, starts) for name, view in views.items()}
    results = _mutating_call(cx, op, _readable(cx, op, given, fakes[1]), written, node.meta["val"])
    if only_writes:
        return results if len(results) > 1 else results[0]
    copies = [
        cx.copy(each) if kind.alias_info else each for each, kind in zip(results, schema_of(op).returns)
    ]
    return [*(copies or results), *_after(cx, bases)]


def _user_kernel(cx: Builder, node: Node, lowered: Any, fakes: Any) -> dict[str, Any]:
    call = lowered[1]
    if (kernel := UserKernel.of(call)) is None:
        raise Unsupported("an old kind of TMA descriptor")
    cx.origin = Origin(f"triton.{kernel.name}", cx.origin.line)
    given, nodes = call["kwargs"], node.kwargs["kwargs"]
    written = {name: _writable(cx, node, nodes[name], given[name]) for name in call["tensors_to_clone"]}
    others = exposed(
        cx, {k: v for k, v in given.items() if k not in written}, fakes[1]["kwargs"], shared=True
    )
    writes = tuple(cx.mutated(each.array).buffer for each in written.values())
    arguments = call["grid"], others | written
    cx.graph.steps.append(Call(kernel, arguments, {}, None, cx.origin, writes=writes, ordered=True))
    return {name: _after(cx, each) for name, each in written.items()}


def _mapped(function: Any, tree: Any, *others: Any) -> Any:
    """Over an optional tensor, or a list of such."""
    if isinstance(tree, list):
        return [_mapped(function, *items) for items in zip(tree, *others)]
    return None if tree is None else function(tree, *others)


def _readable(cx: Builder, op: OpOverload, value: Any, fake: Any) -> Any:
    if not higher_order.wants_contiguous(op) or type(value) not in (Array, list, tuple, dict):
        return exposed(cx, value, fake, shared=True)
    if isinstance(value, dict):
        return {key: _readable(cx, op, item, fake[key]) for key, item in value.items()}
    if not isinstance(value, Array):
        return type(value)(_readable(cx, op, item, each) for item, each in zip(value, fake))
    dense = sizes.dense_strides(value.shape)
    if value.buffer not in cx.opaque:
        return layouts.as_in_eager(cx, value, dense)
    meta = Meta(value.shape, dense, value.dtype, value.buffer.device)
    copy = cx.call(aten.contiguous.default, (Strided(value),), meta, trusted=False)
    cx.opaque.add(copy.buffer)
    return Strided(copy)


def _uninitialised(cx: Builder, meta: Meta) -> Strided:
    buffer = Buffer(cx.name("b"), tuple(meta.shape), tuple(meta.strides), meta.dtype, meta.device)
    cx.fix(buffer)
    return Strided(Array.of(buffer), buffer.strides)


def _writable(cx: Builder, call: Node, operands: Any, arrays: Any) -> Any:
    """Tensors laid out as in eager that the call may overwrite: the operands themselves if they are dead."""

    def one(operand: Node, array: Array) -> Strided:
        meta = cx.meta(operand.meta["val"])
        dead = operand.name in call.meta.get("overwrites", ())
        if array.buffer in cx.opaque:
            require(dead, "a copy of a tensor that kernels cannot read")
            return Strided(array)
        layouts.require_distinct_elements(meta)
        if base_of(operand).target in _EMPTY and not torch.are_deterministic_algorithms_enabled():
            return _uninitialised(cx, meta)
        if dead:
            return layouts.as_in_eager(cx, array, meta.strides)
        return Strided(cx.copy(array, meta.strides), meta.strides)

    return _mapped(one, list(operands) if isinstance(operands, list) else operands, arrays)


def _view(cx: Builder, views: Any, bases: list[Strided], starts: list[sizes.Size]) -> Any:
    """A description counts its offset from the start of the storage, which is `starts` before each base."""

    def one(view: Any) -> Strided:
        base, start = bases[view.base_index], starts[view.base_index]
        array, strides = base.array, base.final_strides
        if isinstance(view, higher_order.AsStridedViewInfo):
            shape, strides, offset = view.size, tuple(view.stride), view.storage_offset
        elif isinstance(view, higher_order.SliceViewInfo):
            shape = replaced(array.shape, view.dim, view.end - view.start)
            offset = view.start * strides[view.dim]
        else:
            return base
        layout = array.layout()
        require(array.buffer not in cx.opaque, "a view of a tensor that kernels cannot read")
        assert layout is not None
        return Strided(strided_view(cx, array.buffer, shape, strides, layout[1] + offset - start), strides)

    return _mapped(one, views)


def _after(cx: Builder, tensors: Any) -> Any:
    return _mapped(lambda tensor: cx.current(tensor.array), tensors)


def _mutating_call(
    cx: Builder, op: OpOverload, others: dict[str, Any], written: dict[str, Any], fake: Any
) -> list[Any]:
    """The operator's own results, or one None, as a functionalized call returns them."""
    staged: list[tuple[Array, Array]] = []

    def contiguous(tensor: Strided) -> Strided:
        dense = sizes.dense_strides(tensor.array.shape)
        if sizes.same_strides(tensor.array.shape, tensor.final_strides, dense):
            return tensor
        require(tensor.array.buffer not in cx.opaque, "a copy of a tensor that kernels cannot read")
        staged.append((tensor.array, cx.copy(tensor.array, dense)))
        return Strided(staged[-1][1], dense)

    if higher_order.wants_contiguous(op):
        written = {name: _mapped(contiguous, each) for name, each in written.items()}
    returns = schema_of(op).returns
    fakes = list(fake[: len(returns)]) if isinstance(fake, (list, tuple)) else [fake]
    fakes = [... if result.alias_info else each for result, each in zip(returns, fakes)]
    values = _call(
        cx, op, (), others | written, written, fakes if len(fakes) > 1 else next(iter(fakes), None)
    )
    for into, copy in staged:
        cx.write(cx.current(into), cx.current(copy).at)
    mutated = iter(written.values())  # which an operator tagged `out` or `inplace` returns in order
    values = values if len(returns) > 1 else [values]
    return [
        _after(cx, next(mutated)) if each is ... else value for each, value in zip(fakes or [None], values)
    ]


def _call(cx: Builder, op: OpOverload, args: Any, kwargs: Any, written: dict[str, Any], fake: Any) -> Any:
    """In `fake`, `...` stands for a result that is an argument."""
    writes = tuple(cx.mutated(each.array).buffer for each in leaves(written) if each is not None)
    bindings: list[Binding] = []
    results, value = (None, None) if fake is None else name_value(cx, fake, bindings)
    cx.foreign.update(leaf for leaf in leaves(results) if isinstance(leaf, Buffer))
    target: Any = op
    if written or original(op) is not op or any(str(each.type) != "Tensor" for each in schema_of(op).returns):
        target, args = checked_call, (op, _outline(fake), tuple(written), *args)
    call = Call(
        target, tuple(args), kwargs, results, cx.origin, _REASON, writes, True, tuple(bindings), False
    )
    cx.graph.steps.append(call)
    return value


def _outline(fake: Any) -> Any:
    if isinstance(fake, (list, tuple)):
        return [_outline(each) for each in fake]
    return fake if fake is None or type(fake) in (bool, int, float) else ...
