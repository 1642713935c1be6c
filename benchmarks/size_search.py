"""`size` against an exhaustive search, on seeded questions about dense and MoE models.

The exhaustive search finishes every layout of a replica as `plan --layout` would, but for those
that no settings could make cheaper than the best so far. Each question is also sized for seven
other rates, to see whether a higher one ever costs less.

`python -m benchmarks.size_search FIRST LAST` prints other seeds than the recorded ones.
"""

import contextlib
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.table import Row, record, skip
from harness.plan import sizing
from harness.plan.api import with_usual_length
from harness.plan.costs.steady import pool_qps
from harness.plan.costs.token_budget import BatchLimits
from harness.plan.from_spec.questions import question_of
from harness.plan.pools import with_costs
from harness.plan.progress import Progress
from harness.plan.search.candidates import Candidates
from harness.plan.search.estimates import SHARES, Memo
from harness.plan.search.least_cost import LeastCost
from harness.plan.search.trials import Trials
from harness.plan.settings.kv_pool import DoesNotFit
from harness.plan.sizing import Order, Supply, size_fleet
from harness.workload.load import load_workload
from splitserve.config.layout import Role
from splitserve.config.spec import Spec

SEEDS = range(100, 120)  # the search's rules were chosen on seeds below these
_DENSE = ("llama2-70b", "llama3.1-8b", "Llama-3.3-70B-Instruct")
_EXPERTS = ("Qwen3-30B-A3B", "gpt-oss-120b", "Mixtral-8x7B-v0.1", "Qwen3-235B-A22B")
_MOST_DEVICES = (
    16  # of a replica. At the 72 that `size` allows, one exhaustive search takes minutes
)
_OTHER_RATES = (0.5, 0.7, 0.85, 0.95, 1.05, 1.2, 1.5)


def case_of(seed, configs, most_devices=_MOST_DEVICES):
    """A spec, and a rate that takes about a third as many GPUs as a replica may have."""
    rng = np.random.default_rng(seed)
    model = str(rng.choice(_EXPERTS if seed % 2 else _DENSE))
    prompt, answer = int(rng.choice((500, 1500, 3000))), int(rng.choice((100, 300, 800)))
    spec = Spec(
        model=model if model.startswith("llama") else str(configs / model),
        weights=None if model.startswith(("llama", "gpt")) else "fp8",
        device=str(rng.choice(("h100", "h200", "b200"))),
        devices=most_devices,
        backend=str(rng.choice(("trtllm", "vllm", "sglang"))),
        workload=f"{prompt * 3 // 4}-{prompt}:{answer * 3 // 4}-{answer}",
        ttft_ms=float(rng.choice((1000, 2000, 5000))),
        tpot_ms=float(rng.choice((25, 40, 60, 100))),
    )
    question = question_of(spec, load_workload(spec))
    limit_qps = question.machines[0].limit_qps(question.load.request)
    return spec, float(f"{limit_qps * 0.1 * most_devices * 2 ** rng.uniform(-1.5, 1.5):.2g}")


def sized(spec, qps):
    [offer] = size_fleet(spec, Order(qps, (Supply(spec.device, 1.0),)), Progress()).offers
    return offer


@contextlib.contextmanager
def sharing_simulations(spec):
    """No simulation depends on the rate to be served, so one question's searches repeat none."""
    spec = with_usual_length(spec)
    trials, memo = Trials(question_of(spec, load_workload(spec))), Memo({}, {}, {})
    with mock.patch.multiple(sizing, Trials=lambda *_: trials, Memo=lambda *_: memo):
        yield trials


def exhaustive(spec, qps, trials):
    """The fewest GPUs and their fleet, and how many layouts were finished, of how many."""
    every = Candidates.within(trials.question, trials.chooser.fitting_shapes, [spec.devices])
    objective, most = LeastCost(qps, (1.0,), (np.inf,), (1,), 0), _most_qps(trials, every)
    least = objective.costs(every.devices, most)
    best, fleet = np.inf, None
    for index in np.argsort(least, kind="stable"):
        if least[index] >= best:
            break
        layout = every.layout(index)
        found_qps = objective.finished_qps(trials, layout)
        assert found_qps <= most[index], (
            f"{layout} serves {found_qps}, over its limit of {most[index]}"
        )
        [cost] = objective.costs(every.devices[[index]], np.array([found_qps]))
        if cost < best:
            best, fleet = cost, f"{cost / layout.num_devices:.0f} x {layout}"
        del trials.runs[layout]
    return best, fleet, len(trials.finished), len(every)


