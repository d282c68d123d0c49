"""The HTML report is one file, in which a user's text is only text."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pytest
from job_support import patients

import fedbias

NAME = "<script>alert('$x$')</script>&amp;\"<img src=x>"
TAGS = "html head meta title style body h1 h2 p div span table thead tbody tr th td figure"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["run", "sweep"])
def test_a_report_has_the_table_figures_and_settings(verb, tmp_path):
    table = patients(("north", NAME, "west")).rename(columns={"age": NAME})
    objective = fedbias.objectives.Logistic(table, client="site", target="sick", l2=0.5)
    result = getattr(fedbias, verb)(objective=objective, algorithm="fedavg", noise="none", seed=417)
    fedbias.write_html(result, tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert page.tags <= {*TAGS.split(), "img", "figcaption", "footer"}
    assert all(words in page.text for words in (NAME, "bias/SE", "long", "forecast", "seed417"))
    assert len(page.sources) == 1
    for source in page.sources:
        start, _, image = source.partition(",")
        assert start == "data:image/svg+xml;base64"
        assert ElementTree.fromstring(base64.b64decode(image)).tag.endswith("svg")
        assert b"in standard errors" in base64.b64decode(image)
    text = (tmp_path / "report.html").read_text("utf-8")
    assert text.index('class="verdict"') < text.index("<figure>") < text.index("<table>")
    assert plt.get_fignums() == []


def test_a_result_with_no_figure_has_a_report_and_an_array_has_none(tmp_path):
    series = np.random.default_rng(0).normal(size=(4, 500, 2))
    fedbias.write_html(fedbias.summarize(series), tmp_path / "report.html")
    assert "Summary of 4 chains" in Page(tmp_path / "report.html").text
    with pytest.raises(fedbias.SettingTypeError, match="not ndarray"):
        fedbias.write_html(series, tmp_path / "report.html")
