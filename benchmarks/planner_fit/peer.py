"""aiconfigurator-core's own predictions of the serving results, to stand beside ours."""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from benchmarks.planner_fit.serving_results import ServingReplay
from harness.models import kv_dtype_of
from harness.plan.costs.steady import Floats, tokens_a_step
from harness.plan.from_spec.machines import acceptance_of
from splitserve.config.layout import Pool

_ROUNDS = 6
_NUM_TRIED = 15  # of a checkpoint's results, to choose its setting
_TABLES = ("current", "next")  # its default ones, and those that alone have some newer layers
# For prefill attention, and for gpt-oss's experts.
_HAS_FP8_INPUT_TABLES = {"trtllm": True, "sglang": True, "vllm": False}


def peer_errors(replays: Sequence[ServingReplay]) -> Floats:
    """As `errors_of`, or NaN where it refuses the case.

    It can be told a checkpoint's precisions or read them from the config, and for each checkpoint
    it gets whichever comes nearer to the results.
    """
    logging.getLogger("aiconfigurator_core").setLevel(logging.CRITICAL)
    by_checkpoint = defaultdict(list)
    for each in replays:
        by_checkpoint[each.row.model, each.row.precision].append(each)

    def does_better_told(own: list[ServingReplay]) -> bool:
        sample = own[:: math.ceil(len(own) / _NUM_TRIED)]
        misses = np.abs([[_errors(each, told)[0] for each in sample] for told in (True, False)])
        return bool(np.median(np.nan_to_num(misses, nan=np.inf), axis=1).argmin() == 0)

    is_told = {name: does_better_told(own) for name, own in by_checkpoint.items()}
    return np.array([_errors(one, is_told[one.row.model, one.row.precision]) for one in replays])


def _errors(replay: ServingReplay, is_told: bool) -> Floats:
    for tables in _TABLES:
        peer = _Peer(replay, tables, _precisions(replay) if is_told else {})
        with contextlib.suppress(Exception):  # it raises many kinds, some from its Rust core
            figures = peer.split() if replay.layout.prefill else peer.aggregated()
            return np.asarray(np.log(figures) - replay.measured)
    return np.full(3, np.nan)


@dataclass(frozen=True)
class _Peer:
    """It gets our fitted acceptance, since it has no default."""

    replay: ServingReplay
    tables: str
    precisions: dict[str, str | None]

    def aggregated(self) -> tuple[float, float, float]:
        """Its model of a closed loop, with one prompt in a step."""
        pool, (prompt, _) = self.replay.layout.decode, self._lengths
        backend, model, database = self._worker(pool)
        runtime = self._runtime(
            math.ceil(self.replay.row.concurrency / pool.count / pool.attention_dp)
        )
        progress = {"decode_tokens_per_iteration": self._gain} if self._gain > 1 else {}
        found = backend.run_agg(model, database, runtime, ctx_tokens=prompt, **progress)
        result = found.get_result_dict()
        return result["tokens/s"] * pool.count, result["tpot"], result["ttft"]

    def split(self) -> tuple[float, float, float]:
        """The core package times each pool alone, so the matching of their rates here is ours."""
        prefill, decode = self.replay.layout.pools
        (prompt, output), concurrency = self._lengths, self.replay.row.concurrency
        workers = {pool: self._worker(pool) for pool in (prefill, decode)}

        def static(pool: Pool, batch: int, mode: str) -> Any:
            backend, model, database = workers[pool]
            return backend.run_static(model, database, self._runtime(batch), mode).get_result_dict()

        at_once = max(1, 8192 // prompt)
        ttft_ms = static(prefill, 1, "static_ctx")["ttft"]
        step_ms = static(prefill, at_once, "static_ctx")["ttft"]
        most_rate = prefill.count * prefill.attention_dp * at_once / step_ms
        decoding = float(concurrency)
        for _ in range(_ROUNDS):
            batch = max(1, round(decoding / decode.count / decode.attention_dp))
            tpot_ms = static(decode, batch, "static_gen")["tpot"] / self._gain
            rate = min(most_rate, concurrency / (ttft_ms + output * tpot_ms))
            decoding = rate * output * tpot_ms
        return 1000 * rate * output, tpot_ms, concurrency / rate - output * tpot_ms

    @property
    def _lengths(self) -> tuple[int, int]:
        request = self.replay.load.request
        return round(request.prompt), round(request.decodes + 1)

    @property
    def _gain(self) -> float:
        return tokens_a_step(self.replay.spec.num_drafts, acceptance_of(self.replay.spec))

    def _runtime(self, batch: int) -> Any:
        from aiconfigurator_core.sdk.config import RuntimeConfig

        prompt, output = self._lengths
        return RuntimeConfig(batch_size=batch, isl=prompt, osl=output)

    def _worker(self, pool: Pool) -> tuple[Any, Any, Any]:
        from aiconfigurator_core.sdk.backends.factory import get_backend
        from aiconfigurator_core.sdk.config_builders import apply_nextn, build_model_config
        from aiconfigurator_core.sdk.models import get_model, helpers

        spec, system, kernels = self.replay.spec, self.replay.machine.gpu.table, self.replay.kernels
        database = _database(system, kernels, self.tables)
        config = build_model_config(
            tp_size=pool.tp,
            pp_size=1,
            attention_dp_size=pool.attention_dp,
            moe_tp_size=pool.devices_per_worker // pool.ep,
            moe_ep_size=pool.ep,
            **self.precisions,
        )
        # As its own command line does, for what it has not been told.
        helpers.resolve_dsv4_moe_arch(config, spec.model, system_name=system, backend_name=kernels)
        if not self.precisions:
            helpers.resolve_context_fmha_by_data(
                config, spec.model, database, kernels, is_context_role=True
            )
        apply_nextn(config, spec.num_drafts)
        return get_backend(kernels), get_model(spec.model, config, kernels), database


def _precisions(replay: ServingReplay) -> dict[str, str | None]:
    spec, machine = replay.spec, replay.machine
    has_fp8_kernels = _HAS_FP8_INPUT_TABLES[machine.engine.kernels]
    weights: str | None = spec.weights
    if weights in ("fp8", "mxfp8") and not machine.config.is_dense:  # it has no mxfp8
        weights = "fp8_block"
    experts = weights
    if weights == "fp8":  # with static scales, as NVIDIA's dense checkpoints have
        weights = "fp8_static"
    if weights == "mxfp4":  # the kernel that the engine has for this GPU
        has_fp8_inputs = machine.gpu.can_run("nvfp4") and has_fp8_kernels
        weights, experts = "bfloat16", "w4a8_mxfp4_mxfp8" if has_fp8_inputs else "w4a16_mxfp4"
    kv = "fp8" if kv_dtype_of(spec) == "fp8" else "bfloat16"
    is_latent = machine.config.has_latent_attention
    return {
        "gemm_quant_mode": weights,
        "moe_quant_mode": experts,
        "kvcache_quant_mode": kv,
        "fmha_quant_mode": "bfloat16" if is_latent or not has_fp8_kernels else kv,
    }


@cache
def _database(system: str, kernels: str, tables: str) -> Any:
    """Its hybrid mode estimates what was not measured, where its default would refuse."""
    from aiconfigurator_core.sdk.perf_database import get_database_view, get_version_slots

    version = get_version_slots(system, kernels)[tables]
    return get_database_view(system, kernels, version, database_mode="HYBRID")
