"""A model as a list of layers, and what it takes of a GPU's memory."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

from harness.plan.costs.architectures import Layers, layers_of
from harness.plan.costs.gpus import Gpu
from harness.plan.costs.layers.experts import Experts
from harness.plan.costs.layers.layer import Placement
from harness.plan.costs.layers.recurrent import Recurrent
from harness.plan.costs.layers.streams import DraftInputs
from harness.plan.costs.layers.vocabulary import Vocabulary
from harness.plan.costs.steady import MeanRequest
from splitserve.config.model_config import ModelConfig
from splitserve.config.quantization import BF16, Quantization
from splitserve.config.spec import KvDtype
from splitserve.config.worker_shape import WorkerShape

_RUNTIME_GB = 3.8  # CUDA's context, graphs and workspaces, as aiconfigurator-core allows


@dataclass(frozen=True)
class GpuModel:
    """Sizes are those of one GPU of a worker."""

    hidden: Layers
    draft: Layers  # what runs for each draft; empty without speculation
    vocabulary: Vocabulary
    draft_head: Vocabulary  # the model's own, unless a separate model drafts

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        quantization: Quantization,
        kv_dtype: KvDtype,
        with_drafts: bool = False,
    ) -> "GpuModel":
        count = config.num_hidden_layers
        head = quantization.precision_of("lm_head", others=BF16)
        vocabulary = Vocabulary(
            config.hidden_size, config.vocab_size, config.tie_word_embeddings, head
        )
        return cls(
            layers_of(config, quantization, kv_dtype, range(count)),
            layers_of(config, quantization, kv_dtype, range(count, count + with_drafts)),
            vocabulary,
            vocabulary,
        )

    def with_eagle(self, config: ModelConfig, kv_dtype: KvDtype) -> "GpuModel":
        """`config` is the draft model's. It is in 16 bits, and shares the target's embedding."""
        width = config.hidden_size
        outputs = (config.num_attention_heads + 2 * config.num_kv_heads) * config.head_size
        layers = layers_of(config, Quantization(), kv_dtype, range(config.num_hidden_layers))
        return replace(
            self,
            draft=(*layers, (1, DraftInputs(self.vocabulary.width, width, outputs))),
            draft_head=Vocabulary(width, config.draft_vocab_size or config.vocab_size, True),
        )

    @property
    def layers(self) -> Layers:
        return (*self.hidden, *self.draft, (1, self.vocabulary))

    @cached_property
    def experts(self) -> Experts | None:
        return next((layer for _, layer in self.hidden if isinstance(layer, Experts)), None)

    @cached_property
    def recurrent(self) -> list[tuple[int, Recurrent]]:
        return [(count, layer) for count, layer in self.hidden if isinstance(layer, Recurrent)]

    def pricing(self, place: Placement) -> dict[str, str]:
        """For each kind of layer, "tables" if they have its own kernels, and else "roofline"."""
        kinds = sorted({layer.pricing(place) for _, layer in self.hidden}, reverse=True)
        return {name: "tables" if is_timed else "roofline" for name, is_timed in kinds}

    def fault(self, worker: WorkerShape) -> str | None:
        return next(filter(None, (layer.fault(worker) for _, layer in self.layers)), None)

    def kv_bytes_per_token(self, worker: WorkerShape, length: float) -> float:
        """On average over a request of this length, of which a sliding window keeps only part."""
        return sum(count * layer.kv_bytes(worker, length) for count, layer in self.layers) / length

    def page_bytes(self, worker: WorkerShape) -> float:
        """A token's KV in one layer, without the keys of an indexer."""
        return min(filter(None, (layer.page_bytes(worker) for _, layer in self.hidden)))

    def state_bytes(self, worker: WorkerShape) -> float:
        return sum(count * layer.state_bytes(worker) for count, layer in self.layers)

    def in_flight_bytes(self, worker: WorkerShape) -> float:
        return sum(count * layer.in_flight_bytes(worker) for count, layer in self.layers)

    def weight_bytes(self, worker: WorkerShape) -> float:
        return _fixed_bytes(self, worker)[0]

    def working_bytes(self, worker: WorkerShape, max_num_tokens: int, max_batch_size: int) -> float:
        """The runtime, and the activations of a step. The limits are the whole worker's."""
        activations = max_num_tokens * _fixed_bytes(self, worker)[1]
        logits = max_batch_size * 4 * self.vocabulary.size
        return _RUNTIME_GB * 1e9 + (activations + logits) / worker.attention_dp

    def limit_qps(self, gpu: Gpu, request: MeanRequest, gain: float = 1.0) -> float:
        """One GPU's rate with arithmetic at its peak, and the KV read once for `gain` tokens."""
        request = replace(request, context=request.context / gain)
        return 1000 / sum(count * layer.least_ms(gpu, request) for count, layer in self.hidden)


@cache
def _fixed_bytes(model: GpuModel, worker: WorkerShape) -> tuple[float, float]:
    """The weights, and a token's activations: four copies of it, and the widest layer's own."""
    widest = max(layer.activation_bytes(worker) for _, layer in model.layers)
    weights = sum(count * layer.weight_bytes(worker) for count, layer in model.layers)
    if model.draft_head is not model.vocabulary:
        weights += model.draft_head.weight_bytes(worker)
    return weights, 2 * 4 * model.vocabulary.width + widest
