"""LLVM text with structured loops, where each pure instruction appears once, as far out as it can."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Union

from compilebackend.cpu_kernels.llvm.host import Host, llvm_version

_MANGLED = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}
# Without these, LLVM splits 512-bit vectors in two on most Intel processors.
_ATTRIBUTES = 'nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512"'
_LIKELY = ', !prof !{!"branch_weights", i32 2000, i32 1}'  # so that only the other arm spills registers


def type_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def mangled(element: str, lanes: int) -> str:
    """The type as an intrinsic's name spells it."""
    return ("" if lanes == 1 else f"v{lanes}") + _MANGLED.get(element, element)


class Value(NamedTuple):
    """A register or a constant. With one lane it is uniform: the same for all lanes of a vector."""

    text: str
    element: str
    lanes: int = 1
    depth: int = 0  # of the region that defines it

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def is_constant(self) -> bool:
        return self.text[0] not in "%@"

    def __str__(self) -> str:
        return f"{type_of(self.element, self.lanes)} {self.text}"


Int = Union[int, Value]  # noqa: UP007  an i64, kept as a Python int while it is known
State = list[Value]


def constant(number: float, element: str) -> Value:
    if element in ("float", "double"):
        return Value(f"0x{struct.pack('>d', number).hex().upper()}", element)
    return Value(str(int(number)), element)


def vector(numbers: Iterable[int], element: str) -> Value:
    items = [f"{element} {int(number)}" for number in numbers]
    return Value(f"<{', '.join(items)}>", element, len(items))


def i64(number: Int) -> Value:
    return Value(str(number), "i64") if isinstance(number, int) else number


def depth_of(number: Int) -> int:
    return -1 if isinstance(number, int) else number.depth


_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "udiv": lambda a, b: a // b,
    "and": lambda a, b: a & b,
    "@smin": min,
    "@smax": max,
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "udiv": 1, "and": -1}


