"""Runs encoded PTX on host memory, and words its faults."""

import array
import ctypes
import linecache
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import native
from .lower import Code
from .parse import ARGUMENTS, LOCAL, MODULE, SHARED, TAG_SHIFT

MAX_VIEWS = 4096


class Pointer(NamedTuple):
    name: str
    position: int  # among the parameters
    allocation: range


class Call(NamedTuple):
    code: Code
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    values: Sequence[int]  # the bits of each parameter


class KernelFault(Exception):
    """A kernel did what a GPU does not allow, or does not define."""


class _View(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in ("start", "size", "loaded", "stored")]


_Find = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.POINTER(_View))


def _integers(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class _Launch(ctypes.Structure):
    _fields_ = (
        ("code", ctypes.c_char_p),
        *_integers("constants views"),
        ("find", _Find),
        *_integers("constant_count planes view_count threads x y z seed in_order dry_program"),
        *_integers("fault_op fault_view fault_program"),
        ("fault", ctypes.c_char * 400),
    )


_views = (_View * MAX_VIEWS)()


def run(
    call: Call, pointers: Sequence[Pointer], find: Callable[[int], range], seed: int, dry_program: int = -1
) -> list[tuple[int, int]]:
    """Returns the distinct bytes loaded and stored through each pointer, then through computed ones.

    `find` gives the allocation around a computed address. A dry run is of one program, and touches no memory.
    """
    code, module, values = call.code, call.code.module, list(call.values)
    shared_bytes = module.shared_bytes + call.shared_bytes + -call.shared_bytes % 16
    _views[LOCAL], _views[SHARED] = _View(0, module.local_bytes), _View(0, shared_bytes)
    _views[MODULE] = _View(ctypes.addressof(module.data), ctypes.sizeof(module.data))
    for view, pointer in enumerate(pointers, ARGUMENTS):
        _views[view] = _View(pointer.allocation.start, len(pointer.allocation))
        values[pointer.position] += view << TAG_SHIFT
    constants = array.array("Q", code.constants)
    constants.extend(word for pair in zip(code.parameters, values, strict=True) for word in pair)

    def describe(address: int, view: Any) -> None:
        view[0] = _View()
        allocation = find(address)
        view[0] = _View(allocation.start, len(allocation))

    memory = code.ops, constants.buffer_info()[0], ctypes.addressof(_views), _Find(describe)
    sizes = len(constants) // 2, code.planes, ARGUMENTS + len(pointers), call.threads, *call.grid
    launch = _Launch(*memory, *sizes, seed, code.polls, dry_program)
    if native.library().execute(ctypes.byref(launch)):
        raise KernelFault(_worded(launch, call, pointers))
    return [(view.loaded, view.stored) for view in _views[ARGUMENTS : launch.view_count]]


def _worded(launch: _Launch, call: Call, pointers: Sequence[Pointer]) -> str:
    names = {LOCAL: "local memory", SHARED: "shared memory", MODULE: "a constant"}
    names |= {view: pointer.name for view, pointer in enumerate(pointers, ARGUMENTS)}
    text = launch.fault.decode(errors="replace")
    if launch.fault_view:
        text = text.replace("{}", names.get(launch.fault_view, "a computed pointer"))
    program, (x, y, _) = launch.fault_program, call.grid
    text += f" [program {program % x, program // x % y, program // x // y}]"
    if launch.fault_op >= 0:
        statement = call.code.origins[launch.fault_op]
        file, line = statement.place.split() or ("", "0")
        source = linecache.getline(call.code.module.files.get(file, "").removeprefix("./"), int(line)).strip()
        text += f" [{'.'.join(statement.opcode)}, line {line}: {source}]"
    return text
