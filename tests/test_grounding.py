import functools
import math
from types import SimpleNamespace

import fast
import numpy as np
import pytest
import reference
import torch
from PIL import Image
from pycocotools import mask as coco
from runs import SMOOTH, assert_same_training, dialogue, distance, photo, prepare, read, train, write
from transformers import AutoModelForImageTextToText, SamImageProcessor
from transformers.models.sam.modeling_sam import SamVisionEncoder

from vlm_hf import tasks
from vlm_hf.cli import main
from vlm_hf.errors import UserError
from vlm_hf.media.images import image_key
from vlm_hf.modeling.grounded.matcher import MaskInputs, Matcher
from vlm_hf.modeling.loading import load_weights
from vlm_hf.modeling.merging import load_merged
from vlm_hf.objectives import GroundedObjective
from vlm_hf.sample.clutter import cluttered_scenes
from vlm_hf.sources.annotations.rle import from_pixels

OBJECTIVE = GroundedObjective(text_weight=1.0, bce_weight=2.0, dice_weight=0.5)
FILES = ("regions_train.json", "refer/refs(unc).p", "gcg_train.json", "captions_train.json", "oasst.jsonl")
bases = pytest.mark.parametrize("base", ["llava", "smolvlm"])


@pytest.fixture(scope="module")
def case(tiny, sample, tmp_path_factory):
    """A grounded model after a step, and examples of every task."""

    @functools.cache
    def of(base):
        folder = tmp_path_factory.mktemp("grounded")
        yaml = write(
            folder / "run.yaml",
            {
                "data": [
                    {"path": str(sample / file), "name": f"s{n}"} | ({"split": "train"} if "refer" in file else {})
                    for n, file in enumerate(FILES)
                ]
            },
        )
        keys = {"recipe": "ground", "max_examples": 7, "prediction_loss_only": True}
        train(
            folder / "run",
            yaml,
            model=tiny(base),
            mask_model=tiny("sam"),
            tune="projector",
            max_steps=1,
            image_bounds=base == "llava",
            **keys,
        )
        processor, data = prepare(model=folder / "run", data=read(yaml)["data"], max_examples=7)
        return SimpleNamespace(
            model=str(folder / "run"), processor=processor, examples=list(data.splits["train"]), yaml=yaml, keys=keys
        )

    return of


def runner_of(case, **options):
    return fast.runner_for(load_weights(case.model, torch.float32), case.processor, **options)


def total(terms):
    return terms["text"] + 2 * terms["bce"] + 0.5 * terms["dice"]


def showing(example, path):
    return example | {"images": [str(path)], "image_keys": [image_key(path.read_bytes())]}


def of_task(case, task):
    return [example for example in case.examples if example["task"] == task]


@bases
def test_a_mixed_batch_has_the_gradients_of_separate_rows(case, base):
    case = case(base)
    runner = runner_of(case)
    model = runner.model
    batch = runner.batcher().batch(case.examples)
    assert len(batch.masks.missing) == len({row["image_keys"][0] for row in case.examples if row["masks"]})
    shared = total(fast.terms(runner, [batch], OBJECTIVE))
    shared.backward()
    gradients = reference.gradients(model)
    plain = runner_of(case, share=False, tree_attention=None, tiles=False)
    model = plain.model
    separate = total(fast.terms(plain, [plain.batcher().batch([example]) for example in case.examples], OBJECTIVE))
    separate.backward()
    assert shared.item() == pytest.approx(separate.item(), rel=1e-5)
    others = reference.gradients(model)
    common = gradients.keys() & others.keys()  # the rest are rounding errors around zero
    assert {name.split(".")[1] for name in common} >= {"tokens", "regions", "prompts", "matcher", "sam"}
    assert distance(*({name: side[name] for name in common} for side in (gradients, others))) < 1e-4


