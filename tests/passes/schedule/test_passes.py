"""The scheduler on graphs that are built by hand, compared as printed IR."""

import dataclasses
import textwrap

import pytest
import torch

from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.buffers import Buffer
from compilebackend.passes.ir.printing import graph_text, step_text
from compilebackend.passes.ir.sizes import dense_strides
from compilebackend.passes.ir.steps import Strided
from compilebackend.passes.ir.values import apply
from compilebackend.passes.lowering import layouts
from compilebackend.passes.lowering.builder import Builder, Meta, Options
from compilebackend.passes.lowering.ops import assembly, formulas
from compilebackend.passes.schedule import scheduler
from compilebackend.passes.schedule.legality import Refusal
from compilebackend.passes.target import Target

aten = torch.ops.aten

TARGET = Target(
    wide_bytes=1 << 20,
    block_bytes=1 << 18,
    instructions_per_byte=2.0,
    max_values=400,
    max_pointers=48,
    max_nests=1,
    inlines_matmul=lambda *_: False,
    split_length=lambda nest: 1024 if nest.inner_size > 4096 else None,
    partial_groups=lambda nest: 4,
)
PASSES = """prune write_pieces inline share_repeated to_nests fuse attach_epilogues split_reductions pack
    reuse_operands""".split()  # noqa: SIM905


class Sketch(Builder):
    def __init__(self, device="cpu"):
        super().__init__(Options(lambda _: TARGET, lambda _: {}, None, None))
        self.device = torch.device(device)

    def input(self, *shape, strides=None, dtype=torch.float32):
        buffer = Buffer(self.name("arg"), shape, strides or dense_strides(shape), dtype, self.device)
        self.graph.inputs.append(buffer)
        return Array.of(buffer)

    def map(self, formula, x, *others):
        return self.compute(x.shape, x.dtype, lambda at: formula(*(each.at(at) for each in (x, *others))))

    def dense(self, x):
        return layouts.readable(self, x, dense_strides(x.shape))

    def library(self, op, *operands):
        like = operands[-1]
        meta = Meta(like.shape, dense_strides(like.shape), like.dtype, self.device)
        return self.call(op, [*map(self.dense, operands)], meta)

    def returning(self, *results):
        self.graph.outputs.extend(map(self.dense, results))
        return self.graph


def exp(x):
    return apply("exp", x)


def scheduled(graph):
    return scheduler.schedule(graph, lambda _: TARGET)[0]


def text(graph):
    """Nests name their buffers, where kernels number them."""
    return "\n".join(step_text(each) for step in graph.steps for each in getattr(step, "nests", [step]))


def row_sums():
    cx = Sketch()
    y = cx.map(exp, cx.input(4, 32))
    total = cx.sum(y.shape, [1], y.at)
    return cx.returning(cx.map(lambda a, b: a / b, y, total))


def transposed_operand():
    cx = Sketch()
    y = cx.map(exp, cx.input(4, 32, strides=(1, 4)))
    cx.graph.stored.add(y.buffer)
    cx.graph.outputs.append(Strided(y))
    return cx.graph


def narrow_broadcast():
    cx = Sketch()
    scale = cx.map(exp, cx.input(32, dtype=torch.bfloat16))
    return cx.returning(cx.map(lambda a, b: a * b, cx.input(64, 32, dtype=torch.bfloat16), scale))


def repeated_operand():
    cx = Sketch()
    x = cx.input(8, 8)
    return cx.returning(*(cx.library(aten.mm.default, cx.map(exp, x), x) for _ in range(2)))


def equal_pieces():
    cx = Sketch()
    y = cx.map(exp, cx.input(4, 16))
    halves = [cx.map(lambda a: a + 1, y), cx.map(lambda a: a * 3, y)]
    return cx.returning(assembly.joined(cx, halves, 1, Meta((4, 32), (32, 1), y.dtype, cx.device)))


def dead_operand():
    cx = Sketch()
    x = cx.input(8, 8)
    return cx.returning(cx.map(exp, cx.library(aten.mm.default, x, x)))


def both_axes():
    cx = Sketch()
    x = cx.input(64, 32)
    return cx.returning(cx.sum(x.shape, [1], x.at), cx.sum(x.shape, [0], x.at))


def long_row():
    cx = Sketch()
    x = cx.input(8192)
    return cx.returning(cx.sum(x.shape, [0], x.at))


def sum_of_products():
    cx = Sketch("cuda")
    x = cx.input(8, 8)
    return cx.returning(cx.map(lambda a, b: a + b, *(cx.library(aten.mm.default, x, x) for _ in range(2))))


def gelu_of_a_product():
    cx = Sketch("cuda")
    bias, x = cx.input(8, dtype=torch.float16), cx.input(8, 8, dtype=torch.float16)
    return cx.returning(
        cx.map(lambda a: formulas.gelu(a, "tanh"), cx.library(aten.addmm.default, bias, x, x))
    )


