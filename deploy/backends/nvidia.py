"""What NVIDIA's workers share, whichever engine they wrap."""

import json
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from deploy.backends.backend import DYNAMO_VERSION, GPU_DEFAULTS, Address, Backend
from deploy.backends.engine_keys import flatten
from deploy.checkpoint import check_precision
from splitserve.config.deployment import LOW_LATENCY_TOKENS, Deployment, WorkerGroup
from splitserve.config.layout import Role
from splitserve.config.spec import Device, Spec
from splitserve.errors import BadInput
from splitserve.policy.step_costs import StepWork
from splitserve.runtime.identity import LABEL_VARIABLE, settings_of, weights_of

POD_KV_EVENTS_PORT = 5557
TORCH_STORE_PORT = (
    "opens a random port on every address for torch's rendezvous store, which has no setting for "
    "its address"
)
_RACK_NVLINK = {
    "NCCL_MNNVL_ENABLE": "1",
    "NCCL_CUMEM_ENABLE": "1",
    "UCX_CUDA_IPC_ENABLE_MNNVL": "y",
}
_CANARY = "DYN_HEALTH_CHECK_ENABLED"
# The engines' own keys that change what a KV block holds.
_KV_KEYS = ("dtype", "kv_cache_dtype", "kv_cache_config.dtype", "revision")
# Generous guesses at how slowly a healthy worker may compute a prompt: with a plan, and without.
_SLOWDOWN = 4
_SLOWEST_TOKENS_PER_S = {"gpu": 500, "cpu": 5}


def runtime_image(engine: str) -> str:
    return f"nvcr.io/nvidia/ai-dynamo/{engine}-runtime:{DYNAMO_VERSION}"


def disaggregation_mode(deployment: Deployment, group: WorkerGroup) -> str:
    """Beside prefill workers an aggregated one runs as decode, which prefills when asked to."""
    if group.pool.role is Role.PREFILL:
        return "prefill"
    return "decode" if deployment.layout.prefill else "agg"


def endpoint(deployment: Deployment, group: WorkerGroup) -> str:
    """In full, because Dynamo's operator adds a suffix to a namespace that is given alone."""
    return f"dyn://{deployment.network.worker_namespace}.{group.pool.role.component}.generate"


def has_fp8_kv(deployment: Deployment, group: WorkerGroup) -> bool:
    return deployment.kv_dtype(group) == "fp8"


def hands_off_over_rack(deployment: Deployment) -> bool:
    """Whether the KV crosses by NVLink between machines, for which it must be in fabric memory."""
    shapes = [deployment.shape(group) for group in deployment.groups]
    is_one_kind = len(shapes) == 2 and shapes[0].device == shapes[1].device
    return is_one_kind and all(shape.can_join_rack for shape in shapes)


def needs_rack(deployment: Deployment, group: WorkerGroup) -> bool:
    """Whether its workers need NVLink to other machines."""
    shape = deployment.shape(group)
    return hands_off_over_rack(deployment) or (shape.can_join_rack and shape.num_machines > 1)


def low_latency_tokens(group: WorkerGroup, num_rank_tokens: int, flag: str) -> int | None:
    """What DeepEP's buffers are sized for, if the worker decodes with it. `flag` sets that."""
    if not group.engine.experts.is_low_latency(group.pool.role):
        return None
    if num_rank_tokens > LOW_LATENCY_TOKENS:
        raise BadInput(
            f"each rank of {group.pool.suffix} would decode {num_rank_tokens:,} tokens in a step, "
            f"and DeepEP takes {LOW_LATENCY_TOKENS:,}: lower {flag}"
        )
    return num_rank_tokens


def draft_model(deployment: Deployment) -> str:
    if not deployment.draft_model:
        raise BadInput("--speculation eagleN needs its weights: name them with --draft-model")
    return deployment.draft_model


def handoff_timeout_s(deployment: Deployment) -> int:
    """How long prefill keeps KV that no decode worker has taken.

    A benchmark sheds nothing, so there a hand-off may wait behind a long queue.
    """
    return 600 if deployment.benchmark else 60


def kv_events_endpoint(host: str, port: int) -> str:
    """vLLM and SGLang listen at an endpoint that has `*` or `::`, and connect to any other.

    The events hold prompts. This spelling of an IPv4 address keeps them off other interfaces.
    """
    return f"tcp://[::ffff:{host}]:{port}"


def flag_words(flag: str, value: str) -> list[str]:
    return [f"{flag}={value}"] if value.startswith("-") else [flag, value]


def _label(deployment: Deployment) -> str:
    """What the router must know of a worker, beyond its model card, to let it join."""
    extra = flatten(deployment.groups[-1].engine.extra)  # one pool's, so that all have one label
    given = {key.lstrip("-").replace("-", "_"): value for key, value in extra}
    keys = ", ".join(f"{key}={given[key]}" for key in _KV_KEYS if key in given)
    identity = settings_of(deployment) | weights_of(deployment.checkpoint)
    return json.dumps(identity | {"choice of engine keys": keys or "none"})


