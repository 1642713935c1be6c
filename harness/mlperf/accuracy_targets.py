"""The accuracy gate: each score against a reference. Pure."""

from collections.abc import Mapping

import msgspec

from harness.mlperf.rouge import Scores

_LENGTHS = ("tokens_per_sample", "gen_len")
_LENGTH_RANGE = (0.9, 1.1)


class Official(msgspec.Struct, frozen=True, kw_only=True):
    benchmark: str  # its folder in a submission
    target: float  # percent of the reference
    scores: dict[str, float]
    eos_ids: tuple[int, ...]


# Scores and targets are those of tools/submission in mlcommons/inference, for v6.1.
OFFICIAL = {
    "llama2-70b": Official(
        benchmark="llama2-70b-99.9",
        target=99.9,
        scores={
            "rouge1": 44.4312,
            "rouge2": 22.0352,
            "rougeL": 28.6162,
            "tokens_per_sample": 294.45,
        },
        eos_ids=(2,),
    ),
    "llama3.1-8b": Official(
        benchmark="llama3.1-8b",
        target=99.0,
        scores={
            "rouge1": 38.7792,
            "rouge2": 15.9075,
            "rougeL": 24.4957,
            "rougeLsum": 35.793,
            "gen_len": 8_167_644,
        },
        eos_ids=(128001, 128008, 128009),
    ),
}


class Check(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    value: float
    reference: float
    least: float
    most: float | None = None
    passed: bool


def as_reference(scores: Scores) -> dict[str, float]:
    """Another run's scores as the reference, by the metrics that MLPerf checks for llama2-70b."""
    return {name: getattr(scores, name) for name in OFFICIAL["llama2-70b"].scores}


def check_scores(scores: Scores, reference: Mapping[str, float], target: float) -> list[Check]:
    checks = []
    for name, expected in reference.items():
        low, high = _LENGTH_RANGE if name in _LENGTHS else (target / 100, None)
        checks.append(within(name, getattr(scores, name), expected, low, high))
    return checks


def within(
    name: str, value: float, expected: float, low: float, high: float | None = None
) -> Check:
    least, most = expected * low, expected * high if high else None
    passed = value >= least and (most is None or value <= most)
    return Check(name=name, value=value, reference=expected, least=least, most=most, passed=passed)
