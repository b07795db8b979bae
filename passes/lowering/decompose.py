"""Lowering an operator through torch's decomposition of it, if every piece lowers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compilebackend.passes.lowering.registry import Unsupported, overloads, require
from compilebackend.torch_private.decompositions import decomposition_table
from compilebackend.torch_private.fakes import TorchDispatchMode, detect_fake_mode
from compilebackend.torch_private.operators import OpOverload, name_of, schema_of
from compilebackend.torch_private.registrations import is_composite
from compilebackend.torch_private.trees import tree_leaves, tree_map

# These decompositions change results, or drop an error that eager raises.
_UNFAITHFUL = frozenset(
    overloads("""addmm addbmm baddbmm _addmm_activation _euclidean_dist multilabel_margin_loss_forward
        resize_as _scaled_dot_product_flash_attention_for_cpu upsample_linear1d upsample_bilinear2d
        upsample_bicubic2d upsample_trilinear3d""")
)

Lower = Callable[[OpOverload, Any, Any, Any], Any]


class _Pieces(TorchDispatchMode):
    """Lowers each operator that runs on the fake tensors."""

    def __init__(self, lower: Lower, convert: Callable[[Any], Any]) -> None:
        super().__init__()
        self.lower, self.convert = lower, convert
        self.known: dict[int, tuple[Any, Any]] = {}  # by id, with the tensor to keep the id taken

    def remember(self, fakes: Any, lowered: Any) -> None:
        for fake, array in zip(tree_leaves(fakes), tree_leaves(lowered, lambda x: hasattr(x, "_fields"))):
            if isinstance(fake, torch.Tensor):
                self.known[id(fake)] = fake, array

    def lookup(self, value: Any) -> Any:
        return self.known[id(value)][1] if id(value) in self.known else self.convert(value)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or name_of(op).startswith("sym_"):
            return op(*args, **kwargs)
        require(not schema_of(op).is_mutable, f"its decomposition mutates with {op}")
        if is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        fake = op(*args, **kwargs)
        self.remember(fake, self.lower(op, tree_map(self.lookup, (args, kwargs)), (args, kwargs), fake))
        return fake


def can_decompose(op: OpOverload) -> bool:
    random = torch.Tag.nondeterministic_seeded in op.tags
    return op in decomposition_table and op not in _UNFAITHFUL and not random and not schema_of(op).is_mutable


@contextlib.contextmanager
def _without_new_guards(env: Any) -> Iterator[None]:
    """By now it may be too late to add a guard: a backward graph is compiled on its first call."""
    if env is None:
        yield
        return
    assumptions = lambda: (len(env.guards), env.counter["ignored_backward_guard"])
    before = assumptions()
    with getattr(env, "error_on_new_guards", contextlib.nullcontext)():
        yield
    require(assumptions() == before, "its decomposition holds for some sizes only")


def decompose(op: OpOverload, lowered: Any, fakes: Any, lower: Lower, convert: Callable[[Any], Any]) -> Any:
    """`lowered` and `fakes` are the `(args, kwargs)` in both forms. `convert` takes any other leaf."""
    pieces = _Pieces(lower, convert)
    # One fake tensor may stand for several arrays, so each argument gets an object of its own.
    mode = detect_fake_mode(tree_leaves(fakes))
    require(mode is not None, "no lowering")
    with mode, torch.no_grad():
        args, kwargs = tree_map(lambda x: x.detach() if isinstance(x, torch.Tensor) else x, fakes)
        pieces.remember((args, kwargs), lowered)
        try:
            with _without_new_guards(mode.shape_env), pieces:
                result = decomposition_table[op](*args, **kwargs)
        except (RuntimeError, NotImplementedError, IndexError, ValueError, AssertionError) as error:
            raise Unsupported(f"its decomposition fails: {type(error).__name__}") from error
    require(result is not NotImplemented, "no lowering")
    return tree_map(pieces.lookup, list(result) if isinstance(result, tuple) else result)
