"""The built-in sample: drawn scenes with true captions, dialogues, boxes and masks, written in every raw format."""

import csv
import json
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vlm_hf.cache import cache_entry
from vlm_hf.files import atomic_folder, digest
from vlm_hf.sample import clutter_files, folders, grounding, motion, pairs, texts
from vlm_hf.sample.drawing import SCENES, scenes

__all__ = ["sample_folder", "scenes", "write_sample"]

# The samples that have images of their own, each with the function that writes it into an empty folder.
# recipes/configs/sample_NAME.yaml names its files. Any other sample is made of the scenes.
OWN_IMAGES: dict[str, Callable[[Path], None]] = {
    "video": motion.write_motion,
    "dpo": pairs.write,
    "ground": clutter_files.write_clutter,
    "detect": clutter_files.write_detection,
    "region": clutter_files.write_clutter,
    "segment": clutter_files.write_clutter,
}


def write_sample(folder: Path, name: str = "") -> None:
    """Write the files of the sample `name` into a folder: by default the scenes."""
    folder.mkdir(parents=True, exist_ok=True)
    OWN_IMAGES.get(name, _write_scenes)(folder)


def _write_scenes(folder: Path) -> None:
    """Write the images of all scenes into a folder, and their annotations in every format."""
    (folder / "images").mkdir(exist_ok=True)
    everything = scenes()
    for scene in everything:
        scene.image().save(folder / scene.file)
    for split in SCENES:
        chosen = [scene for scene in everything if scene.split == split]
        _write_json(folder / f"captions_{split}.json", texts.coco_captions(chosen))
        _write_json(folder / f"llava_{split}.json", texts.llava(chosen))
        for name, content in grounding.FILES.items():
            _write_json(folder / name.format(split), content(chosen), indent=None)
    train = [scene for scene in everything if scene.split == "train"]
    _write_tables(folder, texts.caption_table(train))
    _write_json(folder / "messages.json", texts.messages(train))
    _write_json_lines(folder / "questions.jsonl", texts.questions(train))
    _write_json_lines(folder / "preferences.jsonl", texts.preferences(train))
    _write_json_lines(folder / "oasst.jsonl", texts.oasst())
    _write_json(folder / "refer/instances.json", grounding.instances(everything, "../"), indent=None)
    (folder / "refer/refs(unc).p").write_bytes(pickle.dumps(grounding.refs(everything), protocol=2))
    _write_json(folder / "image_data.json", grounding.image_data(everything))
    folders.write_grand(folder, train)
    folders.write_label_maps(folder, train)


def sample_folder(name: str = "") -> Path:
    """Return the folder of the sample `name` in the cache, where it is written on first use."""
    code = sorted(Path(__file__).parent.glob("*.py"))
    key = digest(name if name in OWN_IMAGES else "", *(file.read_text("utf-8") for file in code))
    with cache_entry("sample", key) as folder:
        if not folder.exists():
            with atomic_folder(folder) as draft:
                write_sample(draft, name)
    return folder


def _write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=indent) + "\n", encoding="utf-8")


def _write_json_lines(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def _write_tables(folder: Path, rows: list[dict[str, str]]) -> None:
    import pyarrow.parquet

    _write_json(folder / "table.json", rows)
    _write_json_lines(folder / "table.jsonl", rows)
    (folder / "table.pkl").write_bytes(pickle.dumps(rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "table.parquet")
    for name, delimiter in (("table.csv", ","), ("table.tsv", "\t")):
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)
