import math

import pytest
import torch

from compilebackend.passes.ir import values
from compilebackend.passes.ir.kernels import Kernel
from compilebackend.passes.ir.ops import OPS
from compilebackend.triton_kernels.plan.gpu import NAMED
from compilebackend.triton_kernels.runtime.offline import compile_offline
from tests.triton_kernels.binaries import load_bits
from tests.triton_kernels.handmade import Loops, Memory

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -2.5, 0.3, 1e-40]
RENAMED = {"max": torch.maximum, "min": torch.minimum, "rint": torch.round, "fma": lambda a, b, c: a * b + c}
RENAMED["exact"] = torch.clone
INTEGER_ONLY = {
    "idiv": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "irem": torch.fmod,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
}


def compiles_everywhere(kernel):
    return [compile_offline(kernel, architecture) for architecture in NAMED]


def check_operations(references, operands):
    memory, loops = Memory(), Loops(operands[0].shape)
    loaded = [memory.load(x, *loops.coords) for x in operands]
    wanted = {name: fn(*(x.cpu() for x in operands[: OPS[name].arity])) for name, fn in references.items()}
    got = {name: torch.empty_like(x, device=operands[0].device) for name, x in wanted.items()}
    results = {name: values.apply(name, *loaded[: OPS[name].arity]) for name in got}
    kernel = memory.run(loops.nest(*(memory.store(got[name], loops.coords, results[name]) for name in got)))
    torch.testing.assert_close({name: x.cpu() for name, x in got.items()}, wanted, equal_nan=True)
    return kernel


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_float_operation_matches_eager(cuda, dtype):
    operands = torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=dtype)] * 2).t().contiguous().to(cuda)
    names = [name for name in OPS if name not in INTEGER_ONLY]
    references = {name: RENAMED.get(name) or getattr(torch, name) for name in names}
    references["fmod"] = lambda a, b: a.double().fmod(b).to(dtype)  # on a CPU, NaN where a / b overflows
    compile_offline(check_operations(references, [*operands, operands[0] + 1]), "gfx942")


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int64])
def test_integers_wrap_around(cuda, dtype):
    limits = torch.iinfo(dtype)
    a = torch.tensor([limits.min, limits.max, limits.max - 3, limits.min + 5, 7], dtype=dtype, device=cuda)
    b = torch.tensor([3, 2, 7, 5, 1], dtype=dtype, device=cuda)
    names = ["add", "sub", "mul", "max", "min", "lt", "le"]
    check_operations(
        INTEGER_ONLY | {name: RENAMED.get(name) or getattr(torch, name) for name in names}, [a, b]
    )


def test_awkward_constants_and_scalars_keep_their_bits(cuda):
    memory, loops = Memory(), Loops([3])
    numbers = [(x, dtype) for x in SPECIAL + [0.1, 1e300] for dtype in (torch.float32, torch.float64)]
    numbers += [(-(2**63), torch.int64), (2**31 + 1, torch.int64), (200, torch.uint8), (True, torch.bool)]
    made = [values.const(*number) for number in numbers]
    zero = memory.load(torch.zeros(3, dtype=torch.float64, device=cuda), *loops.coords)
    made += [zero + 0.1, -zero, values.scalar("a", torch.float64), values.scalar("b", torch.int64)]
    numbers += [(0.1, torch.float64), (-0.0, torch.float64), (1 / 3, torch.float64), (2**40 + 1, torch.int64)]
    outputs = [torch.empty(3, dtype=dtype, device=cuda) for _, dtype in numbers]
    stores = [memory.store(out, loops.coords, value) for out, value in zip(outputs, made)]
    memory.run(loops.nest(*stores), scalars=(1 / 3, 2**40 + 1))
    assert [repr(out[2].item()) for out in outputs] == [
        repr(torch.tensor(x, dtype=d).item()) for x, d in numbers
    ]


@pytest.mark.parametrize("dtype", values.NARROW_FLOATS)
def test_narrow_floats_round_like_eager(cuda, dtype):
    halves = torch.arange(-(2**15), 2**15, 16).to(torch.int16).view(torch.float16).float()
    x = torch.cat([halves, halves * 1.0001, torch.tensor([*SPECIAL, 464.0, 465.0, 1e6, 61440.0])])
    narrow, memory, loops = x.to(dtype), Memory(), Loops(x.shape)
    stored = torch.empty_like(narrow, device=cuda)
    rounded, widened = torch.empty_like(x, device=cuda), torch.empty_like(x, device=cuda)
    value = memory.load(x.to(cuda), *loops.coords)
    kernel = memory.run(
        loops.nest(
            memory.store(stored, loops.coords, value),
            memory.store(rounded, loops.coords, values.rounded(value, dtype)),
            memory.store(widened, loops.coords, memory.load(narrow.to(cuda), *loops.coords)),
        )
    )
    for got in (stored, rounded, widened):
        torch.testing.assert_close(got.cpu().float(), narrow.float(), rtol=0, atol=0, equal_nan=True)
    compiles_everywhere(kernel)


