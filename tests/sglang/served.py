"""A deployment of real SGLang workers, read through SGLang's metrics."""

import re
from collections import Counter
from pathlib import Path

from tests.deploy.served import MODEL, Served, eventually, metrics_of, running

CHUNK = 128
_HELD = re.compile(r"kv_used_tokens|num_running_reqs|num_\w*queue_reqs")


class ServedBySglang(Served):
    def counters_of(self, worker):
        """Tokens that were computed are named by their mode. Canaries have one of each kind."""
        found = Counter()
        for sample in metrics_of(worker):
            if sample.name.startswith("sglang:"):
                name = sample.name.removeprefix("sglang:")
                found[sample.labels["mode"] if name == "realtime_tokens_total" else name] += (
                    sample.value
                )
        assert "kv_used_tokens" in found
        return found

    def held(self):
        return [name for name in self.counters() if _HELD.fullmatch(name)]

    def assert_nothing_is_held(self):
        """A request first brings SGLang's gauges up to date. None may come free by its timeout."""
        self.client.completions.create(model=MODEL, prompt=[7, 8], max_tokens=3, temperature=0)
        eventually(lambda: not (self.status().router.in_flight or self.held()), 45)


def serving(model, layout, state_dir):
    """Planned for a GPU, and run in fp32, where no batch or chunk changes a greedy token."""
    flags = ["--backend", "sglang", "--device", "h100", "--devices", "2", "--weights", "bf16"]
    flags += ["--model", model, "--layout", layout, "--stream-interval", "3"]
    flags += ["--max-batch-size", "8", "--max-num-tokens", str(CHUNK)]
    flags += ["--engine", "enable_metrics=true", "--engine", "decode_log_interval=1"]
    # With free whitespace, so small a model may write nothing else.
    flags += ["--engine", "constrained_json_disable_any_whitespace=true"]
    flags += ["--worker-python", Path(__file__).parent / "environment/python"]
    return running(ServedBySglang, flags, state_dir)
