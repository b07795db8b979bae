"""Regions: the graphs that AOTAutograd hands over, with what it knows about each."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule


class Role(enum.Enum):
    INFERENCE = "inference"
    FORWARD = "forward"
    BACKWARD = "backward"
    SUBGRAPH = "subgraph"  # a branch or a loop's body


@dataclasses.dataclass(frozen=True)
class Unguarded:
    """The positions of inputs that no guard has checked."""

    strides: Collection[int] = ()
    lazy: Collection[int] = ()  # these may be ZeroTensors or negated views


@dataclasses.dataclass(frozen=True)
class Region:
    role: Role
    module: GraphModule
    inputs: Sequence[Any]  # fake
    visible_outputs: int | None = None  # the rest are saved for the backward; None means all
    input_aliases: frozenset[int] = frozenset()  # outputs that are views of inputs
    static_inputs: frozenset[int] = frozenset()  # parameters and buffers

    @staticmethod
    def of(role: Role, module: GraphModule, inputs: Sequence[Any]) -> Region:
        context = torch._guards.TracingContext.try_get()
        facts = context.fw_metadata if context and role in (Role.INFERENCE, Role.FORWARD) else None
        if facts is None:
            return Region(role, module, inputs)
        first = facts.num_mutated_inp_runtime_indices + len(facts.tokens)
        kinds = (info.output_type.name for info in facts.output_info)
        aliases = frozenset(
            first + at for at, kind in enumerate(kinds) if kind in ("alias_of_input", "is_input")
        )
        visible = facts.num_forward + len(facts.tokens) if role is Role.FORWARD else None
        return Region(role, module, inputs, visible, aliases, frozenset(facts.static_input_indices))

    @property
    def activations(self) -> list[int]:
        """The positions of the tensors that the forward computed and saved for this backward."""
        nodes = self.module.graph.find_nodes(op="placeholder") if self.role is Role.BACKWARD else []
        saved = (at for at, node in enumerate(nodes) if not node.name.startswith(("primals", "tangents")))
        return [at for at in saved if isinstance(self.inputs[at], torch.Tensor)]

    @property
    def unguarded(self) -> Unguarded:
        """Dynamo guards a forward's inputs. Hooks may restride saved tensors, and gradients too."""
        if self.role in (Role.INFERENCE, Role.FORWARD):
            return Unguarded()
        names = [node.name for node in self.module.graph.find_nodes(op="placeholder")]
        return Unguarded(
            range(len(names)), {at for at, name in enumerate(names) if name.startswith("tangents")}
        )
