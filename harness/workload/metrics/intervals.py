"""How much each server's counters grew between its scrapes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.workload.metrics.scrapes import Counts, Scrape

LEAST_S = 1.0  # scrapes that are closer were taken at once, or their files were copied


class Interval(NamedTuple):
    duration_s: float
    counts: Counts


@dataclass
class Server:
    last: Scrape
    totals: Counts  # each series as it was last seen, since a scrape may miss a worker
    intervals: list[Interval] = field(default_factory=list)
    num_restarts: int = 0

    @property
    def duration_s(self) -> float:
        return sum(each.duration_s for each in self.intervals)

    @property
    def grown(self) -> list[Counts]:
        return [each.counts for each in self.intervals]

    def may_have_given(self, scrape: Scrape) -> bool:
        last = self.last
        if last.started_s is None or scrape.started_s is None:
            return last.origin == scrape.origin and scrape.time_s - last.time_s >= LEAST_S
        is_successor = scrape.started_s > last.time_s
        return last.origin == scrape.origin and (last.started_s == scrape.started_s or is_successor)

    def has_restarted(self, scrape: Scrape) -> bool:
        went_back = any(value < self.totals.get(key, 0) for key, value in scrape.counts.items())
        return went_back or scrape.started_s != self.last.started_s

    def add(self, scrape: Scrape) -> None:
        """What a server counted before it restarted is lost, so that interval is left out."""
        if self.has_restarted(scrape):
            self.num_restarts += 1
            self.totals = {}
        else:
            grown = {key: value - self.totals.get(key, 0) for key, value in scrape.counts.items()}
            self.intervals.append(Interval(scrape.time_s - self.last.time_s, grown))
        self.last, self.totals = scrape, self.totals | scrape.counts


def servers_of(scrapes: Iterable[Scrape]) -> list[Server]:
    """Replicas have the same labels, so only their scrapes' origins and times tell them apart."""
    servers: list[Server] = []
    for scrape in sorted(scrapes, key=lambda each: each.time_s):
        if possible := [each for each in servers if each.may_have_given(scrape)]:
            min(possible, key=lambda each: (each.has_restarted(scrape), each.last.time_s)).add(
                scrape
            )
        else:
            servers.append(Server(scrape, scrape.counts))
    return servers
