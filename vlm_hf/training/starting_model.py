"""The model that a run starts from: a pretrained one, or one that is built in the run's `base/`."""

from pathlib import Path

import torch
from transformers import PreTrainedModel, ProcessorMixin, TrainingArguments, set_seed

from vlm_hf import private
from vlm_hf.config import Config
from vlm_hf.errors import UserError
from vlm_hf.families import family_of
from vlm_hf.files import entries_of, locked
from vlm_hf.modeling.assemble import assemble
from vlm_hf.modeling.assemble.from_embeddings import restore_tower
from vlm_hf.modeling.device import compute_dtype
from vlm_hf.modeling.grounded import is_grounded
from vlm_hf.modeling.grounded.build import ground
from vlm_hf.modeling.loading import BASE, MODEL_FILES, at_commit, base_of, model_config, split_revision
from vlm_hf.modeling.merging import load_merged
from vlm_hf.modeling.rounding import has_updates, narrow_losslessly, round_updated, updated_weights
from vlm_hf.modeling.run_file import read_run_file
from vlm_hf.own_files import OwnFiles
from vlm_hf.training.tuning import weights_to_tune


def needs_own_base(config: Config) -> bool:
    """Tell whether the starting model exists nowhere else, or only in a run that may be overwritten."""
    if not config.model or _adds_grounding(config):
        return True
    return bool(base_of(config.model) or read_run_file(config.model)) or has_updates(model_config(config.model))


def pretrained_name(model: str, checkpoint: str | None) -> str:
    """Name `model` at the Hub commit that a checkpoint's adapter was trained on, or else at its present one."""
    pinned = base_of(checkpoint) if checkpoint else None
    if pinned and split_revision(pinned)[0] == split_revision(model)[0]:
        return at_commit(pinned)
    return at_commit(model)


def build_base(run: Path, run_id: str, config: Config, processor: ProcessorMixin, args: TrainingArguments) -> None:
    """Write the starting model to the run's `base/`, unless an earlier part of the run or another node has."""
    own = OwnFiles(run)
    mark = f"{BASE}/.{run_id}"
    with locked(run / BASE):
        if (run / mark).exists():
            return
        own.remove(BASE)  # a node with a disk of its own may hold an older run's
        if (run / BASE).is_symlink():
            raise UserError(f"{run / BASE} is a link, where this run keeps its starting model. Move it away.")
        own.require_free(mark, *(f"{BASE}/{name}" for name in entries_of(run / BASE) if MODEL_FILES.fullmatch(name)))
        set_seed(args.seed)
        with private.whole_models(), own.adding(last=mark) as draft:
            _save_compactly(_build(config, processor, compute_dtype(args)), draft / BASE)
            (draft / mark).touch()


def _build(config: Config, processor: ProcessorMixin, dtype: torch.dtype) -> PreTrainedModel:
    model = load_merged(config.model) if config.model else assemble(config, processor)
    restore_tower(model, processor)
    # What an earlier phase has learned is rounded once, here, so the run and all who load it compute with the same
    # values. Weights that were tuned directly, and go on learning, keep their stored values.
    learning = weights_to_tune(family_of(processor, model).parts(model), config)
    round_updated(model, dtype, spared=learning - updated_weights(model, ["merged"]))
    return ground(model, processor, config) if _adds_grounding(config) else model


def _save_compactly(model: PreTrainedModel, folder: Path) -> None:
    narrow_losslessly(model)
    private.save_on_any_rank(model, folder)
    # The saved config names the first weight's dtype, to which plain transformers would round all the others.
    if len({weight.dtype for weight in model.parameters()}) > 1:
        model.config.dtype = torch.float32
        model.config.save_pretrained(folder)


def _adds_grounding(config: Config) -> bool:
    if not config.mask_model:
        return False
    return not config.model or not is_grounded(model_config(config.model))
