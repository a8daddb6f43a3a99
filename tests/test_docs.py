"""The manual's code samples run, its links lead somewhere, and it names all that is public."""

import re
import sys
from pathlib import Path

import pytest

import flash_mla_rocm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


def samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@each_page([page for page in PAGES if samples(page)])
def test_the_samples_run_in_order(page):
    code = "\n".join(samples(page))
    if "from_pretrained" in code:
        pytest.importorskip("transformers")
    try:
        exec(compile(code, f"the samples of {page.name}", "exec"), {})
    except OSError as error:
        if "from_pretrained" not in code:
            raise
        pytest.skip(f"needs its model: {str(error).splitlines()[0]}")
    finally:
        for name in [name for name in sys.modules if name.split(".")[0] == "flash_mla"]:
            del sys.modules[name]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page(PAGES)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_manual_has_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    assert not set(flash_mla_rocm.__all__) - words
