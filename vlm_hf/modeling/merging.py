"""A run as one whole model, with its adapters merged in fp32, where no update is lost to rounding."""

import warnings

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.lora.layer import MultiheadAttention
from transformers import PreTrainedModel

from vlm_hf.modeling.adapters import plain_name
from vlm_hf.modeling.grounded import is_grounded
from vlm_hf.modeling.loading import base_of, is_stored_in, load_weights, model_config
from vlm_hf.modeling.rounding import mark_updated, round_stochastically


def load_merged(name: str, precision: torch.dtype = torch.float32) -> PreTrainedModel:
    """Load a model that the caller will round to `precision`.

    Where it is stored in that precision, only one weight at a time is held in fp32, to save memory.
    """
    # A grounded model's new tokens are yet to be added to its embeddings, before those are rounded.
    is_narrow = (
        precision != torch.float32
        and is_stored_in(base_of(name) or name, precision)
        and not is_grounded(model_config(name))
    )
    dtype = precision if is_narrow else torch.float32
    model = load_weights(name, dtype)
    if not isinstance(model, PeftModel):
        return model
    adapted = []
    for key, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and not isinstance(layer, MultiheadAttention):  # which has several weights
            weight_name = layer.parameter_name if isinstance(layer, ParamWrapper) else "weight"
            _merge(layer, getattr(layer.get_base_layer(), weight_name))
            adapted.append(f"{plain_name(key)}.{weight_name}")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        merged = model.merge_and_unload()  # `unload` would drop a tuned projector
    mark_updated(merged.config, "merged", adapted)
    return merged


def _merge(layer: LoraLayer, weight: torch.Tensor) -> None:
    dtype = weight.dtype
    weight.data = weight.data.float()
    layer.merge()
    if dtype != torch.float32:
        weight.data = round_stochastically(weight.data, dtype)
