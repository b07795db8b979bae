"""What a nest may do with memory, and why two nests may be refused a fusion."""

from __future__ import annotations

import enum

from compilebackend.passes.ir.index import INNER
from compilebackend.passes.ir.nests import Nest, Store
from compilebackend.passes.ir.values import Expr


class Refusal(enum.Enum):
    CYCLE = "another step has to run between them"
    DISTANCE = "they are too far apart"
    AXES = "their loops do not line up"
    INDEX = "one reads elements that the other writes at another point"
    SCATTER = "one scatters"
    SCAN = "a scan fuses only with elementwise work along its own axis"
    SIZE = "the kernel would be too large"
    SPLIT = "the reduction has too few rows to fill the device, so it is split"
    REPEAT = "too much work would be repeated"
    WHOLE = "the second needs all of the product at once"
    KEPT = "a result as large as the product is returned, saved for the backward or handed to ATen"
    CROSSED = "what follows the product crosses both its rows and its columns"
    REGISTERS = "the work does not fit the registers, and the product is too small for a loop over blocks"


class Refused(Exception):
    def __init__(self, reason: Refusal) -> None:
        self.reason = reason


def place(access: Expr | Store) -> tuple:
    """The same for accesses to the same elements, in any version of the memory."""
    return access.buffer.storage, access.buffer.dtype, access.index


def conflicting_loads(nest: Nest) -> set[Expr]:
    """The loads whose result would depend on the order of the nest's points."""
    found = set()
    for store in nest.stores:
        memory = store.buffer.memory
        for load in (load for load in nest.loads if load.buffer.memory is memory):
            older = load.buffer.version < store.buffer.version
            if not (older and place(load) == place(store) and nest.writes_once(store)):
                found.add(load)
    return found


def verify(nest: Nest) -> None:
    """Raises if the nest breaks a rule that the emitters rely on."""
    outer, inner = sum(var.free for var in nest.outer), sum(var.free for var in nest.inner)
    problems = {
        "a load of what it stores": bool(conflicting_loads(nest)),
        "a read that was not flattened": nest.has("read"),
        "axes of the wrong kind": bool(outer & INNER or inner & ~INNER),
        "a scan along several axes": nest.has("scan") and len(nest.inner) != 1,
        "buffers on several devices": len({buffer.device for buffer in nest.reads + nest.writes}) > 1,
        "partial stores without parts": bool(nest.parts) != any(s.mode == "partial" for s in nest.stores),
        "a variable outside its loop": any(
            used.free & ~(outer | inner if store.inner else outer)  # type: ignore[attr-defined]
            for store in nest.stores
            for used in (store.index, *store.roots)
        ),
    }
    if broken := [problem for problem, found in problems.items() if found]:
        raise AssertionError(f"the nest of {nest.origins[-1].operator} has {' and '.join(broken)}")
