"""Reads a PTX module into one list of statements, with calls inlined and every name made unique."""

import ctypes
import functools
import itertools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

TAG_SHIFT = 52  # an address's top bits say which view it was derived from
LOCAL, SHARED, MODULE, ARGUMENTS = range(1, 5)

_ITEM = re.compile(
    r"\s*(?:([{}])|([\w$]+):|\.loc\s+(\d+\s+\d+).*|(?:@(!?[%\w$]+)\s+)?([\w.:]+)\s*([^;]*);|(\S.*))"
)
_FUNCTION = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)\{")
_VARIABLE = re.compile(
    r"\.[bfsu](\d+)(?:\s+\.\w+|\s+\d+)*\s+([\w$]+)\s*(?:\[(\d*)\])?\s*(?:=\s*\{?([^}]*)\}?)?$"
)
_NAME = re.compile(r"(?<![.\w])[%a-zA-Z_$][\w$]*")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


class Address(NamedTuple):
    base: str
    offset: int


Operand = str | Address | tuple[str, ...]


class Statement(NamedTuple):
    opcode: tuple[str, ...]  # split at its dots; a label is ("label",)
    operands: tuple[Operand, ...]
    guard: str = ""
    place: str = ""  # the number of a source file, and a line


@dataclass
class Module:
    statements: list[Statement] = field(default_factory=list)
    registers: dict[str, int] = field(default_factory=dict)  # their bits
    parameters: dict[str, int] = field(default_factory=dict)  # their bytes
    files: dict[str, str] = field(default_factory=dict)
    local_bytes: int = 0
    shared_bytes: int = 0  # before the dynamic part
    data: ctypes.Array | None = None  # the global variables


def parse(text: str) -> Module:
    module = Module(files=dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text)))
    # Inside inline assembly, LLVM adds the assembly's line to the source's.
    text = re.sub(r"(?s)// begin inline.*?// end inline", lambda asm: re.sub(r"\.loc\s.*", "", asm[0]), text)
    text = re.sub(r"//.*", "", re.split(r"\n\s*\.(?:section|file)\s", text, maxsplit=1)[0])
    functions = {match[3]: match for match in _FUNCTION.finditer(text)}
    (entry,) = (match for match in functions.values() if match[1] == "entry")
    for declaration in filter(str.strip, (entry[4] or "").split(",")):
        name, size, _ = _variable(declaration)
        module.parameters[name] = size
    _Inliner(module, functions, _variables(module, text)).inline(entry, {}, "")
    return module


def _variable(declaration: str) -> tuple[str, int, bytes]:
    """Its name, its size and its first bytes."""
    if not (match := _VARIABLE.search(declaration.strip())):
        raise NotImplementedError(f"unknown PTX declaration `{declaration}`")
    size, values = int(match[1]) // 8, match[4].split(",") if match[4] else ()
    content = b"".join((literal(value.strip()) % 256**size).to_bytes(size, "little") for value in values)
    return match[2], size * (1 if match[3] is None else int(match[3] or 0)), content


def literal(text: str) -> int:
    """The bits of a number."""
    return int(text[2:], 16) if text[:2] in ("0f", "0F", "0d", "0D") else int(text.rstrip("U"), 0)


