import shutil

import pytest
import torch
from PIL import Image
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from vlm_hf.errors import UserError
from vlm_hf.modeling.assemble import assemble
from vlm_hf.modeling.processors import load_processor
from vlm_hf.settings import make_config


def saved_and_loaded(tiny, vision, text, folder):
    config = make_config({"vision_model": tiny(vision), "text_model": tiny(text), "visual_vocabulary": 24})
    assemble(config, load_processor(config)).save_pretrained(folder)
    return AutoModelForImageTextToText.from_pretrained(folder)


@pytest.mark.parametrize("text", ["phi", "gpt2", "granite", "chat"])
@pytest.mark.parametrize("vision", ["clip", "aimv2"])
def test_the_language_models_logits_are_kept(tiny, vision, text, tmp_path):
    ids = torch.arange(5, 45)[None]
    expected = AutoModelForCausalLM.from_pretrained(tiny(text))(ids).logits
    logits = saved_and_loaded(tiny, vision, text, tmp_path)(input_ids=ids).logits
    torch.testing.assert_close(logits[..., : expected.shape[-1]], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("vision", ["clip", "siglip", "aimv2"])
def test_the_towers_features_are_kept(tiny, vision, tmp_path):
    pixels, original = torch.randn(2, 3, 32, 32), AutoModel.from_pretrained(tiny(vision))
    expected = getattr(original, "vision_model", original)(pixels, output_hidden_states=True)
    tower = saved_and_loaded(tiny, vision, "chat", tmp_path).model.vision_tower
    if vision == "aimv2":
        torch.testing.assert_close(tower.transformer(pixels).last_hidden_state, expected.last_hidden_state)
    else:
        torch.testing.assert_close(
            tower(pixels, output_hidden_states=True).hidden_states[-1], expected.hidden_states[-2]
        )


@pytest.mark.parametrize("vision", ["clip", "siglip"])
def test_pad_images_keeps_the_edge_of_a_wide_picture(tiny, vision):
    image = Image.new("RGB", (128, 32))
    image.paste("white", (0, 0, 16, 32))
    keys = {"vision_model": tiny(vision), "text_model": tiny("chat"), "pad_images": True}
    pixels = load_processor(make_config(keys)).image_processor(image, return_tensors="pt")["pixel_values"]
    assert pixels.shape == (1, 3, 32, 32) and pixels[0, 0, 16, 1] > 0.9 > pixels[0, 0, 1, 1]


def test_a_temperature_without_sampling_and_a_dated_template_do_no_harm(tiny, tmp_path):
    text = shutil.copytree(tiny("chat"), tmp_path / "text")
    (text / "generation_config.json").write_text('{"temperature": 0.9, "top_p": 0.6}')
    (text / "chat_template.jinja").write_text("{{ strftime_now('%Y') }}" + (text / "chat_template.jinja").read_text())
    config = make_config({"vision_model": tiny("clip"), "text_model": str(text)})
    processor = load_processor(config)
    assemble(config, processor).generation_config.validate(strict=True)
    assert processor.apply_chat_template([{"role": "user", "content": "Hi"}]).startswith("2025<|im_start|>")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "chat"}, "does not turn images into text.*--text_model"),
        ({"vision_model": "chat", "text_model": "chat"}, "must be a CLIP, SigLIP or AIMv2"),
    ],
)
def test_the_wrong_kind_of_model_is_refused(tiny, keys, message):
    with pytest.raises(UserError, match=message):
        load_processor(make_config({key: tiny(name) for key, name in keys.items()}))
