"""What the fast mode (`--weights int8 --kv-dtype bf16`) costs SmolLM2-135M in accuracy.

The exact engine answers the project's own prompts greedily. Each answer is then fed, token by
token, to the fast mode and to llama.cpp's q8_0, and every next token is compared.
"""

from collections import defaultdict

import numpy as np
from scipy.special import log_softmax
from scipy.stats import binomtest

from benchmarks import llama_cpp
from benchmarks.llama_server import greedy_tokens
from benchmarks.table import Row, record
from harness.workload.load import load_workload
from splitserve.config.spec import DEFAULT_MODEL, Spec
from splitserve.engine.checkpoint import open_checkpoint
from splitserve.engine.cpu.runner import CpuRunner
from splitserve.engine.cpu.target import HAS_VNNI, may_use_tiles
from splitserve.engine.runner import Chunk, Sampling
from splitserve.hub import locate

ANSWER_TOKENS = 128
_BLOCK_SIZE, _TABLE_BLOCKS = 16, 16  # a table holds a prompt and its answer


def main() -> None:
    build = llama_cpp.chosen_build(__doc__)
    gguf = build.model(DEFAULT_MODEL, "q8_0")  # skips now, rather than after our half
    prompts = [prompt.tolist() for prompt in load_workload(Spec(workload="sample")).prompts or ()]
    checkpoint = open_checkpoint(locate(DEFAULT_MODEL, with_weights=True))
    tables = np.arange(len(prompts) * _TABLE_BLOCKS).reshape(len(prompts), -1)
    pool = checkpoint, tables.size, _BLOCK_SIZE
    exact = CpuRunner(*pool)
    roundings = {"AMX": may_use_tiles(), "VNNI": HAS_VNNI, "neither VNNI nor AMX": True}
    fast = {
        name: CpuRunner(*pool, int8=True, bf16_kv=True, amx=name == "AMX", vnni=name == "VNNI")
        for name, is_here in roundings.items()
        if is_here
    }

    chunks = [Chunk(p, 0, t, Sampling()) for p, t in zip(prompts, tables.tolist(), strict=True)]
    answers, agreements, divergences = [], defaultdict(list), defaultdict(list)
    for _ in range(ANSWER_TOKENS):
        expected = log_softmax(exact.logits(chunks), axis=1)
        answers.append(expected.argmax(1))
        for name, runner in fast.items():
            found = log_softmax(runner.logits(chunks), axis=1)
            agreements[name].append(found.argmax(1) == answers[-1])
            divergences[name].append((np.exp(expected) * (expected - found)).sum(1))
        chunks = [
            Chunk([token], chunk.start + len(chunk.token_ids), chunk.blocks, chunk.sampling)
            for chunk, token in zip(chunks, answers[-1].tolist(), strict=True)
        ]
    chosen = greedy_tokens(build, gguf, prompts, np.transpose(answers).tolist())
    peer = np.transpose(chosen) == answers  # [tokens, prompts]

    rows = []
    for name in fast:
        ours = np.array(agreements[name])
        # A sign test, on the tokens that only one of the two got right.
        chance = binomtest(int((ours & ~peer).sum()), int((ours != peer).sum())).pvalue
        measure = f"Fast mode ({name}): same greedy token as exact, of {ours.size:,}"
        figures = f"{ours.mean():.2%}", f"{peer.mean():.2%} (llama.cpp q8_0)", ""
        margin = f"{100 * (ours.mean() - peer.mean()):+.2f} points (p = {chance:.2f})"
        rows.append(Row(measure, *figures, margin, "no worse", "measured"))
        measure = f"Fast mode ({name}): mean KL divergence from exact, nats"
        rows.append(Row(measure, f"{np.mean(divergences[name]):.4f}", "", "", "", "", "measured"))
    # Only a CPU with a rounding can replace its rows.
    variant = "with AMX" if may_use_tiles() else "with VNNI" if HAS_VNNI else ""
    record("int8_accuracy", rows, variant)


if __name__ == "__main__":
    main()
