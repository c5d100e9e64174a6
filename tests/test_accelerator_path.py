"""What can be shown about a GPU's path without one."""

from dataclasses import replace

import fast
import pytest
import torch
from batching.test_prefix_tree import flash_by_its_documentation
from peft import LoraConfig, get_peft_model
from PIL import Image
from runs import photo, read, train
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.shapes import SHAPES
from vlm_hf import DataCollatorForVis2Seq
from vlm_hf.batching.sequences import _opened
from vlm_hf.data.encoding import Encoder
from vlm_hf.families import family_of
from vlm_hf.inference.runner import Runner
from vlm_hf.media.images import image_key
from vlm_hf.modeling.fast_path import FastPath, cache_pays
from vlm_hf.modeling.kernels import attention, varlen
from vlm_hf.objectives import SupervisedObjective

META = torch.device("meta")


@pytest.mark.parametrize("name", SHAPES)
def test_a_7b_pass_never_waits_on_the_host(name, tmp_path, monkeypatch):
    """A tensor on the meta device has no values, so any wait for one raises."""
    shape = SHAPES[name]()
    model = shape.model("meta")
    get_peft_model(model, LoraConfig(target_modules=r".*language_model.*_proj"))
    examples = []
    for number in range(10):
        path = photo(tmp_path / f"{number // 5}.png", (448, 336), seed=number // 5)
        encoded = Encoder(shape.processor).ask("What is " + "on the left " * number, [(448, 336)])
        images = {"images": [str(path)], "image_keys": [image_key(path.read_bytes())], "image_sizes": [(448, 336)]}
        examples.append({"input_ids": encoded.input_ids, "labels": encoded.labels, "question": "", **images})
    monkeypatch.setattr(varlen, "has_kernel", lambda *_: True)
    monkeypatch.delattr(attention, "attend_in_blocks")
    collator = DataCollatorForVis2Seq(shape.processor, model)
    runner = Runner(model, collator, FastPath.choose(model, collator.family, META))
    [batch] = runner.batcher().passes(examples)
    if name.startswith("qwen"):  # transformers' own tower reads the sizes of its images back from the device
        width = model.config.text_config.hidden_size
        cached = {key: torch.zeros(tokens, width, dtype=torch.bfloat16) for key, tokens in batch.images.missing}
        batch = replace(batch, images=replace(batch.images, cached=cached, tower_inputs=[]))
    SupervisedObjective().sums(runner.run(batch), batch)["text"].backward()
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    assert len(learning) > 300 and all(weight.grad is not None for weight in learning)


@pytest.mark.parametrize(("name", "pays"), [("llava-1.5-7b", False), ("qwen2.5-vl-7b", True)])
def test_the_feature_cache_is_on_only_where_the_tower_is_slower_than_the_disk(name, pays):
    shape = SHAPES[name]()
    model = shape.model("meta")
    family = DataCollatorForVis2Seq(shape.processor, model).family
    assert cache_pays(model, family, torch.device("cuda")) == pays
    assert cache_pays(model, family, torch.device("cpu"))


@pytest.mark.parametrize("name", ["qwen2", "qwen25", "qwen3", "qwen35", "glm4v"])
@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_packed_tower_attends_in_one_call_for_each_layer(tiny, name, has_kernel, monkeypatch):
    model = AutoModelForImageTextToText.from_pretrained(tiny(name))
    processor = AutoProcessor.from_pretrained(tiny(name))
    family = family_of(processor, model)
    images = [Image.effect_noise(size, 50).convert("RGB") for size in [(96, 40), (40, 64)]]
    tokens = [text.count(family.slot) for text in family.image_texts([image.size for image in images])]
    pixels = family.pixel_inputs([images])
    expected = family.encode_images(model, pixels, tokens)
    calls = []
    monkeypatch.setattr(varlen, "has_kernel", lambda *_: has_kernel)
    monkeypatch.setattr(varlen, "varlen_attn", lambda *a, **k: calls.append(1) or flash_by_its_documentation(*a, **k))
    assert FastPath.choose(model, family, torch.device("cuda")).packed_tower
    fast.runner_for(model, processor, tiles=False, packed_tower=True)
    torch.testing.assert_close(family.encode_images(model, pixels, tokens), expected)
    assert len(calls) == (model.config.vision_config.depth if has_kernel else 0)


def test_evaluation_decodes_in_loader_workers_with_the_same_results(tiny, sample, tmp_path, monkeypatch):
    keys = {"model": tiny("llava"), "data": sample / "oasst.jsonl", "eval_data": sample / "captions_val.json"}
    keys |= {"max_steps": 1, "per_device_eval_batch_size": 4, "max_eval_examples": 40, "max_new_tokens": 3}
    alone = train(tmp_path / "alone", **keys)
    decoded_here = []
    monkeypatch.setattr("vlm_hf.batching.sequences._opened", _noting(decoded_here))
    with_workers = train(tmp_path / "workers", **keys, dataloader_num_workers=1)
    assert not decoded_here
    assert with_workers["eval_loss"] == pytest.approx(alone["eval_loss"])
    assert read(tmp_path / "workers/predictions.json") == read(tmp_path / "alone/predictions.json")


def _noting(calls):
    return lambda *args: calls.append(1) or _opened(*args)
