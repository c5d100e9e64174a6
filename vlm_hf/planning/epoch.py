"""The forward passes of an epoch, made from the sample by the run's own sampler and batcher."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from vlm_hf.batching.batcher import Batcher
from vlm_hf.batching.collator import DataCollatorForVis2Seq
from vlm_hf.batching.layout import Layout
from vlm_hf.batching.pairs import answers_of
from vlm_hf.batching.sampler import GroupedSampler, StepSampler
from vlm_hf.batching.sequences import Example, TokenSequence, sequences_of
from vlm_hf.inference.runner import Runner
from vlm_hf.modeling.batch import Batch
from vlm_hf.planning.sample import MAX_GROUPS, Sample
from vlm_hf.planning.setup import Setup
from vlm_hf.training.order import data_seed
from vlm_hf.training.trainer import CACHE_FROM_VISITS

# Each stage of a pass, whose FLOPs are taken to be proportional to one count:
#   tower      image tokens that a frozen tower encodes       projector  image tokens, through all that is not frozen
#   language   tokens                                         attention  pairs of a query and a key that it sees
#   head       tokens that get logits                         sam        images that SAM encodes
#   masks      masks
Stage = Literal["tower", "projector", "language", "attention", "head", "sam", "masks"]


class Encoding(NamedTuple):
    """Work on one image whose result the feature cache can keep."""

    stage: Stage
    image_key: str
    work: int


@dataclass(frozen=True)
class Pass:
    examples: list[Example]
    work: Counter[Stage]
    unshared_work: Counter[Stage]  # with an unpadded row for each example
    encodings: set[Encoding]


@dataclass(frozen=True)
class Epoch:
    examples: int
    steps: int
    is_exact: bool  # all of the epoch was counted
    work: Counter[Stage]  # of the first epoch
    unshared_work: Counter[Stage]
    caches_features: bool
    passes: list[Pass]  # those that were counted
    splits_batches: bool  # a batch may be run as several passes


class _TextCollator(DataCollatorForVis2Seq):
    def image_inputs(self, sequences: Sequence[TokenSequence]) -> dict[str, Any]:
        return {}


class _TextBatcher(Batcher):
    """Lays out the rows, and opens no image."""

    def _with_media(self, batch: Batch, layout: Layout) -> Batch:
        return batch


def count_epoch(sample: Sample, setup: Setup, runner: Runner) -> Epoch:
    """Count the work of up to an epoch of the sample, and scale it to an epoch of all the data."""
    config = setup.config
    args = setup.args
    seed = data_seed(args)
    micro_batches = args.gradient_accumulation_steps * setup.ranks
    step_size = args.per_device_train_batch_size * micro_batches

    whole_sample = GroupedSampler(sample.rows, sample.shares, config.examples_per_image)
    all_draws, all_groups = _size_of_data(whole_sample, sample)
    draws = config.draws_per_epoch or round(all_draws)
    counted_draws = min(draws, max(whole_sample.draws_per_epoch, step_size, MAX_GROUPS))
    order = GroupedSampler(sample.rows, sample.shares, config.examples_per_image, counted_draws, seed)
    # A last, short step is a far larger part of the sample than of the epoch.
    drop_last = args.dataloader_drop_last or counted_draws < draws
    sampler = StepSampler(order, args.per_device_train_batch_size, micro_batches, 0, 1, drop_last, lambda: 0)

    collator = _TextCollator(sample.processor)
    collator.family = runner.family
    batcher = _TextBatcher(collator, runner.path, runner.batcher().grounding)
    micro_batch_rows = [sample.rows.__getitems__(rows) for rows in sampler if rows]
    if setup.preferences:
        micro_batch_rows = [[row for answer in answers_of(rows) for row in answer.rows] for rows in micro_batch_rows]
    batches = [_passes(rows, batcher) for rows in micro_batch_rows]
    passes = [each for batch in batches for each in batch]

    examples = round(len(order) * draws / counted_draws)
    steps = math.ceil(examples / step_size)
    if args.dataloader_drop_last and examples > step_size:
        steps = examples // step_size
        examples = steps * step_size
    scale = examples / sampler.examples_in(sampler.steps)
    work = _scaled([each.work for each in passes], scale)
    if batcher.carries_features:
        work["tower"] -= round(scale * _carried_work(batches, setup.ranks))

    epochs = args.max_steps / steps if args.max_steps > 0 else args.num_train_epochs
    caches = _caches_features(runner, setup, visits=epochs * draws / all_groups)
    if caches:
        work["tower"] = _work_with_cache("tower", passes, sample, scale)
        work["sam"] = _work_with_cache("sam", passes, sample, scale)
    return Epoch(
        examples=examples,
        steps=steps,
        is_exact=counted_draws == draws and set(sample.scales.values()) == {1},
        work=work,
        unshared_work=_scaled([each.unshared_work for each in passes], scale),
        caches_features=caches,
        passes=passes,
        splits_batches=len(passes) > len(batches),
    )


def _size_of_data(order: GroupedSampler, sample: Sample) -> tuple[float, float]:
    """Return the draws that cover all the data once, and its groups."""
    groups = [rows for pool in order.pools for rows in pool]
    scales = [sample.scales[order.sources[rows[0]]] for rows in groups]
    draws = sum(math.ceil(len(rows) / order.draw_size) * scale for rows, scale in zip(groups, scales, strict=True))
    return draws, sum(scales)


def _caches_features(runner: Runner, setup: Setup, visits: float) -> bool:
    if setup.config.augment:
        return False
    choice = setup.config.cache_features
    has_cache = replace(runner.path, device=setup.device).wants_cache(runner.model, runner.family, choice)
    return has_cache and (bool(choice) or visits > CACHE_FROM_VISITS)


def _work_with_cache(stage: Stage, passes: list[Pass], sample: Sample, scale: float) -> int:
    """Return a stage's work in a first epoch that encodes no image twice."""
    stands_for = {
        key: sample.scales[example["source"]]
        for each in passes
        for example in each.examples
        for key in example["image_keys"]
    }
    visits = Counter(encoding for each in passes for encoding in each.encodings if encoding.stage == stage)
    return round(sum(each.work * min(count * scale, stands_for[each.image_key]) for each, count in visits.items()))


