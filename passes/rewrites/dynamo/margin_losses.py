"""Keeps the margin losses whole. Torch's decompositions treat a NaN and a tie otherwise than eager."""

from __future__ import annotations

import torch

from compilebackend.torch_private.decompositions import undecomposed
from compilebackend.torch_private.registrations import has_kernel

aten = torch.ops.aten

_library = torch.library.Library("aten", "IMPL")
for _op in (aten.multi_margin_loss_backward.default, aten.multilabel_margin_loss_backward.default):
    if not has_kernel(_op, "Meta"):
        _library.impl(_op, lambda grad, x, *_, **__: x.new_empty(x.shape), "Meta")

# In place of torch's Python kernels.
MARGIN_LOSSES = {
    op: undecomposed(op)
    for op in (aten.multi_margin_loss.default, aten.multilabel_margin_loss_forward.default)
}
