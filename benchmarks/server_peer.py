"""Best valid Server tokens/s through HTTP on two cores, against a tuned llama-server.

Model, prompts and bounds are those of examples/demo.toml. LoadGen shares the two cores with
whichever server it drives. llama-server is first tuned on bursts, and then takes turns with our
`2A` in the search.
"""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from msgspec import structs

from benchmarks import llama_cpp, race
from benchmarks.engine_steps import Case, use_cores
from benchmarks.instructions import instruction_set
from benchmarks.llama_cpp import Build
from benchmarks.llama_server import Tuning, serving
from benchmarks.machine_limits import Limits
from benchmarks.table import Row, record
from deploy.launch import launched
from harness.models import config_of
from harness.resolve import localize, resolve
from harness.spec_file import read_spec
from harness.workload.load import load_workload
from harness.workload.workload import Workload
from splitserve.layout import parse_layout
from splitserve.spec import Spec

SPEC = Path(__file__).parent.parent / "examples" / "demo.toml"
BURST = 48
CHANGES: list[dict[str, Any]] = [
    {"flash": "off"},
    {"unified_kv": True},
    {"num_processes": 1},
]


def tune(build: Build, spec: Spec, workload: Workload) -> tuple[Tuning, float]:
    """Change one setting at a time, and keep each change that works off a burst faster.

    A burst says nothing of TPOT, so the batch size comes last: the largest whose step, at the
    burst's speed, keeps that bound with a tenth to spare.
    """

    def burst_qps(tuning: Tuning) -> float:
        with serving(build, tuning) as url:
            return race.burst_qps(str(tuning), url, spec, workload, BURST)

    best = Tuning("f16", "on", 2 if shutil.which("nginx") else 1, batch_size=64, unified_kv=False)
    best_qps = burst_qps(best)
    for change in [{"kind": kind} for kind in build.kinds] + CHANGES:
        tuning = best._replace(**change)
        if tuning != best and (qps := burst_qps(tuning)) > best_qps:
            best, best_qps = tuning, qps
    assert spec.tpot_ms
    request_tokens = workload.prompt_lens.mean() + workload.max_output_tokens
    step_tokens = 0.9 * spec.tpot_ms / 1000 * best_qps * request_tokens / best.num_processes
    return best._replace(batch_size=max(32, int(step_tokens) // 8 * 8)), best_qps


def main() -> None:
    build = llama_cpp.chosen_build(__doc__)
    build.program("llama-server")
    use_cores(2, sorted(os.sched_getaffinity(0)))
    spec = structs.replace(read_spec(SPEC), port=0, precision=0.05)
    workload = load_workload(spec)
    tuning, peer_qps = tune(build, spec, workload)

    deployment = localize(resolve(spec, parse_layout("2A"), workload, benchmark=True))
    with (
        tempfile.TemporaryDirectory() as state_dir,
        launched(deployment, Path(state_dir)) as running,
        serving(build, tuning) as url,
    ):
        urls = {"2A": running.url, "llama-server": url}
        bursts = [race.burst_qps("2A", running.url, spec, workload, BURST), peer_qps]
        starts = {name: 0.9 * qps for name, qps in zip(urls, bursts, strict=True)}
        ours, peer = race.race(urls, starts, spec, workload).values()
        running.check()

    limits = Limits(config_of(spec))
    limits.measure()
    prompt, answer = round(workload.prompt_lens.mean()), workload.max_output_tokens
    request_s = prompt / limits.tokens_per_s(Case(True, prompt))
    request_s += (answer - 1) / limits.tokens_per_s(Case(False, 32))
    vectors = instruction_set()
    row = Row(
        f"Best valid Server tokens/s, two cores, {prompt}:{answer}",
        f"{race.figure(ours)} (`2A`, {vectors})",
        f"{race.figure(peer)} (llama-server {vectors}, {tuning})",
        f"{2 * answer / request_s:.0f}",
        race.ratio(ours, peer),
        "1.3x",
        "measured",
    )
    record(build.section("server_peer"), [row])


if __name__ == "__main__":
    main()