@pytest.mark.parametrize("shape", [(70, 130), (256, 256), (3, 1000)])
def test_transposed_access_is_tiled(cuda, shape):
    x, y = torch.randn(shape, device=cuda), torch.randn(shape[::-1], device=cuda).t()
    memory, loops, out = Memory(), Loops(shape), torch.empty(shape, device=cuda)
    total = memory.load(x, *loops.coords) + memory.load(y, *loops.coords)
    report = compile_offline(memory.run(loops.nest(memory.store(out, loops.coords, total))), "sm_90")
    assert torch.equal(out, x + y) and " x " in report.plans[0]
    assert shape != (256, 256) or load_bits(report) == {128}


def test_masked_halves_and_broadcasts_load_whole_vectors(cuda):
    x = torch.randn(50, 3, 64, dtype=torch.bfloat16, device=cuda)
    scale = torch.randn(50, 64, dtype=torch.bfloat16, device=cuda)
    memory, loops, out = Memory(), Loops(x.shape), torch.empty_like(x)
    a, b, c = loops.coords
    low, high = values.nonneg(31 - c), values.nonneg(c - 32)
    turned = values.where(
        low, -memory.load(x, a, b, c + 32, mask=low), memory.load(x, a, b, c - 32, mask=high)
    )
    kernel = memory.run(loops.nest(memory.store(out, loops.coords, turned * memory.load(scale, a, c))))
    assert torch.equal(out, torch.cat([-x[..., 32:], x[..., :32]], -1) * scale[:, None])
    assert {(*load_bits(report),) for report in compiles_everywhere(kernel)} == {(128,)}


@pytest.mark.parametrize(("shape", "stride"), [((1, 70001), 70001), ((20, 4099), 4104)])
def test_odd_sizes_still_load_vectors(cuda, shape, stride):
    x = torch.randn(shape[0], stride, device=cuda)[:, : shape[1]]
    memory, loops, out = Memory(), Loops(shape), torch.zeros(shape[0], stride, device=cuda)
    kernel = memory.run(loops.nest(memory.store(out, loops.coords, memory.load(x, *loops.coords) * 2)))
    assert torch.equal(out, torch.nn.functional.pad(x * 2, (0, stride - shape[1])))
    assert 128 in load_bits(compile_offline(kernel, "sm_90"))


def test_division_of_negative_indices_rounds_down(cuda):
    memory, loops, out = Memory(), Loops([40]), torch.empty(40, dtype=torch.int64, device=cuda)
    falling = 7 - loops.coords[0] * 3
    memory.run(
        loops.nest(memory.store(out, loops.coords, values.index_value(falling // 8 * 100 + falling % 8)))
    )
    assert out.tolist() == [(7 - 3 * i) // 8 * 100 + (7 - 3 * i) % 8 for i in range(40)]


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [("add", torch.bfloat16), ("add", torch.float16), ("add", torch.float64), ("min", torch.int64)],
)
def test_scatters_combine_with_what_is_there(cuda, mode, dtype):
    x, where = torch.randint(-3, 4, (50, 4)).to(cuda, dtype), torch.randint(5, (50,), device=cuda)
    memory, loops, out = Memory(), Loops(x.shape), torch.ones(5, 4, dtype=dtype, device=cuda)
    wanted = out.scatter_reduce(0, where[:, None].expand(50, 4), x, {"add": "sum", "min": "amin"}[mode])
    row, column = loops.coords
    target = [values.as_coordinate(memory.load(where, row), 5), column]
    store = memory.store(out, target, memory.load(x, row, column), mode=mode, scatters=True)
    compiles_everywhere(memory.run(loops.nest(store)))
    assert torch.equal(out, wanted)


def test_a_check_fails_only_inside_the_nest(simulator):
    def copy_positive(x):
        memory, loops = Memory(), Loops(x.shape)
        value = memory.load(x, *loops.coords)
        checked = values.check(value, value > 0, values.Fault.INDEX)
        memory.run(loops.nest(memory.store(torch.empty_like(x), loops.coords, checked)))

    copy_positive(torch.ones(5, device="cuda"))
    with pytest.raises(Exception, match="index out of range"):
        copy_positive(-torch.ones(5, device="cuda"))
        torch.cuda.synchronize()
    simulator.reset_counts()


def test_a_masked_store_in_place_waits_for_the_loads(cuda):
    x, memory, loops = torch.randn(9, device=cuda), Memory(), Loops([9])
    wanted, value = torch.where(x > 0, x + 1, x), memory.load(x, *loops.coords)
    nest = loops.nest(memory.store(x, loops.coords, value + 1, mask=value > 0))
    memory.run(nest)
    assert torch.equal(x, wanted) and "debug_barrier" in compile_offline(Kernel((nest,)), "sm_90").source
