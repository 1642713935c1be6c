"""A deployment's status as its endpoint shows it, wherever it runs and whatever started it."""

import http.client
from collections import Counter, defaultdict
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import msgspec
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from harness.mlperf.api_key import api_key
from harness.mlperf.listing import list_models
from splitserve.config.deployment import Bounds
from splitserve.config.layout import Role
from splitserve.errors import BadInput, RunFailed
from splitserve.runtime.messages import RouterStatus, WorkerStatus
from splitserve.traffic.verdict import Traffic
from splitserve.traffic.window import Figures

_TIMEOUT_S = 20
_MAX_BYTES = 2**26
# The metric that holds each field of a worker's status.
_OF_WORKERS = {
    "in_flight": "worker_requests",
    "queued": "worker_queued_requests",
    "blocks_total": "kv_blocks",
    "blocks_free": "kv_blocks_free",
    "blocks_cached": "kv_blocks_cached",
    "leases": "leases",
    "kv_bytes_received": "transfer_bytes_total",
}

Samples = defaultdict[str, list[Sample]]


class EndpointStatus(msgspec.Struct, frozen=True, kw_only=True):
    """Those keys of a supervisor's status that can be known without one."""

    format: int = 1
    model: str | None  # None until the deployment serves
    url: str
    ready: bool
    workers: tuple[WorkerStatus, ...]
    router: RouterStatus | None  # None under Dynamo's stock router
    traffic: Traffic | None


class _Instance(msgspec.Struct):
    namespace: str
    component: str
    endpoint: str
    instance_id: int


class _Health(msgspec.Struct):
    instances: list[_Instance] = []


def ask_endpoint(url: str) -> EndpointStatus:
    listing = list_models(url)
    target = listing.targets[0]
    host = f"[{target.host}]" if ":" in target.host else target.host
    root = f"http{'s' * target.tls}://{host}:{target.port}{target.path.rpartition('/v1/')[0]}"
    try:
        samples = samples_in(_get(f"{root}/metrics").decode())
        if not (samples["routers"] or samples["refusals_total"]):
            raise ValueError("no frontend of ours")
        health = msgspec.json.decode(_get(f"{root}/health") or b"{}", type=_Health)
        workers, router = workers_in(samples, health.instances), router_in(samples)
        traffic = traffic_in(samples)
    except (ValueError, KeyError, OverflowError) as error:
        raise BadInput(f"{url} is not a splitserve endpoint, or hides its /metrics") from error
    model = listing.models[0].id if listing.models else None
    can_generate = any(each.role is not Role.PREFILL for each in workers)
    ready = bool(model) and can_generate and all(each.state == "ready" for each in workers)
    return EndpointStatus(
        model=model, url=root, ready=ready, workers=workers, router=router, traffic=traffic
    )


def ask_routers(root: str) -> tuple[RouterStatus | None, frozenset[str]]:
    """The routers together, and their names."""
    try:
        samples = samples_in(_get(f"{root}/metrics").decode())
        return router_in(samples), frozenset(each.labels["router"] for each in samples["requests"])
    except (ValueError, KeyError, OverflowError) as error:
        raise RunFailed(f"{root}/metrics cannot be read") from error


def samples_in(text: str) -> Samples:
    """Our metrics, by their names without the prefix."""
    samples: Samples = defaultdict(list)
    ours = "".join(line for line in text.splitlines(True) if line.startswith("splitserve_"))
    for family in text_string_to_metric_families(ours):
        for sample in family.samples:
            samples[sample.name.removeprefix("splitserve_")].append(sample)
    return samples


def workers_in(samples: Samples, instances: list[_Instance]) -> tuple[WorkerStatus, ...]:
    """NVIDIA's workers have no metrics of ours, so discovery is all that tells of them."""
    found: dict[str, dict[str, Any]] = {}
    for each in _serving(samples, instances):
        role = Role.PREFILL if each.component == Role.PREFILL.component else Role.DECODE
        found[f"{each.instance_id:x}"] = {"role": role}
    if all(fields["role"] is Role.DECODE for fields in found.values()):
        found = {name: {"role": Role.AGGREGATED} for name in found}
    if samples["worker_state"]:  # they are ours, so one that did not answer is silent
        found = {name: fields | {"state": "silent"} for name, fields in found.items()}
    for labels in (sample.labels for sample in samples["worker_state"]):
        found[labels["worker"]] = {"role": Role(labels["role"]), "state": labels["state"]}
    for field, name in _OF_WORKERS.items():
        for sample in samples[name]:
            found[sample.labels["worker"]][field] = int(sample.value)
    workers = (
        WorkerStatus(pid=None, name=f"{fields['role']}-{name}", instance_id=int(name, 16), **fields)
        for name, fields in found.items()
    )
    return tuple(sorted(workers, key=lambda each: (each.role is not Role.PREFILL, each.name)))


