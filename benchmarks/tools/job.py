"""One timed run of one tool. This folder's modules run in the tools' own environments."""

import json
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

LORA_RANK, LORA_ALPHA = 16, 32
LORA_TARGETS = r".*(language|text)_model.*\.(q|k|v|o|gate|up|down)_proj"


@dataclass
class Chat:
    """A model's own chat template in pieces, from which each peer's is made, so that all see the same tokens."""

    start: str
    question: str  # {} stands for its text
    end: str  # of an answer; a newline follows it, unless it is the last
    image: str


CHATS = {
    "llava": Chat(
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n",
        "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_end|>",
        "<image>\n",
    ),
    "smolvlm": Chat("<|im_start|>", "User:{}<end_of_utterance>\nAssistant:", "<end_of_utterance>", "<image>"),
}


@dataclass
class Job:
    model: str
    family: str
    data: str
    examples: int
    tune: str
    recipe: str
    step: int
    epochs: int
    output_dir: str
    dtype: str
    steps: int | None = None
    batch: int | None = None
    workers: int = 0

    @classmethod
    def given(cls) -> "Job":
        return cls(**json.loads(sys.argv[1]))

    def training(self) -> dict[str, Any]:
        """The `TrainingArguments` of a peer."""
        assert self.batch
        return {
            "output_dir": self.output_dir,
            "per_device_train_batch_size": self.batch,
            "gradient_accumulation_steps": self.step // self.batch,
            "dataloader_num_workers": self.workers,
            "dataloader_pin_memory": torch.cuda.is_available(),
            "use_cpu": not torch.cuda.is_available(),
            "num_train_epochs": self.epochs,
            "max_steps": self.steps or -1,
            "learning_rate": 2e-4,
            "bf16": self.dtype == "bfloat16",
            "gradient_checkpointing": False,
            "save_strategy": "no",
            "logging_steps": 1,
            "report_to": "none",
        }


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch(TrainerCallback):
    """Writes result.json after the last step, and ends the process before any tool can save or evaluate.

    A run that is cut short is timed from the end of its first micro-batch, so that it is not charged for warming up.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.preparation, self.positions, self.skipped = job, 0.0, 0, 0
        self.facts: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.facts["tuned"] = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        model.get_input_embeddings().register_forward_pre_hook(self._count)
        self.started = _now()

    def _count(self, module: Any, inputs: tuple) -> None:
        self.positions += inputs[0].numel() if inputs[0].ndim == 2 else 0

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.job.steps and not self.skipped:
            self.started, self.skipped = _now(), args.per_device_train_batch_size

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.ended = _now()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        job = self.job
        examples = job.steps * job.step if job.steps else job.examples * job.epochs
        on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        result = self.facts | {
            "rate": (examples - self.skipped) / (self.preparation + self.ended - self.started),
            "memory": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else on_host,
            "positions": self.positions / examples,
            "loss": next(entry["train_loss"] for entry in state.log_history if "train_loss" in entry),
            "preparation": self.preparation,
        }
        Path(job.output_dir, "result.json").write_text(json.dumps(result))
        raise SystemExit(0)
