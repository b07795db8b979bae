"""The IR as text."""

import torch

from compilebackend import pipeline
from compilebackend.passes.ir.printing import graph_text, step_text

STAGE = """\
b1: float32[4, 8]
  for i0 < 4, i1 < 8:
    v0: float32 = read arg0[i0, i1]
    v1: float32 = exp v0
    set b1[i0, i1], v1
"""
NEST = """\
b3: float32[4]
  for i0 < 4, r0 < 8:
    v0: float32 = load arg0[8*i0 + r0]
    v1: float32 = exp v0
    v2: float32 = reduce v1, sum
    set b3[i0], v2"""
GRAPH = """\
input arg0: float32[4, 8]

cb_exp_sum(arg0, b3)
kernel(p0: *float32, p1: *float32)
  for i0 < 4, r0 < 8:
    v0: float32 = load p0[8*i0 + r0]
    v1: float32 = exp v0
    v2: float32 = reduce v1, sum
    set p1[i0], v2

b4: float32[], b5: int64[] = aten.mode.default(b3)  # no lowering

return b4
"""


def compiled(fn, **options):
    with pipeline.observing() as seen:
        torch.compile(fn, backend="cb", options=options)(torch.ones(4, 8))
    return seen[0]


def test_stages_nests_and_graphs_share_one_notation(tmp_path):
    found = compiled(lambda x: x.exp().sum(1).mode()[0], dump=tmp_path)
    assert graph_text(found.graph) == GRAPH and step_text(found.kernels[0].nests[0]) == NEST
    lowered = next(tmp_path.glob("*/2_lowered.txt")).read_text()
    assert STAGE in lowered and f"# aten.exp.default  {__file__}" in lowered


def test_a_kernel_s_text_tells_the_results_of_one_reducer_apart():
    (kernel,) = compiled(lambda x: x.max(1)).kernels
    reductions = [line.partition(" = ")[2] for line in kernel.text.splitlines() if "reduce" in line]
    assert len(reductions) == len(set(reductions)) == 2
