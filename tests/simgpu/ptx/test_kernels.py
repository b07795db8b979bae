"""Triton's usual kinds of kernel, and Inductor's, give eager's results when their PTX is executed."""

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch.testing import assert_close

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("simulator")]

FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2


def wide_range(count, dtype):
    """Every size of number, and the special ones."""
    x = torch.randn(count, dtype=torch.float64) * 10 ** (torch.randn(count) * 2)
    special = [0.0, -0.0, 1, -1, 0.5, 2.5, 1e-40, 6e-8, 65520, 1e30, torch.inf, -torch.inf, torch.nan]
    x[: len(special)] = torch.tensor(special, dtype=torch.float64)
    return x.to(dtype).cuda()


@triton.jit
def apply(x, y, out, FN: tl.constexpr, BINARY: tl.constexpr):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    a = tl.load(x + i)
    tl.store(out + i, getattr(libdevice, FN)(a, tl.load(y + i)) if BINARY else getattr(libdevice, FN)(a))


UNARY = "acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor lgamma log log10"
UNARY += " log1p log2 rsqrt sin sinh sqrt tan tanh trunc nearbyint cyl_bessel_i0"
BINARY = "atan2 copysign fmod hypot nextafter pow"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice(dtype):
    x, y = wide_range(2048, dtype), wide_range(2048, dtype).roll(3)
    for name in f"{UNARY} {BINARY}".split():
        out, binary = torch.empty_like(x), name in BINARY.split()
        apply[(8,)](x, y, out, name, binary, enable_reflect_ftz=False)
        exact = getattr(torch, {"nearbyint": "round", "cyl_bessel_i0": "i0"}.get(name, name))
        inputs = [each.cpu().to(dtype if name == "nextafter" else torch.float64) for each in (x, y)]
        expected, limits = exact(*inputs[: 1 + binary]).to(dtype), torch.finfo(dtype)
        # Eager's own fmod, and its i0 of infinity, overflow on the way.
        known = ~expected.isnan() if name in ("fmod", "cyl_bessel_i0") else ...
        slack = 8 * limits.eps if name == "lgamma" else limits.tiny
        tolerance = {"rtol": 8 * limits.eps, "atol": slack, "msg": lambda text, name=name: f"{name}: {text}"}
        assert_close(out.cpu()[known], expected[known], equal_nan=True, **tolerance)


@triton.jit
def convert(x, out):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(out + i, tl.load(x + i).to(out.dtype.element_ty))


