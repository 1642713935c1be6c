"""A GPU worker's step costs: its layers' kernel times, and the fitted constants."""

from functools import lru_cache

import numpy as np

from harness.plan.costs.architectures import Layers
from harness.plan.costs.fitted import Constants
from harness.plan.costs.gpu_model import GpuModel
from harness.plan.costs.layers.layer import COUNTS, TOKEN_COUNTS, LayerTime, Placement
from harness.plan.costs.steady import Floats, MeanRequest
from harness.plan.costs.tables.exchange import LINK_EFFICIENCY
from splitserve.policy.step_costs import StepCosts

# Assumed, since no published result is sensitive to them.
_TRANSFER_BASE_MS = 0.5
_INGRESS_MS = 5.0  # HTTP, and the hops to the worker
_USUAL_DRAFT_ROW = TOKEN_COUNTS.index(16)  # a later draft's pass is priced at this batch


def gpu_costs(
    model: GpuModel,
    place: Placement,
    request: MeanRequest,
    constants: Constants,
    link_gb_per_s: float,
) -> StepCosts:
    """The layers are timed for one attention-dp rank, and the table is for the whole worker."""
    num_ranks, num_drafts = place.worker.attention_dp, place.num_drafts
    # The first draft's layer is fed all that the others are. Later drafts run it alone.
    time = _kernel_times(model.layers, place, request)
    dense_ms = _dense_ms(time, constants)
    decode_ms = time.decode_ms * constants.decode_attention + time.sample_ms
    decode_ms += time.sparse_decode_ms * constants.sparse_attention
    context_token_ms = time.context_token_ms * constants.decode_attention
    draft_step_ms = 0.0
    if num_drafts:
        layer = _kernel_times(model.draft, place._replace(num_drafts=0), request)
        head = _kernel_times(((1, model.draft_head),), place, request)
        pass_ms = float(_dense_ms(layer, constants)[_USUAL_DRAFT_ROW])
        draft_step_ms = (num_drafts - 1) * pass_ms + num_drafts * (
            head.step_ms + constants.draft_ms
        )
        decode_ms += 2 * num_drafts * time.sample_ms  # each draft is sampled, and then checked
        context_token_ms += (num_drafts - 1) * layer.context_token_ms * constants.decode_attention

    prefill_token_ms = time.prefill_token_ms * constants.prefill_attention
    prefill_token_ms += time.sparse_prefill_token_ms * constants.sparse_attention
    pair_ms = time.pair_ms * constants.prefill_attention
    uneven_token_ms = 0.0
    if num_ranks > 1:  # all but the experts' work stays on the prompt's own rank
        gemms_ms = time.gemms_ms + time.fp4_gemms_ms * constants.fp4
        own_ms = gemms_ms * constants.arithmetic + time.all_to_all_ms
        uneven_token_ms = float(own_ms[-1] / COUNTS[-1]) + time.token_ms + prefill_token_ms
        uneven_token_ms += pair_ms * request.pairs / request.prompt
    num_eager = time.num_kernels + time.num_prefill_kernels
    kv_bytes = model.kv_bytes_per_token(place.worker, request.prompt)
    link_bytes_per_ms = link_gb_per_s * 1e6 * LINK_EFFICIENCY
    return StepCosts(
        token_counts=tuple(count * num_ranks for count in TOKEN_COUNTS),
        dense_ms=tuple(dense_ms.round(4).tolist()),
        prefill_step_ms=time.prefill_step_ms + num_eager * constants.eager_us / 1000,
        prefill_token_ms=prefill_token_ms / num_ranks,
        pair_ms=pair_ms / num_ranks,
        decode_ms=decode_ms / num_ranks,
        context_token_ms=context_token_ms / num_ranks,
        request_ms=(constants.request_ms + time.sample_ms) / num_ranks,
        launch_ms=num_eager * constants.launch_us / 1000,
        num_drafts=num_drafts,
        draft_step_ms=draft_step_ms,
        uneven_token_ms=uneven_token_ms,
        usual_prompt=request.prompt if num_ranks > 1 else 0.0,
        rank_share=1 / num_ranks,
        ingress_base_ms=_INGRESS_MS,
        ingress_token_ms=constants.tokenize_us / 1000,
        transfer_base_ms=_TRANSFER_BASE_MS + model.state_bytes(place.worker) / link_bytes_per_ms,
        transfer_token_ms=kv_bytes / link_bytes_per_ms,
        host_token_ms=kv_bytes / (place.gpu.host_gb_per_s * 1e6 * LINK_EFFICIENCY),
    )


def _dense_ms(time: LayerTime, constants: Constants) -> Floats:
    fixed_us = (
        time.num_kernels * constants.kernel_us
        + time.num_network_trips * constants.network_us
        + time.num_gather_hops * constants.hop_us
    )
    total_ms = (
        _corrected(time.gemms_ms, constants.arithmetic)
        + _corrected(time.fp4_gemms_ms, constants.arithmetic * constants.fp4)
        + _corrected(time.experts_ms, constants.expert_arithmetic)
        + _corrected(time.all_reduce_ms, constants.all_reduce)
        + time.all_to_all_ms
        + COUNTS * time.token_ms * constants.arithmetic
        + time.step_ms
        + fixed_us / 1000
    )
    return np.maximum.accumulate(total_ms)


def _corrected(times_ms: Floats, factor: float) -> Floats:
    """The factor is on what grows with the tokens, and not on the rest, such as reading weights."""
    # Where fewer rows were measured to take longer, an engine would pad them.
    times_ms = np.minimum.accumulate(times_ms[::-1])[::-1]
    growing_ms = np.minimum(COUNTS * (times_ms[-1] / COUNTS[-1]), times_ms)
    return np.asarray(times_ms + growing_ms * (factor - 1))


@lru_cache(maxsize=4096)
def _kernel_times(layers: Layers, place: Placement, request: MeanRequest) -> LayerTime:
    return sum((layer.time(place, request) * count for count, layer in layers), LayerTime())
