"""Each kind of plan, from a user's function: its values, its binary, and every architecture."""

import re

import pytest
import torch
import torch.nn.functional as F

from compilebackend.triton_kernels.plan.gpu import NAMED, gpu_of
from compilebackend.triton_kernels.plan.planner import plan_kernel
from compilebackend.triton_kernels.runtime.offline import compile_offline
from tests.checking import check
from tests.triton_kernels.binaries import broken_rules, load_widths


def half(*shape):
    return torch.randn(shape).bfloat16()


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def products(x, w):
    return (x[:, None].float() * w).sum(-1)


def embedding_gradient(table, ids):
    return F.embedding(ids, table)


def planned(*blocks, form="", staged=False, prints=""):
    """A test of a kernel's plan and source. What is not given may be anything."""

    def fits(nest):
        same = blocks in ((), tuple(axis.block for axis in nest.axes)) and form in ("", nest.form.value)
        return same and (nest.stages > 1 or not staged)

    return lambda plan, source: any(map(fits, plan.nests)) and prints in source


def loads_once_for_a_row(plan, _source):
    (nest,) = plan.nests
    row = nest.axes[0]
    return row.block == 1 and any(v.mask is None and v.free == row.var.free for v in nest.nest.loads)


def has_square_tiles(plan, _source):
    return [10 < axis.block < 100 for axis in plan.nests[0].axes] == [True, True]


# A function, its arguments, and a test that one of its kernels has to pass.
KINDS = {
    "scalar rows": (lambda x, b: F.gelu(x + b), lambda: (half(3, 2048), half(2048)), planned(1, 1024)),
    "long rows": (lambda x, b: x * b, lambda: (half(3, 8208), half(3, 1)), planned(1, 1024)),
    "padded rows": (
        lambda x, b: F.pad(x[:, :8201] * b, (0, 7)),
        lambda: (half(17, 8208), half(17, 1)),
        loads_once_for_a_row,
    ),
    "shared columns": (
        lambda x, v: x * v[:, 0] + v[:, 1] * v[:, 2] + v[:, 3],
        lambda: (half(2050, 520), half(520, 4)),
        planned(64, 64, form="pointwise"),
    ),
    "transposing": (
        lambda x, y: x + y.t(),
        lambda: (half(128, 192), half(192, 128)),
        has_square_tiles,
    ),
    "three channels": (
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda: (half(2, 3, 16, 24),),
        planned(1024, form="pointwise"),
    ),
    "persistent": (
        lambda x, w: F.layer_norm(x, (768,), w),
        lambda: (half(6, 768), half(768)),
        planned(form="persistent"),
    ),
    "online softmax": (
        lambda x: x.float().logsumexp(1),
        lambda: (half(3, 20000),),
        planned(form="looped", prints="tl.exp"),
    ),
    "split columns": (
        lambda x: x.var(0),
        lambda: (torch.randn(4100, 272),),
        planned(32, 128, form="persistent"),
    ),
    "looped columns": (
        lambda x, y: (x * y).sum(0),
        lambda: (torch.randn(2100, 24), torch.randn(2100, 24)),
        planned(form="looped", staged=True, prints="num_stages"),
    ),
    "both axes": (
        lambda x, w: F.layer_norm(x, (768,), w),
        lambda: (leaf(70, 768), leaf(768)),
        planned(staged=True, prints="num_stages"),
    ),
    "one vector": (
        lambda x, w: products(F.rms_norm(x, (2056,)), w),
        lambda: (half(1, 2056), half(530, 2056) / 45),
        planned(4, 2048, form="looped"),
    ),
    "few vectors": (products, lambda: (half(3, 2056), half(258, 2056)), planned(2, 4, 1024, form="looped")),
    "scan": (lambda x: x.cumsum(1), lambda: (torch.randn(2, 300),), planned(prints="associative_scan")),
    "checked scatter": (
        embedding_gradient,
        lambda: (leaf(9, 64), torch.tensor([1, 8, 1])),
        planned(prints="atomic_add"),
    ),
    "several nests": (
        lambda x, y: (x.sum(1), y.cos()),
        lambda: (half(4, 64), half(100)),
        lambda plan, _: len(plan.nests) > 1,
    ),
}


def kernel_of(kind, cuda):
    fn, make, fits = KINDS[kind]
    args = [each.detach().to(cuda).requires_grad_(each.requires_grad) for each in make()]
    tolerance = 2e-2 if args[0].dtype == torch.bfloat16 and kind != "online softmax" else 1e-4
    seen = check(fn, *args, rtol=tolerance, atol=tolerance)
    sources = {kernel: compiled.artifacts[kernel].source for compiled in seen for kernel in compiled.kernels}
    matching = [k for k, source in sources.items() if fits(plan_kernel(k, gpu_of(k.device)), source)]
    assert matching, "\n".join(sources.values())
    return matching[0]


@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_eager_s_values_and_compiles_everywhere_without_spills(cuda, kind):
    kernel = kernel_of(kind, cuda)
    binaries = {architecture: compile_offline(kernel, architecture) for architecture in NAMED}
    assert not broken_rules(kernel, binaries["sm_90"])
    assert not any(binary.spilled_bytes for binary in binaries.values())


def test_a_narrow_load_of_contiguous_data_breaks_a_rule(cuda):
    ((kernel,),) = (compiled.kernels for compiled in check(lambda x: x + 1, half(1 << 17).to(cuda)))
    used = compile_offline(kernel, "sm_90")
    assert load_widths(used) == {0: {128}}
    narrow = re.sub(r"(ld\.global)\S*", r"\1.b16", used.assembly)
    assert broken_rules(kernel, used._replace(assembly=narrow)) == [
        "loads the contiguous p0 16 bits at a time"
    ]


@pytest.mark.parametrize(
    ("fn", "size", "waits"),
    [
        (lambda x: x.mul_(2), 4096, False),
        (lambda x: x.mul_(2), 8, True),  # several threads hold each element
        (lambda x: (x + 1, x.zero_())[0], 4096, True),  # the store need not wait for the load
    ],
)
def test_threads_wait_only_where_an_overwrite_could_overtake_a_load(cuda, fn, size, waits):
    (compiled,) = check(fn, torch.randn(size, device=cuda))
    overwriting = [k for k in compiled.kernels for n in k.nests if any(map(n.overwrites, n.stores))]
    assert [("debug_barrier" in compiled.artifacts[kernel].source) for kernel in overwriting] == [waits]
