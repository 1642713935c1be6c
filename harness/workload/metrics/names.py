"""What each kind of server calls its metrics.

From vLLM 0.31's `v1/metrics/loggers.py`, SGLang 0.5.21's `observability/metrics_collector.py` and
Dynamo 1.6's `prometheus_names.py`.
"""

from typing import NamedTuple

from splitserve.config.spec import BackendName


class Names(NamedTuple):
    """Of histograms. Each request is in `prompts` once."""

    server: str
    backend: BackendName | None
    prompts: str
    answers: str
    ttft: str
    tpot: str


# A router or a frontend sees a request once, however many workers serve it, so those come first.
SERVERS = (
    Names(
        "splitserve",
        None,
        "splitserve_request_prompt_tokens",
        "splitserve_request_answer_tokens",
        "splitserve_ttft_seconds",
        "splitserve_tpot_seconds",
    ),
    Names(
        "Dynamo",
        None,
        "dynamo_frontend_input_sequence_tokens",
        "dynamo_frontend_output_sequence_tokens",
        "dynamo_frontend_time_to_first_token_seconds",
        "dynamo_frontend_inter_token_latency_seconds",
    ),
    Names(
        "vLLM",
        "vllm",
        "vllm:request_prompt_tokens",
        "vllm:request_generation_tokens",
        "vllm:time_to_first_token_seconds",
        "vllm:request_time_per_output_token_seconds",
    ),
    Names(
        "SGLang",
        "sglang",
        "sglang:prompt_tokens_histogram",
        "sglang:generation_tokens_histogram",
        "sglang:time_to_first_token_seconds",
        "sglang:inter_token_latency_seconds",
    ),
)
# Prompt tokens that were found in a cache, and all that were looked for.
HITS = (
    ("splitserve_cached_tokens_total", "splitserve_prompt_tokens_total"),
    ("dynamo_frontend_cached_tokens_sum", "dynamo_frontend_input_sequence_tokens_sum"),
    ("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total"),
    ("sglang:cached_tokens_total", "sglang:prompt_tokens_histogram_sum"),
)
# Our frontend turns these away before it has tokenized them, so no histogram has them.
REFUSALS, HELD_OFF = "splitserve_refusals_total", "held_off"
COUNTERS = frozenset(
    [REFUSALS]
    + [name for pair in HITS for name in pair]
    + [f"{name}_{part}" for n in SERVERS for name in n[2:] for part in ("sum", "count")]
    + [f"{name}_bucket" for n in SERVERS for name in (n.prompts, n.answers)]
)
PROCESS_START = "process_start_time_seconds"

MODEL_LABELS = ("model_name", "model")
ROLE_LABELS = ("engine_type", "dynamo_component", "worker_type")
# These divide one engine's requests or tokens, so they do not tell engines apart.
PART_LABELS = ("le", "is_streaming", "cache_source")
