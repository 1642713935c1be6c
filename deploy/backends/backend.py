"""What differs between engines. Everything else asks a `Backend`, and never for its name."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import msgspec

from splitserve.config.deployment import Basis, Deployment, Trait, WorkerGroup
from splitserve.config.engines import ENGINES, EngineFacts, Feature
from splitserve.config.layout import Layout
from splitserve.config.model_config import ModelConfig
from splitserve.config.spec import BackendName, Device, Spec
from splitserve.errors import BadInput

DYNAMO_VERSION = "1.6.1"
DEPLOYMENT_FILE = "deployment.json"
GPU_DEFAULTS = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # the order of nvidia-smi, whose indices we pass on
    # Without NVLink, UCX otherwise turns off CUDA-IPC reads and moves the KV over TCP.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
}


def traits_of(config: ModelConfig) -> tuple[Trait, ...]:
    has: dict[Trait, bool] = {
        "state": config.has_state,
        "latent": config.has_latent_attention,
        "block-sparse": config.has_block_sparse_attention,
        "compressed": config.has_compressed_attention,
        "vision": config.has_vision_tower,
        "stretched context": config.is_context_stretched,
    }
    return tuple(trait for trait in has if has[trait])


def has_mixed_caches(has_sliding_window: bool, traits: tuple[Trait, ...]) -> bool:
    """Whether its layers keep different things for a request."""
    return has_sliding_window or "state" in traits or "block-sparse" in traits


class Address(msgspec.Struct, frozen=True):
    """Where one worker's side channels listen, on a machine that it shares with others."""

    host: str
    interface: str
    first_port: int  # of `Backend.num_ports` in a row


