"""A deployment of real vLLM workers, read through vLLM's metrics."""

from collections import Counter

from tests.deploy.served import Served, eventually, metrics_of, running

_HELD = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")


class ServedByVllm(Served):
    def counters_of(self, worker):
        """A prompt token's source is its name."""
        found = Counter()
        for sample in metrics_of(worker):
            if sample.name.startswith("vllm:") and not sample.name.endswith("_created"):
                name = sample.labels.get("source") or sample.name.removeprefix("vllm:")
                found[name] += sample.value
                if name == "request_prompt_tokens_bucket" and float(sample.labels["le"]) == 1:
                    found["canaries"] += sample.value  # or a test's own prompts of one token
        assert "kv_cache_usage_perc" in found
        for name in ("local_compute", "generation_tokens_total"):
            found[name] -= found["canaries"]
        return found

    def assert_nothing_is_held(self):
        """Blocks must come back because they were freed, and not because their lease ran out."""
        expired = self.counters()["nixl_num_kv_expired_reqs_total"]

        def is_idle():
            counters, router = self.counters(), self.status().router
            return not any([router.in_flight, router.held_tokens, *(counters[g] for g in _HELD)])

        eventually(is_idle)
        assert self.counters()["nixl_num_kv_expired_reqs_total"] == expired


def serving(python, model, layout, state_dir):
    """In fp32, where neither batching nor recomputing changes a greedy token."""
    flags = ["--backend", "vllm", "--worker-python", python, "--engine", "dtype=float32"]
    flags += ["--model", model, "--layout", layout, "--oversubscribe", "--kv-blocks", "128"]
    # The same settings in every layout, so that a resplit replaces only the workers that it must.
    flags += ["--max-batch-size", "16", "--max-num-tokens", "256"]
    return running(ServedByVllm, flags, state_dir)
