"""All that differs between model families. A new family is one file and one entry here."""

from transformers import PreTrainedModel, ProcessorMixin

from vlm_hf.families.base import Family
from vlm_hf.families.llava import Llava
from vlm_hf.families.smolvlm import SmolVLM

FAMILIES: list[type[Family]] = [Llava, SmolVLM]


def family_of(processor: ProcessorMixin, model: PreTrainedModel | None = None) -> Family:
    """The processor's family, or the defaults if there is none or it does not cover this model."""
    for family in FAMILIES:
        covered = model is None or model.config.model_type in family.model_types
        if type(processor).__name__ in family.processors and covered:
            return family(processor)
    return Family(processor)
