"""A model's processor with the run's settings applied. No weights are loaded here."""

from pathlib import Path

from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoImageProcessor,
    AutoProcessor,
    AutoTokenizer,
    LlavaImageProcessor,
    LlavaProcessor,
    PreTrainedConfig,
    ProcessorMixin,
)

from vlm_hf.config import DEFAULT_PROMPT, Config
from vlm_hf.errors import UserError, suggestion
from vlm_hf.families import family_of
from vlm_hf.modeling.checkpoints import RUN_FILE, base_of, model_errors, optional_json

TEMPLATES = Path(__file__).with_name("templates")
FLATTEN = (TEMPLATES / "flatten.jinja").read_text("utf-8")
NAMED_TEMPLATES = ("vicuna", "plain", "question_answer")


def model_config(name: str) -> PreTrainedConfig:
    name = base_of(name) or name
    with model_errors(name):
        return AutoConfig.from_pretrained(name)


def tower_config(name: str) -> PreTrainedConfig:
    config = model_config(name)
    config = getattr(config, "vision_config", config)
    if config.model_type not in ("clip_vision_model", "siglip_vision_model"):
        raise UserError(f"vision_model must be a CLIP or SigLIP model, but {name} is a {config.model_type} model.")
    return config


def context_length(config: Config) -> int | None:
    text_config = model_config(config.model or str(config.text_model)).get_text_config()
    return getattr(text_config, "max_position_embeddings", None)


def prompt_of(config: Config) -> str:
    """The question put to a caption's image: the one given, or the one that the model was trained with."""
    if config.prompt is not None:
        return config.prompt.strip()
    run = optional_json(config.model, RUN_FILE) if config.model else None
    return run["prompt"] if run else DEFAULT_PROMPT


def load_processor(config: Config) -> ProcessorMixin:
    processor = _pretrained(config.model) if config.model else _assembled(config)
    tokenizer, family = processor.tokenizer, family_of(processor)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if config.chat_template or not processor.chat_template:
        template = _template(config.chat_template or "question_answer")
        processor.chat_template = FLATTEN.replace("<image>", family.marker) + template
    if config.max_tiles:
        family.limit_tiles(config.max_tiles)
    if config.pad_images:
        if not isinstance(processor, LlavaProcessor):
            raise UserError("pad_images applies to LLaVA-1.5 and assembled models only. Leave it out.")
        settings = {key: value for key, value in processor.image_processor.to_dict().items() if "_type" not in key}
        settings["do_center_crop"] = bool(settings.get("do_center_crop"))
        processor.image_processor = LlavaImageProcessor(**settings | {"do_pad": True})
    return processor


def _pretrained(name: str) -> ProcessorMixin:
    config = model_config(name)
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise UserError(
            f"{name} is a {config.model_type} model, which does not turn images into text. To build on a language "
            f"model, use --text_model {name} --vision_model google/siglip-base-patch16-224."
        )
    with model_errors(name):
        return AutoProcessor.from_pretrained(name)


def _assembled(config: Config) -> LlavaProcessor:
    vision_model, text_model = str(config.vision_model), str(config.text_model)
    tower = tower_config(vision_model)
    if model_config(text_model).is_encoder_decoder:
        raise UserError(f"text_model must be a causal language model, but {text_model} has an encoder and a decoder.")
    with model_errors(vision_model):
        image_processor = AutoImageProcessor.from_pretrained(vision_model)
    with model_errors(text_model):
        tokenizer = AutoTokenizer.from_pretrained(text_model)
    if tokenizer.eos_token is None:
        raise UserError(f"text_model must be a causal language model, but {text_model} has no end-of-text token.")
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    has_class_token = tower.model_type == "clip_vision_model"
    return LlavaProcessor(
        image_processor,
        tokenizer,
        patch_size=tower.patch_size,
        vision_feature_select_strategy="default" if has_class_token else "full",
        num_additional_image_tokens=int(has_class_token),
        chat_template=tokenizer.chat_template and FLATTEN + tokenizer.get_chat_template(),
    )


def _template(name: str) -> str:
    path = TEMPLATES / f"{name}.jinja" if name in NAMED_TEMPLATES else Path(name)
    if not path.is_file():
        hint = suggestion(name, NAMED_TEMPLATES)
        raise UserError(f"chat_template must be a .jinja file or one of {', '.join(NAMED_TEMPLATES)}: {name}.{hint}")
    return path.read_text("utf-8-sig")
