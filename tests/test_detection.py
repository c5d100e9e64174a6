"""Boxes as text: from COCO and ms-swift to each family's words, and back to pixels."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from runs import dialogue, flags, photo, prepare, read, train, write
from transformers import AutoProcessor

import vlm_hf
from vlm_hf.cli import main
from vlm_hf.data.box_writer import BoxWriter
from vlm_hf.errors import UserError
from vlm_hf.evaluation.functions import scorers
from vlm_hf.evaluation.items import EvalItem
from vlm_hf.families import family_of
from vlm_hf.media.images import ImageInfo
from vlm_hf.planning.plan import make_plan
from vlm_hf.record import Detection
from vlm_hf.settings import parse_config
from vlm_hf.sources.annotations.records import detection

CRATE = [20, 30, 80, 90]  # in an image of 160x120, which a tiny Qwen sees at 40x32
WRITTEN = {
    "smolvlm": "red crate [125,250,500,750]",
    "docling": "<picture><loc_62><loc_125><loc_250><loc_375>red crate</picture>",
    "qwen2": "<|object_ref_start|>red crate<|object_ref_end|><|box_start|>(125,250),(500,750)<|box_end|>",
    "qwen25": '```json\n[\n\t{"bbox_2d": [5, 8, 20, 24], "label": "red crate"}\n]\n```',
    "qwen3": '```json\n[\n\t{"bbox_2d": [125, 250, 500, 750], "label": "red crate"}\n]\n```',
    "qwen35": '```json\n[\n\t{"bbox_2d": [125, 250, 500, 750], "label": "red crate"}\n]\n```',
    "glm4v": "red crate <|begin_of_box|>[[125,250,500,750]]<|end_of_box|>",
    "internvl": "<ref>red crate</ref><box>[[125, 250, 500, 750]]</box>",
    "paligemma": "<loc0256><loc0128><loc0767><loc0512> red crate",
    "gemma4": '```json\n[\n\t{"box_2d": [250, 125, 750, 500], "label": "red crate"}\n]\n```',
}


@pytest.fixture(scope="module")
def family(tiny):
    return functools.cache(lambda name: family_of(AutoProcessor.from_pretrained(tiny(name))))


def instances(folder, boxes_of_images=([CRATE],)):
    """A file as Roboflow writes it, with ids from 0 and empty masks."""
    images = []
    annotations = []
    for number, boxes in enumerate(boxes_of_images):
        photo(folder / f"{number}.png", (160, 120), seed=number)
        images.append({"id": number, "file_name": f"{number}.png", "width": 160, "height": 120})
        for x1, y1, x2, y2 in boxes:
            facts = {"category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "segmentation": [], "iscrowd": 0}
            annotations.append({"id": len(annotations), "image_id": number} | facts)
    categories = [{"id": 1, "name": "red crate"}, {"id": 2, "name": "door"}]
    return write(folder / "boxes.json", {"images": images, "annotations": annotations, "categories": categories})


def swift(folder, *texts, images=1, **objects):
    paths = [photo(folder / f"{number}.png", (160 * (number + 1), 120), seed=number) for number in range(images)]
    return dialogue(*texts, images=paths, objects=objects)


def learned(processor, example):
    return processor.tokenizer.decode([token for token in example["labels"] if token >= 0])


@pytest.mark.parametrize("name", WRITTEN)
def test_each_family_learns_its_own_convention_from_both_formats(name, tiny, tmp_path):
    row = swift(tmp_path, "<image>Locate the <ref-object>.", "<bbox>", ref=["red crate"], bbox=[CRATE])
    files = [str(instances(tmp_path)), str(write(tmp_path / "swift.json", [row]))]
    processor, data = prepare(model=tiny(name), data=files)
    assert not data.manifest.grounded
    assert len(data.splits["train"]) == 2
    for example in data.splits["train"]:
        assert example["answer"] == WRITTEN[name]
        assert WRITTEN[name] in learned(processor, example)
        assert "red crate" in example["question"]
        item = EvalItem.of_example(example)
        [reward] = scorers(["box_ap"], "reward_funcs")
        assert reward([item, item], [WRITTEN[name], "I see none."]) == [1, 0]


@st.composite
def scenes(draw):
    size = draw(st.tuples(st.integers(20, 300), st.integers(20, 300)).filter(lambda size: abs(size[0] - size[1]) > 15))
    boxes = []
    for _ in range(draw(st.integers(0, 3))):
        x1, x2 = sorted(draw(st.sets(st.integers(0, size[0]), min_size=2, max_size=2)))
        y1, y2 = sorted(draw(st.sets(st.integers(0, size[1]), min_size=2, max_size=2)))
        boxes.append(Detection(draw(st.sampled_from(["dog", 'a 7" disc', "猫", "no. 2"])), (x1, y1, x2, y2)))
    return size, boxes


def turned(box, size, orientation):
    """Paint a box on the stored image, and find it again in the image that Pillow turns upright."""
    image = Image.new("L", size)
    image.paste(255, box)
    image.getexif()[0x0112] = orientation
    return ImageOps.exif_transpose(image).getbbox()


@pytest.mark.parametrize("name", WRITTEN)
@settings(max_examples=40)
@given(scenes(), st.integers(1, 8), st.booleans(), st.sampled_from([1, 3]))
def test_boxes_come_back_from_text_within_its_rounding(family, name, scene, orientation, before_turning, zoom):
    size, boxes = scene
    upright = size
    expected = [each.box for each in boxes]
    if orientation > 4 and before_turning:
        upright = size[::-1]
        expected = [turned(box, size, orientation) for box in expected]
    info = ImageInfo("", upright[0] * zoom, upright[1] * zoom, orientation)  # the annotations are of a smaller copy
    thread, objects = BoxWriter(detection(["dog", "猫"], boxes), size, [info], family(name).box_frame).write()
    steps = ({"paligemma": 1023, "docling": 500}.get(name, 1000),) * 2
    if name == "qwen25":
        resizer = family(name).processor.image_processor
        _, rows, columns = resizer(Image.new("RGB", info.size))["image_grid_thw"][0].tolist()
        steps = (columns * resizer.patch_size, rows * resizer.patch_size)
    rounding = (1 if name == "qwen2" else 0.5) * np.divide(info.size * 2, steps * 2) + 0.001
    found = objects.read(thread.messages[-1].text)
    from_the_left = sorted(zip(expected, boxes, strict=True), key=lambda pair: pair[0])
    assert [each.label for each in found] == [each.label for _, each in from_the_left]
    for each, (box, _) in zip(found, from_the_left, strict=True):
        assert (np.abs(np.subtract(each.box, np.multiply(box, zoom))) <= rounding).all()


def test_objects_fill_sentences_templates_and_several_images(tiny, tmp_path):
    template = '[{"bbox_2d": <bbox>, "label": "<ref-object>"}]'
    fractions = {"bbox_type": "norm1", "bbox": [[0.1, 0.2, 0.3, 0.4]]}
    rows = [
        swift(tmp_path, "<image>Caption.", "<ref-object><bbox> stands alone.", ref=["a door"], bbox=[CRATE]),
        swift(tmp_path, "<image>Find all.", template, ref=["door"], **fractions),
        swift(tmp_path, "<image>What is <bbox>?", "A door.", bbox=[CRATE]),
        swift(tmp_path, "<image><image>And <ref-object>?", "<bbox>", images=2, ref=["it"], bbox=[CRATE], image_id=[1]),
        swift(tmp_path, "<image>Find the <ref-object>.", "There is none.", ref=["cat"], bbox=[]),
        swift(tmp_path, "<image>Where?", "<bbox>", bbox=[CRATE], image_id=[1]),
    ]
    _, data = prepare(model=tiny("smolvlm"), data=write(tmp_path / "rows.json", rows), max_unusable=0.5)
    examples = sorted(data.splits["train"], key=lambda example: example["id"])
    assert [example["answer"] for example in examples] == [
        "a door[125, 250, 500, 750] stands alone.",
        '[{"bbox_2d": [100, 200, 300, 400], "label": "door"}]',
        "A door.",
        "it [062,250,250,750]",
        "There is none.",
    ]
    assert examples[2]["question"] == "What is [125, 250, 500, 750]?"
    items = list(map(EvalItem.of_example, examples))
    [reward] = scorers(["box_ap50"], "reward_funcs")
    assert reward(items, [example["answer"] for example in examples]) == [1, 1, None, 1, 1]
    assert reward(items, ["cat [100,200,300,400]"] * 5) == [0, 0, None, 0, 0]
    assert data.report["sources"]["rows"]["dropped"] == {"geometry_mismatch": 1}


def test_a_model_that_crops_sees_the_whole_image(tiny, tmp_path):
    processor, data = prepare(model=tiny("llava"), data=instances(tmp_path))
    assert processor.image_processor.do_pad
    assert data.manifest.image_settings["pad_images"]
    settings = flags(model=tiny("llava"), data=instances(tmp_path), val_fraction=0, use_cpu=True)
    assert make_plan(parse_config("instruct", settings)).examples == 1


def test_data_for_one_convention_is_refused_by_another(tiny, tmp_path):
    prepare(tmp_path / "prepared", model=tiny("qwen2"), data=instances(tmp_path))
    with pytest.raises(UserError, match="another box convention"):
        prepare(model=tiny("qwen25"), data=tmp_path / "prepared")


def test_geometric_augmentation_is_refused(tiny, tmp_path):
    with pytest.raises(UserError, match="away from its boxes"):
        train(tmp_path / "run", model=tiny("smolvlm"), data=instances(tmp_path), augment="crop")


def test_a_run_finds_what_it_has_learned_in_pixels_of_the_file(tiny, tmp_path, capsys):
    data = instances(tmp_path)
    held_out = instances(tmp_path / "held_out")
    Image.open(tmp_path / "0.png").point(lambda value: value | 1).save(tmp_path / "held_out/0.png")
    run = tmp_path / "run"
    keys = {"tune": "language", "max_steps": 60, "max_tiles": 1, "max_new_tokens": 40}
    results = train(run, model=tiny("smolvlm"), data=data, eval_data=held_out, **keys)
    assert results["eval_box_ap"] == results["eval_box_ap50"] == 1
    assert "then the true ones" in (run / "report.html").read_text()

    image = tmp_path / "0.png"
    predictor = vlm_hf.Predictor(run, bf16=False)
    for request in ({}, {"detect": ["red crate", "door"]}):
        [answer] = predictor.predict([{"image": image}], **request)
        assert (answer.question, answer.references) == ("Detect: red crate, door", ())
        assert (answer.labels, answer.boxes) == (("red crate",), (tuple(CRATE),))

    main(["predict", str(image), *flags(model=run, bf16=False, output_dir=tmp_path / "one")])
    assert "red crate, in pixels: 20 30 80 90" in capsys.readouterr().out
    changed = np.asarray(Image.open(tmp_path / "one/0_1_overlay.png")) != np.asarray(Image.open(image))
    assert changed[60, 19].any() and not changed[60, 50].any()

    main(["predict", *flags(model=run, bf16=False, data=data, output_dir=tmp_path / "all")])
    lines = tmp_path / "all/predictions.jsonl"
    line = read(lines)
    assert (line["boxes"], line["scores"]["box_ap"]) == ([{"label": "red crate", "box": CRATE}], 1)
    assert line["references"] == [WRITTEN["smolvlm"]]
    assert (tmp_path / "all/overlays/1.jpg").exists()
    scores = vlm_hf.evaluate(predictions=lines, data=data, output_dir=tmp_path / "scored")
    assert scores["eval_box_ap"] == 1

    keys = {"reward_funcs": ["box_ap", "box_f1"], "num_generations": 2, "max_steps": 1, "learning_rate": 1e-6}
    results = train(
        tmp_path / "grpo", recipe="grpo", model=run, data=data, eval_data=held_out, max_new_tokens=40, **keys
    )
    assert results["eval_reward"] == 2


def edited_instances(folder, edit):
    path = instances(folder, ([CRATE, [90, 10, 150, 60], [0, 0, 15, 25]],))
    document = read(path)
    edit(document)
    return write(path, document)


def test_classes_stay_apart_and_are_scored_under_the_files_own_names(tiny, tmp_path):
    names = ["helmet_(on)", "helmet_(off)", "hard_hat_(gear)"]

    def edit(document):
        document["categories"] = [{"id": 0, "name": "site", "supercategory": "none"}]
        for number, (name, annotation) in enumerate(zip(names, document["annotations"], strict=True), 1):
            document["categories"].append({"id": number, "name": name, "supercategory": "site"})
            annotation["category_id"] = number

    data = edited_instances(tmp_path, edit)
    [example] = prepare(model=tiny("smolvlm"), data=data)[1].splits["train"]
    assert example["question"] == "Detect: helmet (on), helmet (off), hard hat"
    found = zip(["helmet_(on)", "helmet_(off)", "hard_hat"], [CRATE, [90, 10, 150, 60], [0, 0, 15, 25]], strict=True)
    entries = [{"id": 0, "boxes": [{"label": label, "box": box} for label, box in found]}]
    assert vlm_hf.evaluate(predictions=write(tmp_path / "found.json", entries), data=data)["eval_box_ap"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"segmentation": [[20, 30, 80, 30, 80, 90]]}, "only 1 of its 3 annotations have a `segmentation`"),
        ({"attributes": {"rotation": 90}}, "has a `rotation`"),
    ],
)
def test_boxes_that_would_be_lost_or_misplaced_are_refused(change, message, tiny, tmp_path):
    data = edited_instances(tmp_path, lambda document: document["annotations"][0].update(change))
    with pytest.raises(UserError, match=message):
        prepare(model=tiny("smolvlm"), data=data)


def test_a_row_that_finds_nothing_is_scored_and_fractions_need_their_type(tiny, tmp_path):
    rows = [
        swift(tmp_path, "<image>Find the cats.", "None.", ref=[], bbox=[]),
        swift(tmp_path, "<image>Where?", "<bbox>", bbox=[[0.1, 0.2, 0.3, 0.4]]),
    ]
    _, data = prepare(model=tiny("smolvlm"), data=write(tmp_path / "rows.json", rows), max_unusable=0.5)
    [item] = map(EvalItem.of_example, data.splits["train"])
    [reward] = scorers(["box_f1"], "reward_funcs")
    assert reward([item, item], ["None.", "cat [100,200,300,400]"]) == [1, 0]
    assert data.report["sources"]["rows"]["dropped"] == {"malformed": 1}


def test_the_boxes_of_the_sample_frame_the_drawn_shapes(tmp_path):
    main(["sample-data", str(tmp_path / "sample"), "--sample", "detect"])
    held_out = read(tmp_path / "sample/instances_val.json")
    files = {image["id"]: image["file_name"] for image in held_out["images"]}
    names = {category["id"]: category["name"] for category in held_out["categories"]}
    share_of_box = {"square": 1, "circle": np.pi / 4, "triangle": 0.5}
    assert len(held_out["annotations"]) >= 3 * len(files) > 0
    for annotation in held_out["annotations"]:
        x, y, width, height = annotation["bbox"]
        pixels = np.asarray(Image.open(tmp_path / "sample" / files[annotation["image_id"]]))
        box = pixels[y : y + height, x : x + width]
        filled = (box == box[height // 2, width // 2]).all(axis=-1)
        assert filled.any(axis=0).all() and filled.any(axis=1).all()
        assert filled.mean() == pytest.approx(share_of_box[names[annotation["category_id"]]], abs=0.03)


def test_the_folders_of_cvat_and_roboflow(tiny, tmp_path):
    for folder in ("cvat/annotations", "roboflow/train"):
        (tmp_path / folder).mkdir(parents=True)
    cvat = instances(tmp_path / "cvat/images/default").rename(tmp_path / "cvat/annotations/instances_default.json")
    assert len(prepare(model=tiny("smolvlm"), data=cvat)[1].splits["train"]) == 1
    instances(tmp_path / "roboflow/train").rename(tmp_path / "roboflow/train/_annotations.coco.json")
    with pytest.raises(UserError, match="Give .*train/_annotations.coco.json"):
        prepare(model=tiny("smolvlm"), data=tmp_path / "roboflow")


def test_the_advice_for_detecting_in_a_folder_with_annotations_works(tiny, tmp_path):
    instances(tmp_path / "street", [[CRATE], []])
    keys = {"model": tiny("smolvlm"), "data": tmp_path / "street", "output_dir": tmp_path / "out", "max_new_tokens": 2}
    with pytest.raises(SystemExit, match="set `format` to images"):
        main(["predict", *flags(**keys, detect="car")])
    main(["predict", *flags(**keys, detect="car", format="images")])
    assert (tmp_path / "out/predictions.jsonl").read_text().count('"Detect: car"') == 2


def test_format_images_keeps_the_split_folders_of_an_annotated_dataset(tiny, tmp_path):
    instances(tmp_path / "street/train", [[CRATE], [], []])
    instances(tmp_path / "street/valid", [[CRATE]])
    keys = {"model": tiny("smolvlm"), "data": tmp_path / "street", "output_dir": tmp_path / "out", "max_new_tokens": 2}
    main(["predict", *flags(**keys, detect="car", format="images", split="validation")])
    [line] = (tmp_path / "out/predictions.jsonl").read_text().splitlines()
    assert "valid/" in line


def test_a_model_that_crops_is_asked_for_boxes_only_with_padding(tiny, tmp_path):
    image = photo(tmp_path / "a.png", (160, 120))
    with pytest.raises(UserError, match="Set pad_images"):
        vlm_hf.Predictor(tiny("llava"), max_new_tokens=2).predict([image], detect="car")
    [answer] = vlm_hf.Predictor(tiny("llava"), max_new_tokens=2, pad_images=True).predict([image], detect="car")
    assert answer.question == "Detect: car"


def test_several_phrases_to_segment_are_refused(tiny, tmp_path, capsys):
    image = photo(tmp_path / "a.png")
    with pytest.raises(SystemExit):
        main(["predict", "--model", tiny("llava"), str(image), "--segment", "car", "--segment", "bus"])
    assert "--segment takes one value" in capsys.readouterr().err
    with pytest.raises(UserError, match="one phrase"):
        vlm_hf.Predictor(tiny("llava")).predict([image], segment=["car", "bus"])
