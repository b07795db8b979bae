"""Each kind of plan, from a user's function: its values, its binary, and every architecture."""

import re

import pytest
import torch
import torch.nn.functional as F

from compilebackend.triton_kernels.plan.gpu import NAMED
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


# A function, its arguments, and a pattern that one of its kernels' sources has to contain.
KINDS = {
    "scalar rows": (lambda x, b: F.gelu(x + b), lambda: (half(3, 2048), half(2048)), r"blocks of 1 x 1024"),
    "long rows": (lambda x, b: x * b, lambda: (half(3, 8208), half(3, 1)), r"blocks of 1 x 1024"),
    "padded rows": (
        lambda x, b: F.pad(x[:, :8201] * b, (0, 7)),
        lambda: (half(17, 8208), half(17, 1)),
        r"tl\.load\(p\d \+ \(i\d+\)\)",  # one for the whole row
    ),
    "shared columns": (
        lambda x, v: x * v[:, 0] + v[:, 1] * v[:, 2] + v[:, 3],
        lambda: (half(2050, 520), half(520, 4)),
        r"pointwise in blocks of 64 x 64",
    ),
    "transposing": (
        lambda x, y: x + y.t(),
        lambda: (half(128, 192), half(192, 128)),
        r"blocks of \d\d x \d\d",
    ),
    "three channels": (
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda: (half(2, 3, 16, 24),),
        r"pointwise in blocks of 1024",
    ),
    "persistent": (lambda x, w: F.layer_norm(x, (768,), w), lambda: (half(6, 768), half(768)), "persistent"),
    "online softmax": (lambda x: x.float().logsumexp(1), lambda: (half(3, 20000),), r"(?s)looped.*tl\.exp"),
    "split columns": (
        lambda x: x.var(0),
        lambda: (torch.randn(4100, 272),),
        r"persistent in blocks of 32 x 128",
    ),
    "looped columns": (
        lambda x, y: (x * y).sum(0),
        lambda: (torch.randn(2100, 24), torch.randn(2100, 24)),
        r"(?s)looped.*num_stages=[2-4]",
    ),
    "both axes": (
        lambda x, w: F.layer_norm(x, (768,), w),
        lambda: (leaf(70, 768), leaf(768)),
        r"num_stages=[2-4]",
    ),
    "one vector": (
        lambda x, w: products(F.rms_norm(x, (2056,)), w),
        lambda: (half(1, 2056), half(530, 2056) / 45),
        r"looped in blocks of 4 x 2048",
    ),
    "few vectors": (products, lambda: (half(3, 2056), half(258, 2056)), r"looped in blocks of 2 x 4 x 1024"),
    "scan": (lambda x: x.cumsum(1), lambda: (torch.randn(2, 300),), "associative_scan"),
    "checked scatter": (embedding_gradient, lambda: (leaf(9, 64), torch.tensor([1, 8, 1])), "atomic_add"),
    "several nests": (lambda x, y: (x.sum(1), y.cos()), lambda: (half(4, 64), half(100)), r"if \(program >="),
}


def kernel_of(kind, cuda):
    fn, make, pattern = KINDS[kind]
    args = [each.detach().to(cuda).requires_grad_(each.requires_grad) for each in make()]
    tolerance = 2e-2 if args[0].dtype == torch.bfloat16 and kind != "online softmax" else 1e-4
    seen = check(fn, *args, rtol=tolerance, atol=tolerance)
    sources = {kernel: compiled.artifacts[kernel].source for compiled in seen for kernel in compiled.kernels}
    matching = [kernel for kernel, source in sources.items() if re.search(pattern, source)]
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