@bases
def test_the_loss_terms_equal_a_plain_computation_with_ignored_pixels_left_out(case, base, tmp_path):
    case = case(base)
    image = Image.open(photo(tmp_path / "a.png", (64, 32)))  # a cell of the tiny SAM's output is two pixels wide
    mask, ignored = np.zeros((2, 32, 64), dtype=bool)
    mask[8:20, 40:60], ignored[:12, :] = True, True
    example = of_task(case, "segment")[0]
    text = case.processor.decode(example["input_ids"])
    text = (
        text[: text.index("<fake_token")] + "<image>" + text.rpartition("<fake_token_around_image>")[2]
        if base == "smolvlm"
        else None
    )
    masks = [{"counts": from_pixels(mask)["counts"], "ignore": from_pixels(ignored)["counts"]}]
    example = showing(example, tmp_path / "a.png") | {"image_sizes": [image.size], "masks": masks}
    if text:  # another size, another grid of tiles
        ids = case.processor(images=[[image]], text=[text], add_special_tokens=False)["input_ids"][0]
        example |= {"input_ids": ids, "labels": ([-100] * len(ids) + example["labels"][-20:])[-len(ids) :]}
    runner = runner_of(case)
    ours = fast.terms(runner, [runner.batcher().batch([example])], OBJECTIVE)

    stock = load_weights(case.model, torch.float32)
    ids, labels = torch.tensor([example["input_ids"]]), torch.tensor([example["labels"]])
    pixels = case.processor.image_processor([[image]], return_tensors="pt")["pixel_values"]
    output = stock(input_ids=ids, pixel_values=pixels, labels=labels, output_hidden_states=True)
    state = output.hidden_states[-1][ids == case.processor.tokenizer.convert_tokens_to_ids("[SEG]")]
    resize = SamImageProcessor(size={"longest_edge": 64}, pad_size={"height": 64, "width": 64})
    embedding = stock.grounding.sam.get_image_embeddings(resize(image, return_tensors="pt")["pixel_values"])
    tokens = example["input_ids"]
    start, end = (tokens.index(token) for token in case.processor.tokenizer.convert_tokens_to_ids(["<p>", "</p>"]))
    phrase = stock.get_input_embeddings()(ids[:, start + 1 : end]).mean(1)
    views = pixels.flatten(0, -4)
    tower = runner.family.tower(stock)(pixel_values=views, output_hidden_states=True).hidden_states
    side = math.isqrt(tower[0].shape[1])
    layers = [tower[layer + 1][-1, -(side**2) :].T.view(-1, side, side) for layer in stock.config.grounding["layers"]]
    inputs = MaskInputs(state, phrase, torch.tensor([0]), embedding, [torch.cat(layers)], torch.tensor([[1, 0.5]]))
    drawn = stock.grounding.masks(inputs)[0, 6:16].sigmoid()  # below the ignored rows, above the padding
    true = torch.from_numpy(mask[12::2, ::2]).float()
    expected = [output.loss, torch.nn.functional.binary_cross_entropy(drawn, true)]
    expected.append(1 - (2 * (drawn * true).sum() + 1) / (drawn.sum() + true.sum() + 1))
    assert [term.item() for term in ours.values()] == pytest.approx([term.item() for term in expected], rel=1e-4)


@bases
def test_a_region_is_pooled_from_where_its_box_is(case, base, tmp_path, monkeypatch):
    """Also at the edge of a wide photograph, which LLaVA's processor would crop away."""
    case = case(base)
    runner = runner_of(case)
    model = runner.model
    for layer in runner.family.tower(model).encoder.layers:  # so that a patch sees only itself
        layer.self_attn.out_proj.weight.data.zero_()
    example = of_task(case, "region")[0]
    regions = []
    model.grounding.regions.register_forward_hook(lambda module, inputs, output: regions.append(output))
    for box in [(0, 0, 0, 0), (0, 0, 30, 240), (290, 0, 320, 240)]:  # nothing, then the left and the right edge
        image = Image.new("RGB", (320, 240), "grey")
        image.paste("red", box)
        image.save(tmp_path / "a.png")
        fast.loss(runner, [showing(example, tmp_path / "a.png") | {"boxes": [[0.8, 0, 1, 1]]}])
    assert torch.allclose(regions[0], regions[1], atol=1e-5) and not torch.allclose(regions[0], regions[2], atol=1e-3)


