"""Best valid Server tokens/s through HTTP on two cores, against a tuned llama-server.

Model, prompts and bounds are those of examples/demo.toml. LoadGen shares the two cores with
whichever server it drives. llama-server is first tuned on bursts, and then takes turns with our
`2A` in the search.
"""

import os
import shutil
import tempfile
from contextlib import ExitStack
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
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec

SPEC = Path(__file__).parent.parent / "examples" / "demo.toml"
BURST = 48
# How long a full step may take, in TPOT bounds. TPOT is a mean, and not every step is full.
FULL_STEP_TPOTS = (1.0, 1.4)
CHANGES: list[dict[str, Any]] = [
    {"flash": "off"},
    {"unified_kv": True},
    {"num_processes": 1},
]


def tune(build: Build, spec: Spec, workload: Workload) -> tuple[list[Tuning], float]:
    """Change one setting at a time, and keep each change that works off a burst faster.

    A burst says nothing of TPOT, so two batch sizes are left for the search to decide between.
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
    step_tokens = spec.tpot_ms / 1000 * best_qps * request_tokens / best.num_processes
    sizes = {max(32, 8 * round(times * step_tokens / 8)) for times in FULL_STEP_TPOTS}
    return [best._replace(batch_size=size) for size in sorted(sizes)], best_qps


def main() -> None:
    build = llama_cpp.chosen_build(__doc__)
    build.program("llama-server")
    use_cores(2, sorted(os.sched_getaffinity(0)))
    spec = structs.replace(read_spec(SPEC), port=0, precision=0.05)
    workload = load_workload(spec)
    tunings, peer_qps = tune(build, spec, workload)

    deployment = localize(resolve(spec, parse_layout("2A"), workload, benchmark=True))
    with ExitStack() as stack:
        state_dir = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        running = stack.enter_context(launched(deployment, state_dir))
        urls = {str(tuning): stack.enter_context(serving(build, tuning)) for tuning in tunings}
        bursts = dict.fromkeys(urls, peer_qps)
        urls["2A"] = running.url
        bursts["2A"] = race.burst_qps("2A", running.url, spec, workload, BURST)
        best = race.race(urls, bursts, spec, workload)
        running.check()
    ours = best.pop("2A")
    tuning, peer = max(best.items(), key=lambda pair: pair[1].tokens_per_s if pair[1] else 0)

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
