"""Vector loads and stores, which touch no element outside their mask."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from compilebackend.cpu_kernels.llvm.code import Code, Int, Value, constant, i64, mangled, type_of, vector

OUT_OF_MEMORY = -1  # a kernel's status, beside those of values.Fault
LINE_BYTES = 64
AVX_BYTES = 32
ZERO_BYTES = 1024  # at least the widest vector
MAX_SHUFFLED_STEP = 4  # elements: up to here, loading the gaps too is faster than a gather


class Place(NamedTuple):
    """Lane `n` is the element at `pointer + n * step + offsets[n]`."""

    pointer: Value
    element: str
    lanes: int = 1
    step: Int = 0
    offsets: Value | None = None  # i64, or i32 unless they are mostly adjacent
    mostly_adjacent: bool = False  # a hint about the offsets

    @property
    def is_uniform(self) -> bool:
        return self.lanes == 1 or (self.step == 0 and self.offsets is None)

    @property
    def known_step(self) -> int | None:
        return self.step if isinstance(self.step, int) and self.offsets is None else None


def ramp(code: Code, lanes: int, step: Int) -> Value:
    if isinstance(step, int):
        return vector((lane * step for lane in range(lanes)), "i64")
    return code.op("mul", vector(range(lanes), "i64"), step)


def _pointers(code: Code, place: Place) -> Value:
    offsets = place.offsets and code.convert("sext", place.offsets, "i64")
    if offsets is None or place.step != 0:
        steps = ramp(code, place.lanes, place.step)
        offsets = steps if offsets is None else code.op("add", steps, offsets)
    return code.offset(place.pointer, place.element, offsets)


def _alignment(element: str) -> int:
    return {"float": 4, "double": 8}.get(element) or int(element[1:]) // 8


def _reversed(code: Code, value: Value) -> Value:
    return value if value.lanes == 1 else code.shuffle(value, value, reversed(range(value.lanes)))


def _from_the_end(code: Code, place: Place) -> Place:
    return place._replace(pointer=code.offset(place.pointer, place.element, 1 - place.lanes), step=1)


def load(code: Code, place: Place, mask: Value | None, pure: bool = True) -> Value:
    """0 where the mask is false. Memory that this kernel has written is not `pure`."""
    pointer, element, lanes = place[:3]
    zero = constant(0, element)
    if place.is_uniform:
        value = _whole(code, pointer, element, 1, mask and code.across("or", mask), pure)
        return value if mask is None or mask.lanes == 1 else code.select(mask, value, zero)
    step = place.known_step
    if step == -1:
        return _reversed(code, load(code, _from_the_end(code, place), mask and _reversed(code, mask), pure))
    if step == 1 and (mask is None or mask.lanes == 1):
        return _whole(code, pointer, element, lanes, mask, pure)
    if step and 1 < step <= MAX_SHUFFLED_STEP and (mask is None or mask.lanes == 1):
        return _every_nth(code, place, step, mask, pure)
    if step and 1 < step <= MAX_SHUFFLED_STEP and mask is not None and _masks_cheaply(code, element):
        positions = range(lanes << (step - 1).bit_length())
        spread = _picked(code, mask, [lanes if at % step else min(at // step, lanes) for at in positions])
        whole = load(code, Place(pointer, element, len(positions), 1), spread, pure)
        return code.shuffle(whole, whole, positions[::step][:lanes])
    if place.mostly_adjacent and place.offsets is not None and place.step == 0:
        first = code.part(place.offsets, 0, 1)
        adjacent = code.op("icmp eq", place.offsets, code.op("add", first, ramp(code, lanes, 1)))
        return code.branch(
            code.across("and", adjacent),
            lambda: [load(code, Place(code.offset(pointer, element, first), element, lanes, 1), mask, False)],
            lambda: [load(code, place._replace(mostly_adjacent=False), mask, False)],
        )[0]
    if step == 1 and mask is not None and _masks_by_sign(code, element):
        return _masked_by_sign(code, place, mask, pure)
    if mask and place.offsets and _gathers_by_sign(code, place):
        return _gathered_by_sign(code, place, place.offsets, mask, pure)
    source = pointer if step == 1 else _pointers(code, place)
    kind = "load" if step == 1 else "gather"
    name = f"llvm.masked.{kind}.{mangled(element, lanes)}.{mangled('ptr', source.lanes)}"
    active = code.splat(mask or constant(1, "i1"), lanes)
    args = (source, constant(_alignment(element), "i32"), active, code.splat(zero, lanes))
    if step != 1 or _masks_cheaply(code, element) or active.is_constant:
        return code.call(name, element, lanes, *args, pure=pure)
    return code.branch(
        code.across("and", active),
        lambda: [_whole(code, pointer, element, lanes, None, pure=False)],
        lambda: [code.call(name, element, lanes, *args, pure=False)],
    )[0]


def _masks_cheaply(code: Code, element: str) -> bool:
    """Elsewhere LLVM takes a masked access apart, into a branch for each lane."""
    return code.host.has_mask_registers or ("avx2" in code.host.features and _alignment(element) >= 4)


def _masks_by_sign(code: Code, element: str) -> bool:
    has_avx = not code.host.features.isdisjoint(("avx", "avx2"))
    return has_avx and not code.host.has_mask_registers and _alignment(element) >= 4


def _masked_by_sign(code: Code, place: Place, mask: Value, pure: bool) -> Value:
    """AVX's own instruction. LLVM 22 can turn its portable one into a full load, when it finds out late that
    part of a mask is false: it takes a lane that holds 1 for true, though the sign bit decides."""
    pointer, element, lanes = place[:3]
    real, suffix, integer = ("float", "ps", "i32") if _alignment(element) == 4 else ("double", "pd", "i64")
    width = AVX_BYTES // _alignment(element)
    signs, none = code.convert("sext", mask, integer), code.splat(constant(0, integer), lanes)
    parts = []
    for start in range(0, lanes, width):
        active = code.shuffle(signs, none, (min(lane, lanes) for lane in range(start, start + width)))
        source = code.offset(pointer, element, start)
        parts.append(code.call(f"llvm.x86.avx.maskload.{suffix}.256", real, width, source, active, pure=pure))
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]])
        parts = [code.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
    return code.convert("bitcast", code.part(parts[0], 0, lanes), element)


def _gathers_by_sign(code: Code, place: Place) -> bool:
    has_avx2 = "avx2" in code.host.features and not code.host.has_mask_registers
    near = place.step == 0 and place.offsets is not None and place.offsets.element == "i32"
    return has_avx2 and near and _alignment(place.element) == 4 and place.lanes == AVX_BYTES // 4


def _gathered_by_sign(code: Code, place: Place, offsets: Value, mask: Value, pure: bool) -> Value:
    """AVX2's own instruction. For most processors LLVM takes a masked gather apart, into a branch a lane."""
    signs = code.convert("sext", code.splat(mask, place.lanes), "i32")
    args = (code.splat(constant(0, "i32"), place.lanes), place.pointer, offsets, signs, constant(4, "i8"))
    found = code.call("llvm.x86.avx2.gather.d.d.256", "i32", place.lanes, *args, pure=pure)
    return code.convert("bitcast", found, place.element)