def _carried_work(batches: list[list[Pass]], ranks: int) -> int:
    """Return the tower's work on the images that run on from one of a rank's micro-batches into its next."""
    encodings = [{encoding for each in batch for encoding in each.encodings} for batch in batches]
    repeated = [earlier & later for earlier, later in zip(encodings, encodings[ranks:], strict=False)]
    return sum(encoding.work for each in repeated for encoding in each)


def _scaled(counts: list[Counter[Stage]], scale: float) -> Counter[Stage]:
    totals: Counter[Stage] = sum(counts, Counter())
    return Counter({stage: round(total * scale) for stage, total in totals.items()})


def _passes(examples: list[Example], batcher: Batcher) -> list[Pass]:
    sequences = sequences_of(examples, batcher.family)
    passes = []
    for batch in batcher.passes(examples):
        numbers = sorted(set(batch.labels.examples.tolist()))
        own = [sequence for sequence in sequences if sequence.number in numbers]
        passes.append(_pass(batch, [examples[number] for number in numbers], own, batcher))
    return passes


def _pass(batch: Batch, examples: list[Example], sequences: list[TokenSequence], batcher: Batcher) -> Pass:
    images = [image for sequence in sequences for image in sequence.images]
    masked = [example for example in examples if example["masks"]]
    is_stock = batcher.path.stock_forward
    unshared: Counter[Stage] = Counter()
    unshared["tower"] = sum(len(image.places) for image in images)
    unshared["projector"] = unshared["tower"]
    unshared["language"] = batch.unshared_tokens
    unshared["attention"] = sum(math.comb(len(sequence.ids) + 1, 2) for sequence in sequences)
    unshared["head"] = batch.unshared_tokens if is_stock else len(batch.labels)
    unshared["sam"] = len(masked)
    unshared["masks"] = sum(len(example["masks"]) for example in masked)

    tower = {Encoding("tower", image.file_key, len(image.places)) for image in images}
    sam = {Encoding("sam", example["image_keys"][0], 1) for example in masked}
    work = unshared.copy()
    rows, width = batch.input_ids.shape
    work["language"] = rows * width
    work["attention"] = rows * math.comb(width + 1, 2) if batch.tree is None else int((batch.tree.depths + 1).sum())
    if is_stock:
        work["head"] = rows * width
    elif batcher.path.share:
        work["tower"] = sum(encoding.work for encoding in tower)
        work["sam"] = len(sam)
        if batch.tree is not None and not batcher.family.reads_question:
            work["projector"] = work["tower"]
    if batcher.path.features_learn:  # the tower then counts as projector, and runs once for each image it is given
        work["projector"] = work["tower"]
    return Pass(examples, work, unshared, tower | sam)
