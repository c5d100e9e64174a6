"""The CPU's tiles at their real sizes. tests/batching/test_prefix_tree.py has every backend on small trees."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from vlm_hf.batching.prefix_tree import build_prefix_tree
from vlm_hf.modeling.kernels.attention import tiled_attention
from vlm_hf.modeling.kernels.tiles import attend_in_tiles, unmasked_tiles


def tree_and_mask(pieces, window):
    """The first piece is a prefix, and each later one a branch."""
    prefix, *branches = pieces
    tree = build_prefix_tree([np.repeat([0, n], [prefix, size]) for n, size in enumerate(branches or [0], 1)]).tree
    owner = torch.arange(len(pieces)).repeat_interleave(torch.tensor(pieces))
    depth = torch.cat([torch.arange(prefix), *(prefix + torch.arange(size) for size in branches)])
    return tree, ((owner[:, None] == owner) | (owner == 0)).tril() & (depth[:, None] - depth < window)


def both(pieces, window, heads, dtype=torch.float32):
    """Outputs and gradients: ours, and torch's in fp64. Without a window, as in a tower."""
    tree, mask = tree_and_mask(pieces, window) if window else (None, None)
    module = SimpleNamespace(is_causal=bool(window), layer_idx=0, config=SimpleNamespace(sliding_window=window))
    generator = torch.Generator().manual_seed(sum(pieces))
    shapes = [(1 if window else 2, count, sum(pieces), 8) for count in (4, heads, heads, 4)]
    *inputs, upstream = (torch.randn(shape, generator=generator) for shape in shapes)
    ours, theirs = ([part.to(dtype).to(kind).detach().requires_grad_() for part in inputs] for kind in (dtype, float))
    if window or dtype == torch.bfloat16:
        output, _ = tiled_attention(module, *ours, None, tree, scaling=0.3)
    else:  # the backend would leave this to SDPA, but only fp32 holds a tower's tiles to a tight tolerance
        output = attend_in_tiles(*ours, unmasked_tiles(2, sum(pieces)), 0.3)
    right = scaled_dot_product_attention(*theirs, mask, scale=0.3, enable_gqa=True)
    for side, result in ((ours, output.transpose(1, 2)), (theirs, right)):
        yield [result, *torch.autograd.grad(result, side, upstream.to(result.dtype))]


@settings(max_examples=25)
@given(
    pieces=st.lists(st.integers(1, 330), min_size=1, max_size=5),
    window=st.sampled_from([None, 7, 10_000]),
    heads=st.sampled_from([1, 2, 4]),
)
def test_outputs_and_gradients_equal_torchs(pieces, window, heads):
    for ours, theirs in zip(*both(pieces, window, heads), strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("window", [None, 10_000])
def test_in_bf16_the_error_is_that_of_rounding(window):
    for ours, theirs in zip(*both([300, 200, 250], window, 2, torch.bfloat16), strict=True):
        assert (ours - theirs).norm() / theirs.norm() < 0.01
