"""Infers an operator's results from a mocked run of its body, once for each input signature."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from compilebackend.passes import memo
from compilebackend.passes.propagation.sandbox import CannotInfer, Sandbox, written_by
from compilebackend.passes.propagation.signature import (
    SYMBOLIC,
    TensorSpec,
    axis_order,
    dense_strides,
    describe,
    home_device,
    tensors_in,
    unbind,
)
from compilebackend.passes.propagation.symbols import NeutralSymbol, materialize, number, rename, symbols_in
from compilebackend.torch_private import trees
from compilebackend.torch_private.fakes import FakeTensorMode
from compilebackend.torch_private.mocking import NEEDS_DATA, UnsupportedOperator, new_symbol
from compilebackend.torch_private.operators import OpOverload, schema_of
from compilebackend.torch_private.registrations import python_body
from compilebackend.torch_private.tensors import storage_id

_CONSTANTS = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_PASSABLE = (TensorSpec, sympy.Expr, type(None), torch.Generator, *_CONSTANTS)
_SCALARS = (int, float, bool)
Autocast = tuple[str, torch.dtype] | None


@dataclasses.dataclass(frozen=True)
class Alias:
    """A result that shares the memory of the call's `argument`-th tensor."""

    argument: int
    offset: Any  # in elements from that tensor's first; None for the very same tensor


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What one mocked run showed, in neutral symbols. It holds wherever `guards` do."""

    guards: tuple[sympy.Basic, ...] = ()
    results: Any = None  # a scalar appears as its type: its value is only known at run time
    aliases: tuple[Alias | None, ...] = ()  # one for each leaf of `results`
    failure: str | None = None


def forget() -> None:
    memo.held["inference"].clear()


class Inference:
    """One call of a custom operator under the fake mode `mode`. `nested` instruments the mode of the run."""

    def __init__(self, mode: FakeTensorMode, op: OpOverload, arguments: list[Any], nested: Callable) -> None:
        self.mode, self.op, self.nested = mode, op, nested
        self.tensors = tensors_in(arguments)
        fixed = trees.tree_map_only((torch.SymFloat, torch.SymBool), _specialized, arguments)
        described = describe(fixed)
        self.variables = [NeutralSymbol.of(i, s, mode.shape_env) for i, s in enumerate(symbols_in(described))]
        self.arguments = rename(described, {v.outer: v.neutral for v in self.variables})
        self.hints = {v.neutral: v.hint for v in self.variables if v.hint is not None}
        self.device = home_device(arguments)

    def outcome(self, autocast: Autocast = None) -> Outcome:
        """Raises `CannotInfer`. Adds no guard to the caller's graph."""
        leaves = trees.tree_leaves(self.arguments)
        if odd := [leaf for leaf in leaves if not isinstance(leaf, _PASSABLE)]:
            raise CannotInfer(f"it takes a {type(odd[0]).__name__}, which cannot be mocked")
        kinds = tuple(map(type, leaves))  # 1, 1.0 and True are equal
        key = self.op, repr(self.arguments), kinds, autocast, torch.get_default_dtype()
        known: list[Outcome] = memo.Memo().remembered("inference", key, list)
        found = next((o for o in known if all(g.xreplace(self.hints) == sympy.true for g in o.guards)), None)
        if found is None:
            known.append(found := self._first_outcome(autocast))
        if found.failure is not None:
            raise CannotInfer(found.failure)
        return found

    def results(self, outcome: Outcome) -> Any:
        """Fake results in the caller's mode, whose graph now depends on the outcome's guards."""
        env = self.mode.shape_env
        outer = {v.neutral: v.outer for v in self.variables}
        unknown = [symbol for symbol in symbols_in(outcome.results) if symbol not in outer]
        leaves, structure = trees.tree_flatten(outcome.results)
        if unknown and not (env and env.allow_dynamic_output_shape_ops):
            raise CannotInfer(
                "the sizes of its results depend on data, and capture_dynamic_output_shape_ops is off"
            )
        if any(isinstance(leaf, type) for leaf in leaves) and not (env and env.allow_scalar_outputs):
            raise CannotInfer("it returns a number, and capture_scalar_outputs is off")
        for guard in outcome.guards:
            env.evaluate_expr(guard.xreplace(outer))
        outer |= {symbol: new_symbol(env, symbol.name, None, is_size=True) for symbol in unknown}

        def result(leaf: Any, alias: Alias | None) -> Any:
            if isinstance(leaf, type):
                return getattr(env, f"create_unbacked_sym{leaf.__name__}")()
            if alias is None:
                return materialize(rename(leaf, outer), env)
            base = self.tensors[alias.argument]
            if alias.offset is None:
                return base
            sizes, strides, offset = materialize(rename((leaf.sizes, leaf.strides, alias.offset), outer), env)
            return base.as_strided(sizes, strides, base.storage_offset() + offset)

        with self.mode:
            made = trees.tree_unflatten(list(map(result, leaves, outcome.aliases)), structure)
        return _with_lists(self.op, made)

    def _first_outcome(self, autocast: Autocast) -> Outcome:
        fixed = tuple(sympy.Eq(symbol, hint) for symbol, hint in self.hints.items())
        try:
            return self._run({}, autocast)
        except Exception as problem:
            if isinstance(problem, CannotInfer) or not self.hints:
                return Outcome(failure=_failure(problem))
        try:  # plenty of code, NumPy's for one, wants sizes that are ints
            return dataclasses.replace(self._run(self.hints, autocast), guards=fixed)
        except Exception as problem:
            return Outcome(fixed, failure=_failure(problem))

    def _run(self, fixed: dict[sympy.Symbol, sympy.Integer], autocast: Autocast) -> Outcome:
        if (found := python_body(self.op, self.device)) is None:
            raise CannotInfer(f"it has no Python kernel for {self.device.type}")
        body, stand_in = found
        sandbox = Sandbox()
        self.nested(sandbox)
        env = sandbox.shape_env
        inner = {v.neutral: v.create_in(env) for v in self.variables if v.neutral not in fixed}
        arguments = rename(_moved(self.arguments, self.device, stand_in), {**fixed, **inner})
        with sandbox:
            values = materialize(arguments, env)
        args, kwargs = unbind(self.op, map(_as_lists, values))
        inputs = tensors_in(values)
        before, storages = describe(inputs), [storage_id(tensor) for tensor in inputs]
        with torch.autocast(*autocast, cache_enabled=False) if autocast else contextlib.nullcontext():
            try:
                results = sandbox.run(lambda: body(*args, **kwargs))
            except NEEDS_DATA:
                raise CannotInfer("its body branches on the values in a tensor") from None
            except UnsupportedOperator as error:
                raise CannotInfer(f"its body calls {error.func.name()}, whose results are unknown") from None

        declared = {storage_id(tensor) for tensor in written_by(self.op, args, kwargs)}
        if (set(storages) & sandbox.written.keys()) - declared:
            raise CannotInfer("its body writes to an argument that its schema does not declare as mutated")
        if describe(inputs) != _simplified(before, env):
            raise CannotInfer("its body resizes an argument")
        leaves, structure = trees.tree_flatten(results)
        neutral = {symbol: name for name, symbol in inner.items()}
        aliases = [_alias(leaf, inputs, storages, neutral) for leaf in leaves]
        specs = _with_bound_sizes([rename(_result_spec(leaf), neutral) for leaf in leaves], set(inner))
        described = _moved(describe(trees.tree_unflatten(specs, structure)), stand_in, self.device)
        guards = (guard.expr.xreplace(neutral) for guard in env.guards)
        return Outcome(
            tuple(g for g in guards if g.free_symbols <= self.hints.keys()), described, tuple(aliases)
        )


