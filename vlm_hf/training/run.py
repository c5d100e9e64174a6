"""A run's folder: claimed, resumed or left alone, and never silently mixed with another run's."""

import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch.distributed
import yaml
from transformers import ProcessorMixin, TrainingArguments, set_seed
from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config

from vlm_hf.config import Config
from vlm_hf.data.prepared import Prepared
from vlm_hf.data.push import claim_repo
from vlm_hf.errors import UserError
from vlm_hf.evaluation.questions import write_predictions
from vlm_hf.evaluation.report import summary, write_report
from vlm_hf.files import atomic_folder, digest, locked, read_json, write_json
from vlm_hf.modeling.assemble import assemble
from vlm_hf.modeling.checkpoints import BASE, RUN_FILE, base_of, load_merged, optional_json, write_run_file
from vlm_hf.modeling.new_llava import restore_tower
from vlm_hf.training.trainer import FEATURES, Vis2SeqTrainer

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
STATE = "_run.json"
# What a run writes. Nothing else in its folder is ever removed.
PRODUCTS = (
    *(STATE, RUN_FILE, BASE, FEATURES, "checkpoint-*", "*.safetensors", "*.safetensors.index.json", "config.*"),
    *("adapter_config.json", "generation_config.json", "processor_config.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "qformer_tokenizer", "training_args.bin"),
    *("trainer_state.json", "all_results.json", "predictions.json", "report.html", "README.md"),
)
# Keys that may change between the parts of one run, since the weights do not depend on them.
FREE_KEYS = (
    *("overwrite", "output_dir", "resume_from_checkpoint", "share_images", "cache_features", "num_proc", "num_beams"),
    *("max_new_tokens", "max_eval_examples", "per_device_", "gradient_accumulation_", "gradient_checkpointing"),
    *("activation_checkpointing", "dataloader_num", "dataloader_p", "log", "save_s", "save_total", "eval_s", "eval_on"),
    *("disable_tqdm", "report_to", "run_name", "hub_", "push_to_hub", "ddp_", "attn_implementation"),
    *("data", "eval_data", "image_root", "eval_image_root"),  # the examples themselves are compared
)


class Run:
    def __init__(self, config: Config, args: TrainingArguments) -> None:
        """Exits if the folder holds this run, finished. Nothing is written before `start`."""
        self.config, self.args, self.folder = config, args, Path(os.path.abspath(args.output_dir))
        step_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        self.settings = {key: value for key, value in config.flat().items() if not key.startswith(FREE_KEYS)}
        self.settings |= {"examples in a step": step_size, "data_seed": args.data_seed}
        self.sources = digest(config.data, config.eval_data)
        self.checkpoint: str | None = None
        self._barrier_group = None
        if args.world_size > 1:  # preparing data may take far longer than the time-out of the default group
            self._barrier_group = torch.distributed.new_group(backend="gloo", timeout=timedelta(days=30))
        if config.model and Path(config.model).resolve().is_relative_to(self.folder.resolve()):
            raise UserError(f"The model lies in output_dir, {self.folder}. Give this run a folder of its own.")
        self.earlier = read_json(self.folder / STATE) if (self.folder / STATE).is_file() else None
        if self.earlier is None and (taken := next(self._products(), None)):
            raise UserError(f"{self.folder} holds {taken.name}, which is not from a run. Choose another output_dir.")
        if self.earlier and not config.overwrite:
            self._take_over(self.earlier)
        self._wait()

    def _take_over(self, earlier: dict) -> None:
        saved = [path for path in self.folder.glob("checkpoint-*") if _is_whole(path)]
        if not saved and not earlier["finished"]:
            return  # it has nothing to lose
        changed = [
            key for key in self.settings | earlier["settings"] if self.settings.get(key) != earlier["settings"].get(key)
        ]
        changed += ["data"] * (earlier["finished"] and earlier["sources"] != self.sources)
        remedy = "Choose another output_dir, or replace it with --overwrite."
        if changed:
            kind = "a finished" if earlier["finished"] else "an unfinished"
            raise UserError(f"{self.folder} holds {kind} run with other settings ({', '.join(changed)}). {remedy}")
        if earlier["finished"]:
            log.info(f"{self.folder} holds this run, already finished, and is left alone. {remedy}")
            raise SystemExit(0)
        self.checkpoint = str(max(saved, key=lambda path: int(path.name.rpartition("-")[2])))

    def start(self, processor: ProcessorMixin, data: Prepared) -> str:
        """Claim the folder. Returns the name of the model that training starts from."""
        args = self.args
        if "train" not in data.splits:
            raise UserError("The data has no training examples, only validation ones.")
        examples = digest(data.manifest.content, data.manifest.examples, data.manifest.shares)
        if self.checkpoint and self.earlier and self.earlier["examples"] != examples:
            raise UserError(
                f"{self.folder} holds an unfinished run on other data. Use --overwrite or another output_dir."
            )
        if args.push_to_hub and args.process_index == 0:
            claim_repo(args.hub_model_id or self.folder.name, "model", public=args.hub_private_repo is False)
        self.train_examples = data.manifest.examples["train"]
        self.state = {"format_version": FORMAT_VERSION, "finished": False, "settings": self.settings}
        self.state |= {"sources": self.sources, "examples": examples}
        if args.resume_from_checkpoint not in (None, "true", "True"):
            self.checkpoint = args.resume_from_checkpoint
        if len({checkpoint and Path(checkpoint).name for checkpoint in self._wait(self.checkpoint)}) > 1:
            raise UserError(f"The nodes see different checkpoints in {self.folder}. To resume, they must share it.")
        with locked(self.folder / STATE):
            for path in list(self._products()):
                broken = path.match("checkpoint-*") and not _is_whole(path)
                if path.name != STATE and (broken or not self.checkpoint):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            write_json(self.folder / STATE, self.state)
            write_run_file(self.folder, self.config.prompt or "")
        self._wait()
        name = self._starting_model(processor)
        self._wait()
        if self.checkpoint:
            log.info(f"Resuming from {self.checkpoint}")
        return name

    def _starting_model(self, processor: ProcessorMixin) -> str:
        """A model that exists nowhere else, or in a run that may be overwritten, is saved in this run's folder."""
        config, base = self.config, self.folder / BASE
        if config.model and not base_of(config.model) and not optional_json(config.model, RUN_FILE):
            return config.model
        with locked(base):
            if not base.exists():
                set_seed(self.args.seed)
                with self._unpartitioned(), atomic_folder(base) as draft:
                    model = load_merged(config.model) if config.model else assemble(config, processor)
                    restore_tower(model, processor)
                    model.should_save_on_this_rank = lambda _: True  # transformers would write on rank 0 alone
                    model.save_pretrained(draft)
        return str(base)

    @contextmanager
    def _unpartitioned(self) -> Iterator[None]:
        """Under ZeRO-3, transformers would spread a model that one rank builds in its own memory over all ranks."""
        unset_hf_deepspeed_config()
        yield
        if self.args.deepspeed:
            set_hf_deepspeed_config(self.args.hf_deepspeed_config)

    def train(self, trainer: Vis2SeqTrainer) -> None:
        """Train, save the model, evaluate it, and write the results and the report."""
        before = read_json(Path(self.checkpoint) / "trainer_state.json")["global_step"] if self.checkpoint else 0
        started = time.perf_counter()
        results = trainer.train(self.checkpoint).metrics
        seconds = time.perf_counter() - started - trainer.evaluation_seconds
        seen = trainer.sampler.examples_in(trainer.state.global_step)
        results = {"train_loss": results["train_loss"], "epoch": trainer.state.epoch, "train_runtime": seconds}
        results |= {"train_examples": self.train_examples, "train_examples_seen": seen}
        results["train_examples_per_second"] = (seen - trainer.sampler.examples_in(before)) / seconds
        trainer.save_model()
        results |= trainer.evaluate() if trainer.questions else {}
        for entry in trainer.state.log_history:
            results |= {key: value for key, value in entry.items() if key.startswith("baseline_")}
        self._wait()
        if self.args.should_save:
            self._finish(trainer, results)
        if self.args.local_process_index == 0:
            shutil.rmtree(self.folder / FEATURES, ignore_errors=True)
        log.info(f"\n{summary(results)}\n\nThe model is in {self.args.output_dir}; see report.html there.")

    def _finish(self, trainer: Vis2SeqTrainer, results: dict[str, float]) -> None:
        trainer.save_state()
        write_json(self.folder / "all_results.json", results)
        settings = self.config.flat() | {"bf16": self.args.bf16, "fp16": self.args.fp16, "overwrite": False}
        (self.folder / "config.yaml").write_text(yaml.safe_dump(settings, allow_unicode=True), encoding="utf-8")
        if trainer.answers.get("eval"):
            write_predictions(self.folder / "predictions.json", trainer.questions, trainer.answers["eval"])
        history = trainer.state.log_history
        write_report(self.folder / "report.html", results, history, trainer.questions, trainer.answers, settings)
        write_json(self.folder / STATE, self.state | {"finished": True})
        if "lora" not in self.config.tuned:
            shutil.rmtree(self.folder / BASE, ignore_errors=True)
        for lock in self.folder.glob(".*.lock"):
            lock.unlink(missing_ok=True)

    def _products(self) -> Iterator[Path]:
        return iter({path for pattern in PRODUCTS for path in self.folder.glob(pattern)})

    def _wait(self, message: str | None = None) -> list[str | None]:
        """Wait for all ranks, and return what each of them has to say."""
        messages = [message] * self.args.world_size
        if self._barrier_group:
            torch.distributed.all_gather_object(messages, message, self._barrier_group)
        return messages


def _is_whole(checkpoint: Path) -> bool:
    """Trainer writes its state last, so a checkpoint that was cut short has none that can be read."""
    try:
        return bool(read_json(checkpoint / "trainer_state.json"))
    except (OSError, ValueError):
        return False
