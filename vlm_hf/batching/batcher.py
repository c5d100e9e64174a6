"""Examples as the batches that a runner takes."""

import heapq
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from vlm_hf.batching.collator import DataCollatorForVis2Seq
from vlm_hf.batching.grounding import GroundingBatcher
from vlm_hf.batching.layout import Layout, padded_layout, shared_layout, shared_row
from vlm_hf.batching.prefix_tree import SharedRow
from vlm_hf.batching.sequences import (
    Example,
    ImageSlots,
    TokenSequence,
    blank_sequence,
    pixel_inputs,
    prompts_of,
    sequences_of,
)
from vlm_hf.errors import UserError
from vlm_hf.families import Family
from vlm_hf.modeling.batch import Batch, Images, Labels, Tensors, TowerInput
from vlm_hf.modeling.fast_path import FastPath
from vlm_hf.modeling.feature_cache import FeatureCache, KnownFeatures
from vlm_hf.modeling.grounded.forward import LAYERS
from vlm_hf.modeling.kernels.loss import IGNORE


@dataclass(frozen=True)
class Batcher:
    """It holds no model, so loader workers can have a copy."""

    collator: DataCollatorForVis2Seq  # makes the padded rows
    path: FastPath
    grounding: GroundingBatcher | None = None
    cache: FeatureCache | None = None
    store_features: bool = False  # whether these batches' images will be seen again
    in_memory: Tensors = field(default_factory=dict)  # features that are at hand, by key

    @property
    def family(self) -> Family:
        return self.collator.family

    def knowing(self, *batches: Batch) -> "Batcher":
        """Return a batcher that takes the features of these batches' images from them."""
        return replace(self, in_memory={key: value for batch in batches for key, value in batch.features.items()})

    @property
    def _known(self) -> KnownFeatures:
        return KnownFeatures(self.in_memory, self.cache)

    def passes(self, examples: Sequence[Example]) -> list[Batch]:
        """Return the examples as batches whose losses add up: one, unless the fast path limits a pass's tokens."""
        sequences = self._sequences(examples)
        if not self.path.pass_tokens or not sequences:
            return [self._batch(sequences)]
        return [self._batch(group) for group in self._in_passes(sequences, self.path.pass_tokens)]

    def image_passes(self, examples: Sequence[Example]) -> list[Batch]:
        """Return batches that hold the prompts' images, for a runner to encode."""
        prompts = [prompt for prompt in prompts_of(examples, self.family) if prompt.images]
        if self.path.lockstep:  # a later pass may need the blank on one rank alone
            return [self._batch(prompts), self._batch([])]
        if not prompts:
            return []
        if not self.path.pass_tokens:
            return [self._batch(prompts)]
        # One image at a time is as fast on a CPU, and the tower's activations set the peak of memory.
        return [self._batch(group) for group in self._in_passes(prompts, tokens=1)]

    def batch(self, examples: Sequence[Example]) -> Batch:
        return self._batch(self._sequences(examples))

    def prompts(self, examples: Sequence[Example], beams: bool = False) -> Batch:
        """Return each example up to its last answer, to generate from: in a tree, or else in padded rows."""
        sequences = self._with_an_image(prompts_of(examples, self.family))
        if not self.prompts_share(beams):
            return self._padded(sequences, left=not self.family.encoder_decoder, stock=not self.embeds_prompts(beams))
        row = self._row(sequences)
        tree = replace(row.tree, prompt_ends=tuple(int(path[-1]) for path in row.paths))
        layout = shared_layout(sequences, self.family, replace(row, tree=tree))
        return self._with_media(_text_batch(layout, _labels(layout)), layout)

    def prompts_share(self, beams: bool) -> bool:
        """The self-check does not cover decoding, so a model with no family file is left to its stock `generate`."""
        return self.path.tree_attention is not None and self.family.is_listed and not beams

    def embeds_prompts(self, beams: bool) -> bool:
        """Whether generation takes its images' features from us, where the stock model would encode them itself."""
        return self.prompts_share(beams) or (self.family.generates_from_embeddings and not self.path.stock_forward)

    def _sequences(self, examples: Sequence[Example]) -> list[TokenSequence]:
        if not self.grounding and any(example.get("boxes") or example.get("masks") for example in examples):
            raise UserError("This model takes no boxes or masks. Train on this data with recipes/ground.py.")
        return sequences_of(examples, self.family)

    def _with_an_image(self, sequences: list[TokenSequence]) -> list[TokenSequence]:
        stock_needs_image = self.path.stock_forward and self.family.images_lead
        lacks_image = (self.path.needs_image or stock_needs_image) and not any(
            sequence.images for sequence in sequences
        )
        if lacks_image or not sequences:
            return [*sequences, blank_sequence(self.family)]
        return sequences

    def _in_passes(self, sequences: list[TokenSequence], tokens: int) -> list[list[TokenSequence]]:
        """Divide into near-equal groups of about this many tokens. What has an image or a tree in common stays so."""
        related: dict[Hashable, list[TokenSequence]] = defaultdict(list)
        for sequence in sequences:
            names = [image.key for image in sequence.images] or sequence.example.get("kin") or [sequence.number]
            related[tuple(names)].append(sequence)
        groups = list(related.values())
        sizes = [len(self._row(group)) for group in groups]
        count = min(math.ceil(sum(sizes) / tokens), len(groups))
        passes: list[list[TokenSequence]] = [[] for _ in range(count)]
        totals = [(0, number) for number in range(count)]  # a heap
        for size, group in sorted(zip(sizes, groups, strict=True), key=lambda pair: -pair[0]):
            total, smallest = totals[0]
            passes[smallest] += group
            heapq.heapreplace(totals, (total + size, smallest))
        # The first example may need the features that the last one replaces.
        return sorted(passes, key=lambda each: min(sequence.number for sequence in each))

    def _row(self, sequences: list[TokenSequence]) -> SharedRow:
        box_id = self.grounding.box_id if self.grounding else None
        return shared_row(sequences, self.family, self.path.share, box_id, whole=self.path.router_loss)

    def _batch(self, sequences: list[TokenSequence]) -> Batch:
        sequences = self._with_an_image(sequences)
        if self.path.tree_attention is None:
            return self._padded(sequences, left=False, stock=self.path.stock_forward)
        layout = shared_layout(sequences, self.family, self._row(sequences))
        return self._with_media(_text_batch(layout, _labels(layout)), layout)

    def _padded(self, sequences: list[TokenSequence], left: bool, stock: bool) -> Batch:
        rows = self.collator.padded_rows(sequences, left)
        attention_mask = rows.pop("attention_mask")
        padded_labels = rows.pop("labels")
        layout = padded_layout(sequences, self.family, rows.pop("input_ids"), attention_mask)
        if self.family.encoder_decoder:
            batch = _text_batch(layout, _decoder_labels(padded_labels, sequences))
            batch = replace(batch, decoder_labels=padded_labels, unshared_tokens=int(attention_mask.sum()))
        else:
            batch = _text_batch(layout, _labels(layout))
        batch = replace(batch, attention_mask=attention_mask)
        if stock:
            return replace(batch, stock_inputs=rows | self.collator.image_inputs(sequences))
        return self._with_media(batch, layout)

    def _with_media(self, batch: Batch, layout: Layout) -> Batch:
        if self.grounding is None:
            return replace(batch, images=self._images(layout, must_encode=set()))
        boxes = self.grounding.boxes(layout, self._known)
        # Boxes and masks read the tower's layers, so their image is encoded unless the cache has those too.
        must_encode = {key.removesuffix(LAYERS) for key in boxes.wanted if key not in boxes.cached}
        masks = self.grounding.masks(layout, self._known, self.path.share)
        return replace(batch, images=self._images(layout, must_encode), boxes=boxes, masks=masks)

    def _images(self, layout: Layout, must_encode: set[str]) -> Images:
        copies = _image_copies(layout)
        keys = [copy.image.key for copy in copies]
        cached = self._known.among(set(keys) - must_encode)
        available = set(cached)
        to_decode = []
        for sequence in layout.sequences:
            # The processor takes a sequence's images together, since their number may change how each is tiled.
            own = {image.key for image in sequence.images}
            if not own <= available:
                to_decode.append(sequence)
                if self.path.share:
                    available |= own
        last = [each for each in layout.sequences if self.carries_features and each.example.get("is_last")]
        return Images(
            keys=keys,
            slots=torch.from_numpy(np.concatenate([np.empty(0, dtype=np.int64), *(copy.slots for copy in copies)])),
            cached=cached,
            tower_inputs=self._tower_inputs(to_decode),
            qformer_inputs=self.collator.qformer_inputs([copy.question for copy in copies]),
            store=self.store_features,
            last_keys=[image.key for sequence in last for image in sequence.images],
        )

    @property
    def carries_features(self) -> bool:
        """Whether an image whose examples run on into the next micro-batch is encoded once for both."""
        # Grounding reads the tower's layers from a single call, and in lockstep all ranks must make the same calls.
        return self.path.share and self.path.cacheable and not self.path.lockstep and self.grounding is None

    def _tower_inputs(self, sequences: list[TokenSequence]) -> list[TowerInput]:
        """A continued image comes apart from the others, and with its pixels, which a resumed run needs."""
        parts: dict[bool, list[TokenSequence]] = defaultdict(list)
        for sequence in sequences:
            parts[self.carries_features and bool(sequence.example.get("continues"))].append(sequence)
        inputs = []
        for continued, part in parts.items():
            images = [(image.key, len(image.places)) for sequence in part for image in sequence.images]
            inputs.append(TowerInput(images, pixel_inputs(part, self.family), continued))
        return inputs


