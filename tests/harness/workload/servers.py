"""Metrics as each server writes them, through the library that most of them use."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

_1_2_5 = [m * 10**e for e in range(5) for m in (1, 2, 5)]
# The histograms of prompts, answers, TTFT and TPOT; hits and lookups; a label; buckets.
_KINDS = {
    "vLLM": (
        "vllm:request_prompt_tokens vllm:request_generation_tokens "
        "vllm:time_to_first_token_seconds vllm:request_time_per_output_token_seconds "
        "vllm:prefix_cache_hits vllm:prefix_cache_queries",
        "model_name",
        _1_2_5,
    ),
    "SGLang": (
        "sglang:prompt_tokens_histogram sglang:generation_tokens_histogram "
        "sglang:time_to_first_token_seconds sglang:inter_token_latency_seconds "
        "sglang:cached_tokens sglang:prompt_tokens",
        "model_name",
        [100, 300, 500, 700, 1000, 1500, 2000, 3000, 4000, 5000, 10000],
    ),
    "Dynamo": (
        "dynamo_frontend_input_sequence_tokens dynamo_frontend_output_sequence_tokens "
        "dynamo_frontend_time_to_first_token_seconds dynamo_frontend_inter_token_latency_seconds "
        "dynamo_frontend_cached_tokens dynamo_frontend_unused",
        "model",
        [0, 100, 210, 430, 870, 1800, 3600, 7400, 15000],
    ),
}


class Server:
    def __init__(self, kind="vLLM", started_s=None, labels=()):
        names, label, buckets = _KINDS[kind]
        self._registry = CollectorRegistry()
        options = {"labelnames": [label, *labels], "registry": self._registry}
        self._metrics = [
            Histogram(name, "Help.", buckets=buckets, **options)
            if index < 4 or kind == "Dynamo"
            else Counter(name, "Help.", **options)
            for index, name in enumerate(names.split())
        ]
        if started_s:
            Gauge("process_start_time_seconds", "Help.", registry=self._registry).set(started_s)

    def serve(self, count, prompt, answer, *labels, cached=0, model="m", ttft_s=0.1, tpot_s=0.01):
        values = (prompt, answer, ttft_s, tpot_s, cached, prompt)
        for metric, value in zip(self._metrics, values, strict=True):
            series = metric.labels(model, *labels)
            for _ in range(count):
                (series.inc if isinstance(series, Counter) else series.observe)(value)
        return self

    def text(self):
        return generate_latest(self._registry).decode()

    def dump(self, folder, time_s, name="metrics"):
        folder.mkdir(exist_ok=True)
        (path := folder / f"{name}-{1_800_000_000 + time_s}.prom").write_text(self.text())
        return path


@contextlib.contextmanager
def listening(answer):
    """`answer` is given a request, and returns a status and a text."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, text = answer(self)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
