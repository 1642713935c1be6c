"""MLPerf's two data sets as lengths, from quantile tables, so that planning needs no download."""

from pathlib import Path

import msgspec
import numpy as np

from harness.workload.workload import Lengths, Seconds
from splitserve.config.spec import Weights

QUANTILES_FILE = Path(__file__).with_name("quantiles.json")
# Llama-2-70B's mean answer depends on its precision. These are typical of MLPerf's published
# results; at 16 bits, and for int8, which has none, it is the figure in MLPerf's rules.
_OPENORCA_MEAN_ANSWER: dict[Weights, float] = {
    "nvfp4": 272,
    "fp8": 290,
    "bf16": 294.45,
    "int8": 294.45,
}


class Quantiles(msgspec.Struct, frozen=True, kw_only=True):
    source: str
    mean: float
    levels: list[float]
    tokens: list[float]

    def expand(self, count: int, seed: int) -> Seconds:
        """`count` lengths at evenly spaced levels, from the least to the greatest, shuffled."""
        lengths = np.interp(np.linspace(0, 1, count), self.levels, self.tokens)
        return lengths[np.random.RandomState(seed).permutation(count)]  # a stream frozen for good


class MlperfSet(msgspec.Struct, frozen=True):
    name: str
    num_samples: int
    max_output_tokens: int

    def prompt_lens(self) -> Lengths:
        return np.rint(self._table("prompts").expand(self.num_samples, seed=1)).astype(np.int32)

    def output_lens(self, weights: Weights) -> Lengths:
        """What the model writes, which is not the length of the data's reference answers."""
        if self.name == "cnndm":
            return np.full(self.num_samples, self.max_output_tokens, np.int32)
        lengths = self._table("answers").expand(self.num_samples, seed=2)
        # An answer that reached the limit stays there, and the others are scaled towards the mean.
        short = lengths < self.max_output_tokens
        for _ in range(4):
            wanted = _OPENORCA_MEAN_ANSWER[weights] * len(lengths) - lengths[~short].sum()
            lengths[short] *= wanted / lengths[short].sum()
            lengths = np.minimum(lengths, self.max_output_tokens)
        return np.rint(lengths).astype(np.int32)

    def answers_note(self, weights: Weights) -> str:
        if self.name == "cnndm":
            return "Answers are taken to be 128 tokens long, as nearly all of Llama-3.1-8B's are."
        return (
            "Answer lengths are Llama-2-70B's on OpenOrca, scaled to its mean of "
            f"{_OPENORCA_MEAN_ANSWER[weights]:.0f} tokens with {weights} weights."
        )

    def matches(self, prompt_lens: Lengths) -> bool:
        """Whether a file has this set's number of prompts and, within 2%, their mean length."""
        if len(prompt_lens) != self.num_samples:
            return False
        return abs(float(prompt_lens.mean()) / self._table("prompts").mean - 1) < 0.02

    def _table(self, part: str) -> Quantiles:
        tables = msgspec.json.decode(QUANTILES_FILE.read_bytes(), type=dict[str, Quantiles])
        return tables[f"{self.name}_{part}"]


MLPERF_SETS = {
    "openorca": MlperfSet("openorca", num_samples=24576, max_output_tokens=1024),
    "cnndm": MlperfSet("cnndm", num_samples=13368, max_output_tokens=128),
}
