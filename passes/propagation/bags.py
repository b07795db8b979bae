"""Gives a fake `embedding_bag` the sizes of eager's results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from compilebackend.torch_private.operators import by_name

_BAGS = (torch.ops.aten._embedding_bag.default, torch.ops.aten._embedding_bag_forward_only.default)
_SUM = 0


def with_eager_bags(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any) -> Any:
    """A CPU's plain sum does not number its elements' bags. Torch's fake kernel forgets that for bfloat16."""
    if op not in _BAGS:
        return results
    given = by_name(op, args, kwargs)
    table, scales = given["weight"], given["per_sample_weights"]
    if table.device.type != "cpu" or table.dtype != torch.bfloat16 or given["mode"] != _SUM:
        return results
    if given["padding_idx"] >= 0 or table.stride(1) != 1 or (scales is not None and scales.stride(0) != 1):
        return results
    with results[1].fake_mode:
        return results[0], results[1].new_empty(0), *results[2:]
