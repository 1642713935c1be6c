"""Best valid Server tokens/s through HTTP on two cores, against tuned llama-server and vLLM.

Model, prompts and bounds are those of examples/demo.toml, and LoadGen shares the two cores with
whichever server it drives. Our layout and settings are the plan's, and `peer_tuning` chooses the
peers'. They need Debian's nginx, and are tuned again once ~/.cache/splitserve/peers is deleted.
Prefix caching is off for all. The entrants take turns in searches to 5%, and a rate fails only if
two trials at it do. The fp32 limit leaves nothing for HTTP or LoadGen.
"""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from msgspec import structs

from benchmarks import llama_cpp, llama_server, peer_tuning, race, vllm_server
from benchmarks.engine_steps import MODES, Case, use_cores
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
from splitserve.engine.cpu.target import FEATURES

SPEC = Path(__file__).parent.parent / "examples" / "demo.toml"
BURST = 128
SEARCH_S = 480
TARGETS = {"fast": "1.5x", "exact": "1x"}
# Of bf16 or int8, on x86 and on Arm.
DOT_PRODUCTS = {"+avx512bf16", "+avx512vnni", "+avxvnni", "+bf16", "+dotprod"}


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
    request_s += (answer - 1) / limits.tokens_per_s(Case(False, 32))
    return 2 * answer / request_s


def rows(best: Mapping[str, race.Best], peers: Sequence[str], limit: float) -> list[Row]:
    trials = {name: each.trial for name, each in best.items()}

    def cell(name: str) -> str:
        if name not in best:
            return race.figure(None)
        cut = "" if best[name].is_settled else "; the search ran out of time"
        return f"{race.figure(trials[name])} ({best[name].setting}{cut})"

    found = [Row(f"{peer}, tokens/s", "", cell(peer), "", "", "", "measured") for peer in peers]
    for mode, target in TARGETS.items():
        trial, title = trials.get(mode), f"{mode.capitalize()} mode, tokens/s"
        if mode == "exact":
            share = f"{trial.tokens_per_s / limit:.0%}" if trial else ""
            found.append(Row(title, cell(mode), "", f"{limit:.0f}", share, "75%", "measured"))
        else:
            found.append(Row(title, cell(mode), "", "", "", "", "measured"))
        for peer in peers:
            ratio = race.ratio(trial, trials.get(peer))
            found.append(Row(f"... against {peer}", "", "", "", ratio, target, "measured"))
    return found


def main() -> None:
    build = llama_cpp.chosen_build(__doc__)
    if not shutil.which("nginx"):
        skip("the peers' processes are balanced by nginx, which is not installed")
    use_cores(2, sorted(os.sched_getaffinity(0)))
    keys = {"layouts": (), "precision": 0.05, "budget": SEARCH_S, "prefix_caching": False}
    spec = structs.replace(read_spec(SPEC), **keys)
    workload = load_workload(spec)
    prompt, answer = round(workload.prompt_lens.mean()), workload.max_output_tokens
    peers = [llama_server.peer(build)]
    if build.name == "native":  # vLLM cannot be held to AVX2
        peers.append(vllm_server.peer(stream_interval=answer))
    section = "server_peer"
    if DOT_PRODUCTS.isdisjoint(FEATURES.split(",")):
        print("No bf16 or int8 dot products here: the rows of a CPU that has them are kept.")
        section += " --avx2"

    with ExitStack() as stack:
        entrants = {peer.name: peer_tuning.entrant(stack, peer, spec, workload) for peer in peers}
        for mode in TARGETS:
            entrants[mode] = ours(stack, structs.replace(spec, **MODES[mode]), workload)
        best = race.race(entrants, spec, workload)
    record(section, rows(best, [peer.name for peer in peers], fp32_limit(spec, prompt, answer)))


if __name__ == "__main__":
    main()