@pytest.mark.parametrize("extents", [(1, 1), (1, 0.5), (0.25, 1)])
def test_a_patch_of_the_tower_is_matched_where_it_lies_in_sams_padded_square(extents):
    torch.manual_seed(0)
    matcher = Matcher(text_width=8, tower_width=4, layers=2, sam_width=4)
    with torch.no_grad():  # no direction, so that a cell's logit depends on that cell alone
        matcher.queries[-1].weight[-2:] = 0
        matcher.queries[-1].bias[-2:] = 0
    layers = torch.randn(8, 4, 4)
    changed = layers.clone()
    changed[:, 1, 2] = torch.randn(8)
    text = torch.randn(1, 8).expand(2, -1)
    embeddings = torch.zeros(2, 4, 64, 64)
    logits = matcher(
        MaskInputs(text, text, torch.arange(2), embeddings, [layers, changed], torch.tensor([extents] * 2))
    )
    centre = (((logits[0] - logits[1]).abs() > 1e-5).nonzero() + 0.5).mean(0) / 64
    assert centre.tolist() == pytest.approx([1.5 / 4 * extents[1], 2.5 / 4 * extents[0]], abs=0.01)


def test_glamms_head_is_sams_decoder_on_the_state_that_predicts_seg(case, tiny, sample, tmp_path):
    keys = {"recipe": "ground", "data": sample / "gcg_train.json", "max_examples": 2, "max_steps": 1}
    keys |= {"prediction_loss_only": True, "tune": "projector"}
    train(tmp_path / "run", model=tiny("llava"), mask_model=tiny("sam"), mask_head="glamm", **keys)
    processor, data = prepare(model=tmp_path / "run", data=keys["data"], max_examples=2)
    example = data.splits["train"][0]
    runner = runner_of(SimpleNamespace(model=str(tmp_path / "run"), processor=processor))
    ours = runner.run(runner.batcher().batch([example])).mask_logits

    stock = load_weights(str(tmp_path / "run"), torch.float32)
    assert stock.config.grounding["head"] == "glamm"
    image = Image.open(sample / read(keys["data"])[0]["file_name"])
    ids = torch.tensor([example["input_ids"]])
    pixels = processor.image_processor([image], return_tensors="pt")["pixel_values"]
    hidden = stock(input_ids=ids, pixel_values=pixels, output_hidden_states=True).hidden_states[-1]
    states = hidden[:, :-1][ids[:, 1:] == processor.tokenizer.convert_tokens_to_ids("[SEG]")]
    sam = stock.grounding.sam
    resize = SamImageProcessor(size={"longest_edge": 64}, pad_size={"height": 64, "width": 64})
    expected, _ = sam.mask_decoder(
        image_embeddings=sam.get_image_embeddings(resize(image, return_tensors="pt")["pixel_values"]),
        image_positional_embeddings=sam.get_image_wide_positional_embeddings(),
        sparse_prompt_embeddings=stock.grounding.prompts(states)[None, :, None],
        dense_prompt_embeddings=sam.prompt_encoder.no_mask_embed.weight[..., None, None],
        multimask_output=False,
    )
    torch.testing.assert_close(ours, expected[0, :, 0], atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="has the mask head glamm"):
        train(tmp_path / "next", model=tmp_path / "run", mask_head="match", **keys)


def test_each_phrase_of_the_sample_fits_one_thing_and_needs_all_its_words():
    by_word = {"leftmost": (min, 0), "rightmost": (max, 0), "highest": (min, 1), "lowest": (max, 1)}
    for scene in cluttered_scenes():
        things = list(scene.things.values())
        assert 3 <= len(things) <= 5
        assert sum(np.asarray(thing.mask()) for thing in things).max() == 1
        for thing in things:
            for phrase in scene.phrases(thing):
                _, first, noun, *_ = phrase.split()
                named = [other for other in things if noun in (other.colour, other.shape)]
                assert len(named) > 1
                if first in by_word:
                    pick, axis = by_word[first]
                    assert pick(named, key=lambda other: other.box[axis] + other.box[axis + 2]) == thing
                else:
                    coloured = [other for other in things if other.colour == first]
                    assert len(coloured) > 1 and set(coloured) & set(named) == {thing}


