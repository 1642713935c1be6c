"""The summary of a run by aiperf or by `vllm bench serve --save-result`."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from harness.results import LoadPoint
from harness.text_file import read_text
from splitserve.errors import BadInput
from splitserve.files import MAX_JSON_BYTES

AIPERF_FILE = "profile_export_aiperf.json"
_MOST_FAILED = 0.05  # failed requests were load too, of a size that the results do not give
_AT_ITS_CAP = 0.9  # of a limit on requests in flight: it, and not the rate, then set the pace

Figure = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e15)]
Count = Annotated[int, msgspec.Meta(ge=1, le=2**24)]


class ClientRun(NamedTuple):
    model: str | None
    num_requests: int
    prompt_tokens: float  # the means
    output_tokens: float
    point: LoadPoint
    is_all_at_once: bool


class _VllmResult(msgspec.Struct):
    completed: Count
    total_input_tokens: Figure
    total_output_tokens: Figure
    request_throughput: Positive
    request_rate: Positive | Literal["inf"]
    failed: Figure = 0
    model_id: str | None = None
    max_concurrency: Count | None = None
    ramp_up_strategy: str | None = None
    mean_ttft_ms: Figure | None = None
    median_ttft_ms: Figure | None = None
    mean_tpot_ms: Figure | None = None
    median_tpot_ms: Figure | None = None


class _Metric(msgspec.Struct):
    avg: Figure


class _Latency(msgspec.Struct):
    unit: Literal["ms"] = "ms"
    avg: Figure | None = None
    p50: Figure | None = None


class _Phase(msgspec.Struct):
    """Early versions have one, `loadgen`, and call its rate `request_rate`."""

    name: str = ""
    kind: str = ""
    type: str = "concurrency"
    concurrency: Count | None = None
    rate: Positive | None = None
    request_rate: Positive | None = None


class _Named(msgspec.Struct):
    name: str


class _Models(msgspec.Struct):
    items: list[_Named] = []


class _AiperfConfig(msgspec.Struct):
    models: _Models = msgspec.field(default_factory=_Models)
    phases: list[_Phase] = []
    loadgen: _Phase = msgspec.field(default_factory=_Phase)


class _AiperfResult(msgspec.Struct):
    request_count: _Metric
    request_throughput: _Metric
    input_sequence_length: _Metric
    output_sequence_length: _Metric
    input_config: _AiperfConfig
    error_request_count: _Metric | None = None
    time_to_first_token: _Latency = msgspec.field(default_factory=_Latency)
    # Despite its name, this is a mean for each request, as TPOT is.
    inter_token_latency: _Latency = msgspec.field(default_factory=_Latency)


def read_client_runs(path: Path) -> list[ClientRun]:
    """None if the file is neither's. With `--append-result`, vLLM writes a run on each line."""
    if ".json" not in path.name.lower():
        return []
    text = read_text(path, MAX_JSON_BYTES).strip()
    if '"request_throughput"' not in text:
        return []
    try:
        documents = text.split("\n") if text.partition("\n")[0].endswith("}") else [text]
        return [_run(json.loads(each)) for each in documents if each.strip()]
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise BadInput(
            f"{path} is no whole result of aiperf or vllm bench serve: {error}"
        ) from error
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


def _run(document: Any) -> ClientRun:
    if isinstance(document, dict) and "input_sequence_length" in document:
        result = _as_vllm(msgspec.convert(document, _AiperfResult))
    else:
        result = msgspec.convert(document, _VllmResult)
    if result.ramp_up_strategy:
        raise BadInput("its rate was ramped up: give a run at one rate or concurrency")
    if result.failed > _MOST_FAILED * (result.failed + result.completed):
        raise BadInput(f"{result.failed:,.0f} of its requests failed: give a run that was served")
    output_tokens = result.total_output_tokens / result.completed
    rate = math.inf if result.request_rate == "inf" else result.request_rate
    latency_ms = (result.mean_ttft_ms or 0) + (result.mean_tpot_ms or 0) * (output_tokens - 1)
    in_flight, cap = rate * latency_ms / 1000, result.max_concurrency
    is_closed = cap is not None and (math.isinf(rate) or in_flight >= _AT_ITS_CAP * cap)
    point = LoadPoint(
        valid=False,
        qps=result.request_throughput if is_closed or math.isinf(rate) else rate,
        tokens_per_s=result.request_throughput * output_tokens,
        concurrency=min(cap, result.completed) if cap and is_closed else None,
        ttft_mean_ms=result.mean_ttft_ms,
        ttft_median_ms=result.median_ttft_ms,
        tpot_mean_ms=result.mean_tpot_ms,
        tpot_median_ms=result.median_tpot_ms,
    )
    return ClientRun(
        model=result.model_id,
        num_requests=result.completed,
        prompt_tokens=result.total_input_tokens / result.completed,
        output_tokens=output_tokens,
        point=point,
        is_all_at_once=math.isinf(rate) and not is_closed,
    )


def _as_vllm(result: _AiperfResult) -> _VllmResult:
    config, count = result.input_config, round(result.request_count.avg)
    phases = [each for each in config.phases if "warmup" not in (each.name, each.kind)]
    phase, *others = phases or [config.loadgen]
    rate = phase.rate or phase.request_rate
    if others or not (rate or phase.type == "concurrency"):
        raise BadInput("its load changed as it ran: give a run at one rate or concurrency")
    if not (count and result.request_throughput.avg):
        raise BadInput("none of its requests finished")
    return _VllmResult(
        completed=count,
        failed=result.error_request_count.avg if result.error_request_count else 0,
        total_input_tokens=count * result.input_sequence_length.avg,
        total_output_tokens=count * result.output_sequence_length.avg,
        request_throughput=result.request_throughput.avg,
        request_rate=rate or "inf",
        max_concurrency=phase.concurrency or (None if rate else 1),
        model_id=next((each.name for each in config.models.items), None),
        mean_ttft_ms=result.time_to_first_token.avg,
        median_ttft_ms=result.time_to_first_token.p50,
        mean_tpot_ms=result.inter_token_latency.avg,
        median_tpot_ms=result.inter_token_latency.p50,
    )
