"""A little syntax over `Code` for routines that are mostly arithmetic on sizes and addresses."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from compilebackend.cpu_kernels.llvm.code import Code, Int, Value, i64, vector


@dataclasses.dataclass(frozen=True)
class Word:
    """An i64 with Python's operators. Division is unsigned, and a comparison gives a condition."""

    code: Code
    value: Int

    def _with(self, instruction: str, other: Word | int) -> Word:
        return Word(self.code, self.code.integer(instruction, self.value, raw(other)))

    def __add__(self, other: Word | int) -> Word:
        return self._with("add", other)

    def __sub__(self, other: Word | int) -> Word:
        return self._with("sub", other)

    def __mul__(self, other: Word | int) -> Word:
        return self._with("mul", other)

    def __floordiv__(self, other: Word | int) -> Word:
        return self._with("udiv", other)

    def __mod__(self, other: Word | int) -> Word:
        return self - self // other * other

    def __and__(self, other: int) -> Word:
        return self._with("and", other)

    def ceil_div(self, other: Word | int) -> Word:
        return (self + other - 1) // other

    def at_most(self, other: Word | int) -> Word:
        return self._with("@smin", other)

    def at_least(self, other: Word | int) -> Word:
        return self._with("@smax", other)

    def test(self, predicate: str, other: Word | int) -> Value:
        return self.code.op(f"icmp {predicate}", i64(self.value), i64(raw(other)))

    def unless(self, condition: Value, other: Word | int) -> Word:
        return Word(self.code, self.code.select(condition, i64(raw(other)), i64(self.value)))


def raw(number: Word | int) -> Int:
    return number.value if isinstance(number, Word) else number


class Function:
    """Writes into one module. Addresses are Words, so that every argument is an i64."""

    def __init__(self, code: Code) -> None:
        self.code = code

    def word(self, number: Int) -> Word:
        return Word(self.code, number)

    def define(self, name: str, parameters: str, body: Callable[..., None]) -> None:
        names = parameters.split()
        body(*(self.word(Value(f"%{each}", "i64")) for each in names))
        self.code.write("ret void")
        self.code.end_function(f"internal void @{name}({', '.join(f'i64 %{each}' for each in names)})")

    def call(self, name: str, *args: Word | int) -> None:
        self.code.write(f"call void @{name}({', '.join(str(i64(raw(each))) for each in args)})")

    def pointer(self, address: Word, offset: int = 0) -> Value:
        return self.code.offset(self.code.convert("inttoptr", i64(address.value), "ptr"), "i8", offset)

    def address(self, pointer: Value) -> Word:
        return self.word(self.code.convert("ptrtoint", pointer, "i64"))

    def first_lanes(self, count: Word, lanes: int) -> Value:
        """A mask."""
        limit = self.code.convert("trunc", i64(count.value), "i32")
        return self.code.op("icmp slt", vector(range(lanes), "i32"), limit)

    def local(self, size: int) -> Word:
        """That many bytes of stack."""
        return self.address(self.code.fresh("ptr", 1, f"alloca i8, i64 {size}, align 64", depth=0))

    def load(self, address: Word, slot: int = 0) -> Word:
        return self.word(self.code.fresh("i64", 1, f"load i64, {self.pointer(address, 8 * slot)}"))

    def store(self, address: Word, slot: int, number: Word | int) -> None:
        self.code.write(f"store {i64(raw(number))}, {self.pointer(address, 8 * slot)}")

    def each(self, start: Word | int, stop: Word | int, step: int, body: Callable[[Word], Any]) -> None:
        self.code.loop(raw(start), raw(stop), step, [], lambda at, _: _stateless(body, self.word(at)))

    def walk(self, start: Word, stop: Word, body: Callable[[Word], Word]) -> None:
        """A loop whose body gives the next position."""
        following: list[Word] = []
        visit = lambda at, _: _stateless(lambda: following.append(body(self.word(at))))
        self.code.loop(start.value, stop.value, 1, [], visit, lambda _: following[0].value)

    def increment(self, address: Word) -> Word:
        """Atomically. Gives the number that was there."""
        return self.word(self.code.fresh("i64", 1, f"atomicrmw add {self.pointer(address)}, i64 1 monotonic"))

    def choose(self, condition: Value, yes: Callable[[], Word], no: Callable[[], Word]) -> Word:
        (chosen,) = self.code.branch(condition, lambda: [i64(yes().value)], lambda: [i64(no().value)])
        return self.word(chosen)

    def when(self, condition: Value, yes: Callable[[], Any], no: Callable[[], Any] = list) -> None:
        self.code.branch(condition, lambda: _stateless(yes), lambda: _stateless(no))


def _stateless(body: Callable[..., Any], *args: Any) -> list[Value]:
    body(*args)
    return []
