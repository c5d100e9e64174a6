"""The samples of grounding and detection: cluttered scenes as COCO's instances, RefCOCO's phrases and GranD-f."""

import json
import pickle
from pathlib import Path

from vlm_hf.sample.clutter import GRID_SCENES, SCENES, ClutteredScene, cluttered_scenes, scenes_on_a_grid
from vlm_hf.sample.grounding import boxes_of_shapes, grounded_caption, instances

MASKED_SCENES = 60  # of each split have phrases and grounded captions, since SAM takes seconds for each on a CPU


def write_clutter(folder: Path) -> None:
    (folder / "refer").mkdir()
    everything = cluttered_scenes()
    _write_images(folder, everything)
    masked = []
    for split in SCENES:
        chosen = [scene for scene in everything if scene.split == split]
        masked += chosen[:MASKED_SCENES]
        (folder / f"instances_{split}.json").write_text(json.dumps(instances(chosen)))
        (folder / f"gcg_{split}.json").write_text(json.dumps(_grounded_captions(chosen[:MASKED_SCENES])))
    (folder / "refer/instances.json").write_text(json.dumps(instances(masked, "../")))
    (folder / "refer/refs(unc).p").write_bytes(pickle.dumps(_refs(masked), protocol=2))


def write_detection(folder: Path) -> None:
    everything = scenes_on_a_grid()
    _write_images(folder, everything)
    for split in GRID_SCENES:
        chosen = [scene for scene in everything if scene.split == split]
        (folder / f"instances_{split}.json").write_text(json.dumps(boxes_of_shapes(chosen)))


def _write_images(folder: Path, scenes: list[ClutteredScene]) -> None:
    (folder / "images").mkdir()
    for scene in scenes:
        scene.image().save(folder / scene.file)


def _refs(scenes: list[ClutteredScene]) -> list[dict]:
    refs = []
    for scene in scenes:
        for number, thing in scene.things.items():
            sentences = [{"sent": phrase, "raw": phrase} for phrase in scene.phrases(thing)]
            ref = {"ref_id": number, "ann_id": number, "image_id": scene.id, "split": scene.split}
            if sentences:
                refs.append(ref | {"sentences": sentences})
    return refs


def _grounded_captions(scenes: list[ClutteredScene]) -> list[dict]:
    """The format lists masks by their phrase, so it cannot hold a scene with two things of one name."""
    distinct = [scene for scene in scenes if len(set(map(str, scene.things.values()))) == len(scene.things)]
    return [grounded_caption(scene, scene.caption()) for scene in distinct]