def _variables(module: Module, text: str) -> dict[str, str]:
    """Lays out those of the module, and returns their addresses."""
    data, offsets, names = bytearray(), {}, {}
    found = re.findall(r"^(\.extern |\.visible |\.weak )?\.(global|const|shared)\s([^;]*);", text, re.M)
    for _, space, declaration in sorted(found, key=lambda each: each[0] == ".extern "):
        name, size, content = _variable(declaration)
        if space == "shared":
            names[name] = str(module.shared_bytes)
            module.shared_bytes += size + -size % 16
        else:
            offsets[name] = len(data)
            data += content.ljust(size + -size % 16, b"\0")
    module.data = (ctypes.c_longdouble * (len(data) // 16 + 1)).from_buffer_copy(data + bytes(16))  # aligned
    start = ctypes.addressof(module.data) + (MODULE << TAG_SHIFT)
    return names | {name: str(start + offset) for name, offset in offsets.items()}


@functools.cache
def _opcode(text: str) -> tuple[str, ...]:
    return tuple(text.replace("::cta", "").replace("::func", "").replace("::entry", "").split("."))


def _operand(text: str) -> Operand:
    if text[0] == "{":
        return tuple(text[1:-1].replace(",", " ").split())
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(base.strip(), int(offset or "0", 0))
    return tuple(text.split("|")) if "|" in text else text


class _Inliner:
    def __init__(self, module: Module, functions: dict[str, re.Match], variables: dict[str, str]) -> None:
        self.module, self.functions, self.variables = module, functions, variables
        self.scopes = itertools.count()

    def inline(self, function: re.Match, arguments: dict[str, str], place: str) -> None:
        end, tables, label = f"end${next(self.scopes)}", {}, ""
        add = self.module.statements.append
        for scopes, at, guard, opcode, text in self._read(function, self.variables | arguments):
            at = at or place

            def rename(match: re.Match, scopes: list[dict[str, str]] = scopes) -> str:
                for scope in scopes:
                    if match[0] in scope:
                        return scope[match[0]]
                return match[0]

            if len(scopes) > 2 or function[1] == "func" or text.count("%") <= text.count(","):
                guard, text = guard and _NAME.sub(rename, guard), _NAME.sub(rename, text)
            parts, operands = _opcode(opcode), tuple(map(_operand, _OPERAND.findall(text)))
            if opcode == "label":
                label = text
            if opcode == ".branchtargets":
                tables[label] = operands
            elif parts[0] == "brx":
                add(Statement(("brx",), (operands[0], tables[operands[1]]), guard, at))
            elif parts[0] == "call" and not guard:
                self._call(text, at)
            elif parts[0] == "ret" and function[1] == "func":
                add(Statement(("bra",), (end,), guard, at))
            else:
                add(Statement(parts, operands, guard, at))
        add(Statement(("label",), (end,)))

    def _call(self, text: str, place: str) -> None:
        """Arguments and results travel through local memory."""
        words = re.findall(r"[\w$]+", text)
        name = words.pop(text[0] == "(")
        if name == "__assertfail":
            self.module.statements.append(Statement(("assertfail",), (Address(words[0], 0),), "", place))
        elif function := self.functions.get(name):
            formal = filter(str.strip, f"{function[2] or ''},{function[4] or ''}".split(","))
            self.inline(function, {_variable(each)[0]: word for each, word in zip(formal, words)}, place)
        else:
            raise NotImplementedError(f"unknown PTX function `{name}`")

    def _read(self, function: re.Match, outer: dict[str, str]) -> list[tuple]:
        """The body's statements, each with its scopes, innermost first. A label may follow its use."""
        scopes, found, place = [{}, outer], [], ""
        suffixes = ["" if function[1] == "entry" else f"${next(self.scopes)}"]
        for item in _ITEM.finditer(function.string, function.end()):
            brace, label, location, guard, opcode, text, unknown = item.groups("")
            if brace == "{":
                scopes = [{}, *scopes]
                suffixes.append(f"${next(self.scopes)}")
            elif brace:
                scopes = scopes[1:]
                suffixes.pop()
                if not suffixes:
                    break
            elif location:
                place = location
            elif label:
                scopes[0][label] = label + suffixes[-1]
                found.append((scopes, place, "", "label", label))
            elif opcode.startswith(".reg"):
                kind, names = f"{opcode[4:]} {text}".split(maxsplit=1)
                bits = 1 if kind == ".pred" else 32 if "x2" in kind else int(kind.lstrip(".bfsu"))
                for stem, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", names):
                    for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                        scopes[0][name] = name + suffixes[-1]
                        self.module.registers[name + suffixes[-1]] = bits
            elif opcode in (".local", ".param"):
                name, size, _ = _variable(text)
                scopes[0][name] = str(self.module.local_bytes)
                self.module.local_bytes += size + -size % 16
            elif unknown:
                raise NotImplementedError(f"unknown PTX `{unknown}`")
            elif opcode != ".pragma":
                found.append((scopes, place, guard, opcode, text))
        return found
