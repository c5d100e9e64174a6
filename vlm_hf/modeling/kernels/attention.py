"""Attention backends that take a prefix tree in place of a mask, registered with transformers.

A call without a tree, as in generation or in a tower, gets the stock attention of the same kind.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from vlm_hf import private
from vlm_hf.errors import UserError
from vlm_hf.modeling.kernels import varlen
from vlm_hf.modeling.kernels.blocks import attend_in_blocks
from vlm_hf.modeling.kernels.tiles import attend_in_tiles, tree_tiles, unmasked_tiles
from vlm_hf.modeling.tree import PrefixTree, layer_kind, sliding_window

TREE = "tree"  # the variable-length kernel where there is one, and otherwise SDPA in blocks
TREE_EAGER = "tree_eager"  # the model's own eager attention, in blocks
TILED = "tiled"  # tiles on a CPU, in towers too
PACKED = "packed_flash"  # for a tower that packs its images. transformers gives their bounds only to a "flash" backend
# Arguments that only the stock functions honour.
EXTRAS = ("position_bias", "softcap", "s_aux")

Output = tuple[torch.Tensor, None]


def tree_arguments(tree: PrefixTree, device: torch.device) -> dict[str, Any]:
    """Return the arguments with which a language model attends over `tree`."""
    # transformers passes a 4D mask on as it is. Given none, it would build a dense one from the positions.
    return {"prefix_tree": tree, "attention_mask": torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device)}


def use_tiles(model: PreTrainedModel) -> None:
    """Switch to tiles the parts of the model that take their attention from transformers' table, and use SDPA."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part.is_backend_compatible() and private.attention(part) == "sdpa":
            private.set_attention(part, TILED)


def tiled_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    prefix_tree: PrefixTree | None = None,
    **options: Any,
) -> Output:
    rows, _, length, _ = query.shape
    if query.device.type == "cpu" and value.dtype != torch.float16 and _is_plain(options):
        if prefix_tree is not None:
            tiles = tree_tiles(*_sight(module, prefix_tree), value.dtype)
            return attend_in_tiles(query, key, value, tiles, _scale(query, options)), None
        sees_all = attention_mask is None and length == key.shape[2] and not _is_causal(module, options)
        if sees_all and value.dtype == torch.bfloat16:  # in fp32, with no masked block to skip, SDPA is faster
            return attend_in_tiles(query, key, value, unmasked_tiles(rows, length), _scale(query, options)), None
    return tree_attention(module, query, key, value, attention_mask, prefix_tree, **options)


def tree_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    prefix_tree: PrefixTree | None = None,
    **options: Any,
) -> Output:
    if prefix_tree is not None and _is_plain(options) and varlen.has_kernel(query, value):
        tree, window = _sight(module, prefix_tree)
        if tree.causal:
            return varlen.attend_in_one_call(query, key, value, tree, window, _scale(query, options)), None
    return _through(_sdpa, module, query, key, value, attention_mask, prefix_tree, **options)


def eager_tree_attention(module: torch.nn.Module, *args: Any, **options: Any) -> Output:
    # Each model has an eager function of its own, beside its classes.
    eager = vars(inspect.getmodule(type(module)))["eager_attention_forward"]
    return _through(eager, module, *args, **options)


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    cu_seq_lens_q: torch.Tensor,
    max_length_q: int,
    **options: Any,
) -> Output:
    """Attend within each image or window of a packed row in one call, where SDPA would take one for each."""
    if _is_plain(options) and varlen.has_kernel(query, value):
        return varlen.attend_within(query, key, value, cu_seq_lens_q, int(max_length_q), _scale(query, options)), None
    lengths = cu_seq_lens_q.diff().tolist()
    parts = zip(*(states.split(lengths, dim=2) for states in (query, key, value)), strict=True)
    return torch.cat([_sdpa(module, *part, None, **options)[0] for part in parts], dim=1), None


def _through(
    stock: Callable,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    prefix_tree: PrefixTree | None = None,
    **options: Any,
) -> Output:
    """Call a stock attention function, once for each block if there is a tree."""
    if prefix_tree is not None:

        def attend(*tensors: torch.Tensor) -> torch.Tensor:
            return stock(module, *tensors, **options)[0]

        return attend_in_blocks(query, key, value, *_sight(module, prefix_tree), attend), None
    if attention_mask is not None and attention_mask.numel() == 0:
        raise UserError(f"{type(module).__name__} does not receive the arguments that a shared row needs.")
    return stock(module, query, key, value, attention_mask, **options)


def _is_plain(options: dict[str, Any]) -> bool:
    return not options.get("dropout") and all(options.get(name) is None for name in EXTRAS)


def _is_causal(module: torch.nn.Module, options: dict[str, Any]) -> bool:
    if options.get("is_causal") is not None:
        return options["is_causal"]
    return getattr(module, "is_causal", True)


def _scale(query: torch.Tensor, options: dict[str, Any]) -> float:
    return options.get("scaling") or query.shape[-1] ** -0.5


def _sight(module: torch.nn.Module, tree: PrefixTree) -> tuple[PrefixTree, int | None]:
    """Return the tree as this layer follows it, and the layer's sliding window."""
    kind = layer_kind(module.config, module.layer_idx)
    return tree.for_layer(kind), sliding_window(module.config, kind)


def _sdpa(*args: Any, **options: Any) -> Output:
    # Not cuDNN's kernel, which plans anew for each width, and so for nearly each batch.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return sdpa_attention_forward(*args, **options)


for _name, _function, _masks in (
    (TREE, tree_attention, "sdpa"),
    (TILED, tiled_attention, "sdpa"),
    (PACKED, packed_attention, "sdpa"),
    (TREE_EAGER, eager_tree_attention, "eager"),
):
    AttentionInterface.register(_name, _function)
    AttentionMaskInterface.register(_name, AttentionMaskInterface()[_masks])