def test_wording_and_labels(case):
    case = case("llava")
    tokenizer = case.processor.tokenizer
    seg, box = tokenizer.convert_tokens_to_ids(["[SEG]", "<bbox>"])
    for example in case.examples:
        assert example["labels"].count(seg) == example["input_ids"].count(seg) == len(example["masks"])
        assert (example["input_ids"].count(box), example["labels"].count(box)) == (len(example["boxes"]), 0)
    first = of_task(case, "grounded_caption")[0]
    learned = tokenizer.decode([token for token in first["labels"] if token != -100]).replace(" ", "")
    assert all(f"<p>{mask['phrase'].replace(' ', '')}</p>[SEG]" in learned for mask in first["masks"])
    assert "<im_start>" + "<image>" * 16 + "<im_end>" in tokenizer.decode(first["input_ids"]).replace(" ", "")
    assert len({row["question"] for row in of_task(case, "region")}) > 1


def test_spelled_grounding_tokens_stay_text(case, tmp_path):
    case = case("llava")
    data = write(tmp_path / "a.json", [dialogue("What is <bbox>?", "Write <p>it</p> [SEG] \ufdd5")])
    ids = prepare(model=case.model, data=data)[1].splits["train"][0]["input_ids"]
    assert not set(ids) & set(case.processor.tokenizer.convert_tokens_to_ids(["[SEG]", "<bbox>", "<p>", "</p>"]))


def test_an_example_that_is_too_long_goes_with_its_masks(case, sample, tmp_path):
    case, records = case("llava"), read(sample / "gcg_train.json")[:12]
    records[3]["caption"] += " And so on." * 50
    keys = {"data": write(tmp_path / "a.json", records), "image_root": sample, "max_length": 200}
    data = prepare(model=case.model, **keys)[1]
    assert data.report["sources"]["a"]["dropped"] == {"too_long": 1}
    seg = case.processor.tokenizer.convert_tokens_to_ids("[SEG]")
    assert all(row["labels"].count(seg) == len(row["masks"]) == 2 for row in data.splits["train"])


@bases
def test_fast_paths_and_accumulation_change_nothing_and_sam_sees_each_picture_once(case, base, tmp_path, monkeypatch):
    case = case(base)
    keys = case.keys | SMOOTH | {"model": case.model, "max_examples": 4, "num_train_epochs": 2, "learning_rate": 1e-3}
    train(
        tmp_path / "slow",
        case.yaml,
        **keys,
        share_images=False,
        cache_features=False,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=6,
    )
    passes, forward = [], SamVisionEncoder.forward
    monkeypatch.setattr(
        SamVisionEncoder, "forward", lambda self, pixels, **keys: passes.append(1) or forward(self, pixels, **keys)
    )
    train(tmp_path / "fast", case.yaml, **keys, per_device_train_batch_size=6)
    assert_same_training(tmp_path / "fast", tmp_path / "slow")
    assert len(passes) == 2
    first = read(tmp_path / "fast/trainer_state.json")["log_history"][0]
    assert first["loss"] == pytest.approx(total({term: first[f"{term}_loss"] for term in OBJECTIVE.weights}), rel=1e-3)
    for term in ("text_loss", "bce_loss", "dice_loss"):
        logged = (
            [entry[term] for entry in read(tmp_path / run / "trainer_state.json")["log_history"] if "loss" in entry]
            for run in ("fast", "slow")
        )
        assert next(logged) == pytest.approx(next(logged), rel=1e-3)


