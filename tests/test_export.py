"""Other programs ask an export as it was trained: with its system prompt and its image settings."""

import jinja2
import pytest
import torch
from PIL import Image
from runs import photo, prepare, read, saved_weights, train, write
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

import vlm_hf
from vlm_hf.cli import main
from vlm_hf.export.model import export
from vlm_hf.modeling.default_system import with_default_system, without_default_system
from vlm_hf.modeling.loading import load_weights
from vlm_hf.modeling.merging import load_merged
from vlm_hf.settings import make_config

SYSTEM = "Say \"red\" {{ or }} 'bleu' \\n\n{% endif %} TEXT é 🙂"


def asked(processor, image, *before):
    parts = [{"type": "image", "image": Image.open(image)}, {"type": "text", "text": "What color?"}]
    conversation = [*before, {"role": "user", "content": parts}]
    return processor.apply_chat_template(conversation, add_generation_prompt=True, tokenize=True)[0]


def prompt_ids(row):
    return row["input_ids"][: next(place for place, label in enumerate(row["labels"]) if label >= 0)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    row = {"image": str(photo(folder / "a.png", (1500, 1000))), "question": "What color?", "answer": "red"}
    return write(folder / "data.json", [row, row | {"system": "Be brief."}])


def test_the_system_key_reaches_training_evaluation_and_the_export(tiny, data, tmp_path):
    keys = {"model": tiny("smolvlm"), "data": data, "max_tiles": 1}
    train(tmp_path / "run", **keys, system="Say red.", max_steps=1)
    main(["export", str(tmp_path / "run"), str(tmp_path / "export")])
    for folder in ("run", "export"):  # a server may run as another user
        files = [*(tmp_path / folder).glob("*.safetensors"), tmp_path / folder / "tokenizer.json"]
        assert len(files) == 2 and files[0].stat().st_mode == files[1].stat().st_mode
    rows = prepare(**keys, system="Say red.")[1].splits["train"]
    stock = AutoProcessor.from_pretrained(tmp_path / "export")
    own = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    assert "Say red." in stock.decode(rows[0]["input_ids"])
    assert asked(stock, data.with_name("a.png")) == prompt_ids(rows[0])
    assert asked(stock, data.with_name("a.png"), own) == prompt_ids(rows[1])

    resizer = read(tmp_path / "export/processor_config.json")["image_processor"]
    assert resizer["size"] == resizer["max_image_size"]  # llama.cpp and vLLM divide the one by the other

    def loss(model, **more):
        scoring = {"data": data, "prediction_loss_only": True, "bf16": False}
        return vlm_hf.evaluate(model=tmp_path / model, **scoring | more)["eval_loss"]

    trained = loss("run", system="Say red.")
    assert [loss("run"), loss("export")] == pytest.approx([trained] * 2, rel=1e-5)
    assert loss("export", system="") != pytest.approx(trained, rel=1e-5)
    later = keys | {"model": tmp_path / "run"}
    assert prepare(**later)[1].splits["train"][0]["input_ids"] == rows[0]["input_ids"]
    assert "Say red." not in stock.decode(prepare(**later, system="")[1].splits["train"][0]["input_ids"])
    prepare(tmp_path / "prepared", **keys, system="Say red.")
    assert loss("export", data=tmp_path / "prepared") == pytest.approx(trained, rel=1e-5)
    with pytest.raises(vlm_hf.UserError, match="prepared with the system prompt 'Say red.'"):
        loss("export", data=tmp_path / "prepared", system="Other.")


@pytest.mark.parametrize(
    ("name", "keys"),
    [("smolvlm", {"tune": "lora,projector"}), ("llava", {"use_dora": True}), ("qwen3_moe", {"bf16": True})],
)
def test_a_base_in_16_bits_is_not_widened_and_gives_the_same_export(name, keys, tiny, data, tmp_path):
    load_weights(tiny(name), torch.bfloat16).save_pretrained(tmp_path / "base")
    AutoProcessor.from_pretrained(tiny(name)).save_pretrained(tmp_path / "base")
    run = str(tmp_path / "run")
    train(run, model=tmp_path / "base", data=data, max_tiles=1, max_steps=2, **keys)
    assert load_merged(run, torch.bfloat16).dtype == torch.bfloat16
    main(["export", run, str(tmp_path / "direct"), "--dtype", "bfloat16"])
    main(["export", run, str(tmp_path / "exact")])
    main(["export", str(tmp_path / "exact"), str(tmp_path / "rounded"), "--dtype", "bfloat16"])
    direct, rounded, base = (saved_weights(tmp_path / folder) for folder in ("direct", "rounded", "base"))
    torch.testing.assert_close(direct, rounded, rtol=0, atol=0)
    changed = [key for key in base if not torch.equal(direct[key], base[key])]
    assert any("q_proj" in key for key in changed)
    assert any("connector" in key for key in changed) == ("tune" in keys)
    assert read(tmp_path / "direct/config.json") == read(tmp_path / "rounded/config.json")


@pytest.mark.parametrize("name", ["llava", "llava_next", "onevision", "internvl", "qwen25", "qwen3", "gemma4"])
def test_the_stock_processor_of_an_export_cuts_images_as_training_did(name, tiny, data, tmp_path):
    keys = {"model": tiny(name), "data": data, "max_tiles": 2, "pad_images": name == "llava"}
    export(make_config(keys), tmp_path / "export")
    stock = AutoProcessor.from_pretrained(tmp_path / "export")
    assert asked(stock, data.with_name("a.png")) == prompt_ids(prepare(**keys)[1].splits["train"][0])
    if name == "llava":
        assert stock.image_processor.do_pad and "Llava" in type(stock.image_processor).__name__
    if name == "llava_next":
        assert read(tmp_path / "export/config.json")["image_grid_pinpoints"] == stock.image_processor.allowed_grids
    if name == "internvl":
        assert read(tmp_path / "export/config.json")["max_dynamic_patch"] == 2


@pytest.mark.parametrize("name", ["smolvlm2", "qwen25", "qwen3"])
def test_the_stock_processor_of_an_export_takes_as_many_frames_as_training_did(name, tiny, tmp_path):
    export(make_config({"model": tiny(name), "video_fps": 0.5, "max_frames": 6}), tmp_path / "export")
    sampler = AutoProcessor.from_pretrained(tmp_path / "export").video_processor
    clips = [VideoMetadata(total_num_frames=10 * seconds, fps=10, duration=seconds) for seconds in (8, 60)]
    assert sampler.do_sample_frames and [len(sampler.sample_frames(clip)) for clip in clips] == [4, 6]


@pytest.mark.parametrize("content", ["Hi", [{"type": "text", "text": "Hi"}]])
def test_any_text_is_a_system_prompt_in_the_form_of_the_other_messages(content):
    template = "\n  {{ messages }}"
    given = [{"role": "user", "content": content}]
    system = SYSTEM if content == "Hi" else [{"type": "text", "text": SYSTEM}]
    compiled = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).from_string
    changed = with_default_system(template, SYSTEM)
    expected = compiled(template).render(messages=[{"role": "system", "content": system}, *given])
    assert compiled(changed).render(messages=given) == expected
    assert without_default_system(changed) == template == without_default_system(template)
