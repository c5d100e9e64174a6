"""Whether prepared data means the same to another processor."""

from transformers import ProcessorMixin

from vlm_hf.data.encoding import Encoder
from vlm_hf.data.prepared import Prepared
from vlm_hf.errors import UserError
from vlm_hf.files import digest
from vlm_hf.record import Thread, Turn

_TEXT = 'Two naïve cats, 12.50 € each;\n  "Why?" 猫'
_SIZES = [(640, 480), (300, 1200), (90, 90), (2600, 2000)]


def signature(processor: ProcessorMixin) -> dict[str, str]:
    """Hashes of what the processor does to some probes. Unlike its files, they outlast a library upgrade."""
    encoder, tokenizer = Encoder(processor, max_length=2**30), processor.tokenizer
    [dialogue] = encoder.encode([Thread("", [Turn("Q", "A", learn=False), Turn("R", "B")])], [[]])
    assert dialogue
    vocabulary = tokenizer.get_vocab()
    return {
        "tokenizer": digest(sorted(vocabulary, key=vocabulary.__getitem__), tokenizer(_TEXT)["input_ids"]),
        "image setting": digest([_image_texts(encoder, sizes) for sizes in [_SIZES, *([s] for s in _SIZES)]]),
        "chat template": digest(dialogue.input_ids.tolist(), encoder.ask("Q", _SIZES[:1]).input_ids.tolist()),
    }


def _image_texts(encoder: Encoder, sizes: list[tuple[int, int]]) -> list[str] | None:
    try:
        return encoder.family.image_texts(sizes)
    except ValueError:
        return None


def require_same_encoding(prepared: Prepared, processor: ProcessorMixin, name: str) -> None:
    manifest = prepared.manifest
    for aspect, value in signature(processor).items():
        if manifest.encoding.get(aspect) != value:
            made = [manifest.model, *(f"{key} {value}" for key, value in manifest.image_settings.items() if value)]
            raise UserError(
                f"{name} was prepared with another {aspect} than this model's (for {', '.join(made)}). "
                "Train that model with those settings, or prepare the data again."
            )
