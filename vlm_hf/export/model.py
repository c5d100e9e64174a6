"""A run as one folder that plain transformers loads."""

from pathlib import Path

import torch
from transformers import PreTrainedModel

from vlm_hf.config import Config
from vlm_hf.data.encoding import Encoder
from vlm_hf.data.trained_on import copy_trained_on
from vlm_hf.families import family_of
from vlm_hf.files import atomic_folder, make_weights_readable
from vlm_hf.modeling.assemble.from_embeddings import restore_tower
from vlm_hf.modeling.default_system import with_default_system
from vlm_hf.modeling.grounded import is_grounded
from vlm_hf.modeling.merging import load_merged
from vlm_hf.modeling.processors import load_processor
from vlm_hf.modeling.rounding import round_updated
from vlm_hf.modeling.run_file import RunFile, read_run_file


def export(config: Config, folder: Path, dtype: str = "float32") -> None:
    """Write `config.model`, with any adapter merged, and its processor to `folder`, which must be new or empty."""
    processor = load_processor(config)
    precision = getattr(torch, dtype)
    model = load_merged(str(config.model), precision)
    restore_tower(model, processor)
    if is_grounded(model.config):
        _fold_new_tokens(model)
    round_updated(model, precision)
    _cast_floats(model, precision)
    model.generation_config.eos_token_id = Encoder(processor).stop_ids(model)
    model.generation_config.pad_token_id = processor.tokenizer.pad_token_id
    # Trainer turns the cache off.
    model.config.use_cache = True
    model.generation_config.use_cache = True
    run_file = read_run_file(config.model) or RunFile()
    system = _system_of_all(run_file)
    if system:
        processor.chat_template = with_default_system(processor.chat_template, system)
    family_of(processor, model).publish_settings(model)
    with atomic_folder(folder.resolve()) as draft:
        model.save_pretrained(draft)
        make_weights_readable(draft)
        processor.save_pretrained(draft)
        run_file.write(draft)
        copy_trained_on(config.model, draft)


def _system_of_all(run_file: RunFile) -> str | None:
    """Return the system prompt with which the model is asked about anything, if there is one."""
    if run_file.has_captions and run_file.system_of("caption") != run_file.system_of("dialogue"):
        return None
    return run_file.system_of("dialogue")


def _cast_floats(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Unlike `model.to`, this leaves complex tensors alone, such as the rotary table of Llama 4's tower."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            part.config.dtype = dtype


@torch.no_grad()
def _fold_new_tokens(model: PreTrainedModel) -> None:
    """Move what the grounding tokens have learned into the embedding table and the head, where any loader finds it."""
    table = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if head.weight is table.weight:  # a token's two rows have learned different things
        head.weight = torch.nn.Parameter(table.weight.clone())
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}
    ids = torch.tensor(model.config.grounding["token_ids"])
    input_rows, head_rows = model.grounding.tokens.weight.chunk(2)
    table.weight.index_add_(0, ids, input_rows)
    head.weight.index_add_(0, ids, head_rows)
    model.grounding.tokens.weight.zero_()
