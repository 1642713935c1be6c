import csv
import json
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from harness.report.axis import linear_axis, log_axis
from harness.report.csv_tables import csv_tables
from harness.report.entries import entries_of
from harness.report.latency import latency_charts
from harness.report.page import render_page
from harness.report.tradeoff import tradeoff_chart
from splitserve.config.deployment import Bounds
from splitserve.config.spec import Spec
from splitserve.files import write_json
from tests.harness.report import made_up


class Page(HTMLParser):
    """The tags and attributes of a page, and the text of each section."""

    def __init__(self, results, sizing=None):
        super().__init__()
        self.tags, self.attributes, self.sections = set(), [], {"top": ""}
        self.feed(render_page(results, sizing))
        self.sections = {name: " ".join(text.split()) for name, text in self.sections.items()}

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs
        if tag == "section":
            self.sections[dict(attrs)["id"]] = ""

    def handle_data(self, data):
        self.sections[next(reversed(self.sections))] += f" {data}"


@pytest.mark.parametrize(
    ("shape", "figures"),
    [
        ("plan", "throughput latency stages winner-map layouts"),
        ("sweep", "throughput latency stages comparison layouts"),
        ("unsettled", "throughput latency stages layouts"),
        ("closed_loop", "throughput tradeoff latency layouts"),
        ("sessions", "throughput latency stages layouts"),
        ("single", "throughput latency stages layouts"),
        ("hundred", "throughput latency stages layouts"),
        ("nothing_valid", "throughput latency stages layouts"),
        ("offline", "throughput layouts"),
        ("all_failed", "layouts"),
        ("empty", ""),
    ],
)
def test_the_answer_comes_first_and_every_figure_has_its_basis(shape, figures):
    results = made_up.SHAPES[shape]()
    sections = Page(results).sections
    answer = ["answer"] if results.best else []
    assert list(sections) == ["top", *answer, "verdict", *figures.split(), "settings"]
    assert results.verdict in sections["verdict"]
    for name in [*answer, "verdict", *figures.split()]:
        basis = "predicted" if (shape, name) == ("sweep", "stages") else results.basis
        assert basis in sections[name][:50], name
    table = sections.get("layouts", "").replace("+ ", "+")  # where a long name may break
    assert all(f"{each.layout} " in table for each in results.layouts)
    text = " ".join(sections.values()).replace("not splitting None", "")
    assert not re.search(r"\b(None|nan|inf)\b", text)


def test_the_winner_is_set_against_the_baseline_and_the_published_result():
    sections = Page(made_up.plan()).sections
    assert "+10% tokens/s of 3P+5D against 8A" in sections["answer"]
    assert "8A aggregated prefill 98% busy" in sections["verdict"]
    assert "+2.5% against the published 28,973" in sections["verdict"]
    assert "Aggregated baseline, 8A: 27,000 (predicted)" in sections["throughput"]
    assert "bound: 2,000 ms" in sections["latency"] and "bound: 200 ms" in sections["latency"]
    assert "200 ms 8A 8A 8A 3P+5D +10% 3P+5D +18%" in sections["winner-map"]


def test_a_sweep_shows_the_predictions_error_and_why_a_layout_failed():
    sections = Page(made_up.sweep()).sections
    assert "8A 27,000 measured +10% 29,700 predicted" in sections["comparison"]
    assert re.search("2P.3Dtp2 failed .* out of memory Log: logs/", sections["layouts"])


def test_a_prediction_shows_its_range_its_tuning_and_an_unsettled_winner():
    sections = Page(made_up.unsettled()).sections
    assert "range 5,400 to 17,550" in sections["verdict"]
    assert "A sweep of 2P+6D and 8A settles it" in sections["verdict"]
    assert "8A 8,100 7,290 to 8,910" in sections["layouts"]
    assert "3P+5D untuned" in sections["layouts"] and sections["layouts"].count("untuned") == 1
    assert "settles it" not in Page(made_up.plan()).sections["verdict"]


@pytest.mark.parametrize(
    ("load", "words"), [(0.9, "24,300 tokens/s confirmed"), (2, "Not confirmed")]
)
def test_the_verdict_says_whether_the_winner_was_confirmed(load, words):
    winner = made_up.layout_result("8A", 100, "measured", confirmed=made_up.point(100, load))
    assert words in Page(made_up.results_of([winner], "measured")).sections["verdict"]


def test_a_closed_loop_draws_each_kinds_frontier_and_shows_rows_beyond_the_bounds():
    results = made_up.closed_loop()
    aggregated, split = tradeoff_chart(entries_of(results), "GPU").series
    assert [mark.tip.partition(" in flight")[0] for mark in aggregated.marks] == [
        "8A with 256",
        "8A with 64",
        "4Atp2 with 16",
        "4Atp2 with 4",
    ]
    fastest = split.marks[-1]
    assert (fastest.x, fastest.y) == pytest.approx((1000 / 6.36, 0.7 * 4000 / 6.36 / 8))
    sections = Page(results).sections
    assert "8A 5,079" in sections["throughput"] and "requests in flight" in sections["latency"]
    assert re.search("8A not valid 5,079 .* 456 ms 50.4 ms", sections["layouts"])
    unbounded = structs.replace(results, spec=structs.replace(results.spec, tpot_ms=None))
    assert "not valid" not in Page(unbounded).sections["layouts"]


