"""What flows where: the products that ptxas may contract, and the loads that each access depends on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .parse import Address, Module, Operand, Statement

_NO_RESULT = {"st", "red", "stmatrix", "cp", "bra", "brx", "bar", "barrier", "label", "assertfail"}
_LOADS = {"ld", "ldmatrix", "atom", "cp"}
_FLOATS = {"f16", "f16x2", "bf16", "bf16x2", "f32", "f64"}
_FRAME = "local memory"  # followed as if it were one register


def _names(operands: Iterable[Operand]) -> list[str]:
    names = []
    for operand in operands:
        if isinstance(operand, str):
            names.append(operand.lstrip("!"))
        else:
            names += operand[:1] if isinstance(operand, Address) else operand
    return names


def _flow(statement: Statement) -> tuple[list[str], list[str]]:
    """What it writes, and what it reads."""
    results = statement.opcode[0] not in _NO_RESULT
    return _names(statement.operands[:results]), _names((*statement.operands[results:], statement.guard))


def _loose(statement: Statement, *names: str) -> bool:
    """Whether it is one of these, on floating-point numbers, with no rounding mode."""
    opcode = statement.opcode
    return opcode[0] in names and opcode[-1] in _FLOATS and opcode[1:-1] in ((), ("ftz",))


def contracted(module: Module) -> Iterator[Statement]:
    """Fuses a `mul` into the sums of its basic block, if only sums use it. So does ptxas, by its output."""
    flows = [_flow(statement) for statement in module.statements]
    others = (read for each, (_, read) in zip(module.statements, flows) if not _loose(each, "add", "sub"))
    rounded = {name for read in others for name in read}
    products: dict[str, tuple[int, Statement]] = {}
    written: dict[str, int] = {}
    for index, (statement, (results, _)) in enumerate(zip(module.statements, flows)):
        name, *modifiers = statement.opcode
        if name in ("label", "bra"):
            products.clear()
        elif _loose(statement, "mul") and not statement.guard and results[0] not in rounded:
            products[results[0]] = index, statement
        elif _loose(statement, "add", "sub"):
            for side in 1, 2:
                at, product = products.get(statement.operands[side], (0, None))
                if product is None or product.opcode[1:] != statement.opcode[1:]:
                    continue
                result, *terms = *product.operands, statement.operands[3 - side]
                if written[result] == at and all(written.get(factor, -1) < at for factor in terms[:2]):
                    if name == "sub":
                        negated, spare = 2 if side == 1 else 0, f"negated${index}"
                        module.registers[spare] = module.registers[result]
                        yield statement._replace(opcode=("neg", *modifiers), operands=(spare, terms[negated]))
                        terms[negated] = spare
                    operands = statement.operands[0], *terms
                    statement = statement._replace(opcode=("fma", "rn", *modifiers), operands=operands)
                    break
        for result in results:
            written[result] = index
        yield statement


class Access(NamedTuple):
    loads: int  # a load's own bit, or the bits of the loads that a store depends on
    indirect: bool  # its address depends on a load
    needed: bool  # something reads its result
    looped: bool


def accesses(statements: list[Statement]) -> dict[int, Access]:
    """By position, for the statements that have an address."""
    flows = [_flow(statement) for statement in statements]
    own: dict[int, int] = {}
    labels: dict[Operand, int] = {}
    looped: set[int] = set()
    for index, (statement, (results, read)) in enumerate(zip(statements, flows)):
        name = statement.opcode[0]
        if "local" in statement.opcode or "param" in statement.opcode:
            if name == "st":
                results.append(_FRAME)
            elif name == "ld" and statement.operands[1][0][0] in "%0123456789":
                read.append(_FRAME)
        elif name in _LOADS:
            own[index] = (
                1 << len(own) % 32
            )  # loads that share a bit are judged together, and so more strictly
        elif name == "label":
            labels[statement.operands[0]] = index
        elif name == "bra" and statement.operands[0] in labels:
            looped.update(range(labels[statement.operands[0]], index))

    sources: defaultdict[str, int] = defaultdict(int)

    def joined(names: list[str]) -> int:
        bits = 0
        for name in names:
            bits |= sources[name]
        return bits

    changed = True
    while changed:
        changed = False
        for index, (results, read) in enumerate(flows):
            bits = joined(read) | own.get(index, 0)
            for result in results:
                if bits & ~sources[result] and result != "_":
                    sources[result] |= bits
                    changed = bool(looped)

    needed = {name for _, read in flows for name in read}
    return {
        index: Access(
            own.get(index, 0) | (0 if statement.opcode[0] in ("ld", "ldmatrix") else joined(read)),
            bool(joined(bases)) and "local" not in statement.opcode,
            not needed.isdisjoint(results),
            index in looped,
        )
        for index, (statement, (results, read)) in enumerate(zip(statements, flows))
        if (bases := [operand.base for operand in statement.operands if isinstance(operand, Address)])
    }
