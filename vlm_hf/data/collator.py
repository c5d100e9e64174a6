"""Examples to tensors."""

import io
import logging
from collections.abc import Sequence
from dataclasses import InitVar, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import PreTrainedModel, ProcessorMixin

from vlm_hf.data.encoding import IGNORE, before_last_answer
from vlm_hf.data.images import open_image
from vlm_hf.data.layout import Strand, grow_trees, pack, shared_rows, stack
from vlm_hf.errors import UserError
from vlm_hf.families import family_of
from vlm_hf.modeling.cache import FeatureCache
from vlm_hf.modeling.checkpoints import unwrapped

log = logging.getLogger(__name__)


@dataclass
class DataCollatorForVis2Seq:
    """Pads and stacks prepared examples for a stock model, one row each.

    Given `model`, it also lets the examples of one image share a row, wherever that leaves the loss unchanged.
    """

    processor: ProcessorMixin
    model: InitVar[PreTrainedModel | None] = None
    share_images: bool = True

    def __post_init__(self, model: PreTrainedModel | None) -> None:
        model = unwrapped(model)
        self.family = family_of(self.processor, model)
        tokenizer = self.processor.tokenizer
        self.pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        # Set by our trainer, whose fast forward takes `pictures` in place of the stock model's arguments.
        self.fast = False
        self.cache: FeatureCache | None = None
        self.always_an_image = False
        self.share_rows = False
        if model is not None and self.share_images:
            obstacle = self.family.sharing_obstacle(model)
            if obstacle:
                log.info(f"Each example gets a row of its own: {obstacle}.")
            self.share_rows = not obstacle
            text_config = model.config.get_text_config()
            self.window = getattr(text_config, "sliding_window", None)
            # Eager attention adds its mask to the scores, where a boolean one would mask nothing.
            self.additive = model.dtype if text_config._attn_implementation == "eager" else None

    def __call__(self, examples: Sequence[dict]) -> dict[str, Any]:
        if examples and "images" not in examples[0]:
            raise UserError("The examples have lost their images. Set remove_unused_columns=False.")
        if not examples or (self.always_an_image and not any(example["images"] for example in examples)):
            examples = [*examples, self._blank]
        strands = [self._strand(example) for example in examples]
        # A mask that is passed in bypasses sliding windows, so it serves only examples that fit in one.
        if self.share_rows and all(len(strand.ids) <= (self.window or len(strand.ids)) for strand in strands):
            rows = pack(grow_trees(strands, self.family.slot_id))
            batch = self._finish_mask(shared_rows(rows, self.pad_id))
            examples = [tree.strands[0].example for row in rows for tree in row]
        else:
            batch = self._plain_rows(strands) | {"labels": stack([strand.labels for strand in strands], IGNORE)}
        return batch | self._image_inputs(examples)

    def prompts(self, examples: Sequence[dict]) -> dict[str, Any]:
        """A batch for generation: each example up to its last answer, padded on the left."""
        cut = [
            example | {"input_ids": before_last_answer(example["input_ids"], example["labels"])} for example in examples
        ]
        if self.always_an_image and not any(example["images"] for example in examples):
            cut.append(self._blank)
        return self._plain_rows([self._strand(example) for example in cut], left=True) | self._image_inputs(cut)

    def _strand(self, example: dict) -> Strand:
        ids = np.asarray(example["input_ids"])
        return Strand(example, ids, np.asarray(example["labels"]), self.family.positions(ids, example["image_sizes"]))

    def _plain_rows(self, strands: list[Strand], left: bool = False) -> dict[str, torch.Tensor]:
        ids = stack([strand.ids for strand in strands], self.pad_id, left)
        mask = stack([np.ones_like(strand.ids) for strand in strands], 0, left)  # not from the pad id, which may be EOS
        return {"input_ids": ids, "attention_mask": mask, **self.family.token_inputs(ids)}

    def _finish_mask(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        mask = batch["attention_mask"]
        if self.additive:
            mask = torch.zeros(mask.shape, dtype=self.additive).masked_fill(~mask, torch.finfo(self.additive).min)
        return batch | {"attention_mask": mask}

    def _image_inputs(self, examples: Sequence[dict]) -> dict[str, Any]:
        """The images of `examples` as the stock model takes them or, if `fast`, as the fast forward does."""
        examples = [example for example in examples if example["images"]]
        if not self.fast:
            return self._pixels(examples)
        order, known, unseen, to_decode = [], {}, [], []
        for example in examples:
            counts = [text.count(self.family.slot) for text in self.family.image_texts(example["image_sizes"])]
            keys = [f"{key}-{count}" for key, count in zip(example["image_keys"], counts, strict=True)]
            order += keys
            if self.share_images and set(keys) <= dict(unseen).keys():
                continue
            found = {key: known[key] if key in known else self.cache and self.cache.get(key) for key in keys}
            if all(features is not None for features in found.values()):
                known |= found
            else:
                unseen += zip(keys, counts, strict=True)
                to_decode.append(example)
        return {"pictures": {"order": order, "known": known, "unseen": unseen, "pixels": self._pixels(to_decode)}}

    def _pixels(self, examples: Sequence[dict]) -> dict[str, torch.Tensor]:
        images = [[open_image(image) for image in example["images"]] for example in examples]
        return self.family.pixel_inputs(images) if images else {}

    @cached_property
    def _blank(self) -> dict:
        """An example with an image and no label. It keeps a rank that has no images in step with the others."""
        size, file = (64, 64), io.BytesIO()
        Image.new("RGB", size, "white").save(file, "PNG")
        ids = self.processor.tokenizer(self.family.image_texts([size])[0] + " a b")["input_ids"]
        images = {"images": [file.getvalue()], "image_keys": ["blank"], "image_sizes": [size]}
        return {"input_ids": ids, "labels": [IGNORE] * len(ids), **images}
