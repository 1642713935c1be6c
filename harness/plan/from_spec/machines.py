"""A spec's model on its kind of device."""

import re
from pathlib import Path
from typing import Any

from msgspec import structs

from deploy.backends import backend_of
from harness.models import (
    PRESETS,
    checkpoint_of,
    config_of,
    kv_dtype_of,
    recorded_quantization,
    weights_of,
)
from harness.plan.costs.architectures import usual_quantization
from harness.plan.costs.calibration import Calibration, Correction
from harness.plan.costs.cpu_machine import CpuMachine
from harness.plan.costs.fitted import fitted
from harness.plan.costs.gpu_machine import GpuMachine
from harness.plan.costs.gpu_model import GpuModel
from harness.plan.costs.gpus import GPUS
from harness.plan.costs.machines import Machine
from harness.plan.costs.states import STATE_RULES
from harness.plan.costs.steady import tokens_a_step
from harness.plan.costs.support import check_architecture
from harness.plan.from_spec.drafts import draft_config
from splitserve.config.model_config import ModelConfig, UnsupportedModel
from splitserve.config.quantization import Quantization
from splitserve.config.spec import Spec
from splitserve.config.worker_shape import WorkerShape
from splitserve.engine import architecture
from splitserve.engine.load import check_embedded, check_supported
from splitserve.errors import BadInput
from splitserve.files import read_json
from splitserve.host import num_usable_cores, require_linux
from splitserve.hub import locate


def machine_for(spec: Spec) -> Machine:
    """Raises UnsupportedModel for a model that cannot be planned."""
    config, backend = config_of(spec), backend_of(spec)
    if backend.facts.is_embedded:
        check_embedded(spec, config)
    check_architecture(spec.model, config)
    calibration = read_calibration(spec)
    correction = Correction()
    if calibration and calibration.device == spec.device:
        correction = calibration.correction
    if spec.device == "cpu":
        num_cores = num_usable_cores()
        # Token by token, unless a workload is to be served with no core left for the frontend.
        is_full = spec.workload and spec.replicas * (spec.devices or num_cores) >= num_cores
        return CpuMachine(
            name=spec.model,
            config=config,
            device="cpu",
            engine=backend.facts,
            weights=weights_of(spec),
            kv_dtype=spec.kv_dtype,
            block_size=block_size_of(spec, config),
            given_interval=spec.stream_interval or (None if is_full else 1),
            correction=correction,
            host_cache_gb=spec.host_cache_gb or 0.0,
            draft_method=spec.draft_method,
            num_cores=num_cores,
            num_devices=spec.devices or num_cores,
            find_weights=lambda: _weights_folder(spec),
        )
    model, gpu = model_of(spec, config), GPUS[spec.device]
    for precision in _quantization_of(spec, config).precisions:
        if not gpu.can_run(precision.weights):
            raise BadInput(
                f"{spec.device} cannot compute with {precision.weights} weights: "
                f"use --weights {' or '.join(gpu.tflops)}"
            )
    if spec.link and gpu.link_gb_per_s(spec.link) is None:
        raise BadInput(f"{spec.device} has no NVLink: use --link pcie or network")
    return GpuMachine(
        name=spec.model,
        config=config,
        device=spec.device,
        engine=backend.facts,
        weights=weights_of(spec),
        kv_dtype=kv_dtype_of(spec),
        block_size=block_size_of(spec, config),
        given_interval=spec.stream_interval,
        correction=correction,
        host_cache_gb=spec.host_cache_gb or 0.0,
        draft_method=spec.draft_method,
        model=model,
        constants=fitted().fit.constants(backend.facts.kernels),
        link=spec.link,
        num_drafts=spec.num_drafts,
        tokens_a_step=tokens_a_step(spec.num_drafts, acceptance_of(spec)),
    )


def weights_gb(spec: Spec) -> float:
    """One whole copy of the model. Raises UnsupportedModel for one that cannot be planned."""
    config = config_of(spec)
    check_architecture(spec.model, config)
    return model_of(spec, config).weight_bytes(WorkerShape(spec.device)) / 1e9


