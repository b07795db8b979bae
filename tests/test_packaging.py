"""The package installs from a wheel, a source zip and a git URL, and then needs no import."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.test_docs import blocks

tomllib = pytest.importorskip("tomllib")

ROOT = Path(__file__).parent.parent
FOLDERS = ("compilebackend", "passes", "triton_kernels", "cpu_kernels")
USE = """
import sys, torch
x = torch.randn(4, 9)
torch.testing.assert_close(torch.compile(lambda x: x.softmax(-1) + 1, backend="cb")(x), x.softmax(-1) + 1)
ours = sys.modules["compilebackend"]
assert ours.__file__.startswith(sys.prefix) and ours.stats()["kernels"] == 1
"""
RUN_SCRIPTS = """
import runpy, sys, torch
for script in sys.argv[1:]:
    torch.compiler.reset()
    runpy.run_path(script, run_name="__main__")
ours = sys.modules["compilebackend"]
assert ours.__file__.startswith(sys.prefix) and ours.stats()["kernels"]
"""


def run(*command, cwd=None, **variables):
    env = {**os.environ, "PYTHONPATH": "", **variables}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, cwd=cwd, env=env
    )
    assert not done.returncode, done.stdout + done.stderr


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {file.parent.relative_to(ROOT).parts for top in FOLDERS for file in (ROOT / top).rglob("*.py")}
    names = {".".join(parts if parts[0] == FOLDERS[0] else (FOLDERS[0], *parts)) for parts in found}
    assert set(listed) == names


@pytest.fixture
def source(tmp_path):
    for folder in FOLDERS:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, tmp_path / "source" / folder, symlinks=True, ignore=ignore)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, tmp_path / "source")
    git = ("git", "-C", tmp_path / "source", "-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), ("commit", "-m", "All")):
        run(*git, *command)
    return tmp_path / "source"


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", source.parent, source)
    (built,) = source.parent.glob("*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(built).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"compilebackend"}
    return built


def source_zip(source):
    run("git", "-C", source, "archive", "--prefix=cb/", "-o", source.parent / "cb.zip", "HEAD")
    return source.parent / "cb.zip"


def git_url(source):
    return f"git+{source.as_uri()}"


def installed(package, venv):
    """The Python of a new environment. It borrows the dependencies, apart from Triton."""
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin" / "python", "-m", "pip", "install", "--no-deps", package)
    (packages,) = venv.glob("lib/*/site-packages")
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        wanted = "compilebackend" not in each.name and not each.name.startswith("triton")
        if wanted and not (packages / each.name).exists():
            (packages / each.name).symlink_to(each)
    return venv / "bin" / "python"


@pytest.mark.long
@pytest.mark.parametrize("make", [wheel, source_zip, git_url])
def test_it_works_outside_the_checkout_with_no_import_and_no_compiler(make, source, tmp_path):
    python = installed(make(source), tmp_path / "venv")
    shutil.rmtree(source)
    run(python, "-c", USE, cwd=tmp_path, PATH="")


@pytest.mark.long
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_wheel_from_a_clone_runs_every_example_of_the_manual(tmp_path):
    """A clone has only what is committed, so a file that git lacks is missed here too."""
    run("git", "clone", "--quiet", ROOT, clone := tmp_path / "clone")
    python = installed(wheel(clone), tmp_path / "venv")
    scripts = []
    for page in (clone / "README.md", *sorted(clone.glob("docs/**/*.md"))):
        if examples := blocks(page, "python"):
            scripts.append(script := tmp_path / f"page-{page.stem}.py")
            script.write_text("\n".join(examples))
    shutil.rmtree(clone)
    assert len(scripts) >= 8
    # Inductor, which the benchmark compares with, needs the C++ compiler on the PATH.
    run(python, "-c", RUN_SCRIPTS, *scripts, cwd=tmp_path, CB_STRICT="1")
