"""Held-out loss and generated answers, on one rank or several."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

import torch
from accelerate.utils import gather_object, send_to_device
from peft import PeftModel
from tqdm import tqdm
from transformers import PreTrainedModel, TrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled

from vlm_hf.config import Config
from vlm_hf.data.collator import DataCollatorForVis2Seq
from vlm_hf.data.encoding import Encoder
from vlm_hf.evaluation.questions import Question, grade
from vlm_hf.modeling.cache import FeatureCache
from vlm_hf.modeling.checkpoints import unwrapped
from vlm_hf.modeling.forward import FastForward
from vlm_hf.modeling.loss import IGNORE


class Evaluator:
    """It gives `model` the fast forward, and sets `collator` to feed that."""

    def __init__(
        self,
        model: PreTrainedModel | PeftModel,
        collator: DataCollatorForVis2Seq,
        config: Config,
        args: TrainingArguments,
        dtype: torch.dtype,
    ) -> None:
        self.model, self.collator, self.config, self.args, self.dtype = unwrapped(model), collator, config, args, dtype
        self.forward = FastForward(self.model, collator.family, args.label_smoothing_factor)
        self.in_step = is_deepspeed_zero3_enabled()  # all ranks must call the same modules equally often
        collator.fast = bool(collator.family.model_types)
        collator.always_an_image = self.forward.images_learn or self.in_step
        self.stop_ids = Encoder(collator.processor).stop_ids(self.model)

    def use_cache(self, cache: FeatureCache) -> None:
        self.forward.cache = self.collator.cache = cache

    def evaluate(self, questions: Sequence[Question]) -> tuple[dict[str, float], list[str]]:
        scores = self.losses(questions)
        if self.args.prediction_loss_only:
            return scores, []
        answers = self.answer([question.examples()[0] for question in questions])
        return scores | grade(questions, answers), answers

    def losses(self, questions: Sequence[Question]) -> dict[str, float]:
        """The mean over labelled tokens, of all sources and of each."""
        batches = []
        for _, same_source in groupby(questions, lambda question: question.source):
            batches += self._batched([(question.dataset, row) for question in same_source for row in question.rows])
        mine = []
        with self._inference():
            for rows in self._my_share(batches, "Held-out loss"):
                examples = [dataset[row] for dataset, row in rows]
                batch = send_to_device(self.collator(examples), self.args.device)
                loss = self.model(**batch, num_items_in_batch=1)["loss"].item()
                if examples:
                    mine.append((examples[0]["source"], loss, int((batch["labels"] != IGNORE).sum())))
        sums: Counter[str] = Counter()
        tokens: Counter[str] = Counter()
        for source, loss, count in gather_object(mine):
            for key in ("loss", f"{source}_loss"):
                sums[key] += loss
                tokens[key] += count
        return {key: sums[key] / tokens[key] for key in sorted(sums) if key == "loss" or len(sums) > 2}

    def answer(self, examples: Sequence[dict]) -> list[str]:
        """Generate the last answer of each example from what comes before it."""
        by_length = sorted(range(len(examples)), key=lambda number: -len(examples[number]["input_ids"]))
        mine: list[tuple[int, str]] = []
        with self._inference():
            for numbers in self._my_share(self._batched(by_length), "Generating"):
                mine += zip(numbers, self._generate([examples[number] for number in numbers]), strict=False)
        return [answer for _, answer in sorted(gather_object(mine))]

    def _generate(self, examples: list[dict]) -> list[str]:
        batch = send_to_device(self.collator.prompts(examples), self.args.device)
        width = batch["input_ids"].shape[1]
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or 2**31
        if "pictures" in batch:
            batch = self.model(**batch) | {"attention_mask": batch["attention_mask"]}
        output = self.collator.family.generator(self.model).generate(
            **batch,
            max_new_tokens=max(min(self.config.max_new_tokens, context - width), 1),
            num_beams=self.config.num_beams,
            do_sample=False,
            use_cache=True,
            eos_token_id=self.stop_ids,
            pad_token_id=self.collator.pad_id,
            synced_gpus=self.in_step and self.args.world_size > 1,
        )
        answers = []
        for ids in (output[:, width:] if "input_ids" in batch else output).tolist():
            end = next((place for place, token in enumerate(ids) if token in self.stop_ids), len(ids))
            answers.append(self.collator.processor.tokenizer.decode(ids[:end], skip_special_tokens=True).strip())
        return answers

    def _batched(self, items: list) -> list[list]:
        size = self.args.per_device_eval_batch_size
        return [items[start : start + size] for start in range(0, len(items), size)]

    def _my_share(self, batches: list[list], title: str) -> Iterator[list]:
        if self.in_step:
            batches = batches + [[]] * (-len(batches) % self.args.world_size)
        mine, hidden = batches[self.args.process_index :: self.args.world_size], self.args.process_index > 0
        return iter(
            tqdm(mine, desc=title, unit="batch", leave=False, delay=1, disable=hidden or self.args.disable_tqdm)
        )

    @contextmanager
    def _inference(self) -> Iterator[None]:
        cache = self.forward.cache
        was_training, was_writing = self.model.training, bool(cache and cache.writing)
        if cache:  # held-out images are seen for the loss, and again to generate
            cache.writing = True
        self.model.eval()
        mixed = self.dtype != torch.float32 and not self.args.deepspeed  # which casts the weights instead
        with torch.no_grad(), torch.autocast(self.args.device.type, self.dtype, enabled=mixed):
            yield
        self.model.train(was_training)
        if cache:
            cache.writing = was_writing
