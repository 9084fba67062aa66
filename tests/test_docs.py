"""The docs and the notebooks do what they say."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_a_pages_python_runs_as_cells_of_one_kernel(page, kernel):
    for snippet in snippets(page):
        kernel.run(snippet)
    kernel.run("jobs = nblaunch.jobs()")
    assert "lost" not in kernel.value("[job.state for job in jobs]")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page_and_notebook():
    readme = PAGES[0].read_text()
    files = [*PAGES[1:], *ROOT.glob("notebooks/*.ipynb")]
    assert [file.name for file in files if str(file.relative_to(ROOT)) not in readme] == []


def test_the_reference_is_what_the_code_gives():
    writer = runpy.run_path(str(ROOT / "scripts" / "write_reference.py"))
    assert writer["PAGE"].read_text() == writer["page"](), "run `make reference`"
