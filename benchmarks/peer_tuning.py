"""Choosing a peer's settings for the served race: first on one core, and then on two."""

import hashlib
import json
import statistics
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil

from benchmarks import race
from benchmarks.peer_processes import Peer, Setting
from benchmarks.processes import cpu_s
from harness.workload.workload import Workload
from splitserve.config.spec import Spec
from splitserve.engine.cpu.target import CPU_NAME, FEATURES
from splitserve.files import cache_dir, write_json

_STEP_TOKENS = 128  # of a core, in bursts
_BURST = 8  # queries for a core
_ROUNDS = 2
_FULL_STEP_TPOTS = 1.1  # in TPOT bounds, since TPOT is a mean and not every step is full


def is_unquantized(weights: str) -> bool:
    return weights.endswith(("16", "32"))


def best_choices(peer: Peer, spec: Spec, workload: Workload) -> list[Mapping[str, str]]:
    """The quantized and the unquantized choices that take the least CPU for a burst.

    Each choice's values are tried in turn. Each is a new server, so each comparison's winner is
    kept for the next run on this kind of CPU.
    """
    facts = CPU_NAME, FEATURES, peer.choices, spec.model, spec.workload
    key = hashlib.sha256(repr(facts).encode()).hexdigest()
    path = cache_dir() / "peers" / f"{peer.name}-{key[:12]}.json"
    winners: dict[str, int] = json.loads(path.read_text()) if path.is_file() else {}

    def cheapest(options: list[dict[str, str]]) -> dict[str, str]:
        settings = [Setting(chosen, 1, 1, _STEP_TOKENS) for chosen in options]
        if len(settings) == 1:
            return options[0]
        comparison = " against ".join(map(str, settings))
        if comparison not in winners:
            with ExitStack() as stack:
                urls = _started(stack, peer, settings)
                rounds = [[_query_ms(url, spec, workload) for url in urls] for _ in range(_ROUNDS)]
            costs_ms = list(map(min, zip(*rounds, strict=True)))
            for setting, cost_ms in zip(settings, costs_ms, strict=True):
                print(f"{peer.name}, {setting}: {cost_ms:.0f} ms of CPU a query", flush=True)
            winners[comparison] = costs_ms.index(min(costs_ms))
            write_json(path, winners)
        return options[winners[comparison]]

    found: list[Mapping[str, str]] = []
    for unquantized in (False, True):
        allowed = [kind for kind in peer.choices["weights"] if is_unquantized(kind) == unquantized]
        best = {name: values[0] for name, values in peer.choices.items()}
        for name, values in {**peer.choices, "weights": allowed}.items():
            best = cheapest([best | {name: value} for value in values])
        found.append(best)
    return found


def entrant(
    stack: ExitStack, peer: Peer, chosen: Mapping[str, str], spec: Spec, workload: Workload
) -> race.Entrant:
    """Two processes or two threads, whichever works off a burst faster, at two token budgets.

    One budget keeps a full step near the TPOT bound, and the other takes a prompt whole. A burst
    says nothing of latency, so the race decides between them.
    """
    shapes = [Setting(chosen, 2, 1, _STEP_TOKENS), Setting(chosen, 1, 2, 2 * _STEP_TOKENS)]
    with ExitStack() as trying:
        urls = _started(trying, peer, shapes)
        rounds = [
            [race.burst_qps(url, spec, workload, 2 * _BURST) for url in urls] for _ in range(2)
        ]
    rates = list(map(statistics.fmean, zip(*rounds, strict=True)))
    for shape, qps in zip(shapes, rates, strict=True):
        print(f"{peer.name}, {shape}: a burst at {qps:.1f} queries/s", flush=True)
    qps, shape = max(rates), shapes[rates.index(max(rates))]
    assert spec.tpot_ms
    query_tokens = workload.prompt_lens.mean() + workload.max_output_tokens - 1
    tokens = spec.tpot_ms / 1000 * qps * query_tokens / shape.num_processes
    sizes = sorted({max(32, 8 * round(n / 8)) for n in (_FULL_STEP_TPOTS * tokens, query_tokens)})
    settings = [shape._replace(step_tokens=size) for size in sizes]
    urls = _started(stack, peer, settings)
    for url in urls:
        race.burst_qps(url, spec, workload, _BURST)  # vLLM prepares for each new shape of step
    return race.Entrant(dict(zip(map(str, settings), urls, strict=True)), qps)


def _started(stack: ExitStack, peer: Peer, settings: Sequence[Setting]) -> list[str]:
    """Their URLs. They start side by side, since vLLM takes most of a minute."""
    with ThreadPoolExecutor() as threads:
        return list(threads.map(stack.enter_context, map(peer.serving, settings)))


def _query_ms(url: str, spec: Spec, workload: Workload) -> float:
    def servers_s() -> float:
        return float(sum(cpu_s(child.pid) for child in psutil.Process().children(recursive=True)))

    before_s = servers_s()
    race.burst_qps(url, spec, workload, _BURST)
    return (servers_s() - before_s) * 1000 / _BURST
