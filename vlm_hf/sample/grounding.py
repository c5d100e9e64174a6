"""The scenes in the region, mask and grounded-caption formats."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from vlm_hf.record import Rle
from vlm_hf.sample.clutter import ClutteredScene
from vlm_hf.sample.drawing import COLOURS, HEIGHT, SHAPES, WIDTH, Scene, Thing

KINDS = [f"{colour} {shape}" for colour in COLOURS for shape in SHAPES]


@cache
def rle(thing: Thing) -> Rle:
    import numpy as np
    from pycocotools.mask import encode

    encoded = encode(np.asfortranarray(thing.mask()))
    return {"size": [HEIGHT, WIDTH], "counts": encoded["counts"].decode()}


@cache
def polygons(thing: Thing) -> list[list[int]]:
    """Return an outline along the pixels' edges, so that it fills to exactly the drawn shape."""
    mask = thing.mask()
    _, top, _, bottom = thing.box
    left_edge = []
    right_edge = []
    for y in range(top, bottom + 1):
        filled = mask.crop((0, y, WIDTH, y + 1)).getbbox()
        if filled:
            left, _, right, _ = filled
            left_edge += [(left, y), (left, y + 1)]
            right_edge += [(right, y), (right, y + 1)]
    points = dict.fromkeys(left_edge + right_edge[::-1])  # down one side and up the other, each point once
    return [[value for point in points for value in point]]


def corners(thing: Thing) -> list[int]:
    left, top, right, bottom = thing.box
    return [left, top, right + 1, bottom + 1]  # Pillow draws the last row and column too


def _xywh(thing: Thing) -> list[int]:
    left, top, right, bottom = corners(thing)
    return [left, top, right - left, bottom - top]


def _annotation(number: int, image_id: int, thing: Thing, **more: Any) -> dict[str, Any]:
    return {"id": number, "image_id": image_id, "bbox": _xywh(thing)} | more


def _things(scenes: list[Scene]) -> list[tuple[Scene, int, Thing]]:
    return [(scene, number, thing) for scene in scenes for number, thing in scene.things.items()]


def _span(caption: str, thing: Thing) -> list[int]:
    start = caption.index(str(thing))
    return [start, start + len(str(thing))]


def mdetr(scenes: list[Scene]) -> dict[str, list]:
    things = _things(scenes)
    return {
        "images": [scene.entry | {"id": number, "caption": str(thing)} for scene, number, thing in things],
        "annotations": [_annotation(number, number, thing) for _, number, thing in things],
    }


def flickr30k(scenes: list[Scene]) -> dict[str, list]:
    images = [scene.entry | {"caption": scene.captions()[0], "dataset_name": "flickr"} for scene in scenes]
    annotations = []
    for scene, number, thing in _things(scenes):
        span = _span(scene.captions()[0], thing)
        annotations.append(_annotation(number, scene.id, thing, tokens_positive=[span], sam_mask=rle(thing)))
    return {"images": images, "annotations": annotations}


def coco_regions(scenes: list[Scene]) -> dict[str, list]:
    found = [_annotation(number, scene.id, thing, caption=str(thing)) for scene, number, thing in _things(scenes)]
    return {"images": [scene.entry for scene in scenes], "annotations": found}


def visual_genome(scenes: list[Scene]) -> list[dict]:
    def region(thing: Thing) -> dict[str, Any]:
        x, y, width, height = _xywh(thing)
        return {"phrase": str(thing), "x": x, "y": y, "width": width, "height": height}

    return [{"id": scene.id, "regions": [region(scene.left), region(scene.right)]} for scene in scenes]


def image_data(scenes: list[Scene]) -> list[dict]:
    return [{"image_id": scene.id, "url": scene.file, "width": WIDTH, "height": HEIGHT} for scene in scenes]


