"""The programs of the released manual still run; their digits may have changed.

`manual/` holds the `python` and `console` blocks of the README and the manual of release 0.2.0.
A block is edited only to take an upgrade step that the changelog gives. The page on the compiler
is left out, since it is for developers and imports private modules.
"""

import runpy
from pathlib import Path

import pytest

PAGES = sorted((Path(__file__).parent / "manual").glob("*.md"))
# It raises if a block of the page fails.
run_page = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "make_outputs.py"))["printed"]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_released_page_runs_to_its_end(page, tmp_path):
    copy = tmp_path / page.name
    end = '```python\nprint("the end")\n```\n```output\n```\n'
    copy.write_text(page.read_text("utf-8") + end, "utf-8")
    assert run_page(copy) == ["the end\n"]
