"""What the fast mode (`--weights int8 --kv-dtype bf16`) costs SmolLM2-135M in accuracy.

The exact engine answers the project's own prompts greedily. Each answer is then fed, token by
token, to the fast one, and the two distributions of every next token are compared.
"""

import numpy as np
from scipy.special import log_softmax

from benchmarks.table import Row, record
from harness.workload.load import load_workload
from splitserve.config.spec import DEFAULT_MODEL, Spec
from splitserve.engine.checkpoint import open_checkpoint
from splitserve.engine.cpu.runner import CpuRunner
from splitserve.engine.runner import Chunk, Sampling
from splitserve.hub import locate

ANSWER_TOKENS = 64
_BLOCK_SIZE = 256  # one holds a prompt and its answer


def main() -> None:
    prompts = load_workload(Spec(workload="sample")).prompts
    assert prompts
    checkpoint = open_checkpoint(locate(DEFAULT_MODEL, with_weights=True))
    runners = [
        CpuRunner(checkpoint, len(prompts), _BLOCK_SIZE, int8=is_fast, bf16_kv=is_fast)
        for is_fast in (False, True)
    ]
    chunks = [Chunk(prompt.tolist(), 0, [row], Sampling()) for row, prompt in enumerate(prompts)]
    agreements, divergences = [], []
    for _ in range(ANSWER_TOKENS):
        exact, int8 = (log_softmax(runner.logits(chunks), axis=1) for runner in runners)
        agreements.append(exact.argmax(1) == int8.argmax(1))
        divergences.append((np.exp(exact) * (exact - int8)).sum(1))
        chunks = [
            Chunk([token], chunk.start + len(chunk.token_ids), chunk.blocks, chunk.sampling)
            for chunk, token in zip(chunks, exact.argmax(1).tolist(), strict=True)
        ]
    agreed = np.array(agreements)  # [tokens, prompts]
    num_same = agreed.all(0).sum()
    figures = {
        f"Fast mode: same greedy token, of {agreed.size:,}": f"{agreed.mean():.1%}",
        f"Fast mode: same {ANSWER_TOKENS}-token answer, of {len(prompts)}": f"{num_same}",
        "Fast mode: mean KL divergence, nats": f"{np.mean(divergences):.4f}",
    }
    peer = "against the exact engine"
    record("int8_accuracy", [Row(*pair, peer, "", "", "", "measured") for pair in figures.items()])


if __name__ == "__main__":
    main()