class Backend(ABC):
    name: ClassVar[BackendName]
    title: ClassVar[str]  # as a sentence names it
    basis: ClassVar[Basis] = "measured"
    usual_startup_s: ClassVar[float]

    # NVIDIA's image with the engine. None if the workers are ours, and run in our environment.
    image: ClassVar[str | None] = None
    framework: ClassVar[str | None] = None  # the engine's name in Dynamo's operator
    module: ClassVar[str] = ""  # and as Python imports it
    # What the workers' Python must have, at the versions that our flags are written for.
    packages: ClassVar[Mapping[str, str]] = {}
    # Those of our dependencies that only workers need.
    worker_requirements: ClassVar[frozenset[str]] = frozenset()
    # Variables with these prefixes, but for the kept ones, must not reach a worker.
    unset_prefixes: ClassVar[tuple[str, ...]] = ()
    kept_variables: ClassVar[tuple[str, ...]] = ()

    # The variable that tells a worker its pod's address, if it cannot be left to find that itself.
    pod_address_variable: ClassVar[str | None] = None

    runs_model: ClassVar[bool] = True  # it needs weights and devices, and its tokens mean something
    serves_unplanned_models: ClassVar[bool] = False  # also those that the planner cannot price
    takes_precision_from_checkpoint: ClassVar[bool] = False
    # The engine key for a share of the whole GPU, if it takes no share of what the weights leave.
    whole_memory_key: ClassVar[str | None] = None

    @property
    def facts(self) -> EngineFacts:
        return ENGINES[self.name]

    def device_kind(self, device: Device) -> Literal["cpu", "gpu"] | None:
        """What a worker is pinned to."""
        if not self.runs_model:
            return None
        return "cpu" if device == "cpu" else "gpu"

    def shares_virtual_memory(
        self, engine_keys: Mapping[str, Any], *, is_planned: bool, has_mixed_caches: bool
    ) -> bool:
        """Whether the KV may lie in CUDA's virtual memory.

        Another process can map that only if it may trace this one, and sees its process id.
        """
        return False

    def block_multiple(self, device: Device) -> int:
        """The tokens in a KV block must be a multiple of this."""
        return 1

    def is_exact(self, device: Device) -> bool:
        """Whether a request gets the same tokens in any layout, and in any batch."""
        return False

    def reuses_prefixes(self, engine_keys: Mapping[str, Any]) -> bool | None:
        """Whether the user's keys turn prefix caching on or off. None if they do not say."""
        return None

    def keys_cache_prefixes(self, spec: Spec) -> bool | None:
        """The same of a whole spec, in which one pool that caches is enough."""
        said = {self.reuses_prefixes(table.engine) for table in (spec, spec.prefill, spec.decode)}
        return None if said == {None} else True in said

    def check_spec(self, spec: Spec) -> None:  # noqa: B027
        """Refuse, by name, each key that this engine cannot act on."""

    def check_capacity_keys(self, spec: Spec) -> None:  # noqa: B027
        """Refuse the engine keys that would give a worker another capacity than is planned."""

    def check_model(self, spec: Spec, config: ModelConfig) -> None:  # noqa: B027
        """Refuse a model that this engine lacks. Not asked if it `serves_unplanned_models`."""

    def model_refusal(self, spec: Spec, config: ModelConfig, *, is_split: bool) -> str | None:
        """Why this engine cannot serve the model as asked, or None if it can."""
        asked: dict[Feature, bool] = {
            "a split": is_split,
            "a prefix cache": bool(spec.prefix_caching or spec.host_cache_gb),
            "multi-token prediction": bool(spec.speculation) and spec.draft_method == "mtp",
            "GPUs before Blackwell": bool({*spec.kinds} & {"a100", "h100", "h200", "l40s"}),
        }
        for feature, is_asked in asked.items():
            if is_asked and self.facts.lacks(feature, config.model_type):
                return (
                    f"{self.title} does not support {feature} for {config.architecture}: "
                    "do without that, or choose another --backend"
                )
        if self.image and config.has_compressed_attention and spec.kv_dtype == "bf16":
            return f"{self.title} has only an fp8 KV for compressed attention: leave out --kv-dtype"
        return None

    def layout_refusal(self, spec: Spec, layout: Layout) -> str | None:
        """Why this engine cannot run the layout, or None if it can."""
        if layout.is_hybrid and not self.facts.decode_can_prefill:
            return (
                f"{self.title}'s decode workers cannot prefill, so it has no hybrid such as "
                f"{layout}: write D for A, or leave out the P pool"
            )
        return None

    def check_layout(self, spec: Spec, layout: Layout) -> None:
        if refusal := self.layout_refusal(spec, layout):
            raise BadInput(refusal)

    def check_config(self, deployment: Deployment, folder: Path) -> None:  # noqa: B027
        """Refuse a checkpoint by its JSON files, before its weights are fetched."""

    def check_weights(self, deployment: Deployment, folder: Path) -> None:  # noqa: B027
        """Refuse a whole checkpoint that this engine cannot load."""

    @abstractmethod
    def arguments(
        self, deployment: Deployment, group: WorkerGroup, config_dir: str, address: Address | None
    ) -> list[str]:
        """What follows `python`. Without an address, the worker has a pod to itself."""

    @abstractmethod
    def environment(
        self, deployment: Deployment, group: WorkerGroup, address: Address | None
    ) -> dict[str, str]:
        """What a worker needs beside Dynamo's settings and its devices."""

    def defaults(self, device: Device) -> dict[str, str]:
        """More of a worker's environment, which the user's own may override."""
        return {}

    def hung_s(self, deployment: Deployment, group: WorkerGroup) -> float | None:
        """How long a worker's health route may fail. None if it reports its own progress."""
        return None

    def config_files(self, deployment: Deployment, group: WorkerGroup) -> dict[str, str]:
        """The engine's own files, by name. They lie beside the deployment's."""
        return {}

    def num_ports(self, deployment: Deployment, group: WorkerGroup) -> int:
        return 0

    def open_ports(self, layout: Layout) -> list[str]:
        """A sentence for each port that no setting keeps on loopback."""
        return []

    @abstractmethod
    def fixed_at_start(self, deployment: Deployment, group: WorkerGroup) -> object:
        """A running worker can stay through a change of layout only if this stays equal."""
