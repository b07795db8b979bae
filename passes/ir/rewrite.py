"""Rebuilding values: substitution of loop variables, masking, and replacement of chosen nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from compilebackend.passes.ir import values
from compilebackend.passes.ir.index import Index, Indirect, Var, recombine
from compilebackend.passes.ir.ops import OPS
from compilebackend.passes.ir.values import Expr, postorder


def rebuild(value: Expr, args: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
    """`value` on other operands, simplified again."""
    op = value.op
    if op in OPS:
        return values.apply(op, *args)
    if op in ("read", "load"):
        return values.access(op, value.buffer, indices if op == "read" else indices[0], *args)
    if op in ("index", "nonneg"):
        return values.index_value(indices[0]) if op == "index" else values.nonneg(indices[0])
    if op == "where":
        return values.where(*args)
    if op == "cast":
        return values.cast(args[0], value.dtype)
    if op == "round":
        return values.rounded(args[0], value.attr)
    if op == "check":
        return values.check(args[0], args[1], value.attr)
    return Expr(op, value.dtype, args, value.attr)


class Rewriter:
    """Maps values bottom-up, remembering what it has mapped.

    Variables in `mapping` are replaced all at once. Under `mask`, memory is touched and checks are made only
    where it is true. `visit` sees each rebuilt node and returns what takes its place.
    """

    def __init__(
        self,
        mapping: Mapping[Var, Index] | None = None,
        mask: Expr | None = None,
        visit: Callable[[Expr], Expr] | None = None,
    ) -> None:
        self.mapping, self.mask, self.visit = mapping or {}, mask, visit
        self.done: dict[Expr, Expr] = {}
        self._indices: dict[Index, Index] = {}

    def __call__(self, value: Expr) -> Expr:
        if value not in self.done:
            self.extend(postorder([value], self.done))
        return self.done[value]

    def extend(self, nodes: Iterable[Expr]) -> None:
        """Maps values of which each comes after its children."""
        done = self.done
        for node in nodes:
            if node not in done:
                done[node] = self._map(node)

    def _map(self, node: Expr) -> Expr:
        if not (node.children or self.mapping) and self.mask is None:  # a leaf, with nothing in it to map
            return self.visit(node) if self.visit else node
        args = tuple([self.done[arg] for arg in node.args])
        indices = tuple([self.index(index) for index in node.indices])
        if self.mask is not None and node.op in ("read", "load"):
            args = (self.mask & args[0] if args else self.mask,)
        elif self.mask is not None and node.op == "check":
            args = (args[0], args[1] | ~self.mask)
        new = node if args == node.args and indices == node.indices else rebuild(node, args, indices)
        # A node that folded to one of its operands has been visited already.
        return self.visit(new) if self.visit and new.op == node.op and new not in args else new

    def index(self, index: Index) -> Index:
        if not (self.mapping or index.values):
            return index
        if index not in self._indices:
            self._indices[index] = recombine(index.replace(self._leaf))
        return self._indices[index]

    def _leaf(self, atom: Var | Indirect) -> Index:
        if isinstance(atom, Var):
            return self.mapping[atom] if atom in self.mapping else atom.index
        return values.as_coordinate(self(atom.value), atom.extent)
