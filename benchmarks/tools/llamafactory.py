"""LLaMA-Factory's `train`. It has no plugin for SmolVLM's images."""

import json
from pathlib import Path

from llamafactory.data.formatter import EmptyFormatter, StringFormatter
from llamafactory.data.mm_plugin import get_mm_plugin
from llamafactory.data.template import register_template
from llamafactory.train.tuner import run_exp

from benchmarks.tools.job import CHATS, LORA_ALPHA, LORA_RANK, Job, Stopwatch

job = Job.given()
chat = CHATS[job.family]
register_template(
    name="same",
    # The newline between two turns goes with the question, so that it is no label.
    format_prefix=EmptyFormatter(slots=[chat.start.removesuffix("\n")]),
    format_user=StringFormatter(slots=["\n" + chat.question.format("{{content}}")]),
    format_assistant=StringFormatter(slots=["{{content}}" + chat.end]),
    mm_plugin=get_mm_plugin(name="llava", image_token="<image>"),
)
# Its templates cannot add to an image, so what follows one is written into the data.
rows = job.rows()
for row in rows:
    for message in row["messages"]:
        message["content"] = message["content"].replace("<image>", chat.image)
Path(job.output_dir, "work.json").write_text(json.dumps(rows))
tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
columns = {"messages": "messages", "images": "images"}
entry = {"file_name": "work.json", "formatting": "sharegpt", "columns": columns, "tags": tags}
Path(job.output_dir, "dataset_info.json").write_text(json.dumps({"work": entry}))
tuning = {
    "projector": {"finetuning_type": "full", "freeze_language_model": True, "freeze_multi_modal_projector": False},
    "lora": {"finetuning_type": "lora", "lora_rank": LORA_RANK, "lora_alpha": LORA_ALPHA, "lora_target": "all"},
}
settings = {
    "stage": "sft",
    "do_train": True,
    "model_name_or_path": job.model,
    "template": "same",
    "cutoff_len": 4096,
    "dataset": "work",
    "dataset_dir": job.output_dir,
    "overwrite_output_dir": True,
    "disable_gradient_checkpointing": True,
    "disable_shuffling": True,
    "flash_attn": "disabled" if job.attention == "eager" else job.attention,
}
run_exp(settings | tuning[job.tune] | job.training(), [Stopwatch(job)])