class Code:
    """One module. Regions nest as its loops and branches do, and the innermost is the current one."""

    def __init__(self, host: Host, contracts: bool = True) -> None:
        self.host = host
        self.contracts = contracts  # whether a multiplication and an addition may become one operation
        self.declarations: dict[str, None] = {}
        self.has_streamed = False  # whether any store passes the caches by
        self._functions: list[str] = []
        self._regions: list[tuple[list[str], dict[str, Value]]] = [([], {})]
        self._numbers = itertools.count()

    def text(self) -> str:
        return "\n".join([*self._functions, *self.declarations, f"attributes #0 = {{ {_ATTRIBUTES} }}", ""])

    def end_function(self, signature: str) -> None:
        """Everything written since the last one is its body."""
        lines = "\n".join(self._regions[0][0])
        self._functions.append(f"define {signature} #0 {{\n{lines}\n}}\n")
        self._regions = [([], {})]

    @property
    def depth(self) -> int:
        return len(self._regions) - 1

    def write(self, line: str, depth: int = -1) -> None:
        self._regions[depth][0].append(f"  {line}")

    def fresh(self, element: str, lanes: int, text: str, depth: int | None = None) -> Value:
        """An instruction that stays where it is written."""
        depth = self.depth if depth is None else depth
        value = Value(f"%v{next(self._numbers)}", element, lanes, depth)
        self._regions[depth][0].append(f"  {value.text} = {text}")
        return value

    def pinned(self, value: Int) -> Value:
        """A copy that keeps whatever depends on it in the current region."""
        value = i64(value)
        return self.fresh(value.element, value.lanes, f"freeze {value}")

    def settled(self, value: Value) -> Value:
        """In a register by now, as a number of which LLVM knows nothing. No later load comes before it.

        That keeps the scheduler from spilling a tile, and strength reduction from multiplying its pointers.
        """
        if value.lanes > 1 and (self.host.is_arm or 4 * value.lanes != self.host.vector_bytes):
            return value
        text = f'call {value.type} asm sideeffect "", "={"r" if value.lanes == 1 else "v"},0"({value})'
        return self.fresh(value.element, value.lanes, text)

    def pure(self, element: str, lanes: int, text: str, *operands: Value) -> Value:
        """An instruction whose result depends on `operands` alone."""
        depth = max([operand.depth for operand in operands])
        known = self._regions[depth][1]
        if text not in known:
            known[text] = self.fresh(element, lanes, text, depth)
        return known[text]

    def call(self, name: str, element: str, lanes: int, *args: Value, pure: bool = True) -> Value:
        result = type_of(element, lanes)
        self.declarations[f"declare {result} @{name}({', '.join(arg.type for arg in args)})"] = None
        text = f"call {result} @{name}({', '.join(map(str, args))})"
        if element == "void":
            self.write(text)
            return Value("", element)
        return self.pure(element, lanes, text, *args) if pure else self.fresh(element, lanes, text)

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        assert value.lanes == 1
        if value.is_constant:
            text = f"splat ({value})" if llvm_version() >= 18 else f"<{', '.join([str(value)] * lanes)}>"
            return Value(text, value.element, lanes)
        kind = type_of(value.element, lanes)
        first = self.pure(value.element, lanes, f"insertelement {kind} poison, {value}, i64 0", value)
        text = f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer"
        return self.pure(value.element, lanes, text, first)

    def alike(self, *values: Value) -> list[Value]:
        lanes = max([value.lanes for value in values])
        return [self.splat(value, lanes) for value in values]

    def op(self, instruction: str, *operands: Value) -> Value:
        """`instruction` is LLVM's, or `@name` for an intrinsic. The operands share a type."""
        first, *others = args = self.alike(*operands)
        if instruction[0] == "@":
            name = f"llvm.{instruction[1:]}.{mangled(first.element, first.lanes)}"
            return self.call(name, first.element, first.lanes, *args)
        element = "i1" if instruction[1:4] == "cmp" else first.element
        text = ", ".join([f"{instruction} {first}", *[other.text for other in others]])
        return self.pure(element, first.lanes, text, *args)

    def integer(self, instruction: str, a: Int, b: Int) -> Int:
        """`op` for sizes and indices, which folds what is known."""
        if isinstance(a, int) and isinstance(b, int):
            return _FOLDS[instruction](a, b)
        if isinstance(a, int) and instruction in ("add", "mul"):
            a, b = b, a
        if isinstance(b, int) and b == _NEUTRAL.get(instruction):
            return a
        return 0 if b == 0 and instruction == "mul" else self.op(instruction, i64(a), i64(b))

    def ceil_div(self, a: Int, b: Int) -> Int:
        return self.integer("udiv", self.integer("add", a, self.integer("sub", b, 1)), b)

    def convert(self, instruction: str, value: Value, element: str) -> Value:
        if value.element == element:
            return value
        text = f"{instruction} {value} to {type_of(element, value.lanes)}"
        return self.pure(element, value.lanes, text, value)

    def select(self, condition: Value, yes: Value, no: Value) -> Value:
        if condition.text in ("0", "1"):
            return yes if condition.text == "1" else no
        condition, yes, no = self.alike(condition, yes, no)
        return self.pure(yes.element, yes.lanes, f"select {condition}, {yes}, {no}", condition, yes, no)

    def shuffle(self, a: Value, b: Value, picks: Iterable[int]) -> Value:
        order = vector(picks, "i32")
        return self.pure(a.element, order.lanes, f"shufflevector {a}, {b}, {order}", a, b)

    def part(self, value: Value, start: int, lanes: int) -> Value:
        """Some consecutive lanes."""
        if value.lanes in (1, lanes):
            return value
        if lanes == 1:
            return self.pure(value.element, 1, f"extractelement {value}, i64 {start}", value)
        return self.shuffle(value, value, range(start, start + lanes))

    def pack(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        packed = Value("poison", scalars[0].element, len(scalars))
        for lane, scalar in enumerate(scalars):
            text = f"insertelement {packed}, {scalar}, i64 {lane}"
            packed = self.pure(packed.element, packed.lanes, text, packed, scalar)
        return packed

    def both(self, a: Value | None, b: Value | None) -> Value | None:
        """The intersection of two masks, of which None lets everything through."""
        return b if a is None else a if b is None else self.op("and", a, b)

    def across(self, logical: str, mask: Value) -> Value:
        """The "or" or the "and" of all lanes."""
        if mask.lanes == 1:
            return mask
        return self.call(f"llvm.vector.reduce.{logical}.v{mask.lanes}i1", "i1", 1, mask)

    def offset(self, pointer: Value, element: str, count: Int) -> Value:
        if count == 0:
            return pointer
        index = i64(count)
        return self.pure("ptr", index.lanes, f"getelementptr {element}, {pointer}, {index}", pointer, index)

    def leave_if(self, condition: Value, result: Value) -> None:
        """Returns from the function, as soon as `condition` is known."""
        lines, label = self._regions[condition.depth][0], f"leave{next(self._numbers)}"
        lines += [f"  br {condition}, label %{label}, label %{label}.not", f"{label}:"]
        lines += [f"  ret {result}", f"{label}.not:"]

    @contextlib.contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        """Meanwhile the current region is the one at `depth`, before the loops that are open in it."""
        self._regions, inner = self._regions[: depth + 1], self._regions[depth + 1 :]
        yield
        self._regions += inner

    def _region(self, body: Callable[[], State]) -> tuple[list[str], State]:
        self._regions.append(([], {}))
        state = body()
        return self._regions.pop()[0], state

    def _join(self, label: str, *sources: tuple[State, str]) -> State:
        self._regions[-1][0].append(f"{label}:")
        joined = []
        for values in zip(*(state for state, _ in sources), strict=True):
            ways = ", ".join(f"[{value.text}, %{block}]" for value, (_, block) in zip(values, sources))
            joined.append(self.fresh(values[0].element, values[0].lanes, f"phi {values[0].type} {ways}"))
        return joined

    def branch(
        self, condition: Value, yes: Callable[[], State], no: Callable[[], State] = list, likely: bool = False
    ) -> State:
        """Only what is `fresh` or written, and what depends on that, is sure to stay under the condition."""
        label = f"if{next(self._numbers)}"
        arms = [(f"{label}.{name}", *self._region(body)) for name, body in (("yes", yes), ("no", no))]
        self.write(f"br {condition}, label %{label}.yes, label %{label}.no{_LIKELY * likely}")
        for name, lines, _ in arms:
            ending = [f"  br label %{name}.end", f"{name}.end:", f"  br label %{label}"]
            self._regions[-1][0].extend([f"{name}:", *lines, *ending])
        return self._join(label, *((state, f"{name}.end") for name, _, state in arms))

    def loop(
        self, start: Int, stop: Int, step: int, state: State, body: Callable[[Int, State], State],
        skip: Callable[[Int], Int] = lambda at: at,
    ) -> State:  # fmt: skip
        """`for i in range(start, stop, step): state = body(i, state)`, and then the state.

        After each step, `skip` may move `i` further on.
        """
        trips = len(range(start, stop, step)) if isinstance(start, int) and isinstance(stop, int) else None
        if trips in (0, 1):
            return body(start, state) if trips else state
        label, depth = f"loop{next(self._numbers)}", self.depth + 1
        counter = Value(f"%{label}.i", "i64", 1, depth)
        carried = [Value(f"%{label}.s{n}", s.element, s.lanes, depth) for n, s in enumerate(state)]
        advance = lambda: i64(skip(self.fresh("i64", 1, f"add nsw {counter}, {step}")))
        lines, (*results, after) = self._region(lambda: [*body(counter, carried), advance()])
        enters = constant(1, "i1") if trips else self.op("icmp slt", i64(start), i64(stop))
        phis = zip([counter, *carried], [i64(start), *state], [after, *results], strict=True)
        self._regions[-1][0].extend([
            f"  br label %{label}.before",
            f"{label}.before:",
            f"  br label %{label}" if trips else f"  br {enters}, label %{label}, label %{label}.done",
            f"{label}:",
            *(
                f"  {phi.text} = phi {phi.type} [{first.text}, %{label}.before], [{then.text}, %{label}.next]"
                for phi, first, then in phis
            ),
            *lines,
            f"  br label %{label}.next",
            f"{label}.next:",
            f"  %{label}.more = icmp slt {after}, {i64(stop).text}",
            f"  br i1 %{label}.more, label %{label}, label %{label}.done",
        ])  # fmt: skip
        skipped = [] if trips else [(state, f"{label}.before")]
        return self._join(f"{label}.done", (results, f"{label}.next"), *skipped)
