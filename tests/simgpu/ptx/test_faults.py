"""Plants one fault of each sort, beside the correct kernel that most resembles it."""

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402


@pytest.fixture(autouse=True)
def forgiven(simulator):
    yield
    simulator.reset_counts()


def fault(text):
    return pytest.raises(RuntimeError, match=text)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


@triton.jit(do_not_specialize=["read", "write", "value"])
def copy_one(x, read, write, value):
    program = tl.program_id(0)
    tl.store(x + 64 + write * program, tl.load(x + read + program) + value * program)


def test_programs_may_not_share_a_byte_that_one_writes():
    copy_one[(8,)](zeros(99), 0, 1, 1)
    copy_one[(8,)](zeros(99), 0, 0, 0)  # all store the same value
    with fault("race: store through x of byte 256, which another program writes"):
        copy_one[(8,)](zeros(99), 0, 0, 1)
    with fault("race: (load|store) through x .* another program"):
        copy_one[(8,)](zeros(99), 65, 1, 0)


def test_an_access_outside_a_live_allocation_fails():
    with fault(r"out-of-bounds load through x: byte 396 of a 396-byte.*tl\.load\(x \+ read"):
        copy_one[(1,)](zeros(99), 99, 1, 1)
    with fault("out-of-bounds load through x: byte -4 "):
        copy_one[(1,)](zeros(99), -1, 1, 1)
    freed = zeros(99)
    kernel, address = copy_one[(1,)](freed, 0, 1, 1), freed.data_ptr()
    del freed
    with fault("freed or not device memory"):
        kernel[1, 1, 1](address, 0, 1, 1)


@triton.jit
def reverse(x, out, BARRIER: tl.constexpr):
    i = tl.arange(0, 128)
    value = tl.load(x + 127 - i)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + i, value)


def test_warps_need_a_barrier_even_through_two_pointers():
    x = torch.arange(128.0, device="cuda")
    reverse[(1,)](x, x, True)
    assert x.tolist() == list(range(128))[::-1]
    with fault("race: one warp writes"):
        reverse[(1,)](x, x, False)


@triton.jit
def count_up(step, out, USE: tl.constexpr):
    value = tl.load(step) + 1
    tl.store(step, value)
    if USE:
        tl.store(out + tl.arange(0, 128), value)


def test_a_replicated_load_races_only_if_its_value_is_used():
    step = zeros(1)
    for _ in range(8):
        count_up[(1,)](step, zeros(128), False)
    assert step.item() == 8
    with fault("race: one warp writes byte 0 through step"):
        count_up[(1,)](step, zeros(128), True)


@triton.jit
def total(x, parts, arrived, out, ORDER: tl.constexpr, BARRIER: tl.constexpr):
    i = tl.arange(0, 128)
    tl.store(parts + tl.program_id(0) * 128 + i, tl.load(x + tl.program_id(0) * 128 + i) * 2)
    if BARRIER:
        tl.debug_barrier()
    if tl.atomic_add(arrived, 1, sem=ORDER) == tl.num_programs(0) - 1:
        tl.store(out + i, tl.sum(tl.load(parts + tl.arange(0, 8)[:, None] * 128 + i[None, :]), 0))


def test_the_last_to_arrive_sees_only_what_was_released():
    x, out = torch.randn(8, 128, device="cuda"), zeros(128)
    total[(8,)](x, zeros(8, 128), zeros(1, dtype=torch.int32), out, "acq_rel", True)
    torch.testing.assert_close(out, 2 * x.sum(0))
    unreleased = [("relaxed", True), ("acq_rel", False)]
    adds_barrier = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)  # before a releasing atomic
    for order, barrier in unreleased[: 1 if adds_barrier else 2]:
        with fault("race: load through parts .* another program writes"):
            total[(8,)](x, zeros(8, 128), zeros(1, dtype=torch.int32), out, order, barrier)


@triton.jit
def scatter(out, indices, ADD: tl.constexpr):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out + tl.load(indices + i), i)
    if ADD:
        tl.atomic_add(out + i % 4, 1.0)


