"""Regions: the graphs that AOTAutograd hands over, with what it knows about each."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compilebackend.torch_private import aot_autograd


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
        if role not in (Role.INFERENCE, Role.FORWARD) or (facts := aot_autograd.facts()) is None:
            return Region(role, module, inputs)
        returned, aliases = aot_autograd.layout_of_results(facts)
        visible = returned if role is Role.FORWARD else None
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