def test_the_baseline_is_drawn_even_if_it_comes_far_down():
    sections = Page(made_up.hundred()).sections
    assert all("72A" in sections[name] for name in ("throughput", "latency", "stages"))


def test_latency_is_drawn_at_the_percentile_of_the_bounds():
    result = made_up.layout_result("8A", 5, points=(), ttft_at_percentile_ms=70)
    (chart,) = latency_charts(entries_of(made_up.results_of([result])), Bounds(100, 10, 90))
    assert "p90" in chart.title and [(m.x, m.y) for m in chart.series[0].marks] == [(5, 70)]


def test_markup_stays_text_and_nothing_is_fetched():
    page, plain = Page(made_up.with_text(made_up.MARKUP)), Page(made_up.with_text("plain"))
    assert page.tags == plain.tags and page.tags.isdisjoint({"script", "img", "a", "iframe"})
    assert {name for name, _ in page.attributes} == {name for name, _ in plain.attributes}
    assert [value for name, value in page.attributes if name in ("src", "href")] == ["data:,"]
    assert all(made_up.MARKUP in page.sections[name] for name in ("top", "verdict", "layouts"))


def test_the_page_keeps_paths_and_addresses_to_itself():
    spec = Spec(model="/home/me/big", workload="/home/me/chat.csv", nats="nats://me:secret@host")
    page = render_page(structs.replace(made_up.plan(), spec=spec))
    assert "chat.csv" in page and "/home/me" not in page and "secret" not in page


@given(text=st.text("=+-@ \t\r\n;,\"'\0A1(", max_size=8))
def test_no_csv_cell_is_a_formula_with_either_separator(text):
    lines = csv_tables(made_up.with_text(text))["layouts.csv"].splitlines()
    assert len(lines) == 3
    for separator in ",;":
        cells = [cell for row in csv.reader(lines, delimiter=separator) for cell in row]
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


def test_csv_has_the_figures_and_their_basis():
    tables = {
        name: list(csv.DictReader(text.splitlines()))
        for name, text in csv_tables(made_up.sweep()).items()
    }
    best, _, failed = tables["layouts.csv"]
    expected = {"layout": "8A", "basis": "measured", "best": "true", "tokens_per_s": "27000"}
    assert best.items() >= (expected | {"predicted_tokens_per_s": "29700"}).items()
    assert (failed["valid"], failed["ttft_p99_ms"]) == ("false", "")
    assert " ".join(row["qps"] for row in tables["points.csv"][:6]) == "30 60 90 100 104 125"


@given(least=st.floats(1e-6, 1e9), ratio=st.floats(1, 1e6))
def test_an_axis_holds_its_values_with_a_few_ticks(least, ratio):
    greatest = least * ratio
    for axis in (linear_axis(greatest, least=least), log_axis(least, greatest)):
        assert axis.low <= least * 1.000001 and axis.high >= greatest / 1.000001
        assert 2 <= len(axis.ticks) <= 8
        assert 0 <= axis.percent(least) <= axis.percent(greatest) <= 100


def report(*args, cwd):
    command = [sys.executable, "-P", "-c", "from harness.cli.main import main; exit(main())"]
    return subprocess.run([*command, "report", *args], cwd=cwd, capture_output=True, text=True)


def test_the_command_writes_beside_the_results_or_where_it_is_told(tmp_path):
    write_json(tmp_path / "run" / "results.json", made_up.plan())
    assert "Wrote run/report.html" in report("run", cwd=tmp_path).stdout
    printed = report("run/results.json", "--out", "to/send", "--json", cwd=tmp_path)
    page = tmp_path / json.loads(printed.stdout)["report"]
    assert page.read_bytes() == (tmp_path / "run/report.html").read_bytes()
    assert (page.parent / "layouts.csv").is_file()


@pytest.mark.parametrize(
    ("args", "message"),
    [((), "has no results.json"), (("gone",), "cannot read gone"), (("a.json",), "is damaged")],
)
def test_the_command_refuses_what_is_not_results(tmp_path, args, message):
    (tmp_path / "a.json").write_text('{"format": 1}')
    done = report(*args, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


def test_sessions_are_the_answer_and_the_cliff_is_drawn_against_them():
    results = made_up.sessions()
    sections = Page(results).sections
    assert "serve 400 sessions at once" in sections["answer"]
    assert "\u221225% sessions of 3P+5D against 8A" in sections["answer"]
    assert "From host" in sections["layouts"]
    hits, ttft, from_host, _ = latency_charts(entries_of(results), results.bounds)
    assert (hits.x, hits.x_title) == (ttft.x, "sessions") and "first token" in ttft.title
    marks = [(mark.x, round(mark.y), mark.valid) for mark in hits.series[0].marks]
    assert marks[2:] == [(400, 93, True), (440, 77, False), (600, 41, False)]
    assert from_host.series[0].marks[2].y == pytest.approx(46.5)