def _specialized(value: Any) -> float | bool:
    return float(value) if isinstance(value, torch.SymFloat) else bool(value)


def _failure(problem: Exception) -> str:
    if isinstance(problem, CannotInfer):
        return str(problem)
    return f"on fake tensors its body raises {type(problem).__name__}: {str(problem).partition(chr(10))[0]}"


def _simplified(tree: Any, env: Any) -> Any:
    return rename(tree, {symbol: sympy.sympify(describe(number(symbol, env))) for symbol in symbols_in(tree)})


def _moved(tree: Any, source: torch.device, target: torch.device) -> Any:
    def leaf(value: Any) -> Any:
        if isinstance(value, TensorSpec) and value.device == source:
            return dataclasses.replace(value, device=target)
        return target if isinstance(value, torch.device) and value == source else value

    return trees.tree_map(leaf, tree)


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value


def _with_lists(op: OpOverload, results: Any) -> Any:
    return tuple(map(_as_lists, results)) if len(schema_of(op).returns) > 1 else _as_lists(results)


def _result_spec(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        if leaf.layout is not torch.strided:
            raise CannotInfer(f"it returns a tensor with layout {leaf.layout}")
        return describe(leaf)
    kind = leaf.node.pytype if isinstance(leaf, SYMBOLIC) else type(leaf)
    if leaf is not None and kind not in _SCALARS:
        raise CannotInfer(f"it returns a {kind.__name__}")
    return None if leaf is None else kind


def _alias(
    leaf: Any, inputs: Sequence[torch.Tensor], storages: list[int], neutral: dict[Any, Any]
) -> Alias | None:
    if not isinstance(leaf, torch.Tensor) or storage_id(leaf) not in storages:
        return None
    index = storages.index(storage_id(leaf))
    if leaf is inputs[index]:
        return Alias(index, None)
    geometry = describe((leaf, leaf.storage_offset()))
    if leaf.dtype != inputs[index].dtype or not set(symbols_in(geometry)) <= neutral.keys():
        raise CannotInfer("it returns a view of an argument that depends on data or changes the dtype")
    return Alias(index, rename(geometry[1], neutral))


def _with_bound_sizes(specs: list[Any], known: set[sympy.Symbol]) -> list[Any]:
    """Makes each size that depends on data one symbol, so that it can be read off the real result."""
    names: dict[sympy.Expr, sympy.Symbol] = {}

    def named(size: Any) -> Any:
        if set(symbols_in(size)) <= known:
            return size
        return names.setdefault(size, sympy.Symbol(f"found{len(names)}", integer=True, nonnegative=True))

    def rewritten(spec: Any) -> Any:
        if not isinstance(spec, TensorSpec) or set(symbols_in(spec)) <= known:
            return spec
        sizes = tuple(map(named, spec.sizes))
        return dataclasses.replace(spec, sizes=sizes, strides=dense_strides(sizes, axis_order(spec)))

    return [rewritten(spec) for spec in specs]