def _whole(code: Code, pointer: Value, element: str, lanes: int, wanted: Value | None, pure: bool) -> Value:
    if wanted is not None:
        code.declarations[f"@zeros = private constant [{ZERO_BYTES} x i8] zeroinitializer, align 64"] = None
        pointer = code.select(wanted, pointer, Value("@zeros", "ptr"))
    text = f"load {type_of(element, lanes)}, {pointer}, align {_alignment(element)}"
    return code.pure(element, lanes, text, pointer) if pure else code.fresh(element, lanes, text)


def _every_nth(code: Code, place: Place, step: int, wanted: Value | None, pure: bool) -> Value:
    """Two loads, one that starts with the first lane's element and one that ends with the last's."""
    pointer, element, lanes = place[:3]
    span = (lanes - 1) * step + 1
    width = 1 << (span - 1).bit_length() - 1
    low = _whole(code, pointer, element, width, wanted, pure)
    high = _whole(code, code.offset(pointer, element, span - width), element, width, wanted, pure)
    return code.shuffle(
        low, high, (at if at < width else at + 2 * width - span for at in range(0, span, step))
    )


def store(code: Code, place: Place, value: Value, mask: Value | None, streams: Value | None = None) -> None:
    """Where `streams` is true, it may pass the caches by."""
    pointer, element, lanes = place[:3]
    step, value = place.known_step, code.splat(value, lanes)
    mask = None if mask is not None and mask.text == "1" else mask

    def whole(alignment: int = _alignment(element), note: str = "") -> list[Value]:
        code.write(f"store {value}, {pointer}, align {alignment}{note}")
        return []

    def masked() -> list[Value]:
        target = pointer if step == 1 else _pointers(code, place)
        kind = "store" if step == 1 else "scatter"
        name = f"llvm.masked.{kind}.{mangled(element, lanes)}.{mangled('ptr', target.lanes)}"
        active = code.splat(mask or constant(1, "i1"), lanes)
        if step == 1 and code.host.has_mask_registers and element in ("i8", "i16", "i32"):
            active = _unknown_to_llvm(code, active)
        code.call(name, "void", 1, value, target, constant(_alignment(element), "i32"), active)
        return []

    if lanes > 1 and step == -1:
        store(code, _from_the_end(code, place), _reversed(code, value), mask and _reversed(code, mask))
    elif lanes > 1 and step != 1:
        masked()
    elif mask is None and streams is not None and lanes * _alignment(element) >= LINE_BYTES:
        offset = code.integer("and", code.convert("ptrtoint", pointer, "i64"), LINE_BYTES - 1)
        aligned = code.op("and", streams, code.op("icmp eq", i64(offset), i64(0)))
        code.branch(aligned, lambda: whole(LINE_BYTES, ", !nontemporal !{i32 1}"), whole)
        code.has_streamed = True
    elif mask is None:
        whole()
    elif mask.lanes == 1:
        code.branch(mask, whole)
    elif code.host.has_mask_registers:
        masked()
    elif (count := _leading(mask)) is not None:
        for start, length in _pieces(count):
            piece = Place(code.offset(pointer, element, start), element, length, 1)
            store(code, piece, code.part(value, start, length), None)
    else:
        code.branch(code.across("and", mask), whole, masked)


