"""Where a request's time goes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from harness.report.entries import Entry, leaders
from harness.results import Stages
from splitserve.config.deployment import Basis

_MOST_BARS = 5


@dataclass(frozen=True)
class Timeline:
    name: str
    basis: Basis
    parts_ms: dict[str, float]  # in the order in which they pass

    @property
    def total_ms(self) -> float:
        return sum(self.parts_ms.values())

    def before_decode(self) -> "Timeline":
        """Decoding takes so much the longest that the rest needs a scale of its own."""
        parts_ms = {name: ms for name, ms in self.parts_ms.items() if name != "decode"}
        return Timeline(self.name, self.basis, parts_ms)


def timelines(entries: Sequence[Entry]) -> list[Timeline]:
    found = {each: timeline for each in entries if (timeline := _timeline(each))}
    return [found[each] for each in leaders(list(found), _MOST_BARS)]


def _timeline(entry: Entry) -> Timeline | None:
    """From the run itself if it could see the stages, else from the prediction beside it."""
    result = entry.result
    if result.stages:
        timeline = Timeline(entry.name, result.basis, _parts(result.stages))
    elif result.predicted and result.predicted.stages and not result.error:
        timeline = Timeline(entry.name, "predicted", _parts(result.predicted.stages))
    else:
        return None
    return timeline if 0 < timeline.total_ms < math.inf else None


def _parts(stages: Stages) -> dict[str, float]:
    return {
        "queue": max(stages.queue_ms, 0),
        "prefill": max(stages.prefill_ms, 0),
        "hand-off": max(stages.handoff_ms, 0),
        "decode": max(stages.decode_ms, 0),
    }