def test_conversions_round_as_eager():
    halves, x = (torch.float16, torch.bfloat16), wide_range(4096, torch.float32)
    pairs = [(x, to) for to in (*halves, torch.float64)] + [(x.double() * 1.1, torch.float32)]
    pairs += [(x.clamp(-448, 448), to) for to in FLOAT8]
    codes = torch.arange(-(2**15), 2**15, device="cuda")
    pairs += [(codes.short().view(half), to) for half in halves for to in (torch.float32, *halves)]
    pairs += [(codes.byte().view(small), torch.float32) for small in FLOAT8]
    integers = torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
    pairs += [
        ((codes**3).to(kind), to) for kind in integers for to in (torch.float32, torch.int16, torch.int64)
    ]
    pairs += [(x.nan_to_num().clamp(-100, 100), to) for to in (torch.int8, torch.int32, torch.int64)]
    for source, to in pairs:
        out = torch.empty_like(source, dtype=to)
        convert[(len(source) // 512,)](source, out)
        assert_close(out.double(), source.to(to).double(), rtol=0, atol=0, equal_nan=True)


@triton.jit
def operators(x, y, out):
    i = tl.arange(0, 512)
    a, b = tl.load(x + i), tl.load(y + i)
    results = a + b, a - b, a * b, tl.maximum(tl.minimum(a, b), 0), tl.abs(a), tl.where(a < b, a, -b)
    if a.dtype.is_int():
        results += a // b, a % b, a // 7, a >> (b & 7), (a << 3) ^ (~b | 5)
    for row in tl.static_range(len(results)):
        tl.store(out + row * 512 + i, results[row])


@pytest.mark.parametrize(
    "name", ["int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float64"]
)
def test_operators(name):
    dtype = getattr(torch, name)
    if dtype.is_floating_point:
        a, b = torch.randn(2, 512, device="cuda").to(dtype)
    else:
        a, b = (torch.randint(-(2**62), 2**62, (2, 512)) >> torch.randint(62, (2, 512))).to("cuda", dtype)
        b = torch.where((b == 0) | (b + 1 == 0), 3, b)
    expected = [a + b, a - b, a * b, a.minimum(b).clamp(min=0), a.abs(), torch.where(a < b, a, -b)]
    if not dtype.is_floating_point:
        quotients = [a.div(divisor, rounding_mode="trunc") for divisor in (b, 7)]
        expected += [quotients[0], a.fmod(b), quotients[1], a >> (b & 7), (a << 3) ^ (~b | 5)]
    out = a.new_empty(len(expected), 512)
    operators[(1,)](a, b, out)
    assert out.equal(torch.stack(expected))


@triton.jit
def matmul(a, b, out, size, BLOCK: tl.constexpr, PRECISION: tl.constexpr):
    rows, columns = (
        tl.program_id(0) * BLOCK + tl.arange(0, BLOCK),
        tl.program_id(1) * BLOCK + tl.arange(0, BLOCK),
    )
    total = tl.zeros((BLOCK, BLOCK), out.dtype.element_ty)
    for start in range(0, size, 32):
        k = start + tl.arange(0, 32)
        left = tl.load(a + rows[:, None] * size + k, (rows[:, None] < size) & (k < size), 0.0)
        right = tl.load(b + k[:, None] * size + columns, (k[:, None] < size) & (columns < size), 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=total.dtype)
    tl.store(out + rows[:, None] * size + columns, total, (rows[:, None] < size) & (columns < size))


@pytest.mark.parametrize(
    ("dtype", "total", "block", "precision", "tolerance"),
    [
        (torch.float16, torch.float32, 64, None, 1e-4),  # wgmma on sm_90, so the code for sm_80 runs
        (torch.bfloat16, torch.float32, 32, None, 1e-4),
        (torch.float16, torch.float16, 32, None, 0.1),
        (torch.float32, torch.float32, 32, "tf32", 0.1),
        (torch.float32, torch.float32, 32, "tf32x3", 1e-4),
        (torch.float32, torch.float32, 16, "ieee", 1e-4),
        (torch.float64, torch.float64, 32, "ieee", 1e-12),
        (torch.int8, torch.int32, 64, None, 0),
        (torch.float8_e4m3fn, torch.float32, 32, None, 1e-4),
    ],
)
def test_matmul(dtype, total, block, precision, tolerance):
    a, b = (torch.randn(2, 112, 112, device="cuda") * (20 if dtype == torch.int8 else 1)).to(dtype)
    out = torch.empty_like(a, dtype=total)
    matmul[(triton.cdiv(112, block),) * 2](a, b, out, 112, block, precision)
    error = (out - a.double() @ b.double()).abs().max()
    assert tolerance / 1000 * (precision == "tf32") <= error <= tolerance


@triton.jit
def attention(q, k, v, out, length, BLOCK: tl.constexpr):
    rows, features = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 32)
    queries = tl.load(q + rows[:, None] * 32 + features)
    peak, weight = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, 32), tl.float32)
    for start in range(0, length, 32):
        tile = (start + tl.arange(0, 32))[:, None] * 32 + features
        scores = tl.dot(queries, tl.trans(tl.load(k + tile))) * 32**-0.5
        higher = tl.maximum(peak, tl.max(scores, 1))
        terms, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = tl.dot(terms.to(tl.float16), tl.load(v + tile), total * decay[:, None])
        peak, weight = higher, weight * decay + tl.sum(terms, 1)
    tl.store(out + rows[:, None] * 32 + features, total / weight[:, None])


