"""aiconfigurator-core's own predictions of the serving results, to stand beside ours."""

import logging
import math
from functools import cache
from typing import Any

import numpy as np

from benchmarks.planner_fit.serving_results import ServingReplay
from harness.models import kv_dtype_of
from harness.plan.costs.steady import Floats, tokens_a_step
from harness.plan.from_spec.machines import acceptance_of
from splitserve.config.layout import Pool

_ROUNDS = 6
# For prefill attention, and for gpt-oss's experts.
_HAS_FP8_INPUT_TABLES = {"trtllm": True, "sglang": True, "vllm": False}


def peer_figures(replay: ServingReplay) -> Floats:
    """As `Replay.simulated`, or NaN where it has no tables or refuses the case.

    It gets our KV precision and our fitted acceptance, since it has no default for the latter.
    """
    logging.getLogger("aiconfigurator_core").setLevel(logging.CRITICAL)
    try:
        return np.log(_split(replay) if replay.layout.prefill else _aggregated(replay))
    except Exception:  # it raises many kinds, some from its Rust core
        return np.full(3, np.nan)


def _aggregated(replay: ServingReplay) -> tuple[float, float, float]:
    """Its model of a closed loop, with one prompt in a step."""
    pool, (prompt, _) = replay.layout.decode, _lengths(replay)
    backend, model, database = _worker(replay, pool)
    batch = math.ceil(replay.row.concurrency / pool.count / pool.attention_dp)
    progress = {"decode_tokens_per_iteration": _gain(replay)} if replay.spec.speculation else {}
    runtime = _runtime(replay, batch)
    found = backend.run_agg(model, database, runtime, ctx_tokens=prompt, **progress)
    result = found.get_result_dict()
    return result["tokens/s"] * pool.count, result["tpot"], result["ttft"]


def _split(replay: ServingReplay) -> tuple[float, float, float]:
    """The core package times each pool alone, so the matching of their rates here is ours."""
    prefill, decode = replay.layout.pools
    (_, output), concurrency = _lengths(replay), replay.row.concurrency

    def static(pool: Pool, batch: int, mode: str) -> Any:
        backend, model, database = _worker(replay, pool)
        return backend.run_static(model, database, _runtime(replay, batch), mode).get_result_dict()

    at_once = max(1, 8192 // _lengths(replay)[0])
    ttft_ms = static(prefill, 1, "static_ctx")["ttft"]
    step_ms = static(prefill, at_once, "static_ctx")["ttft"]
    most_rate = prefill.count * prefill.attention_dp * at_once / step_ms
    decoding = float(concurrency)
    for _ in range(_ROUNDS):
        batch = max(1, round(decoding / decode.count / decode.attention_dp))
        tpot_ms = static(decode, batch, "static_gen")["tpot"] / _gain(replay)
        rate = min(most_rate, concurrency / (ttft_ms + output * tpot_ms))
        decoding = rate * output * tpot_ms
    return 1000 * rate * output, tpot_ms, concurrency / rate - output * tpot_ms


def _lengths(replay: ServingReplay) -> tuple[int, int]:
    return round(replay.load.request.prompt), round(replay.load.request.decodes + 1)


def _gain(replay: ServingReplay) -> float:
    return tokens_a_step(replay.spec.num_drafts, acceptance_of(replay.spec))


def _runtime(replay: ServingReplay, batch: int) -> Any:
    from aiconfigurator_core.sdk.config import RuntimeConfig

    prompt, output = _lengths(replay)
    return RuntimeConfig(batch_size=batch, isl=prompt, osl=output)


def _worker(replay: ServingReplay, pool: Pool) -> tuple[Any, Any, Any]:
    from aiconfigurator_core.sdk.backends.factory import get_backend
    from aiconfigurator_core.sdk.config_builders import apply_nextn, build_model_config
    from aiconfigurator_core.sdk.models import get_model

    spec, machine = replay.spec, replay.machine
    has_fp8_kernels = _HAS_FP8_INPUT_TABLES[machine.engine.kernels]
    is_latent = machine.config.has_latent_attention
    weights: str | None = "fp8_block" if spec.weights == "fp8" and is_latent else spec.weights
    experts = weights
    if weights == "fp8":  # with static scales, as NVIDIA's dense checkpoints have
        weights = "fp8_static"
    if weights == "mxfp4":  # the kernel that the engine has for this GPU
        has_fp8_inputs = machine.gpu.can_run("nvfp4") and has_fp8_kernels
        weights, experts = "bfloat16", "w4a8_mxfp4_mxfp8" if has_fp8_inputs else "w4a16_mxfp4"
    kv = "fp8" if kv_dtype_of(spec) == "fp8" else "bfloat16"
    config = build_model_config(
        tp_size=pool.tp,
        pp_size=1,
        attention_dp_size=pool.attention_dp,
        moe_tp_size=pool.devices_per_worker // pool.ep,
        moe_ep_size=pool.ep,
        gemm_quant_mode=weights,
        moe_quant_mode=experts,
        kvcache_quant_mode=kv,
        fmha_quant_mode="bfloat16" if is_latent or not has_fp8_kernels else kv,
    )
    apply_nextn(config, spec.num_drafts)
    model = get_model(spec.model, config, machine.engine.kernels)
    return (
        get_backend(machine.engine.kernels),
        model,
        _database(machine.gpu.table, machine.engine.kernels),
    )


@cache
def _database(system: str, kernels: str) -> Any:
    from aiconfigurator_core.sdk.perf_database import get_database, get_latest_database_version

    return get_database(system, kernels, get_latest_database_version(system, kernels))
