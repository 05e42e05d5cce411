"""The manual against the program."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command_line import PROGRAM

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
RUNS = "<!-- tested -->\n"  # stands before each example that needs no other machine
EXAMPLE = re.compile(r"```(sh|python)\n(.*?)```\n(?:\n(?:[^`\n]+\n\n)?```\n(.*?)```)?", re.DOTALL)


def test_the_reference_is_current():
    written = subprocess.run([sys.executable, ROOT / "docs/make_reference.py"], capture_output=True, check=True).stdout
    assert (ROOT / "docs/reference.md").read_bytes() == written, "run: make docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if RUNS in page.read_text(encoding="utf-8")], ids=lambda page: page.name
)
def test_the_examples_run(page, cli):
    """In the order of the page and in one folder. What the page shows as an example's output must be printed."""
    (cli.folder / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | cli.environment | {"PATH": f"{Path(PROGRAM).parent}{os.pathsep}{os.environ['PATH']}"}
    for example in page.read_text(encoding="utf-8").split(RUNS)[1:]:
        language, code, shown = EXAMPLE.match(example).groups()
        command = ["bash", "-euc", code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=cli.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        for line in (shown or "").splitlines():
            assert line in done.stdout + done.stderr
