"""The native function that Python calls to run kernels: it reads the arguments, and drives torch's threads.

It is compiled once, and a table of 8-byte words tells it what to run:

    values, most arguments of a kernel, arena bytes, kernels
    for each value: its kind, as a character
    for each kernel: its address, that of its `shares` or 0, arguments, and (value, offset) for each of those

The arena counts as one more value, after the last.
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
METH_FASTCALL = 0x80

_DATA_PTR = sys.intern("data_ptr")
_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


class _Driver(Function):
    """Prints `run(table, (values, threads))`, a METH_FASTCALL function that gives the status."""

    def __init__(self) -> None:
        super().__init__(Code(this_host()))

    def text(self) -> str:
        self.define("worker", "job", self._worker)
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
        table, receiver, job = self._c("PyBytes_AsString", own), self.local(8), self.local(32)
        count, most, size, kernels = (self.load(table, slot) for slot in range(4))
        given, threads = self.load(args), self._c("PyLong_AsLongLong", self.load(args, 1))
        values, arguments = self._stack(count + 1), self._stack(most)

        def read(n: Word) -> None:
            item, kind = self._checked(self._c("PyTuple_GetItem", given, n)), self.load(table + n * 8, 4)
            ways = lambda: self._address(item, receiver), lambda: self._number(item, kind)
            self.store(values + n * 8, 0, self.choose(kind.test("eq", ord("t")), *ways))

        def launch(_: Int, state: State) -> State:
            row, wanted = self.word(state[0]), self.load(self.word(state[0]), 2)

            def argument(n: Word) -> None:
                which, offset = (self.load(row + n * 16, slot) for slot in (3, 4))
                self.store(arguments + n * 8, 0, self.load(values + which * 8) + offset)

            self.each(0, wanted, 1, argument)
            self.when(self.load(job, 3).test("eq", 0), lambda: self._launch(row, arguments, threads, job))
            return [i64((row + wanted * 16 + 24).value)]

        self.each(0, count, 1, read)
        python, large = self._c("PyEval_SaveThread"), size.test("ugt", STACK_BYTES)
        block = self.choose(large, lambda: self._c("malloc", size + LINE_BYTES), lambda: self.word(0))
        memory = self._stack(((size + LINE_BYTES) // 8 + 1).unless(large, 0)).unless(large, block)
        self.store(values + count * 8, 0, (memory + (LINE_BYTES - 1)) & -LINE_BYTES)
        self.store(job, 3, self.word(0).unless(memory.test("eq", 0), OUT_OF_MEMORY))
        self.code.loop(0, kernels.value, 1, [i64((table + count * 8 + 32).value)], launch)
        self._c("free", block, result="void")
        self._c("PyEval_RestoreThread", python, result="void")
        self.code.write(f"ret {i64(self._c('PyLong_FromLongLong', self.load(job, 3)).value)}")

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
        """A job is four words: the kernel, its arguments, the shares and the status."""
        kernel, count = self.load(row), self.load(row, 1)
        divisible = self.code.op("and", count.test("ne", 0), threads.test("sgt", 1))
        shares = self.choose(divisible, lambda: self._indirect(count, arguments), lambda: self.word(1))

        def together() -> None:
            for slot, word in enumerate((kernel, arguments, shares)):
                self.store(job, slot, word)
            # The whole team starts even for fewer shares: libgomp ends the threads that a smaller one omits.
            team, worker = self.code.convert("trunc", i64(threads.value), "i32"), Value("@worker", "ptr")
            self.code.call("GOMP_parallel", "void", 1, worker, i64(job.value), team, constant(0, "i32"))

        alone = lambda: self.store(job, 3, self._indirect(kernel, arguments, 0, 1))
        self.when(shares.test("sgt", 1), together, alone)

    def _worker(self, job: Word) -> None:
        numbers = (self.code.call(name, "i32", 1, pure=False) for name in _OPENMP[1:])
        share, team = (self.word(self.code.convert("zext", each, "i64")) for each in numbers)
        shares = self.load(job, 2).at_most(team)

        def work() -> None:
            status = self._indirect(self.load(job), self.load(job, 1), share, shares)
            report = f"store atomic {i64(status.value)}, {self.pointer(job, 24)} monotonic, align 8"
            self.when(status.test("ne", 0), lambda: self.code.write(report))

        self.when(share.test("slt", shares), work)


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
    # With no OpenMP no table names a `shares`, so these are never called.
    imports |= openmp() or dict.fromkeys(_OPENMP, imports["PyErr_Occurred"])
    imports["data_ptr_name"] = id(_DATA_PTR)
    memo = context.current().memo
    code = memo.remembered("kernel", (host_key(), source), lambda: object_code(source, this_host()))
    (address,) = link(code, ["run"], imports)
    return _MethodDef(b"run_kernels", address, METH_FASTCALL, None)


def native(table: bytes) -> Callable[[tuple[Any, ...], int], int]:
    """A built-in function from the values and a number of threads to a status. It costs a tenth of ctypes."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return signature(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(_definition()), table, None)
