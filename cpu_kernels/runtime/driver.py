"""The native function that Python calls to run kernels: it reads the arguments, and drives torch's threads.

It is compiled once. A table of 8-byte words tells it what to run:

    values, most arguments of a kernel, kernels
    for each value: its kind, as a character
    for each kernel: its address, that of its `shares` or 0, arguments, and (value, offset, number) for each

Each call also gives a schedule, whose places are in bytes from its start:

    arena bytes, whether each unit keeps to one thread, bytes of a record, units
    for each unit, and one more: the place of its first record
    for each record: its numbers

The kernels run once for each record, and an argument is the sum of a value, an offset and one of its numbers.
"""

from __future__ import annotations

import ctypes
import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from compilebackend.cpu_kernels.llvm.code import Code, Int, State, Value, constant, i64
from compilebackend.cpu_kernels.llvm.function import Function, Word, raw
from compilebackend.cpu_kernels.llvm.host import host_key, link, object_code, this_host
from compilebackend.cpu_kernels.llvm.memory import LINE_BYTES, OUT_OF_MEMORY
from compilebackend.passes import context
from compilebackend.torch_private.native import library

STACK_BYTES = 32 << 10  # of an arena: fits the stack of any thread
# A thread's work is cut into pieces, each at least this many times the least that is worth a thread.
PIECE_SHARES, MAX_PIECES = 8, 16
METH_FASTCALL = 0x80

# The driver's own values, which come before the given ones.
ARENA = -1  # memory that lives for one call
SCHEDULE = -2
CLAIMS = -3  # zeros, at the start of each kernel: a cache line for each pair of threads
ZERO = -4

_DATA_PTR = sys.intern("data_ptr")
_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


