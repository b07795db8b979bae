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
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from compilebackend.cpu_kernels.llvm.host import host_key, link, object_code, this_host
from compilebackend.passes import context

OUT_OF_MEMORY = -1  # a status, beside those of values.Fault
METH_FASTCALL = 0x80

_DATA_PTR = sys.intern("data_ptr")
_PYTHON = (
    "PyBytes_AsString PyTuple_GetItem PyObject_VectorcallMethod PyLong_AsLongLong PyFloat_AsDouble"
    " PyLong_FromLongLong PyErr_Occurred Py_DecRef PyEval_SaveThread PyEval_RestoreThread"
)
_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def address_in(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


@functools.cache
def openmp() -> dict[str, int]:
    """The entry points of the library that torch's own threads come from. Empty if it has none."""
    try:
        # A lookup in a library goes on to those that it depends on.
        library = ctypes.CDLL(torch._C.__file__)
        return {name: address_in(library, name) for name in _OPENMP}
    except (OSError, AttributeError):
        return {}


@functools.cache
def _definition() -> _MethodDef:
    imports = {name: address_in(ctypes.pythonapi, name) for name in _PYTHON.split()}
    # With no OpenMP no table names a `shares`, so these are never called.
    imports |= openmp() or dict.fromkeys(_OPENMP, imports["PyErr_Occurred"])
    imports["data_ptr_name"] = id(_DATA_PTR)
    source = Path(__file__).with_suffix(".ll").read_text()
    memo = context.current().memo
    code = memo.remembered("kernel", (host_key(), source), lambda: object_code(source, this_host()))
    (address,) = link(code, ["run"], imports)
    return _MethodDef(b"run_kernels", address, METH_FASTCALL, None)


def native(table: bytes) -> Callable[[tuple[Any, ...], int], int]:
    """A built-in function from the values and a number of threads to a status. It costs a tenth of ctypes."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return signature(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(_definition()), table, None)
