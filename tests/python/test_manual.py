"""The manual: its samples run, and its reference is complete."""

import re
from pathlib import Path

import pytest
from commands import launch

import lockstep
from lockstep_cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text()
#: What the samples take for granted.
PRELUDE = """
import torch
dataset = torch.randn(64, 8)
module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
"""


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [each for each in PAGES if samples(each, "python")], ids=lambda p: p.name
)
def test_python_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sample.py").write_text(PRELUDE + "\n".join(samples(page, "python")))
    result = launch("run", "-n", "2", "--no-swap", "sample.py")
    assert result.returncode == 0, result.stderr


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / (file or page.name)).read_text()
            headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
            assert anchor in ("", *anchors), (page.name, file, anchor)


def test_the_reference_has_every_name_flag_and_variable():
    (commands,) = (each for each in main._parser()._actions if each.dest == "action")
    parsers = [main._parser(), *commands.choices.values()]
    flags = {
        flag for each in parsers for flag in re.findall(r"(?<![\w-])--[a-z-]+", each.format_help())
    }
    sources = [*ROOT.glob("src/*/*.?pp"), *ROOT.glob("python/**/*.py")]
    variables = {
        name for each in sources for name in re.findall(r"LOCKSTEP_[A-Z_]+", each.read_text())
    }
    assert [name for name in (*lockstep.__all__, *flags, *variables) if name not in REFERENCE] == []
