"""Rounding fp32 weights to 16 bits without losing what a short run has learned.

A pretrained bf16 weight lies exactly on a 16-bit value, and a short run moves it by less than half the gap to the next.
Rounding to the nearest value would put every such weight back. Rounding up or down at random, in proportion to the
distance, keeps the update on average, and costs about as much noise as rounding any fp32 model does.

Only the weights that a run *computed with* in fp32 need this. A model's config lists them, in two groups.
"""

import re
from collections.abc import Iterable
from typing import Literal

import torch
from transformers import PreTrainedConfig, PreTrainedModel

# "merged" weights had an adapter added to them. "tuned" ones learned in a run that computed in fp32.
Origin = Literal["merged", "tuned"]
CONFIG_KEY = "fp32_updates"
CHUNK = 1_000_003  # a prime, so that the random numbers, which each chunk reuses, line up with no matrix's rows
SEED = 0x5EED16  # not a seed that weights may have been drawn with, or the rounding would depend on their values


def mark_updated(config: PreTrainedConfig, origin: Origin, names: Iterable[str]) -> None:
    """Note in `config` that these weights hold updates that rounding to the nearest value would lose."""
    marks = dict(getattr(config, CONFIG_KEY, None) or {})
    marks[origin] = sorted({*marks.get(origin, ()), *map(_in_any_layer, names)})
    if marks[origin]:
        setattr(config, CONFIG_KEY, marks)


def has_updates(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, CONFIG_KEY, None))


def updated_weights(model: PreTrainedModel, origins: Iterable[Origin] = ("merged", "tuned")) -> set[str]:
    """Return the names of the weights that `mark_updated` has noted."""
    marks = getattr(model.config, CONFIG_KEY, None) or {}
    marked = {name for origin in origins for name in marks.get(origin, ())}
    return {name for name, _ in model.named_parameters() if _in_any_layer(name) in marked}


def round_updated(model: PreTrainedModel, dtype: torch.dtype, spared: Iterable[str] = ()) -> None:
    """Round a model's marked weights to values that `dtype` can hold, and drop the marks."""
    if dtype == torch.float32 or not has_updates(model.config):
        return
    for name in updated_weights(model) - set(spared):
        weight = model.get_parameter(name)
        if weight.dtype != dtype:
            weight.data = round_stochastically(weight.data, dtype).to(weight.dtype)
    delattr(model.config, CONFIG_KEY)


def round_stochastically(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round each value to one of its two neighbours in `dtype`, without bias. Every call gives the same result."""
    chances = torch.rand(min(CHUNK, values.numel()), generator=torch.Generator().manual_seed(SEED))
    rounded = []
    for exact in values.flatten().float().split(CHUNK):
        nearest = exact.to(dtype)
        error = exact - nearest.float()
        other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error.to(dtype)))
        gap = other.float() - nearest.float()
        rounded.append(torch.where(chances[: len(exact)] < error / gap, other, nearest))
    return torch.cat(rounded).view(values.shape)


def narrow_losslessly(model: PreTrainedModel) -> None:
    """Hold in 16 bits each weight that loses nothing by it, so that a copy of a model is no larger than its source."""
    for weight in model.parameters():
        for dtype in (torch.bfloat16, torch.float16):
            narrowed = weight.data.to(dtype)
            if torch.equal(narrowed.to(weight.dtype), weight.data):
                weight.data = narrowed
                break


def _in_any_layer(name: str) -> str:
    return re.sub(r"\.\d+(?=\.)", ".*", name)
