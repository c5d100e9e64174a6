"""Using a finished model: evaluating it and exporting it."""

import logging
import tempfile
from pathlib import Path

import torch
from transformers import ProcessorMixin

from vlm_hf.config import Config
from vlm_hf.console import is_first_rank
from vlm_hf.data.collator import DataCollatorForVis2Seq
from vlm_hf.data.encoding import Encoder
from vlm_hf.data.loading import load_data
from vlm_hf.errors import UserError
from vlm_hf.evaluation.evaluator import Evaluator
from vlm_hf.evaluation.posing import pose
from vlm_hf.evaluation.questions import write_predictions
from vlm_hf.files import atomic_folder, cache_dir
from vlm_hf.modeling.cache import FeatureCache
from vlm_hf.modeling.checkpoints import (
    load_merged,
    load_weights,
    model_config,
    run_file,
    unwrapped,
    write_run_file,
)
from vlm_hf.modeling.embedding_input import restore_tower
from vlm_hf.modeling.grounded import is_grounded, knows_geometry
from vlm_hf.modeling.processors import load_processor, prompt_of
from vlm_hf.scoring import publish, require_no_run
from vlm_hf.training.arguments import compute_dtype, training_arguments

log = logging.getLogger(__name__)

# The most in a default batch. The tower's activations and the cache of keys grow with its tokens.
BATCH_EXAMPLES, BATCH_TOKENS = 32, 8192


def load_evaluator(config: Config, processor: ProcessorMixin, longest: int) -> Evaluator:
    """For examples of up to `longest` tokens."""
    config.training.setdefault("per_device_eval_batch_size", min(BATCH_EXAMPLES, -(-BATCH_TOKENS // longest)))
    config.training.pop("deepspeed", None)
    if knows_geometry(processor.tokenizer) and not is_grounded(model_config(str(config.model))):
        raise UserError(f"{config.model} has not learned boxes or masks. Train it with recipes/ground.py first.")
    args = training_arguments(config)
    model = load_weights(str(config.model), compute_dtype(args), attn_implementation=config.attn_implementation)
    restore_tower(unwrapped(model), processor)
    model = model.requires_grad_(False).to(args.device)
    collator = DataCollatorForVis2Seq(processor, model, config.share_images)
    return Evaluator(model, collator, config, args, compute_dtype(args))


def evaluate_model(config: Config) -> None:
    require_no_run(config)
    if config.prompt is None and (template := run_file(config.model).get("caption_template")):
        config.source_options.setdefault("caption_template", template)
    processor, data = load_data(config)
    questions = pose(data.splits["validation"], config.max_eval_examples)
    evaluator = load_evaluator(config, processor, data.manifest.longest)
    with tempfile.TemporaryDirectory(dir=cache_dir("features")) as scratch:
        if config.cache_features is not False and evaluator.forward.cacheable:
            evaluator.use_cache(FeatureCache(Path(scratch)))
        scores, answers = evaluator.evaluate(questions)
    if config.output_dir and answers and is_first_rank():
        write_predictions(Path(config.output_dir) / "predictions.json", questions, answers)
    publish(scores, config)


def export(config: Config, folder: Path, dtype: str = "float32") -> None:
    processor, model = load_processor(config), load_merged(str(config.model))
    restore_tower(model, processor)
    model.to(getattr(torch, dtype))
    model.generation_config.eos_token_id = Encoder(processor).stop_ids(model)
    model.generation_config.pad_token_id = processor.tokenizer.pad_token_id
    model.config.use_cache = model.generation_config.use_cache = True  # Trainer turns it off
    with atomic_folder(folder.resolve()) as draft:
        model.save_pretrained(draft)
        processor.save_pretrained(draft)
        write_run_file(draft, prompt_of(config), run_file(config.model).get("caption_template"))