class NvidiaBackend(Backend):
    usual_startup_s = 300.0
    serves_unplanned_models = True
    takes_precision_from_checkpoint = True
    capacity_keys: ClassVar[Mapping[str, str]]
    state_dtype_key: ClassVar[str]  # which is priced, if it is given for all pools

    @abstractmethod
    def with_keys(
        self, planned: Mapping[str, Any], extra: Mapping[str, Any], fixed: Mapping[str, str]
    ) -> dict[str, Any]:
        """The planned settings with the user's keys, as this engine spells them."""

    def check_capacity_keys(self, spec: Spec) -> None:
        self.with_keys({}, spec.engine, self.capacity_keys)
        for_all = {self.state_dtype_key: "give it for both pools, with --engine or in [engine]"}
        for table in (spec.prefill, spec.decode):
            self.with_keys({}, table.engine, {**self.capacity_keys, **for_all})

    def check_spec(self, spec: Spec) -> None:
        if spec.hold_first_token is False and not self.facts.keeps_first_token:
            raise BadInput(
                f"--no-hold-first-token: with {self.title} every token comes from the decode worker"
            )
        if {spec.prefix_caching, self.keys_cache_prefixes(spec)} == {True, False}:
            flag = "--prefix-caching" if spec.prefix_caching else "--no-prefix-caching"
            raise BadInput(f"an engine key says the opposite of {flag}: leave one of them out")
        if spec.device == "cpu":
            self._check_on_cpu(spec)
        elif any(table.kv_blocks for table in (spec, spec.prefill, spec.decode)):
            raise BadInput(
                f"{self.title} sizes its own KV pool: use --kv-fraction, not --kv-blocks"
            )

    def _check_on_cpu(self, spec: Spec) -> None:
        raise BadInput(f"--backend {self.name} needs GPUs: name them with --device")

    def check_config(self, deployment: Deployment, folder: Path) -> None:
        check_precision(deployment.checkpoint, folder, deployment.weights)

    def environment(
        self, deployment: Deployment, group: WorkerGroup, address: Address | None
    ) -> dict[str, str]:
        # A benchmark restarts nothing, and its workers serve only the load that is measured.
        environment = {_CANARY: "false"} if deployment.benchmark else {}
        if deployment.router == "splitserve":
            environment[LABEL_VARIABLE] = _label(deployment)
        if needs_rack(deployment, group):
            environment |= _RACK_NVLINK
        if address is None:
            return environment
        return environment | {
            "GLOO_SOCKET_IFNAME": address.interface,
            "NCCL_SOCKET_IFNAME": address.interface,
            # As under Dynamo's operator: /health passes once the worker takes requests.
            "DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS": '["generate"]',
        }

    def defaults(self, device: Device) -> dict[str, str]:
        return {
            "PYTHONSAFEPATH": "1",  # `-P`, in a form that Python 3.10 ignores rather than refuses
            # A process that renames itself would overwrite its environment, by which we find it.
            "SPT_NOENV": "1",
            # A worker that has sent nothing for a while gives itself a one-token request, with no
            # hand-off. If that times out, /health fails until the worker next sends any token.
            _CANARY: "true",
            "DYN_CANARY_WAIT_TIME": "5",
            "DYN_HEALTH_CHECK_REQUEST_TIMEOUT": "30",
        } | ({} if device == "cpu" else GPU_DEFAULTS)

    def hung_s(self, deployment: Deployment, group: WorkerGroup) -> float:
        """A canary also times out in a queue, so a busy worker must have time to end a prompt."""
        longest = group.engine.max_seq_len
        if group.costs:
            work = StepWork(longest, longest**2 / 2, num_rank_prefill_tokens=longest)
            prompt_s = _SLOWDOWN * group.costs.step_ms(work) / 1000
        else:
            prompt_s = (
                longest / _SLOWEST_TOKENS_PER_S["cpu" if deployment.device == "cpu" else "gpu"]
            )
        return max(deployment.deadlines.hung_s, round(prompt_s))

    def fixed_at_start(self, deployment: Deployment, group: WorkerGroup) -> object:
        return self.arguments(deployment, group, "", None), self.config_files(deployment, group)

    def _has_cache(self, deployment: Deployment, group: WorkerGroup) -> bool:
        takes_handoffs = deployment.layout.prefill and group.pool.role is not Role.PREFILL
        return group.engine.prefix_caching and (self.facts.decode_can_cache or not takes_handoffs)

    def _sends_kv_events(self, deployment: Deployment, group: WorkerGroup) -> bool:
        is_turned_off = self.reuses_prefixes(group.engine.extra) is False
        has_cache = self._has_cache(deployment, group) and not is_turned_off
        return has_cache and deployment.routes_by_cache