PRINTED = {
    row_sums: """
        b3: float32[4, 32]
          for i0 < 4, r0 < 32:
            v0: float32 = load arg0[32*i0 + r0]
            v1: float32 = exp v0
            v2: float32 = reduce v1, sum
            v3: float32 = div v1, v2
            set b3[32*i0 + r0], v3 each
    """,
    narrow_broadcast: """
        b1: float32[32]
          for i0 < 32:
            v0: float32 = load arg0[i0]
            v1: float32 = exp v0
            set b1[i0], v1
        b3: bfloat16[64, 32]
          for i0 < 64, i1 < 32:
            v0: float32 = load arg2[32*i0 + i1]
            v1: float32 = load b1[i1]
            v2: float32 = mul v0, v1
            set b3[32*i0 + i1], v2
    """,
    repeated_operand: """
        b1: float32[8, 8]
          for i0 < 64:
            v0: float32 = load arg0[i0]
            v1: float32 = exp v0
            set b1[i0], v1
        b2: float32[8, 8] = aten.none(b1, arg0)
        b4: float32[8, 8] = aten.none(b1, arg0)
    """,
    equal_pieces: """
        b4: float32[4, 32]
          for i0 < 4, i1 < 16:
            v0: float32 = load arg0[16*i0 + i1]
            v1: float32 = exp v0
            v2: float32 = const 1.0
            v3: float32 = add v1, v2
            v4: float32 = const 3.0
            v5: float32 = mul v1, v4
            set b4[32*i0 + i1], v3
            set b4[32*i0 + i1 + 16], v5
    """,
    both_axes: """
        b1: float32[64, 1], partial: float32[4, 32]
          for i0 < 64, r0 < 32 in 4 parts:
            v0: float32 = load arg0[32*i0 + r0]
            v1: float32 = reduce v0, sum
            set b1[i0], v1
            partial partial[r0], v0 each by 32
        b2: float32[1, 32]
          for i0 < 32, r0 < 4:
            v0: float32 = load partial[i0 + 32*r0]
            v1: float32 = reduce v0, sum
            set b2[i0], v1
    """,
    long_row: """
        chunks: float32[8]
          for i0 < 8, r0 < 1024:
            v0: float32 = load arg0[1024*i0 + r0]
            v1: float32 = reduce v0, sum
            set chunks[i0], v1
        b1: float32[1]
          for r0 < 8:
            v0: float32 = load chunks[r0]
            v1: float32 = reduce v0, sum
            set b1[0], v1
    """,
}
GRAPHS = [*PRINTED, transposed_operand, dead_operand, sum_of_products, gelu_of_a_product]


@pytest.mark.parametrize("sketch", PRINTED)
def test_the_schedule_as_printed(sketch):
    assert text(scheduled(sketch())) == textwrap.dedent(PRINTED[sketch]).strip()


def test_a_free_layout_follows_the_operand():
    assert scheduled(transposed_operand()).outputs[0].final_strides == (1, 4)


@pytest.mark.parametrize(
    "sketch, targets",
    [
        (dead_operand, [aten.mm.default, None]),
        (sum_of_products, [aten.mm.default, aten.addmm.out]),
        (gelu_of_a_product, [aten._addmm_activation.default]),
    ],
)
def test_a_result_takes_the_memory_of_a_dead_product(sketch, targets):
    graph = scheduled(sketch())
    assert [getattr(step, "target", None) for step in graph.steps] == targets
    assert graph.returned[0].storage is graph.steps[0].results


def test_a_refused_fusion_keeps_its_reason():
    cx = Sketch()
    x = cx.input(32, 32)
    sums = cx.scan("sum", x.shape, 1, x.dtype, x.at)
    _, refusals = scheduler.schedule(cx.returning(cx.sum(x.shape, [1], sums.at)), lambda _: TARGET)
    assert [each.reason for each in refusals] == [Refusal.SCAN]


def state(value, seen):
    """Every field of all that a graph holds."""
    if dataclasses.is_dataclass(value) and value.__class__ is not type:
        if id(value) not in seen:
            seen[id(value)] = None
            seen[id(value)] = [state(getattr(value, f.name), seen) for f in dataclasses.fields(value)]
        return id(value)
    if isinstance(value, (list, tuple, set, dict)):
        return [state(each, seen) for each in (value.items() if isinstance(value, dict) else value)]
    return value


@pytest.mark.parametrize("sketch", GRAPHS)
def test_no_pass_changes_what_it_is_given(sketch, monkeypatch):
    given = []

    def watched(run):
        def call(graph, *args):
            state(graph, before := {})
            given.append((graph, before))
            return run(graph, *args)

        return call

    for name in PASSES:
        monkeypatch.setattr(scheduler, name, watched(getattr(scheduler, name)))
    lowered = sketch()
    assert graph_text(scheduled(lowered)) == graph_text(scheduled(lowered))
    assert len(given) > len(PASSES)
    for graph, before in given:
        state(graph, after := {})
        assert after == before
