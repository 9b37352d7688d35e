"""Every Python block of the README and the docs runs, page by page, in an empty folder.

A block with ``>>>`` is a doctest, so the output that it shows is checked too. A ``py`` block is an
excerpt of the source, which ``python -m tests.test_docs`` writes anew.
"""

import doctest
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"(?ms)^```(?:python|pycon)\n(.*?)^```$", page.read_text("utf-8"))


@pytest.mark.parametrize("page", [*filter(blocks_of, PAGES)], ids=lambda page: page.name)
def test_python_blocks_run_and_print_what_they_show(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__docs__"}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for number, block in enumerate(blocks_of(page), 1):
        where = f"{page.name}, block {number}"
        if block.startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(block, {}, where, str(page), 0)
            test.globs = names
            assert runner.run(test, clear_globs=False).failed == 0, where
        else:
            exec(compile(block, where, "exec"), names)


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_their_headings(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text("utf-8"))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), f"{name}#{anchor}"


EXCERPT = re.compile(r"(?ms)^(<!-- source: (\S+) -->\n```py\n).*?^```$")


def with_fresh_excerpts(page):
    def fresh(match):
        source = inspect.getsource(pkgutil.resolve_name(f"tinygrad_rl.{match[2]}"))
        return f"{match[1]}{textwrap.dedent(source)}```"

    return EXCERPT.sub(fresh, page.read_text("utf-8"))


def test_the_excerpts_of_the_core_are_its_source():
    page = ROOT / "docs" / "backprop.md"
    text = page.read_text("utf-8")
    assert len(EXCERPT.findall(text)) == text.count("```py\n") > 0
    assert text == with_fresh_excerpts(page)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_fresh_excerpts(page), "utf-8")
