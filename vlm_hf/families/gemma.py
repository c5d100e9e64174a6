"""Gemma 3: one tile an image, whose tokens attend to each other in both directions."""

from vlm_hf.families.base import Family, Size


class Gemma3(Family):
    processors = ("Gemma3Processor",)
    model_types = ("gemma3",)
    bidirectional_images = True
    generates_from_embeddings = False

    @property
    def slot(self) -> str:
        return self.processor.tokenizer.image_token

    def limit_tiles(self, max_tiles: int) -> None:
        """An image is always one tile."""

    def expand(self, size: Size, several: bool) -> str:
        return self.processor.full_image_sequence