def instances(scenes: Sequence[Scene | ClutteredScene], prefix: str = "") -> dict[str, list]:
    """Return COCO's instances, with polygons and RLEs in turn."""
    annotations = []
    for scene in scenes:
        for number, thing in scene.things.items():
            facts = {
                "category_id": KINDS.index(str(thing)) + 1,
                "iscrowd": 0,
                "area": thing.mask().histogram()[1],
                "segmentation": rle(thing) if number % 2 else polygons(thing),
            }
            annotations.append(_annotation(number, scene.id, thing, **facts))
    return {
        "images": [scene.entry | {"file_name": prefix + scene.file} for scene in scenes],
        "annotations": annotations,
        "categories": [{"id": number, "name": name} for number, name in enumerate(KINDS, 1)],
    }


def boxes_of_shapes(scenes: Sequence[ClutteredScene]) -> dict[str, list]:
    """Return COCO's instances without masks, and with a class for each shape."""
    annotations = []
    for scene in scenes:
        for number, thing in scene.things.items():
            annotations.append(_annotation(number, scene.id, thing, category_id=SHAPES.index(thing.shape) + 1))
    return {
        "images": [scene.entry for scene in scenes],
        "annotations": annotations,
        "categories": [{"id": number, "name": name} for number, name in enumerate(SHAPES, 1)],
    }


def refs(scenes: list[Scene]) -> list[dict]:
    found = []
    for scene, number, thing in _things(scenes):
        side = "left" if thing is scene.left else "right"
        # The things of a scene never share a colour.
        texts = [f"the {thing}", f"the {thing.colour} shape", f"the shape on the {side}"]
        ref = {"ref_id": number, "ann_id": number, "image_id": scene.id, "split": scene.split}
        found.append(ref | {"sentences": [{"sent": text, "raw": text} for text in texts]})
    return found


def grounded_caption(scene: Scene | ClutteredScene, caption: str) -> dict[str, Any]:
    """Return a record of GranD-f, for a caption that names each of the scene's things once."""
    groundings = {
        str(thing): {"token_positives": _span(caption, thing), "rle_masks": [rle(thing)]}
        for thing in scene.things.values()
    }
    return {"file_name": scene.file, "caption": caption, "groundings": groundings}


def grandf(scenes: list[Scene]) -> list[dict]:
    return [grounded_caption(scene, scene.captions()[number]) for scene in scenes for number in (0, 2)]


def refcocog_gcg(scenes: list[Scene]) -> list[dict]:
    def entry(scene: Scene) -> dict[str, Any]:
        found = [{"sentence": str(thing), "segmentation": polygons(thing)} for thing in scene.things.values()]
        return {"img_file_name": scene.file, "caption": scene.captions()[0], "refs": found}

    return [{str(scene.id): entry(scene)} for scene in scenes]


def _gcg_truth(scenes: list[Scene], annotations: list[tuple[Scene, dict[str, Any]]]) -> dict[str, list]:
    return {
        "images": [scene.entry | {"id": f"scene_{scene.id}"} for scene in scenes],
        "annotations": [
            {"id": number, "image_id": f"scene_{scene.id}"} | facts
            for number, (scene, facts) in enumerate(annotations, 1)
        ],
    }


def gcg_captions(scenes: list[Scene]) -> dict[str, list]:
    annotations = []
    for scene in scenes:
        labels = [str(scene.left), str(scene.right)]
        annotations.append((scene, {"caption": scene.captions()[0], "labels": labels}))
    return _gcg_truth(scenes, annotations)


def gcg_masks(scenes: list[Scene]) -> dict[str, list]:
    return _gcg_truth(scenes, [(scene, {"segmentation": rle(thing)}) for scene, _, thing in _things(scenes)])


# Each is written once for each split.
FILES: dict[str, Callable[[list[Scene]], Any]] = {
    "regions_{}.json": mdetr,
    "flickr_{}.json": flickr30k,
    "coco_regions_{}.json": coco_regions,
    "visual_genome_{}.json": visual_genome,
    "instances_{}.json": instances,
    "gcg_{}.json": grandf,
    "refcocog_gcg_{}.json": refcocog_gcg,
    "{}_gcg_coco_caption_gt.json": gcg_captions,
    "{}_gcg_coco_mask_gt.json": gcg_masks,
}