def test_scatters_may_collide_in_any_order_but_not_with_atomics():
    out, indices, winners = zeros(4), torch.arange(512, device="cuda") % 4, set()
    for _ in range(40):
        scatter[(4,)](out, indices, False)
        assert (out % 4).tolist() == [0, 1, 2, 3]
        winners.add(int(out[0]))
    assert len({i // 128 for i in winners}) > 1 and len({i % 128 // 32 for i in winners}) > 1
    with fault("race"):
        scatter[(4,)](out, indices, True)


@triton.jit
def grid_barrier(x):
    tl.atomic_add(x, 1)
    while tl.atomic_add(x, 0) < tl.num_programs(0):
        pass


@pytest.mark.long
def test_waiting_for_a_later_program_fails():
    with fault("does not end"):
        grid_barrier[(2,)](zeros(1, dtype=torch.int32))


def run_ptx(body, *tensors, contract=True):
    """One program of two warps. %rd0, %rd1, ... point at each thread's element of the tensors."""
    from tests.simgpu.ptx import lower, machine

    names = range(len(tensors))
    text = f"""
.extern .shared .align 16 .b8 scratch[];
.visible .entry test({", ".join(f".param .u64 p{i}" for i in names)})
{{  .reg .b32 %r<9>; .reg .b64 %rd<9>; .reg .pred %p<9>;
    mov.u32 %r0, %tid.x;
    {"".join(f"ld.param.u64 %rd{i}, [p{i}]; mad.wide.u32 %rd{i}, %r0, 4, %rd{i};" for i in names)}
    {body}
}}"""
    addresses = [each.data_ptr() for each in tensors]
    pointers = [machine.Pointer(f"p{i}", i, range(at, at + 256)) for i, at in enumerate(addresses)]
    call = machine.Call(lower.lower(text, contract), (1, 1, 1), 64, 256, addresses)
    machine.run(call, pointers, lambda _: range(0), 0)
    return tensors[0]


def test_shared_memory_is_checked_too():
    exchange = """mad.lo.u32 %r1, %r0, 4, scratch; st.shared.b32 [%r1], %r0; {}
        xor.b32 %r1, %r1, {}; ld.shared.b32 %r2, [%r1]; st.global.b32 [%rd0], %r2;"""
    out = torch.zeros(64, dtype=torch.int32)
    assert run_ptx(exchange.format("bar.sync 0;", 128), out).equal(torch.arange(64) ^ 32)
    for barrier, flip, problem in (
        ("", 128, "race: .* through shared memory"),
        ("bar.sync 0;", 256, "out-of-bounds load through shared memory"),
        ("", 2, "misaligned load"),
        ("setp.lt.u32 %p0, %r0, 5; @%p0 bar.sync 0;", 0, "only some lanes"),
    ):
        with pytest.raises(Exception, match=problem):
            run_ptx(exchange.format(barrier, flip), out)


@pytest.mark.parametrize(
    "text", ["sad.u32 %r1, %r0, %r0, %r0;", "add.sat.s32 %r1, %r0, %r0;", "bar.arrive 1, 64;"]
)
def test_an_unknown_instruction_is_an_error(text):
    with pytest.raises(NotImplementedError, match=f"unknown PTX instruction `{text.split()[0]}`"):
        run_ptx(text, torch.zeros(64))


def computed(body, *inputs, contract=True):
    """%r1, %r2, ... hold the inputs, and %r8 the result."""
    loads = "".join(f"ld.global.b32 %r{i}, [%rd{i}];" for i in range(1, len(inputs) + 1))
    return run_ptx(f"{loads} {body} st.global.b32 [%rd0], %r8;", torch.zeros(64), *inputs, contract=contract)


def test_only_arithmetic_without_a_rounding_mode_is_contracted():
    a, b = torch.randn(2, 64)
    error = (a.double() * b - a * b).float()
    for mode, contract, expected in ("", True, error), (".rn", True, 0 * a), ("", False, 0 * a):
        for terms, sign in ("%r4, %r3", 1), ("%r3, %r4", -1):
            body = f"mul{mode}.f32 %r4, %r1, %r2; sub.f32 %r8, {terms};"
            assert computed(body, a, b, a * b, contract=contract).equal(sign * expected)
    also_compared = "mul.f32 %r4, %r1, %r2; max.f32 %r5, %r4, %r4; sub.f32 %r8, %r4, %r5;"
    assert not computed(also_compared, a, b).any()


@pytest.mark.parametrize(
    ("instruction", "exact", "ulps"),
    [
        ("ex2.approx.f32 %r8, %r1;", torch.exp2, 2),
        ("rcp.approx.f32 %r8, %r1;", torch.reciprocal, 1),
        ("div.full.f32 %r8, 0f40400000, %r1;", lambda x: 3 / x, 2),
        ("rsqrt.approx.f32 %r8, %r1;", torch.rsqrt, 2),
        ("sqrt.approx.f32 %r8, %r1;", torch.sqrt, 1),
        ("tanh.approx.f32 %r8, %r1;", torch.tanh, 2**13),
    ],
)
def test_approximations_are_off_within_their_bounds_and_repeatably(instruction, exact, ulps):
    x = torch.rand(64) * 4
    found, expected = computed(instruction, x), exact(x.double()).float()
    assert 0 < (found.view(torch.int32) - expected.view(torch.int32)).abs().max() <= ulps
    assert computed(instruction, x.flip(0)).equal(found.flip(0))
