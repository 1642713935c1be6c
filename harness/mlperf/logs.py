"""LoadGen's summary and detail logs, ours or anyone's."""

import json
import math
import re
from pathlib import Path

import msgspec

from harness.text_file import read_text
from splitserve.errors import BadInput

SUMMARY_FILE = "mlperf_log_summary.txt"
DETAIL_FILE = "mlperf_log_detail.txt"
ACCURACY_FILE = "mlperf_log_accuracy.json"
LOG_FILES = (SUMMARY_FILE, DETAIL_FILE, ACCURACY_FILE, "mlperf_log_trace.json")
MAX_LOG_BYTES = 2**26
_MAX_LOG_LINES = 1_000_000
_MAX_LINE_CHARACTERS = 100_000
_DETAIL_MARK = ":::mllog"
_STATISTICS = ("50.00", "90.00", "99.00")
# A detail log's key, and the line of a summary that holds the same figure.
_DETAIL_KEYS = {
    "effective_scenario": "scenario",
    "effective_target_qps": "target_qps",
    "effective_min_duration_ms": "min_duration (ms)",
    "requested_server_ttft_latency": "ttft_latency (ns)",
    "requested_server_tpot_latency": "tpot_latency (ns)",
    "result_validity": "result is",
    "result_perf_constraints_met": "performance constraints satisfied",
    "result_min_duration_met": "min duration satisfied",
    "result_min_queries_met": "min queries satisfied",
    "early_stopping_met": "early stopping satisfied",
    "result_scheduled_samples_per_sec": "scheduled samples per second",
    "result_completed_samples_per_sec": "completed samples per second",
    "result_completed_tokens_per_second": "completed tokens per second",
    "result_samples_per_second": "samples per second",
    "result_tokens_per_second": "tokens per second",
    "result_first_token_mean_latency_ns": "mean first token latency (ns)",
    "result_time_to_output_token_mean": "mean time to output token (ns)",
    **{
        f"result_first_token_{p}_percentile_latency_ns": f"{p} percentile first token latency (ns)"
        for p in _STATISTICS
    },
    **{
        f"result_time_per_output_token_{p}_percentile_ns": (
            f"{p} percentile time to output token (ns)"
        )
        for p in _STATISTICS
    },
}


class Latencies(msgspec.Struct, frozen=True, kw_only=True):
    mean_ms: float
    p50_ms: float
    p90_ms: float
    p99_ms: float


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """A performance run. Offline has no TTFT, TPOT or scheduled rate."""

    scenario: str  # server or offline; Interactive is Server with tighter bounds
    valid: bool  # LoadGen's word, which ignores `num_errors`
    unmet: tuple[str, ...]  # the conditions that it answers NO to, such as "early stopping"
    target_qps: float
    scheduled_qps: float | None
    completed_qps: float
    tokens_per_s: float
    ttft: Latencies | None
    tpot: Latencies | None
    ttft_bound_ms: float
    tpot_bound_ms: float
    min_duration_s: float
    num_errors: int

    @property
    def tokens_per_sample(self) -> float:
        return self.tokens_per_s / self.completed_qps if self.completed_qps else 0.0


def read_summary(path: Path) -> Summary:
    """Read a summary or a detail log, or the summary in a folder."""
    path = path / SUMMARY_FILE if path.is_dir() else path
    text = read_text(path, MAX_LOG_BYTES)
    fields = _Fields(path, text)
    scenario = fields.word("scenario", "server", "offline")
    is_server = scenario == "server"
    completed = "completed " if is_server else ""
    return Summary(
        scenario=scenario,
        valid=fields.word("result is", "valid", "invalid") == "valid",
        unmet=tuple(
            key.removesuffix(" satisfied")
            for key, (_, value) in fields.found.items()
            if key.endswith(" satisfied") and value == "no"
        ),
        target_qps=fields.number("target_qps"),
        scheduled_qps=fields.number("scheduled samples per second") if is_server else None,
        completed_qps=fields.number(f"{completed}samples per second"),
        tokens_per_s=fields.number(f"{completed}tokens per second"),
        ttft=fields.latencies("first token latency") if is_server else None,
        tpot=fields.latencies("time to output token") if is_server else None,
        ttft_bound_ms=fields.number("ttft_latency (ns)") / 1e6,
        tpot_bound_ms=fields.number("tpot_latency (ns)") / 1e6,
        min_duration_s=fields.number("min_duration (ms)") / 1e3,
        num_errors=fields.num_errors,
    )


class _Fields:
    """The `name : value` lines, in lower case, each with its line number."""

    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self.found: dict[str, tuple[int, str]] = {}
        self.num_errors = 0
        if text.count("\n") > _MAX_LOG_LINES:
            raise BadInput(f"{path} has more than the limit of {_MAX_LOG_LINES:,} lines")
        for number, line in enumerate(text.lower().split("\n"), start=1):
            if len(line) > _MAX_LINE_CHARACTERS:  # a list of samples, and none of our figures
                continue
            line = line.strip()
            if line.startswith(_DETAIL_MARK):
                name, value = self._detail(number, line.removeprefix(_DETAIL_MARK))
            elif errors := re.match(r"(\d{1,12})\s+errors?\s+encountered", line):
                self.num_errors = int(errors[1])
                continue
            else:
                name, _, value = line.partition(":")
            # LoadGen's versions, and even its lines, disagree on this name.
            name = " ".join(name.split()).replace("time per output", "time to output")
            if name == "result is" and name in self.found:
                raise BadInput(f"{path}, line {number}: a second run begins; give one run a file")
            if value:
                self.found.setdefault(name, (number, value.strip()))

    def _detail(self, number: int, text: str) -> tuple[str, str]:
        try:
            entry = json.loads(text)
            name, value = _DETAIL_KEYS.get(entry["key"], ""), entry["value"]
            self.num_errors += bool(entry["metadata"]["is_error"])
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise BadInput(f"{self._path}, line {number}: not an entry of a detail log") from error
        return name, ("yes" if value else "no") if isinstance(value, bool) else str(value)

    def _get(self, name: str) -> tuple[int, str]:
        if name not in self.found:
            raise BadInput(
                f"{self._path} is not the whole log of a LoadGen performance run "
                f"with token latencies: it has no {name!r} line"
            )
        return self.found[name]

    def word(self, name: str, *choices: str) -> str:
        line, value = self._get(name)
        if value not in choices:
            raise BadInput(
                f"{self._path}, line {line}: {name} {value!r} is not {' or '.join(choices)}"
            )
        return value

    def number(self, name: str) -> float:
        line, value = self._get(name)
        try:
            if math.isfinite(number := float(value)):
                return number
        except ValueError:
            pass
        raise BadInput(f"{self._path}, line {line}: {name} {value!r} is not a number")

    def latencies(self, name: str) -> Latencies:
        mean, p50, p90, p99 = (
            self.number(f"{statistic} {name} (ns)") / 1e6
            for statistic in ("mean", *(f"{p} percentile" for p in _STATISTICS))
        )
        return Latencies(mean_ms=mean, p50_ms=p50, p90_ms=p90, p99_ms=p99)
