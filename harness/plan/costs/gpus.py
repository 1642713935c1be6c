"""The GPUs that can be planned for. Figures are NVIDIA's, as aiconfigurator-core records them."""

import msgspec

from splitserve.config.spec import Device, Link, Weights


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    table: str  # its name in the kernel tables
    sm: int  # CUDA's compute capability. The B300 runs the B200's kernels, and counts as 100
    memory_gb: float
    memory_gb_per_s: float
    tflops: dict[Weights, float]  # dense; only the precisions that it computes in
    pcie_gb_per_s: float = 64  # each way: 16 lanes of PCIe 5.0, or half of that for 4.0
    c2c_gb_per_s: float | None = None  # to a Grace CPU's memory, in place of PCIe
    nvlink_gb_per_s: float | None = None
    network_gb_per_s: float = 50
    domain: int = 8  # GPUs that PCIe or NVLink joins; beyond them lies the network

    def can_run(self, weights: Weights) -> bool:
        return weights in self.tflops or weights in ("mxfp4", "mxfp8", "int4")

    def peak_tflops(self, weights: Weights) -> float:
        return self.tflops[self.computes_in(weights)]

    def computes_in(self, weights: Weights) -> Weights:
        """The MX formats meet 8-bit inputs on Blackwell. Before it they are widened, as int4 is."""
        if weights in ("mxfp4", "mxfp8") and "nvfp4" in self.tflops:
            return "fp8"
        return weights if weights in self.tflops else "bf16"

    @property
    def host_gb_per_s(self) -> float:
        return self.c2c_gb_per_s or self.pcie_gb_per_s

    def usual_link(self, num_devices: int) -> Link:
        if num_devices > self.domain:
            return "network"
        return "nvlink" if self.nvlink_gb_per_s else "pcie"

    def link_gb_per_s(self, link: Link) -> float | None:
        rates = {"pcie": self.pcie_gb_per_s, "network": self.network_gb_per_s}
        return rates.get(link, self.nvlink_gb_per_s)


def _hopper(table: str, memory_gb: float, memory_gb_per_s: float) -> Gpu:
    return Gpu(
        table=table,
        sm=90,
        memory_gb=memory_gb,
        memory_gb_per_s=memory_gb_per_s,
        tflops={"fp8": 1978, "bf16": 989},
        nvlink_gb_per_s=450,
    )


def _blackwell(
    table: str, memory_gb: float, memory_gb_per_s: float, fp4: float, fp8: float, domain: int
) -> Gpu:
    return Gpu(
        table=table,
        sm=100,
        memory_gb=memory_gb,
        memory_gb_per_s=memory_gb_per_s,
        tflops={"nvfp4": fp4, "fp8": fp8, "bf16": fp8 / 2},
        # NVIDIA's Grace datasheet gives NVLink-C2C 450 GB/s each way, and two GPUs share a CPU.
        c2c_gb_per_s=450 / 2 if domain > 8 else None,
        nvlink_gb_per_s=900,
        network_gb_per_s=100,
        domain=domain,
    )


GPUS: dict[Device, Gpu] = {
    "rtx-pro-6000": Gpu(
        table="rtx_pro_6000_server",
        sm=120,
        memory_gb=102.6,
        memory_gb_per_s=1597,  # the Server Edition's; the tables' spec file has the Workstation's
        tflops={"nvfp4": 1871, "fp8": 936, "bf16": 468},
    ),
    "l40s": Gpu(
        table="l40s",
        sm=89,
        memory_gb=48.3,
        memory_gb_per_s=864,
        tflops={"fp8": 733, "bf16": 362},
        pcie_gb_per_s=32,
    ),
    "a100": Gpu(
        table="a100_sxm",
        sm=80,
        memory_gb=85.9,
        memory_gb_per_s=2039,
        tflops={"int8": 624, "bf16": 312},
        pcie_gb_per_s=32,
        nvlink_gb_per_s=300,
        network_gb_per_s=25,
    ),
    "h100": _hopper("h100_sxm", 85.9, 3350),
    "h200": _hopper("h200_sxm", 151.4, 4800),
    "b200": _blackwell("b200_sxm", 193.3, 7700, 9000, 4500, domain=8),
    "b300": _blackwell("b300_sxm", 288.4, 7750, 14000, 4500, domain=8),
    "gb200": _blackwell("gb200", 198.7, 8000, 10000, 5000, domain=72),
    "gb300": _blackwell("gb300", 298.0, 8000, 15000, 5000, domain=72),
}
