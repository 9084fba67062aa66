"""The docs and the notebooks do what they say."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# The jobs that a page fails or stops on purpose: the name, the state and the failure's message.
ON_PURPOSE = {
    "failures.md": [("broken", "failed", "ValueError: empty batch")],
    "groups.md": [("demo", "stopped", None)],  # the group itself; its cells must succeed
    "speed.md": [("slow", "stopped", None)],
}
# A group that a page forgets to stop never ends, so it fails the test with a TimeoutError.
UNSUCCESSFUL = """[
    (job.name, job.state, job.failure and job.failure.message)
    for job in reversed(nblaunch.jobs(all=True))
    if job.wait(timeout=240).state != "succeeded"
]"""


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_a_pages_python_runs_in_one_kernel_and_its_jobs_succeed(page, kernel):
    for snippet in snippets(page):
        kernel.run(snippet)
    assert kernel.value(UNSUCCESSFUL) == ON_PURPOSE.get(page.name, [])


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
