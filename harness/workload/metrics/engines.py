"""Counters by the engine that counted them, so that each request of one model counts once."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.workload.histogram import Bucket, Histogram
from harness.workload.metrics.names import (
    HELD_OFF,
    HITS,
    MODEL_LABELS,
    PART_LABELS,
    REFUSALS,
    ROLE_LABELS,
    Names,
)
from harness.workload.metrics.scrapes import Counts, Labels
from splitserve.errors import BadInput


@dataclass
class Engine:
    """Or a router, or a frontend. A bucket is keyed by its limit, and any other counter by 0."""

    labels: dict[str, str]
    counts: defaultdict[str, defaultdict[float, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )

    @property
    def model(self) -> str | None:
        return next(filter(None, map(self.labels.get, MODEL_LABELS)), None)

    @property
    def is_named_prefill(self) -> bool:
        return "prefill" in map(self.labels.get, ROLE_LABELS)

    def only_prefills(self, names: Names) -> bool:
        """vLLM labels no role, but a prefill worker ends every request at its first token."""
        num_answers = total([self], f"{names.answers}_count")
        is_curt = num_answers > 0 and total([self], f"{names.answers}_sum") <= num_answers
        return self.is_named_prefill or (is_curt and names.backend is not None)

    def drop_health_checks(self, names: Names) -> None:
        """Dynamo sends an idle worker a prompt of one token, for an answer of one."""
        lengths = (names.prompts, names.answers)
        count = min(self.counts[f"{name}_bucket"].get(1, 0) for name in lengths)
        for name in (f"{name}_{part}" for name in lengths for part in ("bucket", "sum", "count")):
            for limit in self.counts[name]:
                self.counts[name][limit] -= count * (limit >= 1 or not name.endswith("_bucket"))


def engines_in(parts: Iterable[Counts], names: Names) -> list[Engine]:
    """Of one server, with its `parts` added up."""
    engines: dict[Labels, Engine] = {}
    for counts in parts:
        for (name, labels), value in counts.items():
            own = frozenset(label for label in labels if label[0] not in PART_LABELS)
            engine = engines.setdefault(own, Engine(dict(own)))
            engine.counts[name][float(dict(labels)["le"]) if name.endswith("_bucket") else 0] += (
                value
            )
    for engine in engines.values():
        engine.drop_health_checks(names)
    return list(engines.values())


class Pools(NamedTuple):
    """Both pools of a split count every request, and only the prefill pool's hits save work."""

    prefilling: list[Engine]
    generating: list[Engine]


@dataclass(frozen=True)
class Subject:
    """The model whose traffic is wanted, and how it is served."""

    names: Names
    model: str | None
    is_split: bool

    @classmethod
    def of(cls, totals: Iterable[Counts], names: Names, wanted: Sequence[str]) -> "Subject":
        engines = (engine for counts in totals for engine in engines_in([counts], names))
        busy = [each for each in engines if total([each], f"{names.prompts}_count")]
        model = _chosen_model({each.model for each in busy}, wanted)
        roles = {each.only_prefills(names) for each in busy if each.model == model}
        return cls(names, model, is_split=len(roles) == 2)

    def pools(self, *servers: Iterable[Counts]) -> Pools:
        engines = [engine for parts in servers for engine in engines_in(parts, self.names)]
        engines = [each for each in engines if each.model in (self.model, None) or not self.model]
        if not self.is_split:
            return Pools(engines, engines)
        return Pools(
            [each for each in engines if each.only_prefills(self.names)],
            [each for each in engines if not each.only_prefills(self.names)],
        )

    def count(self, histogram: str, parts: Iterable[Counts]) -> float:
        return total(self.pools(parts).generating, f"{histogram}_count")

    def arrivals(self, parts: Iterable[Counts]) -> float:
        engines = self.pools(parts).generating
        held_off = (each for each in engines if each.labels.get("reason") == HELD_OFF)
        return total(engines, f"{self.names.prompts}_count") + total(held_off, REFUSALS)


def total(engines: Iterable[Engine], name: str) -> float:
    return sum(engine.counts[name][0] for engine in engines)


def mean(engines: Sequence[Engine], histogram: str) -> float | None:
    count = total(engines, f"{histogram}_count")
    return total(engines, f"{histogram}_sum") / count if count > 0 else None


def hit_rate(engines: Sequence[Engine]) -> float | None:
    """A server may count prompt tokens and not their hits, so the first to count some is taken."""
    rates = [total(engines, hits) / n for hits, tokens in HITS if (n := total(engines, tokens))]
    return min(next(filter(None, rates), 0.0), 1.0) if rates else None


def _chosen_model(models: set[str | None], wanted: Sequence[str]) -> str | None:
    """The only one that had requests, or else the first of `wanted`, whatever its folder."""
    if len(models) <= 1:
        return next(iter(models), None)
    for name in wanted:
        alike = [m for m in models if m and _last_part(m) == _last_part(name)]
        if name in models or len(alike) == 1:
            return name if name in models else alike[0]
    listed = ", ".join(sorted(map(str, models)))
    raise BadInput(f"it has several models ({listed:.300}): name one with --served-model-name")


def _last_part(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2].lower()


def histogram_of(engines: Sequence[Engine], name: str) -> Histogram:
    """A bucket counts all that is up to and including its limit. Engines' limits may differ."""
    found: Counter[tuple[int, float]] = Counter()
    for engine in engines:
        least, below = 1, 0.0
        limits = {math.inf: total([engine], f"{name}_count")} | engine.counts[f"{name}_bucket"]
        for limit, count in sorted(limits.items()):
            if count < below:
                raise BadInput(f"the buckets of {name} do not add up: a dump is cut or mixed")
            if limit >= least:
                most = limit if math.isinf(limit) else math.floor(limit)
                found[least, most] += round(count - below)
                least, below = int(min(most, 2**62)) + 1, count
    average = mean(engines, name)
    if not average or not found.total():
        raise BadInput(f"it has no finished request in {name}")
    buckets = (Bucket(*ends, n / found.total()) for ends, n in sorted(found.items()) if n)
    return Histogram(average, tuple(buckets))
