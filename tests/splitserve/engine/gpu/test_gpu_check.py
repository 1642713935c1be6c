"""The recorded run of `make gpu-check`, and the page that quotes it."""

from pathlib import Path

from benchmarks.gpu_check.results import Results
from splitserve.files import read_json

DOCS = Path(__file__).parents[4] / "docs"


def test_the_page_shows_the_recorded_run():
    results = read_json(DOCS / "gpu-check-h100.json", Results)
    table = [line for line in results.to_text().splitlines() if line.startswith("|")]
    assert len(table) > 2
    assert "\n".join(table) in (DOCS / "gpu.md").read_text()
