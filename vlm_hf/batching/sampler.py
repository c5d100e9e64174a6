"""The order of examples: seeded, grouped by image, and the same for any number of ranks or workers."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any, Protocol

import numpy as np
from datasets import Dataset

from vlm_hf.data.prepared import column

Draw = list[int]  # the rows of up to `examples_per_image` examples of one group


def group_name(image_keys: Sequence[str], trees: Sequence[str], example_id: str) -> str:
    """Name the examples that begin alike: those of the same images, or the text-only ones of one dialogue tree."""
    if image_keys:
        return "".join(image_keys)
    return f"text {trees[0] if trees else example_id}"


def group_names(dataset: Dataset, group_trees: bool = True) -> list[str]:
    """Return each row's `group_name`."""
    trees = column(dataset, "kin") if group_trees else [()] * len(dataset)
    return list(map(group_name, column(dataset, "image_keys"), trees, column(dataset, "id")))


class Order(Protocol):
    """The examples of each epoch, as row numbers or as the rows themselves."""

    def __len__(self) -> int: ...
    def epoch(self, number: int) -> Iterable[Any]: ...
    def group_of(self, row: Any) -> str: ...


class GroupedSampler:
    """An endless stream of draws, cut into epochs of a fixed number of examples.

    `shares` gives each source's share of the draws. Without it, every example is seen once an epoch.
    """

    def __init__(
        self,
        dataset: Dataset,
        shares: dict[str, float] | None = None,
        examples_per_image: int = 8,
        draws_per_epoch: int | None = None,
        seed: int = 0,
        group_trees: bool = True,
    ) -> None:
        self.draw_size = examples_per_image
        self.seed = seed
        self.sources = column(dataset, "source")
        self.groups = group_names(dataset, group_trees)
        pools: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for row, (source, group) in enumerate(zip(self.sources, self.groups, strict=True)):
            pools[source if shares else ""][group].append(row)
        # Sorted, so that the order does not depend on where in the dataset a group's rows lie.
        self.pools = [[pool[group] for group in sorted(pool)] for _, pool in sorted(pools.items())]
        weights = np.array([shares[name] for name in sorted(pools)] if shares else [1.0])
        self.shares = weights / weights.sum()
        all_draws = sum(math.ceil(len(rows) / self.draw_size) for pool in self.pools for rows in pool)
        self.draws_per_epoch = draws_per_epoch or all_draws
        self.first_epoch = list(islice(self.draws(), self.draws_per_epoch))
        self._length = sum(len(draw) for draw in self.first_epoch)
        self._rows = chain.from_iterable(self.draws())
        self._next_epoch = 0

    def __len__(self) -> int:
        return self._length

    def draws(self) -> Iterator[Draw]:
        random = np.random.default_rng([self.seed])
        streams = [
            self._cover(pool, np.random.default_rng([self.seed, number]))
            for number, pool in enumerate(self.pools, start=1)
        ]
        while True:
            # Systematic sampling: each source's count is its exact quota, rounded up or down without bias.
            offset = random.uniform(1e-6, 1 - 1e-6)
            ends = np.floor(self.shares.cumsum() * self.draws_per_epoch + offset).astype(int)
            sources = np.arange(len(streams)).repeat(np.diff(ends, prepend=0))
            for source in random.permutation(sources).tolist():
                yield next(streams[source])

    def epoch(self, number: int) -> list[int]:
        if number < self._next_epoch:
            self._rows = chain.from_iterable(self.draws())
            self._next_epoch = 0
        start = (number - self._next_epoch) * len(self)
        self._next_epoch = number + 1
        return list(islice(self._rows, start, start + len(self)))

    def group_of(self, row: int) -> str:
        return self.groups[row]

    def realised(self) -> dict[str, tuple[int, int]]:
        """Return each source's draws and examples in the first epoch. Without shares, a draw may mix sources."""
        draws = Counter(source for draw in self.first_epoch for source in {self.sources[row] for row in draw})
        examples = Counter(self.sources[row] for draw in self.first_epoch for row in draw)
        return {source: (draws[source], examples[source]) for source in sorted(set(self.sources))}

    def _cover(self, pool: list[list[int]], random: np.random.Generator) -> Iterator[Draw]:
        """Yield every example of a source once, then all of them again in a new order."""
        while True:
            draws = []
            for rows in pool:
                if len(rows) > self.draw_size:
                    rows = random.permutation(rows).tolist()
                draws += [rows[start : start + self.draw_size] for start in range(0, len(rows), self.draw_size)]
            for number in random.permutation(len(draws)).tolist():
                yield draws[number]


class MicroBatch(list):
    """Rows, with the number of the epoch that they are read in."""

    def __init__(self, rows: Iterable[Any], epoch: int, continues: bool) -> None:
        super().__init__(rows)
        self.epoch = epoch
        self.continues = continues  # it begins with the group that this rank's last micro-batch ended with


@dataclass
class StepSampler:
    """Fixes the examples of each optimizer step, then hands this rank its micro-batches of them."""

    order: Order
    batch_size: int
    accumulation: int
    rank: int
    ranks: int
    drop_last: bool
    steps_done: Callable[[], int]

    @property
    def step_size(self) -> int:
        return self.batch_size * self.accumulation * self.ranks

    @property
    def steps(self) -> int:
        """The steps of an epoch."""
        rounded = math.floor if self.drop_last else math.ceil
        return max(rounded(len(self.order) / self.step_size), 1)

    def __len__(self) -> int:
        return self.steps * self.accumulation

    def examples_in(self, steps: int) -> int:
        epochs, rest = divmod(steps, self.steps)
        return epochs * min(len(self.order), self.steps * self.step_size) + rest * self.step_size

    def __iter__(self) -> Iterator[MicroBatch]:
        number = self.steps_done() // self.steps
        epoch = iter(self.order.epoch(number))
        previous: list[str] = []  # the groups of this rank's last micro-batch
        for _ in range(self.steps):
            rows = list(islice(epoch, self.step_size))
            groups = [self.order.group_of(row) for row in rows]
            spans = divide(groups, self.accumulation * self.ranks)
            for span in spans[self.rank :: self.ranks]:
                own = groups[span]
                continues = bool(own and previous) and own[0] == previous[-1]
                yield MicroBatch(rows[span], number, continues)
                previous = own or previous


def divide(groups: Sequence[str], parts: int) -> list[slice]:
    """Return near-equal spans, some perhaps empty. A cut moves by up to an eighth of a span to fall between groups."""
    reach = len(groups) // parts // 8
    cuts = [0]
    for part in range(1, parts):
        even = len(groups) * part // parts
        nearby = sorted(range(even - reach, even + reach + 1), key=lambda cut: abs(cut - even))
        between_groups = [cut for cut in nearby if groups and groups[cut - 1] != groups[cut]]
        cuts.append(between_groups[0] if between_groups else even)
    return [slice(start, end) for start, end in pairwise([*cuts, len(groups)])]
