"""A plan, a sizing, a sweep or a bench as one self-contained HTML page, and as CSV."""

from harness.mlperf.records import Performance
from harness.report.bench_page import render_bench_page
from harness.report.csv_tables import bench_csv, csv_tables
from harness.report.page import render_page
from harness.report.schedule import render_schedule_page
from harness.results import PAGE_FILE, Results, Sizing
from splitserve.output_folder import OutputFolder

BENCH_PAGE_FILE, BENCH_CSV_FILE = "bench.html", "bench.csv"


def write_report(results: Results, out: OutputFolder, sizing: Sizing | None = None) -> None:
    """With a sizing, `results` are those of one replica of its cheapest fleet."""
    page = (
        render_schedule_page(results, sizing)
        if sizing and sizing.load
        else render_page(results, sizing)
    )
    _write(out, {PAGE_FILE: page, **csv_tables(results)})


def write_bench_report(result: Performance, out: OutputFolder) -> None:
    _write(out, {BENCH_PAGE_FILE: render_bench_page(result), BENCH_CSV_FILE: bench_csv(result)})


def _write(out: OutputFolder, files: dict[str, str]) -> None:
    for name, text in files.items():
        # A name from the command line may hold bytes that are not UTF-8.
        out.write(name, text.encode(errors="replace"))