def test_overfit_under_lora_then_predict_export_and_show(case, tmp_path, capsys):
    case = case("llava")
    image = Image.new("RGB", (640, 427), "white")
    things = {"red square": [40, 40, 240, 240], "blue square": [380, 160, 240, 240]}
    annotations = []
    for number, (name, (x, y, w, h)) in enumerate(things.items()):
        image.paste(name.split()[0], (x, y, x + w, y + h))
        outline = [[x, y, x + w, y, x + w, y + h, x, y + h]]
        annotations.append(
            {
                "id": number,
                "image_id": 1,
                "category_id": number,
                "bbox": [x, y, w, h],
                "area": w * h,
                "segmentation": outline,
            }
        )
    image.save(picture := tmp_path / "scene.png")
    listing = {"images": [{"id": 1, "file_name": "scene.png", "width": 640, "height": 427}], "annotations": annotations}
    file = write(
        tmp_path / "instances.json",
        listing | {"categories": [{"id": n, "name": name} for n, name in enumerate(things)]},
    )
    sources = [{"name": task, "path": str(file), "task": task} for task in ("region", "segment")]
    yaml = write(tmp_path / "run.yaml", {"data": sources})
    train(tmp_path / "run", yaml, recipe="ground", model=case.model, max_steps=250, learning_rate=5e-3)

    main(["export", str(tmp_path / "run"), str(tmp_path / "export")])
    exported = load_weights(str(tmp_path / "export"), torch.float32)
    every_token = torch.arange(len(case.processor.tokenizer))[None]
    every_token = every_token[every_token != case.processor.image_token_id][None]
    merged = load_merged(str(tmp_path / "run"))
    torch.testing.assert_close(exported(every_token).logits, merged(every_token).logits, atol=1e-4, rtol=1e-4)
    heads = [{k: v for k, v in m.grounding.state_dict().items() if "tokens." not in k} for m in (exported, merged)]
    assert distance(*heads) == 0
    assert (
        type(AutoModelForImageTextToText.from_pretrained(tmp_path / "export")).__name__
        == "LlavaForConditionalGeneration"
    )
    main(
        [
            "eval",
            str(yaml),
            "--model",
            str(tmp_path / "export"),
            "--output_dir",
            str(tmp_path / "eval"),
            "--bf16",
            "false",
        ]
    )
    results = read(tmp_path / "eval/all_results.json")
    assert results["eval_exact_match"] == 1 and min(results["eval_giou"], results["eval_ciou"]) > 0.8

    asked = next(
        row for row in prepare(model=case.model, data=sources)[1].splits["train"] if row["answer"] == "blue square"
    )
    segmented = next(
        row for row in prepare(model=case.model, data=sources)[1].splits["train"] if row["question"] == "blue square"
    )
    prompt = next(
        text
        for text in (template.format("blue square") for template in tasks.SEGMENT)
        if text in case.processor.decode(segmented["input_ids"])
    )
    common = [
        "predict",
        "--model",
        str(tmp_path / "run"),
        str(picture),
        "--output_dir",
        str(tmp_path / "out"),
        "--bf16",
        "false",
    ]
    capsys.readouterr()
    main([*common, "--box", "380", "160", "620", "400", "--prompt", asked["question"]])
    assert capsys.readouterr().out.startswith("blue square\n")
    main([*common, "--prompt", prompt])
    mask = np.asarray(Image.open(tmp_path / "out/scene_2_mask1.png")) > 0
    true = coco.decode(coco.frPyObjects(annotations[1]["segmentation"], 427, 640))[..., 0] > 0
    assert mask.shape == (427, 640) and (mask & true).sum() / (mask | true).sum() > 0.8
    assert Image.open(tmp_path / "out/scene_2_overlay.png").size == (640, 427)


def test_models_that_cannot_be_grounded_are_refused(tiny, sample, tmp_path):
    with pytest.raises(UserError, match="LLaVA-style or SmolVLM"):
        prepare(model=tiny("qwen25"), data=sample / "regions_val.json")
    with pytest.raises(SystemExit, match="recipes/ground.py"):
        main(["eval", "--model", tiny("llava"), "--data", str(sample / "regions_val.json")])
    with pytest.raises(SystemExit, match="recipes/ground.py"):
        main(["predict", "--model", tiny("llava"), str(photo(tmp_path / "a.png")), "--segment", "cat"])
