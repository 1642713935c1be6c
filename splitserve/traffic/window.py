"""What one router saw in the last minute, in a form that adds up over routers."""

from collections import Counter
from collections.abc import Iterable

import msgspec

from splitserve.config.deployment import Bounds, Deployment, PlannedLoad

SLICE_S = 5
_NUM_SLICES = 12

# How a request ended. A client that left before its first token was due has no outcome.
OUTCOMES = ("within", "late_ttft", "late_tpot", "late_both", "refused", "failed")
# Those that count against each bound.
MISSES = {
    "ttft": ("late_ttft", "late_both", "refused", "failed"),
    "tpot": ("late_tpot", "late_both", "refused", "failed"),
}


class Figures(msgspec.Struct, frozen=True, kw_only=True):
    """Of a whole deployment, as seen or as planned. None is unknown, or does not apply."""

    qps: float | None = None
    peak_qps: float | None = None  # in the busiest slice
    in_flight: float | None = None
    prompt_tokens: float | None = None
    answer_tokens: float | None = None
    hit_rate: float | None = None
    prefill_workers: float | None = None  # the fewest
    decode_workers: float | None = None
    prefill_slowdown: float | None = None
    decode_slowdown: float | None = None

    @classmethod
    def planned(cls, deployment: Deployment) -> "Figures":
        layout, replicas = deployment.layout, deployment.replicas
        load = deployment.groups[-1].admission or PlannedLoad()
        return cls(
            qps=load.qps * replicas or None,
            in_flight=load.concurrency * replicas or None,
            prompt_tokens=load.prompt_tokens,
            answer_tokens=load.answer_tokens if load.qps else None,
            hit_rate=load.hit_rate,
            prefill_workers=layout.prefill.count * replicas if layout.prefill else None,
            decode_workers=layout.decode.count * replicas,
        )


class Tally(msgspec.Struct):
    """Every key is text, since Dynamo carries it as JSON."""

    sums: dict[str, int] = {}
    outcomes: dict[str, int] = {}
    # These hold how often each number occurred.
    arrival_slices: dict[str, int] = {}
    ttft_ms: dict[str, int] = {}
    tpot_ms: dict[str, int] = {}
    prefill_workers: dict[str, int] = {}
    decode_workers: dict[str, int] = {}


def empty_tally() -> Tally:
    return Tally(*(Counter[str]() for _ in Tally.__struct_fields__))


def summed(tallies: Iterable[Tally]) -> Tally:
    """In the result, a key that is absent counts 0."""
    total = empty_tally()
    for tally in tallies:
        for name in Tally.__struct_fields__:
            getattr(total, name).update(getattr(tally, name))
    return total


class Recent(msgspec.Struct, frozen=True):
    window_s: float
    tally: Tally
    bounds: Bounds | None
    planned: Figures
    # The router's state now, as in its status.
    in_flight: int = 0
    prefill_slowdown: float | None = None
    decode_slowdown: float | None = None


class Window:
    """Times are the wall clock's, so that all routers' slices begin together."""

    def __init__(self) -> None:
        self._slices: dict[int, Tally] = {}
        self._began_s: float | None = None

    def at(self, now_s: float) -> Tally:
        """The slice to count in."""
        number = int(now_s // SLICE_S)
        if number not in self._slices:
            self._began_s = now_s if self._began_s is None else min(self._began_s, now_s)
            kept = {n: tally for n, tally in self._slices.items() if 0 < number - n < _NUM_SLICES}
            self._slices = kept | {number: empty_tally()}
        return self._slices[number]

    def arrive(self, now_s: float, count: int) -> None:
        self.at(now_s).arrival_slices[str(int(now_s // SLICE_S))] += count

    def recent(self, now_s: float, deployment: Deployment) -> Recent:
        self.at(now_s)  # drops the old slices
        assert self._began_s is not None
        oldest_s = (now_s // SLICE_S - _NUM_SLICES + 1) * SLICE_S
        total = msgspec.structs.astuple(summed(self._slices.values()))
        return Recent(
            max(now_s - max(oldest_s, self._began_s), 1.0),
            Tally(*map(dict, total)),
            deployment.bounds,
            Figures.planned(deployment),
        )
