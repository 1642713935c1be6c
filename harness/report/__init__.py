"""A plan, a sweep or a bench as one self-contained HTML page, and as CSV."""

from pathlib import Path

from harness.mlperf.records import Performance
from harness.report.bench_page import render_bench_page
from harness.report.csv_tables import bench_csv, csv_tables
from harness.report.page import render_page
from harness.results import Results
from splitserve.files import write_atomically

PAGE_FILE = "report.html"
BENCH_PAGE_FILE, BENCH_CSV_FILE = "bench.html", "bench.csv"


def write_report(results: Results, folder: Path) -> Path:
    """Write the page and the CSV files into `folder`, and return the page's path."""
    _write(folder, {PAGE_FILE: render_page(results), **csv_tables(results)})
    return folder / PAGE_FILE


def write_bench_report(result: Performance, folder: Path) -> None:
    _write(folder, {BENCH_PAGE_FILE: render_bench_page(result), BENCH_CSV_FILE: bench_csv(result)})


def _write(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        # A name from the command line may hold bytes that are not UTF-8.
        write_atomically(folder / name, text.encode(errors="replace"))