def _unknown_to_llvm(code: Code, mask: Value) -> Value:
    """If LLVM 22 finds that a store of narrowed integers has one true lane, it stores that lane at its former
    width, and so overwrites what follows (llvm-project#179489)."""
    bits = code.pure(f"i{mask.lanes}", 1, f"bitcast {mask} to i{mask.lanes}", mask)
    word = code.convert("zext", bits, "i64")
    word = code.pure("i64", 1, f'call i64 asm "", "=r,0"({word})', word)
    bits = code.convert("trunc", word, bits.element)
    return code.pure("i1", mask.lanes, f"bitcast {bits} to {mask.type}", bits)


def add_colliding(code: Code, place: Place, value: Value, mask: Value | None) -> None:
    """Adds floats to elements that several lanes may share. It is quick if all of them do."""
    pointers, element, lanes = _pointers(code, place), place.element, place.lanes
    value, active = code.splat(value, lanes), code.splat(mask or constant(1, "i1"), lanes)
    first = code.part(pointers, 0, 1)

    def add(pointer: Value, term: Value) -> list[Value]:
        target = Place(pointer, element)
        store(code, target, code.op("fadd", load(code, target, None, pure=False), term), None)
        return []

    def together() -> list[Value]:
        total = code.pinned(value)
        while (half := total.lanes // 2) > 0:
            total = code.op("fadd", code.part(total, 0, half), code.part(total, half, half))
        return add(first, total)

    def one(lane: Int, _: list[Value]) -> list[Value]:
        pick = lambda x: code.fresh(x.element, 1, f"extractelement {x}, {i64(lane)}")
        return code.branch(pick(active), lambda: add(pick(pointers), pick(value)))

    alike = code.across("and", code.op("and", active, code.op("icmp eq", pointers, first)))
    code.branch(alike, together, lambda: code.loop(0, lanes, 1, [], one))


def store_interleaved(code: Code, place: Place, parts: Sequence[Value], mask: Value | None) -> None:
    """Each goes to `place`, one element further on than the last."""
    lanes, count = place.lanes, len(parts)
    halves = [code.splat(part, lanes) for part in parts]
    if count > 2:
        halves = [code.shuffle(a, b, range(2 * lanes)) for a, b in (halves[:2], (halves[2], halves[-1]))]
    for start in range(0, lanes * count, lanes):  # LLVM takes a mask of three registers apart bit by bit
        positions = range(start, start + lanes)
        value = code.shuffle(halves[0], halves[1], (at % count * lanes + at // count for at in positions))
        active = mask and _picked(code, code.splat(mask, lanes), [at // count for at in positions])
        pointer = code.offset(place.pointer, place.element, start)
        store(code, Place(pointer, place.element, lanes, 1), value, active)


def _picked(code: Code, mask: Value, picks: Sequence[int]) -> Value:
    """Its lanes in that order, where one beyond the last is false. A constant stays one."""
    if mask.text.startswith("<"):
        truths = [*map(int, re.findall(r"i1 (\d)", mask.text)), 0]
        return vector((truths[pick] for pick in picks), "i1")
    return code.shuffle(mask, code.splat(constant(0, "i1"), mask.lanes), picks)


def _leading(mask: Value) -> int | None:
    """How many lanes are true, if that is known and they come first."""
    count = mask.text.count("i1 1")
    return count if mask.text == vector((lane < count for lane in range(mask.lanes)), "i1").text else None


def _pieces(count: int) -> list[tuple[int, int]]:
    """Powers of two that add up to it, each after where it starts."""
    return [(count & -2 << bit, 1 << bit) for bit in reversed(range(count.bit_length())) if count >> bit & 1]


def fence(code: Code) -> None:
    """Orders streamed stores before whatever tells another thread of them."""
    code.call("llvm.x86.sse.sfence", "void", 1)


def prefetch(code: Code, pointer: Value, size: int, cache: int = 1) -> None:
    """Asks for `size` bytes, which need not exist."""
    for start in range(0, size, LINE_BYTES):
        hints = (constant(number, "i32") for number in (0, 4 - cache, 1))  # to read, how near, as data
        code.call("llvm.prefetch.p0", "void", 1, code.offset(pointer, "i8", start), *hints)
