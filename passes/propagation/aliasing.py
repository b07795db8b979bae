"""Lets operators whose results alias their arguments, such as `.out` overloads, through functionalization."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compilebackend.passes.propagation.signature import returned_argument
from compilebackend.torch_private.operators import OpOverload, by_name, name_of, schema_of
from compilebackend.torch_private.registrations import can_functionalize, is_custom, unregister

_NAMESPACE = "cb_unaliased"
_KEPT_TAGS = re.compile(r"needs_\w*stride\w*|flexible_layout|cudagraph_unsafe|nondeterministic_seeded")
_twins: dict[str, tuple[OpOverload, Callable[..., Any], torch.library.Library]] = {}  # and what each calls


def needs_twin(op: Any) -> bool:
    if not isinstance(op, OpOverload) or all(result.alias_info is None for result in schema_of(op).returns):
        return False
    return is_custom(op) and not can_functionalize(op)


def call_twin(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `op` through an operator that does not return the arguments it mutates."""
    others = twin(op)(*args, **kwargs)
    sources = [returned_argument(op, result) for result in schema_of(op).returns]
    remaining = iter(_unpacked(others, sources.count(None)))
    arguments = [*by_name(op, args, kwargs).values()]
    return _packed([next(remaining) if source is None else arguments[source] for source in sources])


@functools.cache
def twin(op: OpOverload) -> Callable[..., Any]:
    schema = schema_of(op)
    kept = [index for index, result in enumerate(schema.returns) if returned_argument(op, result) is None]

    def without_aliases(*args: Any, **kwargs: Any) -> Any:
        results = _unpacked(op(*args, **kwargs), len(schema.returns))
        return _packed([results[index] for index in kept])

    text = str(schema)
    parameters = re.sub(r"Tensor\([^!)]*\)", "Tensor", text[text.index("(") : text.rindex(" -> ")])
    spellings = {"List[Tensor]": "Tensor[]", "Optional[Tensor]": "Tensor?", "int": "SymInt"}
    returns = ", ".join(spellings.get(kind := str(schema.returns[index].type), kind) for index in kept)
    name = re.sub(r"\W+", "_", op.name())
    if name in _twins:  # the operator was defined anew
        unregister(_twins[name][2])
    library = torch.library.Library(_NAMESPACE, "FRAGMENT")
    _twins[name] = op, without_aliases, library
    tags = [tag for tag in op.tags if _KEPT_TAGS.fullmatch(tag.name)]
    library.define(f"{name}{parameters} -> ({returns})", tags=tags)
    library.impl(name, without_aliases, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_NAMESPACE}::{name}", without_aliases, lib=library)
    return getattr(getattr(torch.ops, _NAMESPACE), name).default


def original(op: OpOverload) -> OpOverload:
    """The operator as the user knows it."""
    return _twins[name_of(op)][0] if op.namespace == _NAMESPACE else op


def to_call(op: OpOverload) -> Callable[..., Any]:
    """A twin is passed by, since torch would blame it for returning a view that its schema hides."""
    return _twins[name_of(op)][1] if op.namespace == _NAMESPACE else op


def _unpacked(results: Any, count: int) -> Sequence[Any]:
    return [results] if count == 1 else results or ()


def _packed(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None
