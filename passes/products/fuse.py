"""Chooses the stages that run in blocks with each wide product, and puts a loop in their place."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from compilebackend.passes.ir import sizes, values
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.products import Matmul
from compilebackend.passes.ir.rewrite import Rewriter
from compilebackend.passes.ir.steps import Call, Graph, Stage
from compilebackend.passes.ir.values import Expr
from compilebackend.passes.lowering.builder import Builder, Options
from compilebackend.passes.products.chains import Axis, line_up
from compilebackend.passes.products.hidden import hidden_columns
from compilebackend.passes.products.loops import add_loop, block_lengths
from compilebackend.passes.schedule.dependencies import Node, dependencies
from compilebackend.passes.schedule.fuse import RefusedFusion
from compilebackend.passes.schedule.inline import inline
from compilebackend.passes.schedule.legality import Refusal
from compilebackend.passes.schedule.prune import prune

LIBRARY_GROWTH = 8  # times a block's usual bytes: each library call then takes far longer than Python
NARROWING = 2  # a result with this many times fewer elements than the product is no longer wide


class _Unfusable(Exception):
    """Its arguments are the origin of the step in the way, and the Refusal."""


def fuse_products(graph: Graph[Stage], options: Options) -> tuple[Graph[Stage], list[RefusedFusion]]:
    """Also gives the wide products that still reach memory."""
    if not any(_is_seed(step, options) for step in graph.steps):
        return graph, []
    graph, tried, stored = prune(inline(prune(graph), options.target)), set(), []  # type: ignore[arg-type]
    seeds = lambda: (s for s in graph.steps if isinstance(s, Stage) and _is_seed(s, options))
    while seed := next((each for each in seeds() if each.buffer not in tried), None):
        tried.add(seed.buffer)
        try:
            graph = _Fusion(graph, seed, options).result()
        except _Unfusable as obstacle:
            stored.append(RefusedFusion(seed.origins[-1], *obstacle.args))
    return graph, stored


def _is_seed(step: Stage | Call, options: Options, looped: bool = False) -> bool:
    matmul = Matmul.of(step)
    target = matmul and options.target(matmul.stage.buffer.device)
    if not (matmul and target and matmul.dtype.is_floating_point) or target.invariant:
        return False
    least = max(target.wide_bytes, looped * target.loop_bytes)
    return matmul.shape.is_wide(least // matmul.stage.buffer.dtype.itemsize)


def _reach(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found = list(starts)
    seen = set(found)
    for node in found:
        for other in neighbours(node):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return seen


class _Fusion:
    def __init__(self, graph: Graph[Stage], seed: Stage, options: Options) -> None:
        self.graph, self.seed, self.options = graph, seed, options
        self.nodes = dependencies(graph.steps)  # type: ignore[arg-type]
        self.mutated = {each.memory for step in graph.steps for each in step.writes if each.version}
        self.size = sizes.hint(sizes.product(seed.buffer.shape))
        # The products about as large as the seed, and what is computed from them without narrowing.
        self.wide: dict[Buffer, Node] = {}
        for node in self.nodes:
            step = node.step
            derived = isinstance(step, Stage) and not self.wide.keys().isdisjoint(step.reads)
            if (derived or _is_seed(step, options)) and self._is_large(step):
                self.wide[step.buffer] = node

    def _is_large(self, stage: Stage) -> bool:
        if (matmul := Matmul.of(stage)) and not matmul.shape.is_wide():
            return False
        return not stage.scatters and sizes.hint(sizes.product(stage.buffer.shape)) * NARROWING > self.size

    def _through_wide(self, node: Node) -> list[Node]:
        found = [self.wide[buffer] for buffer in node.step.reads if buffer in self.wide]
        if isinstance(node.step, Stage) and node.step.buffer in self.wide:
            found += [each for each in node.after if node.step.buffer in each.step.reads]
        return found

    def _members(self) -> tuple[list[Node], set[Node]]:
        """All that touch the wide buffers and whatever lies between those, and the steps that must follow."""
        touching = _reach([self.wide[self.seed.buffer]], self._through_wide)
        first, last = (end(node.position for node in touching) for end in (min, max))
        later = _reach(touching, lambda node: (each for each in node.after if each.position <= last))
        earlier = _reach(touching, lambda node: (each for each in node.before if each.position >= first))
        members = sorted(later & earlier, key=lambda node: node.position)
        for step in (node.step for node in members):
            if isinstance(step, Call):
                raise _Unfusable(step.origin, Refusal.WHOLE)
            if step.buffer in self.wide and step.buffer in self.graph.stored:
                raise _Unfusable(step.origins[-1], Refusal.KEPT)
            adds = step.scatters and step.mode == "add" and step.buffer.shape == step.buffer.storage.shape
            if not (adds and step.buffer.version == 1) and (not step.defines or step.buffer in self.mutated):
                raise _Unfusable(step.origins[-1], Refusal.WHOLE)
        return members, later.difference(members)

    def _recipes(self, members: Sequence[Node]) -> dict[Buffer, Stage]:
        """The elementwise stages that could be computed again anywhere."""
        others = (node.step for node in self.nodes if node not in members and isinstance(node.step, Stage))
        plain = (step for step in others if step.defines and not step.inner and not step.value.has_dot)
        return {s.buffer: s for s in plain if self.mutated.isdisjoint(b.memory for b in (s.buffer, *s.reads))}

    def result(self) -> Graph[Stage]:
        members, followers = self._members()
        recipes = self._recipes(members)
        target = self.options.target(self.seed.buffer.device)
        assert target is not None

        def recomputed(read: Expr) -> Expr:
            """A mask or a bias would be as quadratic in memory as the product."""
            recipe = recipes.get(read.buffer) if read.op == "read" and read.mask is None else None
            if (
                recipe is None
                or read.buffer in self.graph.stored
                or read.buffer.bytes_hint < target.wide_bytes
            ):
                return read
            value = Rewriter(dict(zip(recipe.outer, read.indices)), visit=recomputed)(recipe.value)
            return values.rounded(value, read.buffer.dtype)

        steps = [node.step for node in members]
        stages = [s if s.value.has_dot else s.rewritten(Rewriter(visit=recomputed)) for s in steps]
        wide = {stage.buffer for stage in stages} & self.wide.keys()
        chain = line_up(stages, stages[steps.index(self.seed)], wide)
        others = [node for node in self.nodes if node not in members]
        needed = {*self.graph.stored, *(each.storage for node in others for each in node.step.reads)}
        end = members[-1].position
        earlier = [node.step for node in others if node.position < end and node not in followers]
        rest = [node.step for node in others if node.position > end or node in followers]
        cx = self._after(earlier)
        if not (target.tile_chain and target.tile_chain(cx, chain, hidden_columns(chain, recipes), needed)):
            if not _is_seed(self.seed, self.options, looped=True):
                raise _Unfusable(steps[-1].origins[-1], Refusal.REGISTERS)
            matmul = Matmul.of(self.seed)
            growth = LIBRARY_GROWTH if matmul and target.needs_library(matmul.dtype) else 1
            if not (lengths := block_lengths(chain, target.block_bytes * growth)):
                raise _Unfusable(steps[-1].origins[-1], Refusal.CROSSED)
            on_host = Axis.ROW in lengths and self.seed.buffer.device.type == "cpu"  # which reads the bounds
            written = (k for k in chain.links if k.original.buffer in needed and not k.reduces(lengths))
            has_gaps = any(Axis.COLUMN in k.along and k.dim(Axis.COLUMN) is not None for k in written)
            hidden = hidden_columns(chain, recipes) if on_host and not has_gaps else None
            add_loop(cx := self._after(earlier), chain, lengths, hidden, needed)
        return dataclasses.replace(cx.graph, steps=[*cx.graph.steps, *rest])

    def _after(self, steps: Iterable[Stage | Call]) -> Builder:
        cx = Builder.continuing(self.graph, self.options)
        for step in steps:
            cx.replay(step)
        cx.device, cx.origin = self.seed.buffer.device, self.seed.origins[-1]
        return cx
