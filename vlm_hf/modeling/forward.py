"""The stock model's loss for less work: each image is seen once, and logits exist only where there is a label."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from vlm_hf.errors import UserError
from vlm_hf.families.base import Family
from vlm_hf.modeling.cache import FeatureCache
from vlm_hf.modeling.loss import IGNORE, LinearCrossEntropy


class FastForward:
    """Takes the place of `model.forward`, since DDP, DeepSpeed and PEFT all expect the work to happen in there.

    With `labels` it returns the loss. With the collator's `pictures` alone, it returns the language model's inputs,
    to generate from. Any other call goes to the stock method.
    """

    def __init__(self, model: PreTrainedModel, family: Family, label_smoothing: float = 0.0) -> None:
        self.model, self.family, self.label_smoothing = model, family, label_smoothing
        self.cache: FeatureCache | None = None
        self.stock = model.forward
        learning = {part for name, part in family.parts(model).items() if model.get_parameter(name).requires_grad}
        self.images_learn = bool(learning & {"vision", "projector"})
        self.features_learn = "vision" in learning or (self.images_learn and family.see_projects)
        self.projected = not self.images_learn and not family.projection_varies
        self.cacheable = bool(family.model_types) and not self.features_learn and not family.reads_embeddings
        model.forward = functools.wraps(self.stock)(lambda *args, **inputs: self(*args, **inputs))
        if family.model_types:
            _add_loss(model.get_output_embeddings())

    def __call__(self, *args: Any, pictures: dict | None = None, **inputs: Any) -> Any:
        labels, count = inputs.pop("labels", None), inputs.pop("num_items_in_batch", None)
        if labels is None:
            return self._embed(inputs["input_ids"], pictures) if pictures else self.stock(*args, **inputs)
        targets = labels if self.family.encoder_decoder else labels[:, 1:]
        learned = targets != IGNORE
        smoothing = self.label_smoothing if self.model.training else 0.0
        if pictures and not self.family.encoder_decoder:
            hidden = self.family.language_model(self.model)(
                **self._embed(inputs["input_ids"], pictures),
                attention_mask=inputs["attention_mask"],
                position_ids=inputs.get("position_ids"),
                use_cache=False,
            ).last_hidden_state
            loss = self.model.get_output_embeddings()(hidden[:, :-1][learned], targets[learned], smoothing)
        else:  # not every stock model can sum its loss, or divide it by the count of a whole step
            logits = self._logits(inputs, labels, pictures)[learned].float()
            loss = torch.nn.functional.cross_entropy(
                logits, targets[learned], reduction="sum", label_smoothing=smoothing
            )
        return {"loss": loss / (learned.sum() if count is None else count)}

    def _logits(self, inputs: dict[str, Any], labels: torch.Tensor, pictures: dict | None) -> torch.Tensor:
        if not pictures:
            return self.stock(**inputs, use_cache=False).logits[:, :-1]
        language = self.family.generator(self.model)
        return language(
            **self._embed(inputs["input_ids"], pictures),
            attention_mask=inputs["attention_mask"],
            decoder_input_ids=language.prepare_decoder_input_ids_from_labels(labels),
            use_cache=False,
        ).logits

    def _embed(self, ids: torch.Tensor, pictures: dict) -> dict[str, Any]:
        """Features are kept at the deepest frozen point: after the projector, unless that learns."""
        family, model, features = self.family, self.model, dict(pictures["known"])
        if pictures["unseen"]:
            keys, tokens = zip(*pictures["unseen"], strict=True)
            pixels = {k: v.to(model.dtype) if v.is_floating_point() else v for k, v in pictures["pixels"].items()}
            with torch.set_grad_enabled(self.features_learn and torch.is_grad_enabled()):
                seen = family.see(model, pixels, list(tokens))
                seen = family.project(model, seen) if self.projected else seen
            for key, value in zip(keys, seen, strict=True):
                features[key] = value.to(model.dtype)
                if self.cache:
                    self.cache.put(key, features[key])
        images = [features[key] for key in pictures["order"]]
        if images and not self.projected:
            images = family.project(model, images, **pictures["asked"])
        if sum(map(len, images)) != (ids == family.slot_id).sum():
            raise UserError("The images do not fit their tokens: one has changed in size. Prepare the data again.")
        return family.language_inputs(model, ids, torch.cat(images) if images else None)


def _add_loss(head: torch.nn.Linear) -> None:
    """Let `head(hidden, targets, smoothing)` give the summed loss.

    ZeRO-3 gathers a weight for each call of its module, and all ranks must make the same calls, however many chunks
    of labels they have. So the loop over chunks lies inside one call.
    """
    stock: Callable = head.forward

    def forward(hidden: torch.Tensor, targets: torch.Tensor | None = None, smoothing: float = 0.0) -> torch.Tensor:
        if targets is None:
            return stock(hidden)
        return LinearCrossEntropy.apply(hidden, head.weight, targets, smoothing, torch.is_grad_enabled())

    head.forward = forward
