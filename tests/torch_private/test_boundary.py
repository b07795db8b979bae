"""Only `compilebackend.torch_private` names anything private of torch or Triton."""

import ast
import re
from pathlib import Path

import compilebackend

ROOT = Path(compilebackend.__file__).parent
HOME = ROOT / "torch_private"
NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}
# Triton marks little with an underscore. These are its documented modules.
PUBLIC_TRITON = re.compile(r"triton(\.language(\..*)?|\.testing)?")


def sources():
    folders = [ROOT, *(each for each in ROOT.iterdir() if each.is_symlink())]
    return sorted({file.resolve() for folder in folders for file in folder.rglob("*.py")})


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names(tree):
    """The private attributes that this file defines on its own objects."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("self", "cls"):
            yield node.attr


def is_operator(node):
    """Such as `aten._to_copy`: graphs are made of these, whatever they are called."""
    return re.fullmatch(r"(aten|prims|torch\.ops)(\.\w+)+", ast.unparse(node)) is not None


def private_names(file):
    tree = ast.parse(file.read_text())
    own = {*own_names(tree), *NAMED_TUPLES}
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for name in node.names:
                module = getattr(node, "module", None) or name.name
                path = f"{module}.{name.name}" if isinstance(node, ast.ImportFrom) else module
                inner = module.startswith("triton") and not PUBLIC_TRITON.fullmatch(module)
                if inner or (
                    module.startswith(("torch", "triton")) and any(map(is_private, path.split(".")))
                ):
                    yield node.lineno, path
        elif isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in own:
            if not is_operator(node):
                yield node.lineno, ast.unparse(node)
        elif isinstance(node, ast.Call) and re.fullmatch(
            r"(\w+\.)?(\w+attr|attrgetter)", ast.unparse(node.func)
        ):
            names = (arg.value for arg in node.args[:2] if isinstance(getattr(arg, "value", None), str))
            yield from ((node.lineno, name) for name in names if is_private(name) and name not in own)


def test_private_names_stay_in_one_package():
    outside = [file for file in sources() if HOME not in file.parents]
    assert len(outside) > 100
    assert not [f"{file}:{line}: {name}" for file in outside for line, name in private_names(file)]


def test_the_check_sees_imports_attributes_and_strings(tmp_path):
    lines = ["from torch._C import Tag", "x._version", "getattr(x, '_base')", "import triton.compiler"]
    (file := tmp_path / "planted.py").write_text("\n".join([*lines, "aten._to_copy.default"]))
    assert sorted(line for line, _ in private_names(file)) == [1, 2, 3, 4]
