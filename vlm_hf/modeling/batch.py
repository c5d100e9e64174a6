"""The tensors of one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import torch

from vlm_hf.modeling.tree import PrefixTree

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Movable:
    """Gives a dataclass the two methods with which DataLoader and Trainer move a batch."""

    def to(self, device: torch.device) -> Self:
        return _mapped(self, lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def pin_memory(self) -> Self:
        return _mapped(self, torch.Tensor.pin_memory)


@dataclass(frozen=True)
class Labels(Movable):
    """The tokens to predict, example by example. Each tensor is [labels]."""

    tokens: torch.Tensor
    predicted_at: torch.Tensor  # an index into the flattened rows; one place may predict several labels
    examples: torch.Tensor  # which of the batch's examples each belongs to

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class TowerInput(Movable):
    """Images that the tower encodes in one call."""

    images: list[tuple[str, int]]  # the key and the number of tokens of each
    pixels: Tensors  # the processor's output
    continued: bool  # the last micro-batch ended with these images, so the runner may still have their features


@dataclass(frozen=True)
class Images(Movable):
    """The images of a batch. A key names the features of one image at one number of tokens."""

    keys: list[str]  # one for each copy of an image in the rows, in their order
    slots: torch.Tensor  # where their tokens are, as indices into the flattened rows
    cached: Tensors  # features, by key
    tower_inputs: list[TowerInput]  # of the images whose features are not cached
    qformer_inputs: Tensors  # a question for each key, if the projector reads one
    store: bool  # whether new features are worth a place in the cache
    last_keys: list[str]  # of the images that the next micro-batch may begin with

    @property
    def missing(self) -> list[tuple[str, int]]:
        return [image for each in self.tower_inputs for image in each.images]


@dataclass(frozen=True)
class Boxes(Movable):
    slots: torch.Tensor  # [boxes] where their tokens are
    corners: torch.Tensor  # [boxes, 4] as fractions of the image
    keys: list[str]  # for each box, the key of its image's tower layers
    wanted: list[str]  # those keys, and the keys of the layers that masks are matched with
    cached: Tensors  # those layers, where the cache has them


@dataclass(frozen=True)
class Masks(Movable):
    slots: torch.Tensor  # [masks] where the states that they are drawn from are
    phrase_ids: torch.Tensor  # [masks, tokens] the tokens of their phrases, padded
    phrase_weights: torch.Tensor  # the same shape: each token's share of its phrase, and 0 for padding
    targets: torch.Tensor  # [masks, side, side] from 0 to 255, on the grid of SAM's output
    weights: torch.Tensor  # the same shape: how much of each cell counts
    keys: list[str]  # for each mask, the key of its image's SAM embedding
    layer_keys: list[str]  # and that of its tower layers, if the head reads them
    extents: torch.Tensor  # [masks, 2] the fractions of SAM's width and height that its image fills
    cached: Tensors
    missing: list[tuple[str, torch.Tensor]]  # the key and the pixels of each image that SAM must encode

    def __len__(self) -> int:
        return len(self.keys)


@dataclass(frozen=True)
class Batch(Movable):
    """One shared row with its tree, or else one padded row for each example."""

    input_ids: torch.Tensor  # [rows, tokens]
    labels: Labels
    own_lengths: torch.Tensor  # [rows, tokens] the length of the example that put each token there
    sharers: torch.Tensor  # [rows, tokens] the number of examples that have each token
    unshared_tokens: int  # the sum of the examples' lengths
    position_ids: torch.Tensor | None = None  # [rows, tokens] or [axes, rows, tokens]
    tree: PrefixTree | None = None  # stays on the host, where attention plans its work
    attention_mask: torch.Tensor | None = None  # [rows, tokens], where padding could be attended to
    decoder_labels: torch.Tensor | None = None  # [rows, tokens] of an encoder-decoder model
    images: Images | None = None  # None if the stock forward pass reads `stock_inputs` instead
    stock_inputs: Tensors = field(default_factory=dict)
    boxes: Boxes | None = None
    masks: Masks | None = None

    @property
    def features(self) -> Tensors:
        """The features that the batch has at hand, by key."""
        parts = [part for part in (self.images, self.boxes) if part is not None]
        return {key: features for part in parts for key, features in part.cached.items()}


def _mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Return a copy of `value` with `change` applied to each tensor in it."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Movable):
        return replace(value, **{each.name: _mapped(getattr(value, each.name), change) for each in fields(value)})
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_mapped(item, change) for item in value)
    return value
