"""A GPU worker's step costs: its layers' kernel times, and the fitted constants."""

from functools import lru_cache

import numpy as np

from harness.plan.costs.architectures import Layers
from harness.plan.costs.fitted import Constants
from harness.plan.costs.gpu_model import GpuModel
from harness.plan.costs.layers.layer import COUNTS, TOKEN_COUNTS, LayerTime, Placement
from harness.plan.costs.layers.layer import TILE_ROWS as TILE_ROWS
from harness.plan.costs.steady import Floats, Shape
from harness.plan.costs.tables.exchange import LINK_EFFICIENCY
from splitserve.policy.step_costs import StepCosts

_TRANSFER_BASE_MS = 0.5
_USUAL_DRAFT_ROW = TOKEN_COUNTS.index(16)  # a later draft's pass is priced at this batch


def gpu_costs(
    model: GpuModel, place: Placement, shape: Shape, constants: Constants, link_gb_per_s: float
) -> StepCosts:
    """The layers are timed for one attention-dp rank, and the table is for the whole worker."""
    num_ranks, num_drafts = place.worker.attention_dp, place.num_drafts
    # The first draft's layer is fed all that the others are. Later drafts run it alone.
    time = _kernel_times(model.layers, place, shape)
    dense_ms = _dense_ms(time, constants) + constants.step_ms
    decode_ms = time.decode_ms * constants.attention + time.sample_ms + constants.token_us / 1000
    context_token_ms = time.context_token_ms * constants.attention
    draft_step_ms = 0.0
    if num_drafts:
        layer = _kernel_times(model.draft, place._replace(num_drafts=0), shape)
        head = _kernel_times(((1, model.vocabulary),), place, shape)
        pass_ms = float(_dense_ms(layer, constants)[_USUAL_DRAFT_ROW])
        draft_step_ms = (num_drafts - 1) * pass_ms + num_drafts * (
            head.step_ms + constants.draft_ms
        )
        decode_ms += 2 * num_drafts * time.sample_ms  # each draft is sampled, and then checked
        context_token_ms += (num_drafts - 1) * layer.context_token_ms * constants.attention

    prefill_token_ms = time.prefill_token_ms * constants.prefill_attention
    pair_ms = time.pair_ms * constants.prefill_attention
    uneven_token_ms = 0.0
    if num_ranks > 1:  # all but the experts' work stays on the prompt's own rank
        own_ms = time.products_ms * constants.arithmetic + time.all_to_all_ms * constants.all_to_all
        uneven_token_ms = float(own_ms[-1] / COUNTS[-1]) + time.token_ms + prefill_token_ms
        uneven_token_ms += pair_ms * shape.pairs / shape.prompt
    kv_bytes = model.kv_bytes_per_token(place.worker, shape.prompt)
    return StepCosts(
        token_counts=tuple(count * num_ranks for count in TOKEN_COUNTS),
        dense_ms=tuple(dense_ms.round(4).tolist()),
        prefill_step_ms=time.prefill_step_ms + time.num_kernels * constants.eager_us / 1000,
        prefill_token_ms=prefill_token_ms / num_ranks,
        pair_ms=pair_ms / num_ranks,
        decode_ms=decode_ms / num_ranks,
        context_token_ms=context_token_ms / num_ranks,
        request_ms=(constants.request_ms + time.sample_ms) / num_ranks,
        launch_ms=time.num_kernels * constants.launch_us / 1000,
        num_drafts=num_drafts,
        draft_step_ms=draft_step_ms,
        uneven_token_ms=uneven_token_ms,
        usual_prompt=shape.prompt if num_ranks > 1 else 0.0,
        rank_share=1 / num_ranks,
        ingress_base_ms=constants.ingress_ms + constants.ingress_steps * float(dense_ms[0]),
        ingress_token_ms=constants.ingress_token_us / 1000,
        transfer_base_ms=_TRANSFER_BASE_MS,
        transfer_token_ms=kv_bytes / (link_gb_per_s * 1e6 * LINK_EFFICIENCY),
    )


def _dense_ms(time: LayerTime, constants: Constants) -> Floats:
    total_ms = (
        _corrected(time.products_ms, constants.reading, constants.arithmetic)
        + _corrected(time.experts_ms, constants.expert_reading, constants.expert_arithmetic)
        + _corrected(time.all_reduce_ms, constants.all_reduce_latency, constants.all_reduce)
        + _corrected(time.all_to_all_ms, constants.all_to_all_latency, constants.all_to_all)
        + COUNTS * time.token_ms * constants.arithmetic
        + time.step_ms
        + (time.num_kernels * constants.kernel_us + time.num_network_trips * constants.network_us)
        / 1000
    )
    return np.maximum.accumulate(total_ms)


def _corrected(times_ms: Floats, fixed_factor: float, token_factor: float) -> Floats:
    """One factor for what grows with the tokens, and one for the rest, such as reading weights."""
    # Where fewer rows were measured to take longer, an engine would pad them.
    times_ms = np.minimum.accumulate(times_ms[::-1])[::-1]
    growing_ms = np.minimum(COUNTS * (times_ms[-1] / COUNTS[-1]), times_ms)
    return np.asarray(growing_ms * token_factor + (times_ms - growing_ms) * fixed_factor)


@lru_cache(maxsize=4096)
def _kernel_times(layers: Layers, place: Placement, shape: Shape) -> LayerTime:
    return LayerTime.total([(count, layer.time(place, shape)) for count, layer in layers])
