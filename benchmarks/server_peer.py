"""Best valid Server tokens/s through HTTP on two cores, against tuned llama-server and vLLM.

SmolLM2-360M answers prompts of 256 tokens with 32, within the bounds of examples/demo.toml, and
LoadGen shares the two cores with whichever server it drives. Our layout and settings are the
plan's, and `peer_tuning` chooses the peers', once with quantized weights and once without. They
need Debian's nginx, and are tuned again once ~/.cache/splitserve/peers is deleted. Prefix caching
is off for all. The entrants take turns in searches to 5%, each of which runs to its end, and a rate
fails only if two trials at it do. The fp32 limit leaves nothing for HTTP, LoadGen or queueing. With
AVX2 both bounds are five times as long, because a peer's prompt alone would take nearly all of the
TTFT bound.
"""

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from msgspec import structs

from benchmarks import llama_cpp, llama_server, peer_tuning, race, vllm_server
from benchmarks.engine_steps import MODES, Case, use_cores
from benchmarks.instructions import instruction_set, section
from benchmarks.machine_limits import Limits
from benchmarks.table import Row, record, skip
from deploy.launch import launched
from harness.models import config_of
from harness.plan.api import plan
from harness.resolve import localize
from harness.spec_file import read_spec
from harness.sweep.deployment import deployment_of
from harness.workload.load import load_workload
from harness.workload.workload import Workload
from splitserve.config.layout import parse_layout
from splitserve.config.spec import Spec

SPEC = Path(__file__).parent.parent / "examples" / "demo.toml"
MODEL, WORKLOAD = "HuggingFaceTB/SmolLM2-360M-Instruct", "256:32"
BURST = 24


def ours(stack: ExitStack, spec: Spec, workload: Workload) -> race.Entrant:
    """The layout that the plan ranks first, as `sweep` deploys it."""
    row = plan(spec, workload).layouts[0]
    deployment = deployment_of(spec, parse_layout(row.layout), workload, row.groups)
    state_dir = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    url = stack.enter_context(launched(localize(deployment), state_dir)).url
    engine = row.groups[-1].engine
    setting = f"`{row.layout}`, {engine.max_num_tokens} tokens a step"
    setting += f", {engine.stream_interval} a chunk"
    qps = race.burst_qps(url, spec, workload, BURST)
    print(f"{setting}: planned at {row.qps:.1f} queries/s, a burst at {qps:.1f}", flush=True)
    return race.Entrant({setting: url}, qps)


def fp32_limit(spec: Spec, prompt: int, answer: int) -> float:
    """The tokens/s of two cores that do nothing but these requests' steps, at the roofline."""
    limits = Limits(config_of(spec))
    limits.measure()
    request_s = prompt / limits.tokens_per_s(Case(True, prompt))
    request_s += (answer - 1) / limits.tokens_per_s(Case(False, 32), prompt)
    return 2 * answer / request_s


def rows(best: Mapping[str, race.Best], peers: Mapping[str, bool], limit: float) -> list[Row]:
    """`peers` says of each whether its weights are unquantized."""
    trials = {name: each.trial for name, each in best.items()}

    def cell(name: str) -> str:
        return race.figure(trials.get(name)) + (f" ({best[name].setting})" if name in best else "")

    found = [Row(f"{peer}, tokens/s", "", cell(peer), "", "", "", "measured") for peer in peers]
    for mode, target in (("fast", "2x"), ("exact", "1.5x")):
        rivals = [name for name in peers if mode == "fast" or peers[name]]
        rival = max(rivals, key=lambda name: trials[name].tokens_per_s if name in trials else 0)
        ratio = race.ratio(trials.get(mode), trials.get(rival))
        title = f"{mode.capitalize()} mode, tokens/s"
        found.append(Row(title, cell(mode), rival, "", ratio, target, "measured"))
    share = f"{trials['exact'].tokens_per_s / limit:.0%}" if "exact" in trials else ""
    title = "... against the fp32 limit"
    return [*found, Row(title, "", "", f"{limit:.1f}", share, "80%", "measured")]


def main() -> None:
    build = llama_cpp.chosen_build(__doc__)
    if not shutil.which("nginx"):
        skip("the peers' processes are balanced by nginx, which is not installed")
    use_cores(2, sorted(os.sched_getaffinity(0)))
    keys = {"layouts": (), "precision": 0.05, "prefix_caching": False, "max_output_tokens": None}
    spec = structs.replace(read_spec(SPEC), model=MODEL, workload=WORKLOAD, **keys)
    if instruction_set() == "AVX2":
        spec = structs.replace(spec, ttft_ms=10_000, tpot_ms=1000)
    workload = load_workload(spec)
    prompt, answer = map(int, WORKLOAD.split(":"))
    peers = [llama_server.peer(build, MODEL)]
    if build.name == "native":  # vLLM cannot be held to AVX2
        peers.append(vllm_server.peer(MODEL, stream_interval=answer))

    with ExitStack() as stack:
        entrants, is_unquantized = {}, {}
        for peer in peers:
            for chosen in peer_tuning.best_choices(peer, spec, workload):
                name = f"{peer.name} {chosen['weights']}"
                entrants[name] = peer_tuning.entrant(stack, peer, chosen, spec, workload)
                is_unquantized[name] = peer_tuning.is_unquantized(chosen["weights"])
        for mode, options in MODES.items():
            entrants[mode] = ours(stack, structs.replace(spec, **options), workload)
        best = race.race(entrants, spec, workload)
    record(section("server_peer"), rows(best, is_unquantized, fp32_limit(spec, prompt, answer)))


if __name__ == "__main__":
    main()
