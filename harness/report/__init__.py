"""A plan or a sweep as one self-contained HTML page, and as CSV."""

from pathlib import Path

from harness.report.csv_tables import csv_tables
from harness.report.page import render_page
from harness.results import Results
from splitserve.files import write_atomically

PAGE_FILE = "report.html"


def write_report(results: Results, folder: Path) -> Path:
    """Write the page and the CSV files into `folder`, and return the page's path."""
    for name, text in {PAGE_FILE: render_page(results), **csv_tables(results)}.items():
        # A name from the command line may hold bytes that are not UTF-8.
        write_atomically(folder / name, text.encode(errors="replace"))
    return folder / PAGE_FILE
