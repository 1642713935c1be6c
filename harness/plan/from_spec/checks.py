"""Refusing a question that cannot be planned, before any work is done on it."""

from msgspec import structs

from deploy.backends import backend_of
from harness.gpus import check_devices, device_count
from harness.mlperf import rules
from harness.models import config_of
from harness.plan.loads.closed_loop import MAX_CONCURRENCY
from harness.plan.loads.sessions import MAX_SESSIONS
from splitserve.config.layout import Layout, parse_layout
from splitserve.config.spec import Spec
from splitserve.errors import BadInput

MAX_DEVICES = 72


def named_layouts(spec: Spec) -> list[Layout]:
    layouts = list(dict.fromkeys(map(parse_layout, spec.layouts)))
    needed = max((layout.num_devices for layout in layouts), default=device_count(spec))
    if needed > MAX_DEVICES:
        raise BadInput(
            f"a plan is for at most {MAX_DEVICES} devices, not {needed}: plan a part of the "
            "machine with --devices, and multiply"
        )
    for layout in layouts:
        check_devices(spec, layout)
        backend_of(spec).check_layout(spec, layout)
    return layouts


def check_settings(spec: Spec) -> None:
    if spec.acceptance and not spec.speculation:
        raise BadInput("--acceptance is the chance that a draft is kept: give --speculation too")
    if spec.draft_model and spec.draft_method != "eagle":
        raise BadInput("--draft-model is for EAGLE drafts: give --speculation eagle3 too")
    is_split = any(parse_layout(each).prefill for each in spec.layouts)
    if refusal := backend_of(spec).model_refusal(spec, config_of(spec), is_split=is_split):
        raise BadInput(refusal)
    # An engine that cannot be told its number of blocks can still be planned with one.
    unsized = {
        name: structs.replace(getattr(spec, name), kv_blocks=None) for name in ("prefill", "decode")
    }
    backend_of(spec).check_capacity_keys(spec)
    backend_of(spec).check_spec(structs.replace(spec, kv_blocks=None, **unsized))


def check_load(spec: Spec, qps: float | None) -> None:
    if spec.price and spec.gpus and len(spec.layouts) != 1:
        raise BadInput("--price is of one kind of GPU: `splitserve size` compares several by price")
    if spec.scenario == "offline" and (qps is not None or spec.concurrency):
        flag = "--concurrency" if qps is None else "--qps"
        raise BadInput(f"Offline sends every query at once, so it takes no {flag}")
    if qps is not None and spec.concurrency:
        raise BadInput("--qps fixes the rate and --concurrency the requests in flight: give one")
    if spec.sessions and (qps is not None or spec.concurrency or spec.scenario == "offline"):
        other = "--concurrency" if spec.concurrency else "Offline" if qps is None else "--qps"
        raise BadInput(f"--sessions and {other} each set the load: give one")
    if spec.sessions and spec.sessions > MAX_SESSIONS:
        raise BadInput(f"--sessions {spec.sessions}: a plan is for at most {MAX_SESSIONS:,}")
    if qps is not None and not 1e-3 <= qps <= 1e6:
        raise BadInput(f"--qps {qps:g}: give a rate from 0.001 to 1,000,000 queries a second")
    if spec.concurrency and spec.concurrency > MAX_CONCURRENCY:
        raise BadInput(
            f"--concurrency {spec.concurrency}: a plan is for at most {MAX_CONCURRENCY:,}"
        )
    needed = rules.min_queries(0, spec.percentile)
    too_few = spec.min_queries and spec.min_queries < needed and not spec.min_duration_s
    if too_few and spec.scenario != "offline" and not spec.concurrency:
        raise BadInput(
            f"no run of {spec.min_queries} queries can be valid at p{spec.percentile:g}: "
            f"raise --min-queries to {needed}, or lower --percentile"
        )
