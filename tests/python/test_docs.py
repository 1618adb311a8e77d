"""The manual's examples run as they stand, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CHECKS = {
    "README.md": "import flash_mla; assert out.shape + y.shape == (2, 1, 16, 512, 1, 1024, 24, 64); "
    "assert out.isfinite().all() and y.isfinite().all()"
}


def examples(page):
    """A fragment that cannot run alone is fenced as `py`."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_page_runs_as_one_script(page, tmp_path):
    script = "\n".join([*examples(page), CHECKS.get(page.name, "")])
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_the_api_page_has_every_public_name():
    names = re.findall(r" as (\w+)$", (ROOT / "python/tegula/__init__.py").read_text(), re.MULTILINE)
    assert set(names) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
