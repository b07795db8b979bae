"""The inside of autograd's graph, which `graphed` keeps from a capture and runs again."""

from __future__ import annotations

import torch
from torch.autograd.graph import Node

AccumulateGrad = torch._C._functions.AccumulateGrad  # the node of a leaf
running_backward = torch._C._current_graph_task_id  # a number for each, and -1 outside any
next_node_number = torch._C._autograd._get_sequence_nr  # tells a call's nodes from older ones
set_grad_enabled = torch._C._set_grad_enabled  # a tenth of the cost of `no_grad`


def node_number(node: Node) -> int:
    return node._sequence_nr()


def saved_tensor_hooks() -> tuple | None:
    """The pack and unpack functions in force, as under activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)
