"""The order in which a run reads its training examples."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import islice

from datasets import Dataset

from vlm_hf.batching.sampler import GroupedSampler, MicroBatch, Order, StepSampler
from vlm_hf.batching.stream import Stream
from vlm_hf.config import Config
from vlm_hf.data.prepared import Prepared
from vlm_hf.data.pushed import PushedSplit
from vlm_hf.errors import UserError
from vlm_hf.media.augment import Augmenter
from vlm_hf.training.arguments import Arguments

log = logging.getLogger(__name__)


@dataclass
class StepDataset:
    """Gives DataLoader what the sampler names: rows of a dataset, or streamed rows that it has already read."""

    split: Dataset | PushedSplit
    examples: int
    augmenter: Augmenter | None = None

    def __len__(self) -> int:
        return self.examples

    def first(self, count: int) -> list[dict]:
        if isinstance(self.split, Dataset):
            return self.split.__getitems__(list(range(min(count, len(self.split)))))
        return next(self.split.groups())[:count]

    def read(self, rows: list) -> list[dict]:
        if rows and isinstance(self.split, Dataset):
            return self.split.__getitems__(rows)
        return list(rows)

    def __getitems__(self, rows: MicroBatch) -> list[dict]:
        """Return a micro-batch's examples, with what the batcher must know of their place in the run."""
        examples = self.read(rows)
        if examples:
            examples[0] = examples[0] | {"continues": rows.continues}
            examples[-1] = examples[-1] | {"is_last": True}
        if self.augmenter is None:
            return examples
        augment = replace(self.augmenter, epoch=rows.epoch)
        return [example | {"augment": augment} for example in examples]


def data_seed(args: Arguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def step_sampler(data: Prepared, config: Config, args: Arguments, steps_done: Callable[[], int]) -> StepSampler:
    group_trees = not args.resumes_format_1  # whose order of examples must stay as it was
    return StepSampler(
        training_order(data, config, data_seed(args), group_trees),
        batch_size=args.per_device_train_batch_size,
        accumulation=args.gradient_accumulation_steps,
        rank=args.process_index,
        ranks=args.world_size,
        drop_last=args.dataloader_drop_last,
        steps_done=steps_done,
    )


def training_order(data: Prepared, config: Config, seed: int, group_trees: bool = True) -> Order:
    train = data.splits["train"]
    shares = data.manifest.shares
    if isinstance(train, Dataset):
        return GroupedSampler(train, shares, config.examples_per_image, config.draws_per_epoch, seed, group_trees)
    if shares or config.draws_per_epoch:
        raise UserError("A stream is read straight through, so it cannot follow weights. Leave out streaming.")
    return Stream(train, data.manifest.examples["train"], config.examples_per_image, seed, group_trees)


def distinct_rows(sampler: StepSampler, steps: int) -> tuple[Iterable, int]:
    """Return each row that a run of this many steps reads, once, and their number."""
    order = sampler.order
    if isinstance(order, Stream):  # each of its epochs has every row
        count = len(order) if steps > sampler.steps else sampler.examples_in(steps)
        return islice(order.epoch(0), count), count
    rows: dict[int, None] = {}
    for number, first_step in enumerate(range(0, steps, sampler.steps)):
        count = sampler.examples_in(min(steps - first_step, sampler.steps))
        rows |= dict.fromkeys(islice(order.epoch(number), count))
    return rows, len(rows)


def log_shares(order: Order) -> None:
    """Say how an epoch divides among the sources, if there are several."""
    if not isinstance(order, GroupedSampler):
        return
    realised = order.realised()
    if len(realised) < 2:
        return
    for name, (draws, examples) in realised.items():
        if draws:
            of_draws = draws / order.draws_per_epoch
            of_examples = examples / len(order)
            log.info(f"{name}: {draws:,} draws ({of_draws:.1%}) and {examples:,} examples ({of_examples:.1%}) an epoch")
        else:
            log.warning(f"{name} gets no draw in the first epoch. Raise its weight or draws_per_epoch to train on it.")


def visits_per_epoch(order: Order) -> float:
    """Return how often an epoch draws each image, on average. A stream's images are not counted."""
    if isinstance(order, GroupedSampler):
        return order.draws_per_epoch / len(set(order.groups))
    return 0