def _most_qps(trials, every):
    """What each layout could keep up with its best settings, were there no bursts.

    The mean TPOT is given a tenth more than its bound, since steps are not all the mean one. So is
    the rate, since a run of long answers can end before its queue has grown.
    """
    of_workers = {}
    for layout in every.one_of_each_family():
        for group in with_costs(trials.chooser.groups(layout), trials.question.edges[1].apply):
            if (key := (group.pool.role, group.pool.suffix)) not in of_workers:
                of_workers[key] = np.max([*_worker_qps(trials, group)], axis=0)
    pools = [p.count * of_workers.get((p.role, p.suffix), 0 * SHARES) for p in every.pools]
    rates = np.array([*pools, np.where(SHARES == 1, np.inf, 0)])  # the last is for no prefill pool
    return 1.1 * np.minimum(rates[every.prefill], rates[every.generating]).max(axis=1)


def _worker_qps(trials, group):
    """With each token budget, and the largest batch or a small one, which leaves more KV."""
    chooser, load, pool = trials.chooser, trials.load, group.pool
    shares = SHARES[: 1 if pool.role is Role.DECODE else None]
    batches = (chooser.most_batch_size(pool), group.engine.max_batch_size // 2)
    for limits in itertools.product(chooser.budgets(pool), batches):
        with contextlib.suppress(DoesNotFit):
            changed = chooser.with_limits(group, BatchLimits(*limits))
            qps = pool_qps(changed, load.request, 1.1 * load.most_tpot_ms, shares) / pool.count
            yield np.pad(qps, (0, len(SHARES) - len(shares)))


def row_of(seed, configs):
    spec, qps = case_of(seed, configs)
    with sharing_simulations(spec) as trials:
        offer = sized(spec, qps)
        others = {share: sized(spec, share * qps).devices for share in _OTHER_RATES}
        fewest, fleet, num_finished, num_layouts = exhaustive(spec, qps, trials)
    counts = [count or np.inf for _, count in sorted((others | {1: offer.devices}).items())]
    ours = offer.devices or np.inf
    row = Row(
        f"{Path(spec.model).name}, {spec.device}, {spec.backend}, {spec.workload}, "
        f"{spec.ttft_ms:g} and {spec.tpot_ms:g} ms, {qps:g}/s",
        f"{ours:g}: {offer.replicas} x {offer.layout}" if offer.layout else "none",
        f"{fewest:g}: {fleet}" if fleet else "none",
        "",
        f"{ours / fewest:.2f}x" if fleet else "",
        "1.05x, or one GPU",
        "predicted",
    )
    print(seed, *vars(row).values(), f"{num_finished} of {num_layouts}", counts, file=sys.stderr)
    return row, ours <= max(1.05 * fewest, fewest + 1), counts == sorted(counts)


def main():
    configs = Path(os.environ.get("SPLITSERVE_TEST_DATA", "")) / "serving" / "configs"
    if not configs.is_dir():
        skip("SPLITSERVE_TEST_DATA does not name the folder that has the models' configs")
    seeds = range(*map(int, sys.argv[1:])) if sys.argv[1:] else SEEDS
    rows, are_near, are_rising = zip(*(row_of(seed, configs) for seed in seeds), strict=True)
    totals = [
        Row(name, f"{sum(held)} of {len(held)}", "", "", "", "all", "predicted")
        for name, held in (
            ("Within 5% or one GPU of the exhaustive search", are_near),
            ("Never cheaper for a higher rate, over eight rates", are_rising),
        )
    ]
    if seeds == SEEDS:
        record("size_search", [*totals, *rows])
    else:
        print(*totals, sep="\n")


if __name__ == "__main__":
    main()
