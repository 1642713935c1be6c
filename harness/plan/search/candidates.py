"""The layouts that a search chooses among. There can be 100,000, so they are kept as arrays."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from harness.plan.question import Question
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.worker_shape import WorkerShape

Kind = Literal["aggregated", "split", "hybrid"]
KINDS: tuple[Kind, ...] = ("aggregated", "split", "hybrid")  # from the simplest to run
Ints = NDArray[np.int64]


def kind_of(layout: Layout) -> Kind:
    return "aggregated" if layout.prefill is None else "hybrid" if layout.is_hybrid else "split"


def complexity(layout: Layout) -> tuple[int, int]:
    """Lower is simpler to run."""
    return KINDS.index(kind_of(layout)), max(pool.devices_per_worker for pool in layout.pools)


@dataclass(frozen=True)
class Candidates:
    """Each is a pair of indices into `pools`. A prefill index of -1 stands for no such pool."""

    question: Question
    pools: Sequence[Pool]
    prefill: Ints
    generating: Ints

    @classmethod
    def of(cls, question: Question, layouts: Sequence[Layout]) -> "Candidates":
        pools = list(dict.fromkeys(pool for layout in layouts for pool in layout.pools))
        prefill = [pools.index(each.prefill) if each.prefill else -1 for each in layouts]
        generating = [pools.index(each.decode) for each in layouts]
        return cls(question, pools, np.array(prefill, np.int64), np.array(generating, np.int64))

    @classmethod
    def within(
        cls,
        question: Question,
        workers: Sequence[WorkerShape],
        most_devices: Sequence[int],
        is_wanted: Callable[[Pool], bool] = lambda pool: True,
    ) -> "Candidates":
        """Every layout of these workers that can run, with at most so many of each machine's."""
        most = dict(zip((each.device for each in question.machines), most_devices, strict=True))
        pools: list[Pool] = []
        spans: dict[Pool | None, Ints] = {None: np.array([-1])}  # by the pool of one such worker
        for role, worker in itertools.product(Role, workers):
            counts = range(1, most[worker.device] // worker.num_devices + 1)
            wanted = [*filter(is_wanted, (question.pool(role, count, worker) for count in counts))]
            spans[question.pool(role, 1, worker)] = len(pools) + np.arange(len(wanted))
            pools += wanted
        pairs = [
            np.reshape(np.meshgrid(spans[first], spans[last]), (2, -1))
            for first, last in itertools.product(spans, spans)
            if last and _is_layout(first, last) and question.can_run(Layout(first, last))
        ]
        every = cls(question, pools, *np.concatenate([np.zeros((2, 0), np.int64), *pairs], axis=1))
        return every.where(np.all(every.devices <= most_devices, axis=1))

    @classmethod
    def filling(
        cls, question: Question, workers: Sequence[WorkerShape], num_devices: Sequence[int]
    ) -> "Candidates":
        """Those that leave too few idle, of each kind of device that they use, to make a worker."""
        every = cls.within(question, workers, num_devices)
        smallest = [
            min((each.num_devices for each in workers if each.device == machine.device), default=0)
            for machine in question.machines
        ]
        is_full = (every.devices == 0) | (num_devices - every.devices < smallest)
        return every.where(is_full.all(axis=1))

    def __len__(self) -> int:
        return len(self.prefill)

    def layout(self, index: int) -> Layout:
        first = self.prefill[index]
        return Layout(self.pools[first] if first >= 0 else None, self.pools[self.generating[index]])

    def layouts(self) -> list[Layout]:
        return list(map(self.layout, range(len(self))))

    def where(self, mask: NDArray[np.bool_]) -> "Candidates":
        return replace(self, prefill=self.prefill[mask], generating=self.generating[mask])

    def rivals(self) -> list["Candidates"]:
        """Those of each kind on the same kinds of device. The most expensive to simulate lead."""
        keys = np.column_stack([-self.kinds, self.devices > 0])
        return [self.where((keys == key).all(axis=1)) for key in np.unique(keys, axis=0)]

    def neighbours(self, layout: Layout) -> list[Layout]:
        """The same workers in other numbers: the nearest, and some further off."""
        alike = [other for other in self.layouts() if _workers(other) == _workers(layout)]
        alike.sort(key=lambda other: other.pools[0].count)
        place = alike.index(layout)
        moves = (3, -3, 1, -1) if len(alike) > 12 else (1, -1)
        return [alike[place + move] for move in moves if 0 <= place + move < len(alike)]

    def one_of_each_family(self) -> list[Layout]:
        """Of the layouts that have the same workers in other numbers, the most even."""
        counts = np.array([pool.count for pool in self.pools])
        order = np.argsort(np.abs(counts[self.prefill] - counts[self.generating]) * self.kinds)
        ones = [structs.replace(pool, count=1) for pool in self.pools]
        families = np.array([*map(ones.index, ones), -1])
        keys = np.column_stack([families[self.prefill], families[self.generating]])[order]
        return [self.layout(each) for each in order[np.unique(keys, True, axis=0)[1]]]

    @cached_property
    def devices(self) -> Ints:
        """A row for each candidate, with its devices of each of the question's machines."""
        machines = self.question.machines
        sizes = np.zeros((len(self.pools) + 1, len(machines)), np.int64)
        for index, pool in enumerate(self.pools):
            sizes[index, machines.index(self.question.machine(pool))] = pool.num_devices
        return np.asarray(sizes[self.prefill] + sizes[self.generating])

    @cached_property
    def kinds(self) -> Ints:
        """Indices into `KINDS`."""
        is_aggregated = np.array([pool.role is Role.AGGREGATED for pool in self.pools], np.int64)
        return np.where(self.prefill < 0, 0, 1 + is_aggregated[self.generating])


def _is_layout(first: Pool | None, last: Pool) -> bool:
    if first is None:
        return last.role is Role.AGGREGATED
    return first.role is Role.PREFILL and last.role is not Role.PREFILL


def _workers(layout: Layout) -> list[Pool]:
    return [structs.replace(pool, count=1) for pool in layout.pools]
