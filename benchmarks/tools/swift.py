"""ms-swift's `swift sft`. Its templates for these two families refuse packing and padding-free batches."""

from typing import Any

import torch

# ms-swift decorates its ring attention, which does not run here, with a function that torch 2.16 has removed.
torch.jit.script = lambda function: function

from swift import SftArguments
from swift.pipelines.train.sft import SwiftSft
from swift.template import Template, TemplateMeta, register_template
from swift.template.templates.llava import LlavaHfTemplate
from swift.template.utils import align_image_inputs

from benchmarks.tools.job import CHATS, LORA_ALPHA, LORA_RANK, LORA_TARGETS, Job, Stopwatch


class SmolVLMTemplate(Template):
    """Takes the place of its template for Idefics3, which has another tokenizer's id for <image> written in."""

    placeholder_tokens = ["<image>"]

    def _encode(self, inputs: Any) -> dict:
        for message in inputs.messages:
            if message["role"] == "assistant":
                message["content"] = chat.before_answer + message["content"]
        row = super()._encode(inputs)
        processor = self.processor
        seen = processor(
            text=processor.decode(row["input_ids"]), images=inputs.images, return_tensors="pt", add_special_tokens=False
        )
        ids, labels = align_image_inputs(row["input_ids"], row["labels"], seen.input_ids[0], processor.image_token_id)
        return row | {"input_ids": ids, "labels": labels, "pixel_values": seen.pixel_values}


class Timed(SwiftSft):
    def train(self, trainer: Any) -> Any:
        trainer.add_callback(Stopwatch(job))
        return super().train(trainer)


TEMPLATES = {"llava": ("llava1_5_hf", LlavaHfTemplate), "smolvlm": ("idefics3", SmolVLMTemplate)}

job = Job.given()
chat = CHATS[job.family]
model_type, kind = TEMPLATES[job.family]
question = chat.question.format("{{QUERY}}")
register_template(TemplateMeta("same", [chat.start], [question], [chat.end + "\n"], [chat.end], template_cls=kind))
tuning = {
    "projector": {"tuner_type": "full", "freeze_llm": True, "freeze_aligner": False},
    "lora": {"tuner_type": "lora", "lora_rank": LORA_RANK, "lora_alpha": LORA_ALPHA, "target_regex": LORA_TARGETS},
}
Timed(
    SftArguments(
        model=job.model,
        model_type=model_type,
        template="same",
        dataset=[job.data],
        torch_dtype=job.dtype,
        device_map=None if torch.cuda.is_available() else "cpu",
        attn_impl=job.attention,
        dataset_shuffle=False,
        train_dataloader_shuffle=False,
        lora_dropout=0.0,
        use_hf=True,
        check_model=False,
        add_version=False,
        **tuning[job.tune],
        **job.training(),
    )
).main()
