"""The page: figures from the results, put into a template that escapes all text."""

from pathlib import Path

import jinja2

from harness.report import summary, throughput, wording
from harness.report.answer import HOURS_A_MONTH, answer_of
from harness.report.entries import bases_of, entries_of, first_of_each_kind
from harness.report.latency import latency_charts, latency_ms
from harness.report.stages import timelines
from harness.report.tradeoff import tradeoff_chart
from harness.report.winner_map import grid_of
from harness.results import Results, Sizing

_TEMPLATES = Path(__file__).with_name("templates")


def render_page(results: Results, sizing: Sizing | None = None) -> str:
    entries = entries_of(results)
    rules = throughput.reference_rules(entries, results.published)
    offline = results.spec.scenario == "offline"
    compared = [e for e in entries if e.result.predicted and e.result.basis != "predicted"]
    has_sessions = any(each.sessions for each in results.layouts)
    title = summary.title_of(results, entries)
    if sizing:
        title = (
            f"A fleet of {wording.without_folders(results.spec.model)} for {wording.demand(sizing)}"
        )
    return (
        environment()
        .get_template("page.html")
        .render(
            results=results,
            entries=entries,
            offline=offline,
            title=title,
            answer=answer_of(results, entries, sizing),
            sizing=sizing,
            hours_a_month=HOURS_A_MONTH,
            conditions=summary.conditions_of(
                results.spec, results.bounds, has_sessions=has_sessions
            ),
            has_sessions=has_sessions,
            tiles=summary.tiles_of(results, entries),
            kind_leaders=first_of_each_kind(entries),
            given_keys=summary.given_keys(results.spec),
            rules=rules,
            curve=throughput.split_curve(entries, rules),
            ranking=throughput.ranking(entries, rules),
            tradeoff=tradeoff_chart(entries, "core" if results.spec.device == "cpu" else "GPU"),
            latency_charts=[] if offline else latency_charts(entries, results.bounds),
            timelines=timelines(entries),
            compared=[each for each in compared if each.result.tokens_per_s > 0],
            grid=grid_of(results.winner_map),
        )
    )


def environment() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "bases": bases_of,
        "change": wording.change,
        "counted": wording.counted,
        "duration": wording.duration,
        "latency_ms": latency_ms,
        "money": wording.money,
        "number": wording.number,
        "rate_range": wording.rate_range,
    }
    return templates
