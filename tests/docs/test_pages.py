"""What can be checked on every page without running it."""

import re
import shlex

import pytest
from manual import BLOCK, ROOT, commands, read

from uad_lightning.cli.arguments import parse
from uad_lightning.scoring.strata import STRATA
from uad_lightning.scoring.summaries import METRICS

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("src/**/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\((?!https?:)(.+?)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_links_and_anchors_resolve(page):
    for path, anchor in links(page):
        assert path.exists(), path
        assert not anchor or anchor in anchors(path), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert set(ROOT.glob("docs/**/*.md")) <= {path for path, _ in links(ROOT / "README.md")}


def test_pages_that_other_files_name_exist():
    folders = ("src", "configs", "examples", "benchmarks", "recipes")
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".yaml")]
    named = {name for path in sources + PAGES for name in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).is_file()] == []


def test_every_command_that_is_shown_takes_its_flags():
    shown = "".join(text for page in PAGES for *_, text in BLOCK.findall(page.read_text(encoding="utf-8")))
    lines = [line for line in commands(shown) if line.startswith("uad ")]
    assert lines
    for line in lines:
        parse(shlex.split(line, comments=True)[1:])


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("methods.md", [path.stem for path in ROOT.glob("configs/*.yaml")]),
        ("detectors.md", [path.stem for path in ROOT.glob("configs/detectors/*.yaml")]),
        ("metrics.md", [*METRICS, *STRATA]),
    ],
)
def test_the_reference_names_every_preset_and_metric(page, names):
    text = read(f"reference/{page}")
    assert names
    assert [name for name in names if f"`{name}`" not in text] == []
