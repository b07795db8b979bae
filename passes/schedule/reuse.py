"""Lets a kernel write a result over an operand that it is the last to read."""

from __future__ import annotations

from collections import Counter

from compilebackend.passes.ir import sizes
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.nests import Nest, Store, passes
from compilebackend.passes.ir.renaming import Renaming
from compilebackend.passes.ir.steps import Call, Graph

MIN_INHERITED_BYTES = 1 << 18  # asking who else holds an input takes a microsecond at each call


def reuse_operands(graph: Graph[Kernel]) -> Graph[Kernel]:
    """Makes such a result a later version of the operand or, if that is an input, makes that its donor."""
    last_use: dict[Buffer, Kernel | Call] = {}
    stores: Counter[Buffer] = Counter()
    # What no one outside the program has seen, and the inputs that no one may be holding any more.
    owned = {each for each in graph.expendable if each.bytes_hint >= MIN_INHERITED_BYTES}
    for step in graph.steps:
        last_use |= dict.fromkeys((buffer.memory for buffer in (*step.reads, *step.writes)), step)
        if isinstance(step, Kernel):
            stores.update(store.buffer.memory for nest in step.nests for store in nest.stores)
            owned.update(buffer for buffer in step.writes if buffer.base is None)
        elif not step.trusted or step.reason:
            owned.difference_update(buffer.memory for buffer in step.reads)
        else:
            owned.update(buffer for buffer in step.produces if buffer.alias_of is None)
    owned.difference_update(buffer.memory for buffer in graph.returned)
    mutated = {b.memory for step in graph.steps for b in step.writes if b.version}

    over, steps = Renaming(), []
    for step in graph.steps:
        if isinstance(step, Kernel):
            readers = Counter(memory for nest in step.nests for memory in {b.memory for b in nest.reads})
            for nest in step.nests:
                dying = [b for b in nest.reads if b in owned and last_use[b] is step and readers[b] == 1]
                for store in nest.stores if dying else ():
                    if (
                        store.buffer.base is None
                        and stores[store.buffer] == 1
                        and store.buffer not in mutated
                    ):
                        _take_over(graph, nest, store, dying, over)
            step = Kernel(tuple(map(over.nest, step.nests)))
        steps.append(step)
    return over.graph(graph, steps)


def _take_over(graph: Graph[Kernel], nest: Nest, store: Store, dying: list[Buffer], over: Renaming) -> None:
    if fitting := [operand for operand in dying if _can_overwrite(nest, store, operand)]:
        dying.remove(operand := min(fitting, key=graph.expendable.__contains__))
        if operand in graph.expendable:
            over.change(store.buffer, donor=operand)
        else:
            over.change(store.buffer, base=over(operand).storage, version=over(operand).version + 1)


def _can_overwrite(nest: Nest, store: Store, operand: Buffer) -> bool:
    result = store.buffer
    if (result.dtype, result.span) != (operand.dtype, operand.span) or not nest.writes_once(store):
        return False
    if store.inner and store not in passes(nest)[-1].stores:  # it would have to wait, and be computed again
        return False
    loads = [load for load in nest.loads if load.buffer.memory is operand.memory]
    same = all(load.buffer is operand and load.index is store.index for load in loads)
    return same and store.mask is None and sizes.is_dense(result.shape, result.strides)
