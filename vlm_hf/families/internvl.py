"""InternVL: a grid of tiles and a view of the whole image."""

from vlm_hf.families.base import Family, Size


class InternVL(Family):
    processors = ("InternVLProcessor",)
    model_types = ("internvl",)

    def limit_tiles(self, max_tiles: int) -> None:
        self.processor.image_processor.max_patches = max_tiles

    def expand(self, size: Size, several: bool) -> str:
        # The processor always turns tiling on, whatever its image processor says.
        tiles = self.processor.image_processor.get_number_of_image_patches(*size[::-1], {"crop_to_patches": True})
        return self.processor.replace_image_token({"num_patches": [tiles]}, 0)