def router_in(samples: Samples) -> RouterStatus | None:
    """The routers together. Each counts its own requests, and sees the same workers and load."""
    if not samples["requests"]:
        return None

    def values(name: str) -> list[int]:
        return [int(sample.value) for sample in samples[name]] or [0]

    refusals: Counter[str] = Counter()
    for sample in samples["refusals_total"]:
        refusals[sample.labels["reason"]] += int(sample.value)
    num_refused, has_warning = max(values("refused_workers")), any(values("warnings"))
    return RouterStatus(
        in_flight=sum(values("requests")),
        waiting=max(values("waiting_requests")),
        queued_tokens=max(values("queued_tokens")),
        held_tokens=max(values("held_tokens")),
        num_routers=len(samples["requests"]),
        prefill_workers=min(values("prefill_workers")),
        decode_workers=min(values("decode_workers")),
        refused_workers=(f"{num_refused} workers refused: see the router's log",)
        * (num_refused > 0),
        arrivals=sum(values("arrived_requests_total")),
        arrived_prompt_tokens=sum(values("arrived_prompt_tokens_total")),
        completed=sum(values("completed_requests_total")),
        answer_tokens=sum(values("completed_answer_tokens_total")),
        migrations=sum(values("migrations_total")),
        local_prefills=sum(values("local_prefills_total")),
        refusals=dict(+refusals),
        stages=None,
        prefill_slowdown=max((each.value for each in samples["prefill_slowdown"]), default=None),
        decode_slowdown=max((each.value for each in samples["decode_slowdown"]), default=None),
        warnings=("the router has one in its log",) * has_warning,
    )


def traffic_in(samples: Samples) -> Traffic | None:
    """The frontend has added up the routers already."""
    values = {name: found[0].value for name, found in samples.items() if found}
    if "bounds_missed" not in values:
        return None

    def by(label: str, name: str) -> dict[str, float]:
        return {sample.labels[label]: sample.value for sample in samples[name]}

    def percentiles_ms(name: str) -> dict[str, float]:
        return {key: _to_ms(seconds) for key, seconds in by("percentile", name).items()}

    def figures(prefix: str) -> Figures:
        return Figures(**{name: values.get(prefix + name) for name in Figures.__struct_fields__})

    bounds = None
    if percentile := values.get("bound_percentile"):
        ttft_ms, tpot_ms = (_to_ms(values[f"bound_{name}_seconds"]) for name in ("ttft", "tpot"))
        bounds = Bounds(ttft_ms, tpot_ms, percentile)
    return Traffic(
        window_s=values["recent_window_seconds"],
        bounds=bounds,
        outcomes={name: int(count) for name, count in by("outcome", "recent_outcomes").items()},
        within_bounds=values.get("recent_within_bounds"),
        ttft_ms=percentiles_ms("recent_ttft_seconds"),
        tpot_ms=percentiles_ms("recent_tpot_seconds"),
        seen=figures("recent_"),
        planned=figures("planned_"),
        missed=bool(values["bounds_missed"]),
        causes=tuple(name for name, holds in by("cause", "miss_cause").items() if holds),
    )


def _to_ms(seconds: float) -> float:
    return round(seconds * 1000, 9)


def _serving(samples: Samples, instances: list[_Instance]) -> list[_Instance]:
    """This deployment's workers. One etcd may hold others', and only our routers tell which."""
    routers = {int(sample.labels["router"], 16) for sample in samples["requests"]}
    workers = [e for e in instances if e.endpoint == "generate" and e.namespace.endswith("-pool")]
    names = {e.namespace.removesuffix("-front") for e in instances if e.instance_id in routers}
    names = names or {each.namespace.removesuffix("-pool") for each in workers}
    return [each for each in workers if {each.namespace.removesuffix("-pool")} == names]


def _get(url: str) -> bytes:
    """Empty if the server answers with an error, as /health does until the deployment serves."""
    request = Request(url)
    if key := api_key():
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        # Around any proxy, as `list_models` goes, so that only the endpoint is sent the key.
        with build_opener(ProxyHandler({})).open(request, timeout=_TIMEOUT_S) as answer:
            return bytes(answer.read(_MAX_BYTES))
    except HTTPError:
        return b""
    except (OSError, http.client.HTTPException) as error:
        raise RunFailed(f"cannot reach {url}: {getattr(error, 'reason', error)}") from error