def block_size_of(spec: Spec, config: ModelConfig) -> int:
    """Some kinds of attention have fast kernels only for blocks of certain sizes.

    Given another size, vLLM takes a slow kernel. The others change the size by themselves, and
    their KV events then match nothing that the router looks up.
    """
    if spec.device == "cpu":
        return spec.block_size or max(16, backend_of(spec).block_multiple("cpu"))
    kind, sizes = _block_sizes(spec, config)
    if sizes and spec.block_size not in (None, *sizes):
        raise BadInput(
            f"--block-size {spec.block_size}: on {spec.device}, the {kind} of "
            f"{spec.model} needs {' or '.join(map(str, sizes))}"
        )
    return spec.block_size or max(sizes, default=32)


def _block_sizes(spec: Spec, config: ModelConfig) -> tuple[str, tuple[int, ...]]:
    rules = STATE_RULES[backend_of(spec).facts.kernels]
    if config.has_compressed_attention:
        return "compressed attention", (rules.compressed_block,)
    if config.indexer and config.has_block_sparse_attention:
        return "block-sparse attention", (config.indexer.block_size,)
    beside_state = rules.latent_block if config.has_latent_attention else rules.grouped_block
    if config.has_state and beside_state:
        return "state", (beside_state,)
    if config.has_sparse_attention:
        return "sparse attention", (64,)
    if config.has_latent_attention:
        is_hopper = any(GPUS[kind].sm == 90 for kind in spec.kinds)
        return "latent attention", (64,) if is_hopper else (32, 64)
    return "attention", ()


def acceptance_of(spec: Spec) -> float:
    """The chance that each further draft is kept, or 0 without speculation."""
    return (spec.acceptance or fitted().fit.common.acceptance) if spec.speculation else 0.0


def _quantization_of(spec: Spec, config: ModelConfig) -> Quantization:
    """The checkpoint's own; or, with another `--weights`, that which such a one would have."""
    try:
        if (recorded := recorded_quantization(spec)).weights == weights_of(spec):
            return recorded
    except UnsupportedModel:
        if not spec.weights:
            raise
    return usual_quantization(config, weights_of(spec))


def model_of(spec: Spec, config: ModelConfig) -> GpuModel:
    has_mtp = bool(spec.speculation) and spec.draft_method == "mtp"
    if has_mtp and not config.num_mtp_layers:
        raise BadInput(
            f"--speculation {spec.speculation}: {spec.model} ({config.architecture}) has no layer "
            "for multi-token prediction"
        )
    if config.recurrence and (value_bytes := _given_state_bytes(spec.engine)):
        recurrence = structs.replace(config.recurrence, value_bytes=value_bytes)
        config = structs.replace(config, recurrence=recurrence)
    kv_dtype = kv_dtype_of(spec)
    model = GpuModel.of(config, _quantization_of(spec, config), kv_dtype, has_mtp)
    if spec.draft_method == "eagle":
        return model.with_eagle(draft_config(spec.draft_model, config), kv_dtype)
    return model


def _given_state_bytes(keys: dict[str, Any]) -> int | None:
    """Of a value of a recurrent state, if an engine key sets its precision."""
    for name, value in keys.items():
        if re.fullmatch(r"mamba.ssm.(cache.)?dtype", name) and value != "auto":
            return 4 if value == "float32" else 2
        if isinstance(value, dict) and (inner := _given_state_bytes(value)):
            return inner
    return None


def _weights_folder(spec: Spec) -> Path:
    require_linux("planning for a CPU", "name a GPU, such as --device h100")
    if spec.model in PRESETS and not spec.checkpoint:
        raise BadInput(
            f"{spec.model} on a CPU is planned by running it: give its weights with "
            "--checkpoint, or name a GPU with --device, such as --device rtx-pro-6000"
        )
    architecture.check_architecture(config_of(spec))  # before any weights are fetched
    source = Path(checkpoint_of(spec)).expanduser()
    folder = source.parent if source.is_file() else locate(str(source), with_weights=True)
    check_supported(folder, weights_of(spec), cuda=False)
    return folder


def read_calibration(spec: Spec) -> Calibration | None:
    if spec.calibration is None:
        return None
    found = read_json(Path(spec.calibration).expanduser(), Calibration)
    if found.device not in spec.kinds:
        raise BadInput(
            f"calibration {spec.calibration} was measured on {found.device}, "
            f"so it does not hold for --device {' or '.join(spec.kinds)}"
        )
    return found
