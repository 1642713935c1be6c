import json
import os
import re
import shutil
import subprocess

import pytest
from msgspec import structs

from harness.mlperf.records import Performance
from harness.report.bench_page import render_bench_page
from harness.report.page import render_page
from harness.results import Sizing, read_results
from splitserve.files import read_json
from tests.harness.report import made_up
from tests.harness.report.test_answer import STORED

WIDTHS = (340, 390, 740, 1120, 1300)
# Text is cut if it leaves its section or its cell, or if what holds it would have to scroll.
_MEASURE = """<script>
function cutTexts(page) {
  const texts = page.createTreeWalker(page.body, NodeFilter.SHOW_TEXT), cut = [];
  for (let text; text = texts.nextNode();) {
    const range = page.createRange();
    range.selectNode(text);
    const own = range.getBoundingClientRect();
    const leaves = holders => {
      const outer = text.parentElement.closest(holders).getBoundingClientRect();
      return own.left < outer.left - 1 || own.right > outer.right + 1;
    };
    if (own.width && (leaves("section, body") || leaves("td, th, li, .row, body")))
      cut.push(text.data.trim());
  }
  const hides = each => getComputedStyle(each).overflowX != "visible" || each.tagName == "HTML";
  const scrolled = [...page.querySelectorAll("*")].filter(
    each => hides(each) && each.scrollWidth > each.clientWidth);
  return [...cut.filter(Boolean), ...scrolled.map(each => each.tagName)];
}
onload = () => document.body.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument;
    page.querySelectorAll("details").forEach(each => each.open = true);
    return [frame.name, cutTexts(page).slice(0, 3),
            page.querySelectorAll("script, img").length, page.querySelector("h1").textContent];
  }))</script>"""


def pages():
    yield from ((shape, render_page(make())) for shape, make in made_up.SHAPES.items())
    for name in ("plan", "sweep", "closed-loop"):
        yield f"stored-{name}", render_page(read_results(STORED / name))
    sizing = read_json(STORED / "size/results.json", Sizing)
    yield "size", render_page(read_results(STORED / "size"), sizing)
    bench = read_json(STORED / "sweep/layouts/2A/performance.json", Performance)
    full = {"concurrency": 16384, "num_refused": 12345, "cache_hit_rate": 0.5}
    trials = tuple(structs.replace(each, **full) for each in bench.trials)
    yield "bench", render_bench_page(structs.replace(bench, trials=trials))
    wide = "<style>.figures td { min-width: 400px }</style></head>"
    yield "too-wide", render_page(made_up.plan()).replace("</head>", wide)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_nothing_is_clipped_on_a_phone_or_a_laptop_and_markup_stays_text(tmp_path):
    frames = []
    for name, page in pages():
        (tmp_path / f"{name}.html").write_text(page)
        frames += [
            f'<iframe name="{name} {width}" src="{name}.html" width="{width}"></iframe>'
            for width in WIDTHS
        ]
    (tmp_path / "all.html").write_text("".join(frames) + _MEASURE)
    flags = "--headless --disable-gpu --disable-background-networking --dump-dom --no-proxy-server"
    command = ["chromium", *flags.split(), "--allow-file-access-from-files"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    dom = subprocess.run(
        [*command, (tmp_path / "all.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    measures = json.loads(re.search(r"<body>(.*)</body>", dom)[1])
    assert len(measures) == len(frames)
    clipped = {name: cut for name, cut, *_ in measures if cut}
    assert clipped.pop("too-wide 340") and clipped.pop("too-wide 1300")  # so the measure can fail
    assert {name: cut for name, cut in clipped.items() if "too-wide" not in name} == {}
    assert not any(num_foreign for _, _, num_foreign, _ in measures)
    assert all("alert(1)" in title for name, *_, title in measures if name.startswith("markup"))
