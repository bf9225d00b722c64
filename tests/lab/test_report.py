import base64
import re
from xml.etree import ElementTree

import pytest

from tests.lab.simulated import simulate_rows, write_rows

MARKUP_MODEL_NAME = "<img src=//localhost/x>|![a](b)"


@pytest.fixture
def render_report(run_cli, tmp_path):
    rows = simulate_rows(600)
    for row in rows:
        row["answers"][MARKUP_MODEL_NAME] = row["answers"].pop("small")

    def run_report(name, count=600):
        run_cli("report", write_rows(tmp_path / "t.jsonl", rows[:count]), "-o", name)
        return (tmp_path / name).read_text()

    return run_report


def test_html_report_starts_with_summary_and_escapes_names(render_report):
    page = render_report("report.html")
    verdict, *headings = re.findall(r"<h2>(.*?)</h2>", page)
    assert verdict.startswith("Saves ")
    assert headings[:3] == ["Frontier", "Reliability", "Risk and coverage"]
    assert "Savings" in headings and headings[-1] == "Limits"
    assert page.count("<svg") == 4 and "&lt;img" in page
    assert not re.search(r"<(img|script|link)", page)


def test_markdown_report_embeds_charts(render_report):
    page = render_report("report.md")
    plots = re.findall(r"\(data:image/svg\+xml;base64,(.*?)\)", page)
    assert len(plots) == 4
    for plot in plots:
        svg_root = ElementTree.fromstring(base64.b64decode(plot))
        assert not [part for part in svg_root.iter() if part.tag.endswith("img")]
    prose = [line for line in page.splitlines() if not line.startswith("    ")]
    assert not re.search(r"(?<!\\)<img|!\[a\]", "\n".join(prose))


def test_report_supports_two_tasks(render_report):
    assert "must be cautious" in render_report("report.html", 2)


def test_report_rejects_unsupported_extension(run_cli):
    assert ".html or .md" in run_cli("report", "t.jsonl", "-o", "report.pdf", status=2)