class _Driver(Function):
    """Prints `run(table, (values, threads, schedule))`, a METH_FASTCALL function that gives the status."""

    def __init__(self) -> None:
        super().__init__(Code(this_host()))

    def text(self) -> str:
        self.define("worker", "job", self._worker)
        self.define("units", "call", self._units)
        self._run(*(self.word(Value(name, "i64")) for name in ("%self", "%args")))
        self.code.end_function("i64 @run(i64 %self, i64 %args, i64 %nargs)")
        self.code.declarations["@data_ptr_name = external global i8"] = None
        return self.code.text()

    def _c(self, name: str, *args: Word | int, result: str = "i64") -> Word:
        """Calls C, which passes pointers as it passes words."""
        return self.word(self.code.call(name, result, 1, *(i64(raw(each)) for each in args), pure=False))

    def _indirect(self, address: Word, *args: Word | int) -> Word:
        listed = ", ".join(str(i64(raw(each))) for each in args)
        return self.word(self.code.fresh("i64", 1, f"call i64 {self.pointer(address).text}({listed})"))

    def _stack(self, words: Word) -> Word:
        return self.address(self.code.fresh("ptr", 1, f"alloca i64, {i64(words.value)}"))

    def _checked(self, result: Word) -> Word:
        """Returns null to Python, which then raises, if that is what a call gave."""
        self.code.leave_if(result.test("eq", 0), i64(0))
        return result

    def _run(self, own: Word, args: Word) -> None:
        """A call is six words: table, schedule, values, a kernel's threads, a counter and the status."""
        table, schedule = (self._c("PyBytes_AsString", each) for each in (own, self.load(args, 2)))
        given, threads = self.load(args), self._c("PyLong_AsLongLong", self.load(args, 1))
        count, receiver, call = self.load(table), self.local(8), self.local(48)
        values, apart = self._stack(count + 1), self.load(schedule, 1).test("ne", 0)

        def read(n: Word) -> None:
            item, kind = self._checked(self._c("PyTuple_GetItem", given, n)), self.load(table + n * 8, 3)
            ways = lambda: self._address(item, receiver), lambda: self._number(item, kind)
            self.store(values + n * 8, 0, self.choose(kind.test("eq", ord("t")), *ways))

        self.each(0, count, 1, read)
        for slot, word in enumerate[Word | int]((table, schedule, values, threads.unless(apart, 1), 0, 0)):
            self.store(call, slot, word)
        python = self._c("PyEval_SaveThread")
        self.when(apart, lambda: self._on_team("units", call, threads), lambda: self.call("units", call))
        self._c("PyEval_RestoreThread", python, result="void")
        self.code.write(f"ret {i64(self._c('PyLong_FromLongLong', self.load(call, 5)).value)}")

    def _units(self, call: Word) -> None:
        """Runs units until none is left, in an arena of its own."""
        table, schedule, given, threads = (self.load(call, slot) for slot in range(4))
        count, most, kernels = (self.load(table, slot) for slot in range(3))
        size, _, stride, units = (self.load(schedule, slot) for slot in range(4))
        values, arguments, job = self._stack(count - ZERO) - 8 * ZERO, self._stack(most), self.local(48)
        counters = (threads // 2 + 1) * LINE_BYTES
        claims, large = self._stack(counters // 8), size.test("ugt", STACK_BYTES)
        block = self.choose(large, lambda: self._c("malloc", size + LINE_BYTES), lambda: self.word(0))
        memory = self._stack(((size + LINE_BYTES) // 8 + 1).unless(large, 0)).unless(large, block)
        self.each(0, count, 1, lambda n: self.store(values + n * 8, 0, self.load(given + n * 8)))
        arena = (memory + (LINE_BYTES - 1)) & -LINE_BYTES
        for slot, word in ((ARENA, arena), (SCHEDULE, schedule), (CLAIMS, claims), (ZERO, 0)):
            self.store(values, slot, word)
        self.store(job, 5, claims)
        self.store(job, 3, self.word(0).unless(memory.test("eq", 0), OUT_OF_MEMORY))

        def launch(record: Word, _: Int, state: State) -> State:
            row, wanted = self.word(state[0]), self.load(self.word(state[0]), 2)

            def argument(n: Word) -> None:
                which, offset, number = (self.load(row + n * 24, slot) for slot in (3, 4, 5))
                total = self.load(values + which * 8) + offset + self.load(record + number * 8)
                self.store(arguments + n * 8, 0, total)

            self.each(0, wanted, 1, argument)
            self.each(0, counters, LINE_BYTES, lambda at: self.store(claims + at, 0, 0))
            self.when(self.load(job, 3).test("eq", 0), lambda: self._launch(row, arguments, threads, job))
            return [i64((row + wanted * 24 + 24).value)]

        def one_record(record: Word) -> Word:
            first = i64((table + count * 8 + 24).value)
            self.code.loop(0, kernels.value, 1, [first], functools.partial(launch, record))
            return record + stride

        def one_unit(unit: Word) -> Word:
            start, end = (schedule + self.load(schedule + unit * 8, slot) for slot in (4, 5))
            self.walk(start, end, one_record)
            return self.increment(call + 32)

        self.walk(self.increment(call + 32), units, one_unit)
        self._c("free", block, result="void")
        self._report(self.load(job, 3), call + 40)

    def _report(self, status: Word, to: Word) -> None:
        line = f"store atomic {i64(status.value)}, {self.pointer(to)} monotonic, align 8"
        self.when(status.test("ne", 0), lambda: self.code.write(line))

    def _on_team(self, function: str, argument: Word, threads: Word) -> None:
        """The whole team starts even for less work: libgomp ends the threads that a smaller one omits."""
        team, entry = self.code.convert("trunc", i64(threads.value), "i32"), Value(f"@{function}", "ptr")
        self.code.call("GOMP_parallel", "void", 1, entry, i64(argument.value), team, constant(0, "i32"))

    def _address(self, tensor: Word, receiver: Word) -> Word:
        self.store(receiver, 0, tensor)
        name = self.address(Value("@data_ptr_name", "ptr"))
        boxed = self._checked(self._c("PyObject_VectorcallMethod", name, receiver, 1, 0))
        address = self._c("PyLong_AsLongLong", boxed)
        self._c("Py_DecRef", boxed, result="void")
        return address

    def _number(self, item: Word, kind: Word) -> Word:
        real = lambda: i64(self._c("PyFloat_AsDouble", item, result="double").value)
        bits = lambda: self.word(self.code.convert("bitcast", real(), "i64"))
        number = self.choose(kind.test("eq", ord("d")), bits, lambda: self._c("PyLong_AsLongLong", item))
        self.code.leave_if(self._c("PyErr_Occurred").test("ne", 0), i64(0))
        return number

    def _launch(self, row: Word, arguments: Word, threads: Word, job: Word) -> None:
        """A job is six words: kernel, arguments, shares, status, pieces of each share, and counters."""
        kernel, count = self.load(row), self.load(row, 1)
        divisible = self.code.op("and", count.test("ne", 0), threads.test("sgt", 1))
        shares = self.choose(divisible, lambda: self._indirect(count, arguments), lambda: self.word(1))

        def together() -> None:
            pieces = (shares // (threads.at_least(1) * PIECE_SHARES)).at_most(MAX_PIECES)
            for slot, word in zip((0, 1, 2, 4), (kernel, arguments, shares, pieces.at_least(1))):
                self.store(job, slot, word)
            self._on_team("worker", job, threads)

        alone = lambda: self.store(job, 3, self._indirect(kernel, arguments, 0, 1))
        self.when(shares.test("sgt", 1), together, alone)

    def _worker(self, job: Word) -> None:
        """Two threads eat their pieces from the two ends, so the faster does more of them."""
        numbers = (self.code.call(name, "i32", 1, pure=False) for name in _OPENMP[1:])
        share, team = (self.word(self.code.convert("zext", each, "i64")) for each in numbers)
        shares, each, pair = self.load(job, 2).at_most(team), self.load(job, 4), share & -2
        members, end, backwards = (shares - pair).at_most(2), shares * each, (share & 1).test("ne", 0)

        def work(piece: Word) -> Word:
            self._report(self._indirect(self.load(job), self.load(job, 1), piece, end), job + 24)
            claim = lambda: self.increment(self.load(job, 5) + pair * (LINE_BYTES // 2)) + members
            taken = self.choose(each.test("eq", 1), lambda: members, claim)  # a product has its own claims
            return (piece + 1).unless(backwards, piece - 1).unless(taken.test("sge", members * each), end)

        first = (pair * each).unless(backwards, (pair + 2) * each - 1)
        self.walk(first.unless(share.test("sge", shares), end), end, work)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def address_in(where: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(where, name), ctypes.c_void_p).value or 0


@functools.cache
def openmp() -> dict[str, int]:
    """The entry points of the library that torch's own threads come from. Empty if it has none."""
    try:
        return {name: address_in(library, name) for name in _OPENMP}
    except AttributeError:
        return {}


@functools.cache
def _definition() -> _MethodDef:
    source = _Driver().text()
    imports = {name: address_in(ctypes.pythonapi, name) for name in re.findall(r"@(Py\w+)", source)}
    # With no OpenMP no table names a `shares` and no unit is apart, so these are never called.
    imports |= openmp() or dict.fromkeys(_OPENMP, imports["PyErr_Occurred"])
    imports["data_ptr_name"] = id(_DATA_PTR)
    memo = context.current().memo
    code = memo.remembered("kernel", (host_key(), source), lambda: object_code(source, this_host()))
    linked = link(code, ["run"], imports)
    definition = _MethodDef(b"run_kernels", linked.addresses[0], METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((definition, linked)))  # built-in functions point to them
    return definition


def native(table: bytes) -> Callable[[tuple[Any, ...], int, bytes], int]:
    """A built-in function, quicker than ctypes, from the values, the threads and a schedule to a status."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return signature(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(_definition()), table, None)