@pytest.mark.parametrize("block", [32, 64])
def test_attention(block):
    q, k, v, out = torch.randn(4, 128, 32, device="cuda").half()
    attention[(128 // block,)](q, k, v, out, 128, block)
    assert_close(out.float(), (q.float() @ k.float().T * 32**-0.5).softmax(1) @ v.float(), atol=2e-3, rtol=0)


@triton.jit(noinline=True)
def split_digits(number):
    return number // 10, number % 10


@triton.jit
def assorted(x, table, out):
    i = tl.arange(0, 256)
    a = tl.load(x + i)
    tl.store(out + i, tl.sort(a))
    tl.store(out + 256 + i, tl.cumsum(a, 0, reverse=True))
    tl.store(out + 512 + i, tl.histogram(a, 256))
    tl.store(out + 768 + i, tl.gather(a, a, 0))
    tl.store(out + 1024 + i, tl.reshape(tl.trans(tl.reshape(a, (16, 16))), (256,)))
    tens, ones = split_digits(tl.argmax(a, 0))
    tl.store(out + 1280 + i, tl.load(tl.load(table).to(tl.pointer_type(tl.int32)) + i) + tens - ones)


def test_sorts_scans_calls_and_loaded_pointers():
    x, other = (torch.randint(256, (256,), device="cuda", dtype=torch.int32) for _ in range(2))
    out, (tens, ones) = x.new_empty(6, 256), divmod(int(x.argmax()), 10)
    assorted[(1,)](x, torch.tensor([other.data_ptr()], device="cuda"), out)
    expected = x.sort()[0], x.flip(0).cumsum(0).flip(0), x.bincount(minlength=256), x[x], x.view(16, 16).T
    assert out.tolist() == [each.flatten().tolist() for each in (*expected, other + tens - ones)]


@triton.jit
def locked_sum(x, lock, out, peak):
    i = tl.arange(0, 128)
    row = tl.load(x + tl.program_id(0) * 128 + i)
    tl.atomic_max(peak + i, row, sem="relaxed")
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(out + i, tl.load(out + i) + row)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_a_lock():
    x, (out, peak) = torch.randn(20, 128, device="cuda"), torch.zeros(2, 128, device="cuda")
    locked_sum[(20,)](x, torch.zeros(1, dtype=torch.int32, device="cuda"), out, peak.fill_(-9))
    assert_close((out, peak), (x.sum(0), x.amax(0)))


@triton.jit
def philox(out):
    zero = tl.zeros((1,), tl.uint32)
    words = tl.philox(0, zero, zero, zero, zero)
    for i in tl.static_range(4):
        tl.store(out + i + zero, words[i])


def test_philox_gives_its_published_vector():
    philox[(1,)](out := torch.zeros(4, dtype=torch.int64, device="cuda"))
    assert out.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_inductor(dtype, simulator):
    def program(x, long, index):
        return (
            F.layer_norm(x, x.shape[1:]),
            F.gelu(x).T.contiguous(),
            x.log_softmax(1),
            x[:, :8].sort(stable=True),
            x.max(0),
            x.var(0),
            long.sum(),
            long.float().cumsum(0),  # in several programs, which poll their predecessors
            torch.zeros_like(x).index_add(0, index, x),
            x[index] // 0.25,
            F.max_pool2d(x[None], 3),
            torch.bucketize(x[0], torch.arange(-2.0, 2, device="cuda")),
        )

    inputs = torch.randn(70, 200), torch.randint(-2, 3, (50000,))
    inputs = *(each.to("cuda", dtype) for each in inputs), torch.randint(70, (70,), device="cuda")
    with torch._inductor.config.patch({"triton.autotune_pointwise": False}):
        found = torch.compile(program, fullgraph=True)(*inputs)
    tolerance = 0.1 if dtype == torch.bfloat16 else 1e-5
    for actual, expected in zip(found, program(*inputs)):
        assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert simulator.counts().triton_launches >= 8
