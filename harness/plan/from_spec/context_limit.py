"""The limit on a request's length, for settings that were planned or stored earlier."""

from msgspec import structs

from harness.models import stated_context
from harness.plan.costs.token_budget import BatchLimits
from harness.plan.from_spec.questions import question_of
from harness.plan.from_spec.unplanned import unplanned_engine
from harness.plan.pools import Groups, with_engine
from harness.plan.settings.chooser import EngineSettingsChooser
from harness.workload.mlperf_sets import MLPERF_SETS
from harness.workload.workload import Workload
from splitserve.config.deployment import EngineSettings, WorkerGroup
from splitserve.config.spec import Spec


def with_context_limit(spec: Spec, groups: Groups, measured: Workload | None) -> Groups:
    """The user's limit; else the exact one of an MLPerf set that is `measured`; else all that fits.

    So only stored settings change when they are served: an MLPerf run's, or an earlier release's.
    """
    if spec.max_seq_len:
        return groups
    if measured and (measured.official or measured.name in MLPERF_SETS):
        return with_engine(groups, max_seq_len=measured.longest_request, engine_fits_context=False)
    return tuple(structs.replace(group, engine=_widened(spec, group)) for group in groups)


def context_notes(spec: Spec, groups: Groups) -> list[str]:
    """What to tell a user whose requests cannot have the model's whole context."""
    context = stated_context(spec) or 0
    limit = min((group.engine.max_seq_len for group in groups), default=context)
    if spec.max_seq_len or limit >= context:
        return []
    is_full = spec.device != "cpu" and groups[0].costs
    why = "a worker's KV is sure to hold no more" if is_full else "--max-seq-len raises that"
    return [f"A request may have {limit:,} tokens of the model's {context:,}: {why}."]


def _widened(spec: Spec, group: WorkerGroup) -> EngineSettings:
    stored = group.engine
    if stored.max_seq_len == stated_context(spec):
        return stored
    fresh = _sized_again(spec, group)
    if fresh.max_seq_len <= stored.max_seq_len:
        return stored
    widened = structs.replace(stored, max_seq_len=fresh.max_seq_len)
    if not (fresh.kv_share and stored.kv_share):
        return widened
    # The engine's tables grow with the limit, and take from the pool. Its stored fraction stays.
    share = min(stored.kv_share, fresh.kv_share * stored.kv_fraction / fresh.kv_fraction)
    num_blocks = int(stored.num_blocks * (share / stored.kv_share))
    return structs.replace(widened, num_blocks=num_blocks, kv_share=share)


def _sized_again(spec: Spec, group: WorkerGroup) -> EngineSettings:
    """With the same steps. Memory needs neither the workload's file nor a calibration's."""
    engine = group.engine
    if group.costs is None:
        return unplanned_engine(spec, group.pool.role, None)
    spec = structs.replace(spec, workload=None, calibration=None)
    limits = BatchLimits(engine.max_num_tokens, engine.max_batch_size)
    return EngineSettingsChooser(question_of(spec, None)).with_limits(group, limits).engine
