"""A standard transformers LLaVA from a pretrained tower, a pretrained language model and a new projector."""

import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
    PreTrainedModel,
)
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from vlm_hf.config import Config
from vlm_hf.errors import UserError
from vlm_hf.modeling.checkpoints import model_errors
from vlm_hf.modeling.processors import tower_config


def assemble(run: Config, processor: LlavaProcessor) -> LlavaForConditionalGeneration:
    tower = load_tower(str(run.vision_model))
    language = load_language_model(str(run.text_model), len(processor.tokenizer))
    config = LlavaConfig(
        vision_config=tower.config,
        text_config=language.config,
        image_token_index=processor.image_token_id,
        image_seq_length=(tower.config.image_size // tower.config.patch_size) ** 2,
        vision_feature_layer=-1,
        vision_feature_select_strategy=processor.vision_feature_select_strategy,
    )
    with torch.device("meta"):
        model = LlavaForConditionalGeneration(config)
    model.model.vision_tower, model.model.language_model = tower, language.base_model
    model.model.multi_modal_projector = LlavaMultiModalProjector(config)
    model.lm_head = language.get_output_embeddings()
    model.generation_config = language.generation_config
    return model


def load_tower(name: str) -> PreTrainedModel:
    """The tower up to the layer before its last, whose output LLaVA reads."""
    config = tower_config(name)
    config.num_hidden_layers -= 1
    config.vision_use_head = False
    with model_errors(name):
        tower, loaded = AutoModel.from_pretrained(name, config=config, output_loading_info=True)
    if loaded["missing_keys"]:
        raise UserError(f"{name} lacks some of its tower's weights, such as {min(loaded['missing_keys'])}.")
    return tower


@torch.no_grad()
def load_language_model(name: str, vocabulary: int) -> PreTrainedModel:
    """The model with room for the new tokens, and a head that is a bare matrix, as LLaVA's is."""
    with model_errors(name):
        model = AutoModelForCausalLM.from_pretrained(name)
    if getattr(model.config, "final_logit_softcapping", None):
        raise UserError(f"{name} caps its logits, which transformers' LLaVA cannot do. Choose another text_model.")
    head = model.get_output_embeddings()
    probe = torch.arange(1, 5)[None]
    bare, actual = head(model.base_model(probe).last_hidden_state).double(), model(probe).logits.double()
    scale = float((bare * actual).sum() / bare.square().sum())  # Cohere and Granite scale their logits
    if head.bias is not None or abs(scale - 1) > 1e-3:
        weight = head.weight.float() if head.bias is None else _fold_bias(model, head, name)
        head.weight, head.bias = torch.nn.Parameter((weight * scale).to(head.weight.dtype)), None
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}
    known = model.get_input_embeddings().num_embeddings
    if vocabulary > known:
        model.resize_token_embeddings(vocabulary, pad_to_multiple_of=64, mean_resizing=False)
        for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
            table[known:] = table[:known].mean(0)  # so that the new tokens are no likelier than the average one
    return model


def _fold_bias(model: PreTrainedModel, head: torch.nn.Linear, name: str) -> torch.Tensor:
    """A matrix that gives the same logits as `head` with its bias (Phi-2 has one).

    The last LayerNorm gives h = gain * z + shift with sum(z) = 0, so sum(h / gain) is a constant that can carry the
    bias. The shift is first moved along the gain, which keeps that constant well away from zero.
    """
    norms = [module for module in model.base_model.children() if isinstance(module, torch.nn.LayerNorm)]
    if not norms or norms[-1].bias is None or not norms[-1].weight.all():
        raise UserError(f"{name} has an output bias that transformers' LLaVA cannot hold. Choose another text_model.")
    gain, shift, weight = norms[-1].weight.float(), norms[-1].bias, head.weight.float()
    before = shift.float().clone()
    shift += (gain * torch.copysign(torch.tensor(len(gain) ** -0.5), (before / gain).sum())).to(shift.dtype)
    bias = head.bias.float() - weight @ (shift.float() - before)
    return weight + torch.outer(bias, 1 / gain) / (shift.float() / gain).sum()
