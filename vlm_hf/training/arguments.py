"""`TrainingArguments` for this machine: its device, its precision and its launcher."""

import contextlib
import ctypes
import dataclasses
import json
import logging
import os
import platform
from typing import Any

import torch
from accelerate import DistributedType, PartialState
from pydantic import ConfigDict, TypeAdapter, ValidationError
from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from vlm_hf.config import Config
from vlm_hf.errors import UserError, suggestion
from vlm_hf.files import shipped
from vlm_hf.settings import explain

log = logging.getLogger(__name__)

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
UNSUPPORTED = {
    "auto_find_batch_size": "Set per_device_train_batch_size.",
    "train_sampling_strategy": "Examples are grouped by image; see examples_per_image.",
    "use_liger_kernel": "The loss is fused already.",
    "fsdp": "Use --deepspeed zero3.",
    "parallelism_config": "Use --deepspeed zero3.",
    "hub_strategy": "The model is pushed once, at the end.",
    "average_tokens_across_devices": "The loss is always the mean over a whole step's tokens.",
}


class Arguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        """One GPU a process. Trainer would otherwise use DataParallel, which cuts a batch's tensors apart."""
        return min(super().n_gpu, 1)


def training_arguments(config: Config) -> TrainingArguments:
    fields = {field.name: field for field in dataclasses.fields(TrainingArguments)}
    values = {key: _typed(key, fields[key].type, value) for key, value in config.training.items()}
    for key, remedy in UNSUPPORTED.items():
        if key in values and values[key] not in (fields[key].default, "end"):
            raise UserError(f"{key} cannot be changed here. {remedy}")
    if token := values.pop("hub_token", None):  # Trainer would save it with the model
        os.environ["HF_TOKEN"] = token
        del config.training["hub_token"]
    checkpoint = values.pop("resume_from_checkpoint", "true")
    if checkpoint.lower() == "false":
        raise UserError("An unfinished run resumes by itself. To start it afresh, use --overwrite.")
    if checkpoint.lower() != "true":
        if not os.path.isfile(os.path.join(checkpoint, "trainer_state.json")):
            raise UserError(f"resume_from_checkpoint: {checkpoint} is not a checkpoint's folder.")
        values["resume_from_checkpoint"] = checkpoint
    if values.get("deepspeed") in ("none", "false"):
        del values["deepspeed"]
    values = for_this_machine(values) | values | {"output_dir": config.output_dir, "remove_unused_columns": False}
    values.setdefault("per_device_eval_batch_size", values.get("per_device_train_batch_size", 8))
    values.setdefault("log_level_replica", "passive")  # or the other ranks would turn the libraries' warnings back on
    if values["use_cpu"]:  # accelerate imports DeepSpeed in any run, which would warn as it looked for a GPU
        os.environ["DS_ACCELERATOR"] = "cpu"
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # each new shape keeps its own kernel
            os.environ.setdefault(name, "256")
        _keep_freed_memory()
    if values.get("deepspeed"):
        values["deepspeed"] = _deepspeed_config(values["deepspeed"])
        _start_deepspeed(values)
    try:
        args = Arguments(**values)
    except (ValueError, TypeError) as error:
        raise UserError(f"These training settings do not work: {error}") from error
    if min(args.per_device_train_batch_size, args.per_device_eval_batch_size, args.gradient_accumulation_steps) < 1:
        raise UserError("Batch sizes and gradient_accumulation_steps must be at least 1.")
    if args.max_steps == 0 or (args.max_steps < 0 and args.num_train_epochs <= 0):
        raise UserError("max_steps or num_train_epochs must be above 0. `vlm-hf eval` evaluates without training.")
    if absent := set(args.report_to) - set(get_available_reporting_integrations()):
        raise UserError(f"report_to: {absent.pop()} is not installed, or not known to transformers.")
    if args.world_size == 1 and args.device.type == "cuda" and torch.cuda.device_count() > 1:
        log.info("Using one GPU. Start the recipe with `deepspeed` or `torchrun` to use them all.")
    return args


def compute_dtype(args: TrainingArguments) -> torch.dtype:
    return torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32


def _typed(key: str, kind: Any, value: Any) -> Any:
    """Flags and YAML scalars arrive as text."""
    if isinstance(value, str) and value.startswith("{"):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        return _untyped(value)
    try:
        return TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)
    except ValidationError as error:
        raise UserError(explain(error, key)) from None
    except NameError:  # its annotation names a class that is not imported
        return value


def _untyped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _untyped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_untyped(item) for item in value]
    with contextlib.suppress(ValueError, TypeError):
        return json.loads(value.lower())
    return value


def for_this_machine(given: dict[str, Any]) -> dict[str, Any]:
    accelerator = None if given.get("use_cpu") else torch.accelerator.current_accelerator(check_available=True)
    device = accelerator.type if accelerator else "cpu"
    chosen: dict[str, Any] = {"use_cpu": device == "cpu", "dataloader_pin_memory": device == "cuda"}
    if device == "cuda":  # a CPU has no cores to spare for decoding ahead
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        chosen["dataloader_num_workers"] = max(min((os.cpu_count() or 1) // ranks - 1, 8), 1)
    if "bf16" in given or "fp16" in given:
        return chosen
    if device == "cuda":
        return chosen | {"bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16": True}
    features = torch.cpu.get_capabilities() if device == "cpu" else {}
    return chosen | {"bf16": bool(features.get("avx512_bf16") or features.get("amx_bf16"))}


def _keep_freed_memory() -> None:
    """glibc hands each large tensor's memory back to the kernel, and a step then spends much of its time on faults."""
    if platform.libc_ver()[0] == "glibc":
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)


def _deepspeed_config(name: str | dict) -> str | dict:
    """A file, or one of ds_configs by its bare name."""
    if isinstance(name, dict) or os.path.isfile(name):
        return name
    names = {path.stem: str(path) for path in shipped("ds_configs").glob("*.json")}
    stem = name.removeprefix("ds_configs/").removesuffix(".json")
    if stem not in names:
        raise UserError(f"deepspeed must be a JSON file or one of {', '.join(sorted(names))}.{suggestion(stem, names)}")
    return names[stem]


def _start_deepspeed(values: dict[str, Any]) -> None:
    if "LOCAL_RANK" not in os.environ:  # no launcher, so this is the only rank
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    if values["use_cpu"]:
        # accelerate starts either CPU ranks or DeepSpeed, and never both. So it is given gloo ranks and then told.
        os.environ.pop("ACCELERATE_USE_CPU", None)
        PartialState(cpu=True).distributed_type = DistributedType.DEEPSPEED
        values["accelerator_config"] = {**(values.get("accelerator_config") or {}), "use_configured_state": True}
        import deepspeed

        deepspeed.init_distributed("gloo", verbose=False)
