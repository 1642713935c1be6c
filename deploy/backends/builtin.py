"""What the embedded and the emulated backend share: our own workers, `prefill` and `decode`."""

from deploy.backends.backend import DEPLOYMENT_FILE, GPU_DEFAULTS, Address, Backend
from splitserve.config.deployment import Deployment, WorkerGroup
from splitserve.config.layout import Role
from splitserve.config.spec import Device

# Each of these libraries would start a thread for every core, in every process.
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def module_arguments(module: str, config_dir: str) -> list[str]:
    """What follows `python` for one of our processes."""
    return ["-P", "-m", module, "--deployment", f"{config_dir}/{DEPLOYMENT_FILE}"]


class BuiltinBackend(Backend):
    usual_startup_s = 8.0

    def arguments(
        self, deployment: Deployment, group: WorkerGroup, config_dir: str, address: Address | None
    ) -> list[str]:
        module = "prefill" if group.pool.role is Role.PREFILL else "decode"
        return module_arguments(module, config_dir)

    def environment(
        self, deployment: Deployment, group: WorkerGroup, address: Address | None
    ) -> dict[str, str]:
        on_gpus = self.device_kind(deployment.device) == "gpu"
        return {} if on_gpus else {"CUDA_VISIBLE_DEVICES": ""}

    def defaults(self, device: Device) -> dict[str, str]:
        return ONE_THREAD | (GPU_DEFAULTS if self.device_kind(device) == "gpu" else {})

    def fixed_at_start(self, deployment: Deployment, group: WorkerGroup) -> object:
        return group.engine
