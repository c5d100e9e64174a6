"""The masks of an answer, and an overlay that shows them and its boxes, as image files."""

import json
import os
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import numpy as np
from PIL import Image

from vlm_hf.evaluation.predictions import given_boxes
from vlm_hf.files import PREDICTION_LINES
from vlm_hf.media.images import ImageFault, open_image
from vlm_hf.own_files import OwnFiles
from vlm_hf.prediction.predictor import Answer
from vlm_hf.record import Detection
from vlm_hf.reports.overlay import overlay, with_detections

OVERLAYS = "overlays"
OVERLAYS_LIST = ".vlm_hf_overlays.json"  # see `OwnFiles`
DRAWN_LINES = 100


def write_answer_images(answer: Answer, source: str, folder: Path) -> list[tuple[str, Path]]:
    """Write the masks and the overlay on the image at `source`, and give each file with a label."""
    photo = open_image(source)
    boxes = [np.divide(box, photo.size * 2).tolist() for box in answer.boxes if not answer.labels]
    masks = [mask.rle for mask in answer.masks]
    images = [Image.fromarray(mask.pixels).convert("L") for mask in answer.masks]
    found = [Detection(label, box) for label, box in zip(answer.labels, answer.boxes, strict=False)]
    images.append(with_detections(overlay(photo, boxes, masks), found))
    labels = [mask.phrase or "mask" for mask in answer.masks] + ["overlay"]
    endings = [f"mask{number}" for number in range(1, len(masks) + 1)] + ["overlay"]

    folder.mkdir(parents=True, exist_ok=True)
    stem = Path(source.partition("?")[0]).stem  # a URL may have a query
    paths = _unused_paths(folder, stem, endings)
    for image, path in zip(images, paths, strict=True):
        with path.open("xb") as file:
            image.save(file, "PNG")
    return list(zip(labels, paths, strict=True))


def draw_predictions(folder: Path) -> list[Path]:
    """Draw the boxes in the first lines of a folder's predictions.jsonl, as overlays/LINE.jpg, and list the files.

    A line is passed over if it has several images, or one that was embedded in the data.
    """
    with (folder / PREDICTION_LINES).open("rb") as file:
        entries = [json.loads(line) for line in islice(file, DRAWN_LINES)]
    own = OwnFiles(folder / OVERLAYS, OVERLAYS_LIST)
    if not own.exists() and not any("boxes" in entry for entry in entries):
        return []
    drawn = []
    with own.adding(replace_all=True) as draft:
        for number, entry in enumerate(entries, 1):
            boxes = given_boxes(entry, PREDICTION_LINES)
            if boxes is None or len(entry["images"]) != 1:
                continue
            with suppress(ImageFault):
                with_detections(open_image(entry["images"][0]), boxes).save(draft / f"{number}.jpg", quality=90)
                drawn.append(own.folder / f"{number}.jpg")
    return drawn


def _unused_paths(folder: Path, stem: str, endings: list[str]) -> list[Path]:
    """Take the first number under which none of the files exists, so that no file is ever replaced."""
    candidates = ([folder / f"{stem}_{number}_{ending}.png" for ending in endings] for number in count(1))
    return next(paths for paths in candidates if not any(map(os.path.lexists, paths)))
