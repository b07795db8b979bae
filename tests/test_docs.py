"""The examples of the manual run, and its commands, links and settings exist."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest

from compilebackend.passes.lowering.registry import LOWERINGS
from compilebackend.settings import MODES, TOPICS, Settings
from compilebackend.tools import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# The examples of the other pages are run beside the tests of their subjects.
RUN_HERE = ["README", "getting-started", "settings", "debugging", "extending", "freezing", "derivatives"]
RUN_HERE += ["shipping"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_examples(page, folder):
    """Those marked `python`, in order, as one script. One marked `py` is an excerpt."""
    examples = blocks(page, "python")
    assert examples
    (script := folder / "example.py").write_text("\n".join(examples))
    exec(compile(script.read_text(), str(script), "exec"), {"__name__": "__main__"})


def stem(page):
    return page.stem


@pytest.fixture
def own_lowerings():
    import compilebackend.pipeline  # noqa: F401  it fills the table

    before = dict(LOWERINGS)
    yield
    LOWERINGS.clear()
    LOWERINGS.update(before)


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem in RUN_HERE], ids=stem)
def test_the_examples_run(page, tmp_path, monkeypatch, own_lowerings):
    monkeypatch.chdir(tmp_path)
    run_examples(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=stem)
def test_commands_parse_and_links_lead_somewhere(page):
    for line in "".join(blocks(page, "(?:sh|bash|console)")).splitlines():
        if command := re.match(r"(?:\$ )?(?:\w+=\S+ )*cb (.*)", line):
            assert cli._parser().parse_args(shlex.split(command[1], comments=True)).run
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", prose):
        text = (page.parent / file if file else page).read_text()
        headings = re.findall(r"^#+ (.*)", text.lower().replace("`", ""), re.MULTILINE)
        assert not section or section in [each.replace(" ", "-") for each in headings], (file, section)


def test_the_architecture_shows_what_each_stage_prints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/contributing/architecture.md"
    run_examples(page, tmp_path)
    excerpts = re.findall(r"`(\w+\.txt)`:\n\n```text\n(.*?)```", page.read_text(), re.DOTALL)
    assert len(excerpts) == len(blocks(page, "text")) == 3
    for name, shown in excerpts:
        (file,) = tmp_path.glob(f"shares/*/{name}")
        assert " ".join(shown.split()) in " ".join(file.read_text().split())


def test_the_settings_page_lists_just_what_exists():
    text = (ROOT / "docs/settings.md").read_text()
    listed = set(re.findall(r"^\| `([\w-]+)`", text, re.MULTILINE))
    assert listed == {
        *(f"CB_{field.name.upper()}" for field in dataclasses.fields(Settings)),
        *MODES,
        *TOPICS,
    }
