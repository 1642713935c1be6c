"""What the check writes, and prints."""

import msgspec

from benchmarks.gpu_check.command import heading
from splitserve.policy.step_costs import StepWork


class Check(msgspec.Struct):
    name: str
    passed: bool
    found: str


class Ceilings(msgspec.Struct):
    memory_gb_per_s: float
    bf16_tflops: float


class StepTime(msgspec.Struct):
    name: str
    work: StepWork
    gb: float  # the fewest that the step must read
    tflop: float
    ms: float  # the median, from chunks in to tokens out
    slowest_ms: float
    torch_ms: float
    predicted_ms: float | None = None


class Results(msgspec.Struct, kw_only=True):
    format: int = 1
    basis: str = "measured"  # but for `predicted_ms`
    gpu: str | None
    versions: dict[str, str]
    checks: list[Check]
    measured: Ceilings | None = None
    datasheet: Ceilings | None = None
    steps: list[StepTime] = []

    def to_text(self) -> str:
        lines = [heading(self.gpu, self.versions), ""]
        lines += [f"{'ok' if c.passed else 'FAILED':6} {c.name}: {c.found}" for c in self.checks]
        if not self.measured:
            return "\n".join(lines)
        peak = self.datasheet or self.measured
        lines += [
            "",
            f"A copy moves {self.measured.memory_gb_per_s:.0f} GB/s, and a large product runs at "
            f"{self.measured.bf16_tflops:.0f} TFLOP/s. Shares are of "
            f"{'the datasheet' if self.datasheet else 'these'}: "
            f"{peak.memory_gb_per_s:.0f} GB/s and {peak.bf16_tflops:.0f} TFLOP/s.",
            "",
            "| Step | ms | Torch path, ms | Roofline, ms | Of bandwidth | Of peak bf16 "
            "| Planner, ms (predicted) |",
            "|---|---|---|---|---|---|---|",
        ]
        for step in self.steps:
            memory_ms = 1000 * step.gb / peak.memory_gb_per_s
            arithmetic_ms = 1000 * step.tflop / peak.bf16_tflops
            predicted = f"{step.predicted_ms:.2f}" if step.predicted_ms else "-"
            lines.append(
                f"| {step.name} | {step.ms:.2f} | {step.torch_ms:.1f} "
                f"| {max(memory_ms, arithmetic_ms):.2f} | {memory_ms / step.ms:.1%} "
                f"| {arithmetic_ms / step.ms:.1%} | {predicted} |"
            )
        return "\n".join(lines)
