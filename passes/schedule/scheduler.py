"""From lowered stages to kernels. Each pass returns a new graph, and leaves the one it was given as it is."""

from __future__ import annotations

from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Nest
from compilebackend.passes.ir.steps import Graph, Stage
from compilebackend.passes.libraries.tiled import tiles_as_kernels
from compilebackend.passes.schedule.collectives import overlap_collectives
from compilebackend.passes.schedule.epilogues import attach_epilogues
from compilebackend.passes.schedule.flatten import to_nests
from compilebackend.passes.schedule.fuse import RefusedFusion, fuse
from compilebackend.passes.schedule.inline import inline
from compilebackend.passes.schedule.legality import verify
from compilebackend.passes.schedule.pack import pack
from compilebackend.passes.schedule.pieces import write_pieces
from compilebackend.passes.schedule.prune import prune
from compilebackend.passes.schedule.reuse import reuse_operands
from compilebackend.passes.schedule.simplify import share_repeated
from compilebackend.passes.schedule.split import split_reductions
from compilebackend.passes.target import Targets


def schedule(graph: Graph[Stage], targets: Targets) -> tuple[Graph[Kernel], list[RefusedFusion]]:
    graph = inline(write_pieces(prune(graph)), targets)
    # Inlining folds constants, which can leave more steps unused.
    nests = to_nests(share_repeated(prune(graph)))
    nests, refusals = fuse(nests, targets)
    nests = split_reductions(attach_epilogues(nests), targets)
    nests = overlap_collectives(nests)
    for step in nests.steps:
        if isinstance(step, Nest):
            verify(step)
    return tiles_as_kernels(reuse_operands(pack(nests, targets))), refusals
