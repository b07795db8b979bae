"""The rewrites of a graph with frozen weights, in the order in which they run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

from torch.fx import Graph, Node

from compilebackend.passes.freezing.arrange import Panels, arrange_weights
from compilebackend.passes.freezing.constants import constants, hoist
from compilebackend.passes.freezing.fold import fold_affine
from compilebackend.passes.freezing.layers import Layer
from compilebackend.passes.freezing.siblings import concatenate_siblings


def rewrite_frozen(graph: Graph, weights: Collection[Node], panels: Callable[[Layer], Panels | None]) -> None:
    """Each rewrite makes new constants for the next. Weights are arranged last, once they are final."""
    for rewrite in (fold_affine, concatenate_siblings, functools.partial(arrange_weights, panels=panels)):
        hoist(graph, known := constants(graph, weights))
        rewrite(graph, known)
