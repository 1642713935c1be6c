"""Real coding agents on eight H200s, and a miniature of that which two cores can emulate.

The model is Qwen3-VL-30B-A3B, which holds 262,144 tokens, on `8A`. The sessions are the second,
fourth and so on of the log, since the routing rules were chosen on the others. The engines'
settings are those of the full-size plan. SPLITSERVE_TEST_DATA names the folder with both.

In the miniature a token stands for SCALE tokens and a second for SCALE seconds: prompts, answers,
pauses, the TTFT bound and both tiers of cache are divided by it. A token's attention costs SCALE
times as much, so a lost context takes the same share of the bound to recompute. Only what a step
or a request costs whatever its size is not scaled, so that weighs more than at full size.
"""

import contextlib
import gzip
import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from msgspec import structs

from benchmarks.reference import planned
from benchmarks.table import skip
from harness.mlperf.progress import to_stderr
from harness.mlperf.trial import TrialOptions
from harness.plan.from_spec.questions import load_of
from harness.plan.loads.run import FINAL
from harness.plan.pools import with_generating
from harness.results import LayoutResult, LoadPoint
from harness.sweep.deadline import Deadline
from harness.sweep.deployment import deployment_of
from harness.sweep.rate_search import RateSearch
from harness.sweep.trial_folders import TrialFolders
from harness.sweep.trial_runner import TrialRunner
from harness.workload.load import load_workload
from harness.workload.session_draws import LONGEST_PAUSE_S
from harness.workload.workload import Workload
from splitserve.config.deployment import WorkerGroup
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec
from splitserve.runtime.multiplex import SWITCH

SCALE, LAYOUT, HOST_CACHE_GB = 16, "8A", 200
_DATA = Path(os.environ.get("SPLITSERVE_TEST_DATA", ""))
_LOG = _DATA / "traffic/weka-agent-sessions-a.jsonl.gz"
_QUESTION = Spec(
    model=str(_DATA / "serving/configs/Qwen3-VL-30B-A3B-Instruct"),
    device="h200",
    devices=8,
    backend="emulated",
    ttft_ms=10_000,
    tpot_ms=100,
    percentile=95,
    prefix_caching=True,
    oversubscribe=True,
)


class Miniature(NamedTuple):
    spec: Spec
    workload: Workload
    groups: tuple[WorkerGroup, ...]
    plan: LoadPoint
    full_size_plan: LayoutResult


def miniature(host_cache_gb):
    spec = structs.replace(_QUESTION, host_cache_gb=host_cache_gb)
    full_size = planned(LAYOUT, _sessions(spec, 1), spec)
    spec = structs.replace(spec, ttft_ms=spec.ttft_ms / SCALE)
    workload, groups = _sessions(spec, SCALE), tuple(map(_shrunk, full_size.groups))
    load = load_of(spec, workload)
    run = load.most(groups, FINAL)
    groups = with_generating(groups, admission=load.planned(run))
    return Miniature(spec, workload, groups, load.point(run), full_size)


def _sessions(spec, scale):
    if not _LOG.is_file():
        skip(f"{_LOG} is missing: set SPLITSERVE_TEST_DATA")
    with gzip.open(_LOG) as file:
        turns = [json.loads(line) for line in file]
    kept = set(list(dict.fromkeys(turn["session_id"] for turn in turns))[1::2])
    rows = (
        {
            "session_id": turn["session_id"],
            "hash_ids": turn["hash_ids"],
            "input_length": -(-turn["input_length"] // scale),
            "output_length": max(round(turn["output_length"] / scale), 1),
            "shared_head_tokens": turn["shared_head_tokens"] // scale,
            "think_s": min(turn["think_s"] or 0, LONGEST_PAUSE_S) / scale,
        }
        for turn in turns
        if turn["session_id"] in kept
    )
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "sessions.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        return load_workload(structs.replace(spec, workload=str(path)))


def _shrunk(group):
    engine, costs = group.engine, group.costs
    return structs.replace(
        group,
        engine=structs.replace(
            engine,
            max_seq_len=engine.max_seq_len // SCALE + engine.block_size,
            num_blocks=engine.num_blocks // SCALE,
            host_blocks=engine.host_blocks // SCALE,
        ),
        costs=structs.replace(
            costs, pair_ms=costs.pair_ms * SCALE, context_token_ms=costs.context_token_ms * SCALE
        ),
    )


@contextlib.contextmanager
def searching(case, stock_settings=None):
    """A sweep's search of the miniature: behind our router, or Dynamo's with these settings."""
    spec = case.spec
    if stock_settings is not None:
        assignments = tuple(f"{name}={value}" for name, value in stock_settings.items())
        spec = structs.replace(spec, router="dynamo", stock_mode="kv", stock_settings=assignments)
    deployment = deployment_of(spec, parse_layout(LAYOUT), case.workload, case.groups)
    # Both routers call the workers through Dynamo, as they would NVIDIA's.
    with mock.patch.dict(os.environ, {SWITCH: "0"}), tempfile.TemporaryDirectory() as folder:
        runner = TrialRunner(deployment, case.workload, Path(folder), Deadline(), to_stderr)
        with contextlib.closing(runner):
            yield RateSearch(
                spec=spec,
                workload=case.workload,
                folders=TrialFolders(Path(folder)),
                run_trial=runner.run_trial,
                options=TrialOptions(),
                deadline=Deadline(),
                say=to_stderr,
                by_sessions=True,
            )