def count_tokens(examples: Sequence[Example], family: Family) -> int:
    """Return the length of the row that these examples would share."""
    return len(shared_row(sequences_of(examples, family), family))


@dataclass(frozen=True)
class _ImageCopy:
    image: ImageSlots
    slots: np.ndarray  # in the flattened rows
    question: str


def _image_copies(layout: Layout) -> list[_ImageCopy]:
    """Return each place in the rows at which an image stands, in their order."""
    copies = {}
    for sequence, path in zip(layout.sequences, layout.paths, strict=True):
        for image in sequence.images:
            slots = path[image.places]
            copies[slots[0]] = _ImageCopy(image, slots, sequence.question)
    return [copies[start] for start in sorted(copies)]


def _text_batch(layout: Layout, labels: Labels) -> Batch:
    return Batch(
        input_ids=layout.input_ids,
        labels=labels,
        own_lengths=layout.own_lengths,
        sharers=layout.sharers(),
        unshared_tokens=sum(len(sequence.ids) for sequence in layout.sequences),
        position_ids=layout.position_ids,
        tree=layout.tree,
    )


def _labels(layout: Layout) -> Labels:
    """Each label is predicted at the token before it on its own path."""
    places = [sequence.label_places for sequence in layout.sequences]
    tokens = [sequence.labels[own] for sequence, own in zip(layout.sequences, places, strict=True)]
    numbers = np.repeat([sequence.number for sequence in layout.sequences], [len(own) for own in places])
    return Labels(
        tokens=torch.from_numpy(np.concatenate(tokens)),
        predicted_at=layout.places([own - 1 for own in places]),
        examples=torch.from_numpy(numbers),
    )


def _decoder_labels(padded: torch.Tensor, sequences: Sequence[TokenSequence]) -> Labels:
    """A decoder's input is shifted already, so each label is predicted at its own place."""
    places = (padded.flatten() != IGNORE).nonzero()[:, 0]
    numbers = torch.tensor([sequence.number for sequence in sequences])
    return Labels(padded.flatten()[places], places, numbers[places // padded.shape[1]])
