"""Run by vLLM's Python: reads prompt lengths, and prints the time of the step that prefills each.

The step includes scheduling and sampling, but neither HTTP nor the making of the request.
"""

import os
import sys
import time

from vllm import LLM, SamplingParams


def main(model: str, dtype: str) -> None:
    engine = LLM(
        model,
        dtype=dtype,
        max_model_len=4352,
        kv_cache_memory_bytes=2**30,
        max_num_batched_tokens=2048,
        max_num_seqs=64,
        enable_prefix_caching=False,
        disable_log_stats=True,
    ).llm_engine
    for number, line in enumerate(sys.stdin):
        prompt = {"prompt_token_ids": list(range(1000, 1000 + int(line)))}
        engine.add_request(str(number), prompt, SamplingParams(temperature=0, max_tokens=1))
        started = time.perf_counter()
        while engine.has_unfinished_requests():
            engine.step()
        # Not `print`, whose lines vLLM begins with the process's name.
        os.write(1, f"seconds {time.perf_counter() - started}\n".encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
