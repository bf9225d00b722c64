import re

import pytest

from tests.support.proxy import run_tierwise


@pytest.mark.timeout(420)
def test_demo_learns_saves_pages_and_recovers_without_writing_files(tmp_path):
    database_url = f"sqlite:///{tmp_path}/mine.db"
    result = run_tierwise(
        "demo", "--port", 0, cwd=tmp_path, TIERWISE_DATABASE=database_url, TIERWISE_API_KEY="k"
    )
    assert (result.returncode, result.stderr) == (0, "")
    event_kinds = " ".join(re.findall(r"^ *\d+ s  (\w+)", result.stdout, re.MULTILINE))
    assert re.search(
        r"discovered.* certified.* saving.* drift.* PAGE.* resolved.* saving", event_kinds
    )
    output = " ".join(result.stdout.split())
    assert re.findall(r"PAGE (\w+):", output) == ["stock"]
    assert "orders is ok, stock is breach, pallets is ok" in output
    assert re.search(r"orders: Version \d+ \(ungated on small\)", output)
    assert re.search(r"pallets: Version \d+ \((?!ungated)", output)
    assert "Simulated totals. The route is ok. You have 4 prompts. 3 (" in output
    assert "now run on small at 1/20 of the price" in output
    assert re.search(
        r"customs: large serves it.* a regression of \d\d.* It would pass at a tolerance of", output
    )
    assert not list(tmp_path.iterdir())
