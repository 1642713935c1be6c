"""What `plan` reads in real vLLM's metrics, and in ours, under a known load."""

import asyncio
import json
import subprocess
import time
from urllib.request import urlopen

import pytest

from tests.deploy.served import SPLITSERVE, metrics_url, prose

QPS, PROMPTS, ANSWERS = 1.0, (12, 30, 66), (2, 3, 7)


def test_plan_recovers_the_rate_and_lengths_from_both_pools_and_from_the_endpoint(
    split, tokenizer, tmp_path, smol_model
):
    urls = {f"vllm/{worker.role}": metrics_url(worker) for worker in split.workers()}
    urls["ours"] = f"{split.url}/metrics"

    def dump():
        for name, url in urls.items():
            (folder := tmp_path / name).mkdir(parents=True, exist_ok=True)
            with urlopen(url, timeout=30) as answer:
                (folder / f"{time.time_ns() // 10**6}.prom").write_bytes(answer.read())

    async def send(count):
        async def one(index):
            await asyncio.sleep(index / QPS)
            prompt = prose(tokenizer, PROMPTS[index % 3], start=index)
            await split.complete(prompt, ANSWERS[index % 3])

        await asyncio.gather(asyncio.sleep(count / QPS), *map(one, range(count)))

    asyncio.run(send(3))
    dump()
    asyncio.run(send(60))
    dump()
    for folder, server in (("vllm", "vLLM"), ("ours", "splitserve")):
        command = [SPLITSERVE, "plan", "--workload", tmp_path / folder, "--json", "--layout", "1A"]
        command += ["--model", smol_model, "--device", "h100", "--min-duration-s", "5"]
        traffic = json.loads(subprocess.check_output(command))["traffic"]
        assert traffic["server"] == server and traffic["num_requests"] == 60
        found = [traffic[key] for key in ("qps", "mean_prompt_tokens", "mean_output_tokens")]
        assert found == pytest.approx([QPS, sum(PROMPTS) / 3, sum(ANSWERS) / 3], rel=0.1)
