"""The best of the twelve hybrid cells, on the emulated reference machine under real LoadGen.

The best layout of each kind, with the settings that `benchmarks.hybrid` finds for it. The three run
side by side, each with its own search to 2.5%, in trials of 90 s that the simulator is given too.
"""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import structs

from benchmarks.hybrid import best_of_each_kind, cell_spec
from benchmarks.reference import emulated
from benchmarks.table import Row, record
from harness.plan.from_spec.questions import load_of
from harness.plan.loads.run import FINAL
from harness.sweep.rate_search import search_url
from harness.sweep.search import nearest_miss
from harness.workload.load import load_workload

WORKLOAD, TPOT_MS = "3000:200", 60
TRIAL_S, PRECISION = 90, 0.025


def main():
    cell = structs.replace(cell_spec(WORKLOAD, TPOT_MS), backend="emulated", stream_interval=50)
    plans = best_of_each_kind(cell)
    spec = structs.replace(cell, min_duration_s=TRIAL_S, precision=PRECISION)
    workload = load_workload(spec)
    load = load_of(spec, workload)
    rates = [load.most(one.groups, FINAL) for one in plans]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        urls = [stack.enter_context(emulated(one, tpot_ms=TPOT_MS)).url for one in plans]

        def search(one, url, rate):
            def say(line):
                print(one.layout, line, flush=True)

            # Half a step below the prediction, so that two trials can confirm it.
            start_qps = rate.qps * (1 - PRECISION / 2)
            return search_url(url, spec, workload, start_qps, folder / one.layout, say)

        with ThreadPoolExecutor(len(plans)) as threads:
            found = list(threads.map(search, plans, urls, rates))

    def row(measure, figures, digits, basis):
        *rivals, hybrid = (
            f"{one.layout} {figure:,.{digits}f}" for one, figure in zip(plans, figures, strict=True)
        )
        ratio = f"{figures[-1] / max(figures[:-1]):.2f}x"
        return Row(measure, hybrid, "; ".join(rivals), "", ratio, "1.05x", basis)

    measure = f"Best hybrid, {WORKLOAD}, TPOT {TPOT_MS} ms, {TRIAL_S} s trials, tokens/s"
    valid_qps = [each.best.target_qps if each.best else 0.0 for each in found]
    failed_qps = [nearest_miss(each.trials).target_qps for each in found[:-1]]
    rows = [
        row(measure, [load.tokens_per_s(rate) for rate in rates], 0, "predicted"),
        row(measure, [each.best.tokens_per_s if each.best else 0 for each in found], 0, "emulated"),
        row(
            "... its valid queries/s, over the lowest at which each rival failed",
            [*failed_qps, valid_qps[-1]],
            2,
            "emulated",
        ),
    ]
    record("hybrid_emulated", rows)


if __name__ == "__main__":
    main()
