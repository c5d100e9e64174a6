"""SmolVLM and Idefics3: a grid of tiles followed by a view of the whole image."""

import math

import torch
from transformers import PreTrainedModel

from vlm_hf.families.base import Family, Size


class SmolVLM(Family):
    processors = ("Idefics3Processor", "SmolVLMProcessor")
    model_types = ("idefics3", "smolvlm")
    see_projects = False

    def limit_tiles(self, max_tiles: int) -> None:
        resizer = self.processor.image_processor
        side = math.isqrt(max_tiles - 1)  # one tile is the whole view
        if side < 2:
            # The first resize only prepares the grid; the whole view is resized on its own.
            resizer.do_image_splitting = resizer.do_resize = False
        else:
            edge = min(resizer.size["longest_edge"], side * resizer.max_image_size["longest_edge"])
            resizer.size = {"longest_edge": edge}

    def expand(self, size: Size, several: bool) -> str:
        width, height = size
        _, rows, columns = self.processor.image_processor.get_number_of_image_patches(height, width, {})
        return self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)

    def see(self, model: PreTrainedModel, pixels: dict[str, torch.Tensor], tokens: list[int]) -> list[torch.Tensor]:
        tiles = pixels["pixel_values"].flatten(0, 1)
        tiles = tiles[tiles.flatten(1).any(1)]  # examples with fewer tiles are padded with zeros
        features = self.tower(model)(pixel_values=tiles).last_hidden_state  # [tiles, patches, width]
        return list(features.split([count // self.processor.image_seq_len for count in tokens]))

    def project(self, model: PreTrainedModel, features: list[torch.Tensor], **_: torch.Tensor) -> list[torch.Tensor]:
        embeds = model.model.connector(torch.cat(features))
        return [tiles.flatten(0, 1) for tiles in embeds.split([len(tiles) for tiles in features])]
