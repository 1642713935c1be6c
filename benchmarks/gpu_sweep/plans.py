"""What is swept, and the planner's settings for it within the GPU's real memory."""

from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from benchmarks.gpu_sweep.gpu import Gpu
from harness.models import PRESETS, config_of
from harness.plan.api import plan, predict
from harness.plan.costs.calibration import Correction
from harness.plan.from_spec.machines import model_of
from harness.plan.pools import Groups, with_costs
from harness.results import LoadPoint
from harness.sweep.deployment import deployment_of
from harness.sweep.search import rounded
from harness.workload.workload import Workload
from splitserve.config.deployment import Deployment
from splitserve.config.layout import parse_layout
from splitserve.config.model_config import ModelConfig
from splitserve.config.spec import PoolSpec, Spec
from splitserve.engine.load import kv_bytes_per_token
from splitserve.errors import BadInput

_PRESET = "llama3.1-8b"
_SMALL = structs.replace(
    PRESETS[_PRESET].config,
    num_hidden_layers=2,
    hidden_size=256,
    intermediate_size=896,
    num_attention_heads=4,
    num_key_value_heads=1,
    vocab_size=2048,
    max_position_embeddings=4096,
)
_PREFILL_SHARE = 0.25  # of a shared GPU's KV. Prefill holds a prompt only until it is read
_SPLIT_LOADS = (0.5, 0.4, 0.3, 0.2)  # as shares of the aggregated worker's rate


class Plan(NamedTuple):
    deployment: Deployment
    limit: LoadPoint  # predicted


def shape_for(gpu: Gpu | None) -> ModelConfig:
    return PRESETS[_PRESET].config if gpu else _SMALL


def aggregated_spec(gpu: Gpu | None, checkpoint: Path) -> Spec:
    """MLPerf's Server bounds in shorter trials. On a CPU, all of it is smaller."""
    spec = Spec(
        model=_PRESET,
        checkpoint=str(checkpoint),
        backend="embedded",
        devices=1,
        layouts=("1A",),
        workload="cnndm",
        ignore_eos=True,
        prefix_caching=False,
        min_duration_s=30,
    )
    if gpu and gpu.is_in_catalogue:
        return structs.replace(spec, device=gpu.planned_as)
    if gpu:  # it may be far slower than planned, so the search needs shorter trials and wider steps
        return structs.replace(spec, device=gpu.planned_as, percentile=90, precision=0.15)
    return structs.replace(
        spec,
        model=str(checkpoint),
        max_output_tokens=8,
        ttft_ms=500,
        tpot_ms=200,
        percentile=90,
        min_duration_s=2,
        precision=0.5,
    )


def split_spec(aggregated: Spec) -> Spec:
    """At p99 LoadGen needs 459 queries, which would take minutes at a small GPU's rate."""
    return structs.replace(aggregated, layouts=("1P+1D",), oversubscribe=True, percentile=90)


def planned(spec: Spec, workload: Workload, gpu: Gpu | None) -> Plan:
    """With the planner's own pools if they fit, and else planned again with the most that do.

    The planner gives each worker a whole, idle GPU of its catalogue.
    """
    [row] = plan(spec, workload).layouts
    if row.error:
        raise BadInput(row.error)
    layout, groups = parse_layout(row.layout), row.groups
    num_blocks = sum(group.engine.num_blocks for group in groups)
    if gpu and (room := _room_in_blocks(spec, groups, gpu)) < num_blocks:
        prefill = int(_PREFILL_SHARE * room) if layout.prefill else 0
        smallest = prefill if layout.prefill else room
        if smallest * groups[0].engine.block_size < workload.longest_request:
            raise BadInput(f"{layout} does not fit the {gpu.free_bytes / 1e9:.1f} GB that are free")
        pools = {"kv_blocks": room - prefill, "prefill": PoolSpec(kv_blocks=prefill or None)}
        return planned(structs.replace(spec, **pools), workload, gpu)
    return Plan(deployment_of(spec, layout, workload, groups), row)


def prediction(spec: Spec, deployment: Deployment, workload: Workload, qps: float) -> LoadPoint:
    """Workers on one GPU take turns, which the planner already allows for only on a CPU."""
    turns = 1 if spec.device == "cpu" else deployment.layout.num_devices
    return predict(spec, with_costs(deployment.groups, Correction.of(turns).apply), workload, qps)


def split_rate(
    spec: Spec, deployment: Deployment, workload: Workload, aggregated_qps: float
) -> float:
    """Half the aggregated worker's, or less if the split is not predicted to carry that."""
    rates = [rounded(share * aggregated_qps) for share in _SPLIT_LOADS]
    carried = (qps for qps in rates if prediction(spec, deployment, workload, qps).valid)
    return next(carried, rates[-1])


def _room_in_blocks(spec: Spec, groups: Groups, gpu: Gpu) -> int:
    """What is left for all the pools, by the planner's account of the rest of a worker."""
    config, left_bytes = config_of(spec), float(gpu.free_bytes)
    model = model_of(spec, config)
    for group in groups:
        worker, engine = group.pool.shape(spec.device), group.engine
        left_bytes -= model.weight_bytes(worker)
        left_bytes -= model.working_bytes(worker, engine.max_num_tokens, engine.max_batch_size)
    return int(left_bytes / kv_bytes_per_token(config, cuda=True) / groups[0].engine.block_size)
