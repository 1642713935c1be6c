"""Our own engine: numba kernels on a CPU, and Triton kernels on one GPU."""

from pathlib import Path

from deploy.backends.builtin import BuiltinBackend
from splitserve.config.deployment import Deployment
from splitserve.config.layout import Layout
from splitserve.config.model_config import ModelConfig
from splitserve.config.spec import Device, Spec
from splitserve.errors import BadInput

_ELSEWHERE = "use --backend trtllm, vllm or sglang"


class Embedded(BuiltinBackend):
    name = "embedded"
    title = "the embedded engine"
    worker_requirements = frozenset(
        {"nixl-cu12", "llvmlite", "ml-dtypes", "numba", "safetensors", "scipy"}
    )

    def check_spec(self, spec: Spec) -> None:
        if any(table.engine for table in (spec, spec.prefill, spec.decode)):
            raise BadInput(f"{self.title} takes no engine keys: {_ELSEWHERE}")

    def check_model(self, spec: Spec, config: ModelConfig) -> None:
        from splitserve.engine.load import check_embedded

        check_embedded(spec, config)

    def layout_refusal(self, spec: Spec, layout: Layout) -> str | None:
        if any(pool.ep > 1 for pool in layout.pools):
            return f"layout {layout}: {self.title} has no expert parallelism; {_ELSEWHERE}"
        if spec.device != "cpu" and any(pool.tp > 1 for pool in layout.pools):
            return f"layout {layout}: on GPUs {self.title} has no tensor parallelism; {_ELSEWHERE}"
        return None

    def is_exact(self, device: Device) -> bool:
        return device == "cpu"

    def check_weights(self, deployment: Deployment, folder: Path) -> None:
        from splitserve.engine.load import check_supported

        check_supported(folder, deployment.weights, cuda=deployment.device != "cpu")
