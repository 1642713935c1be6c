"""Settings for a model whose costs and memory are unknown."""

import contextlib

from harness.models import config_of, kv_dtype_of, stated_context
from harness.plan.costs.states import STATE_RULES
from harness.plan.costs.support import check_architecture
from harness.plan.from_spec.machines import block_size_of, model_of
from harness.plan.from_spec.questions import choices_of
from harness.workload.workload import Workload
from splitserve.config.deployment import EngineSettings, WorkerGroup
from splitserve.config.engines import ENGINES
from splitserve.config.layout import Layout, Role
from splitserve.config.model_config import UnsupportedModel
from splitserve.config.spec import KvDtype, Spec
from splitserve.config.worker_shape import WorkerShape

_KV_FRACTION = 0.9
# Stand-ins for what an engine chooses by itself. They are told to it only beside a user's own.
_USUAL_BATCH_SIZE, _USUAL_BUDGET = 256, 8192
_UNSTATED_CONTEXT = 8192
_MOST_CONTEXT = 2**20  # at Llama 4's ten million, SGLang's tables alone would fill a GPU
# A CPU's pool. It holds the longest request twice, since layers of several kinds share its blocks.
_KV_TOKENS, _REQUESTS_HELD = 2**17, 2


def unplanned_groups(
    spec: Spec, layout: Layout, workload: Workload | None
) -> tuple[WorkerGroup, ...]:
    return tuple(
        WorkerGroup(
            pool=pool,
            engine=unplanned_engine(spec, pool.role, workload),
            holds_first_token=choices_of(spec).holds_first_token(layout, pool),
        )
        for pool in layout.pools
    )


def unplanned_engine(spec: Spec, role: Role, workload: Workload | None) -> EngineSettings:
    choices = choices_of(spec)
    given, block_size = choices.pools[role], _block_size(spec)
    context = min(stated_context(spec) or _UNSTATED_CONTEXT, _MOST_CONTEXT)
    if spec.device == "cpu":  # a GPU's pool is the engine's to size
        kv_tokens = given.kv_blocks * block_size if given.kv_blocks else _KV_TOKENS
        context = min(context, kv_tokens // _REQUESTS_HELD)
    max_seq_len = spec.max_seq_len or max(context, workload.longest_request if workload else 0)
    batch = given.max_batch_size or min(_USUAL_BATCH_SIZE, given.max_num_tokens or _USUAL_BUDGET)
    return choices.engine_settings(
        role,
        max_batch_size=batch,
        max_num_tokens=given.max_num_tokens
        or max(_USUAL_BUDGET, 2 * batch * (1 + spec.num_drafts)),
        engine_chooses_limits=not (given.max_batch_size or given.max_num_tokens),
        max_seq_len=max_seq_len,
        engine_fits_context=not spec.max_seq_len and max_seq_len == stated_context(spec),
        block_size=block_size,
        num_blocks=given.kv_blocks
        or -(-max(_KV_TOKENS, _REQUESTS_HELD * max_seq_len) // block_size),
        kv_fraction=spec.kv_fraction or _KV_FRACTION,
        host_cache_gb=spec.host_cache_gb or 0.0,
        draft_method=spec.draft_method,
        stream_interval=spec.stream_interval or 1,
        kv_dtype=spec.kv_dtype or _required_kv_dtype(spec),
    )


def _required_kv_dtype(spec: Spec) -> KvDtype | None:
    with contextlib.suppress(UnsupportedModel):
        if config_of(spec).has_compressed_attention:
            return kv_dtype_of(spec)
    return None


def _block_size(spec: Spec) -> int:
    """The user's may be one that we lack, but vLLM enlarges any that cannot hold a state."""
    size = spec.block_size or 32
    with contextlib.suppress(UnsupportedModel):
        config = config_of(spec)
        if spec.device != "cpu" and not spec.block_size:
            size = block_size_of(spec, config)
        if config.has_state:
            check_architecture(spec.model, config)
            rules = STATE_RULES[ENGINES[spec.resolved_backend].kernels]
            multiple = spec.block_size or block_size_of(spec, config)
            whole = WorkerShape(spec.device)  # a slice of it never needs more
            size = rules.block_size(model_of(spec, config), whole, spec.num_drafts, multiple)
    return size
