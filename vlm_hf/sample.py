"""The built-in sample: drawn scenes with true captions and dialogues, written in every raw format."""

import csv
import json
import pickle
import random
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from vlm_hf.files import atomic_folder, cache_dir, digest, locked

COLOURS = {
    "red": "#dc2626",
    "green": "#16a34a",
    "blue": "#2563eb",
    "yellow": "#facc15",
    "purple": "#9333ea",
    "orange": "#f97316",
}
SHAPES = ("circle", "square", "triangle")
RADII = {"small": (22, 28), "large": (50, 62)}
WIDTH, HEIGHT = 320, 240
SCENES = {"train": 80, "val": 20}


@dataclass
class Thing:
    colour: str
    shape: str
    size: str
    box: tuple[int, int, int, int]

    def __str__(self) -> str:
        return f"{self.colour} {self.shape}"

    def draw(self, canvas: ImageDraw.ImageDraw) -> None:
        left, top, right, bottom = self.box
        if self.shape == "triangle":
            canvas.polygon([(left, bottom), (right, bottom), ((left + right) // 2, top)], COLOURS[self.colour])
        else:
            (canvas.ellipse if self.shape == "circle" else canvas.rectangle)(self.box, COLOURS[self.colour])


@dataclass
class Scene:
    id: int
    split: str
    left: Thing
    right: Thing

    @property
    def file(self) -> str:
        return f"images/scene_{self.id}.png"

    def picture(self) -> Image.Image:
        image = Image.new("RGB", (WIDTH, HEIGHT), "#f5f5f4")
        for thing in (self.left, self.right):
            thing.draw(ImageDraw.Draw(image))
        return image

    def captions(self) -> list[str]:
        left, right = self.left, self.right
        texts = [
            f"a {left} to the left of a {right}",
            f"a {right} to the right of a {left}",
            f"a {left} and a {right}",
            f"a {left.size} {left} next to a {right.size} {right}",
            f"a {left} on the left and a {right} on the right",
        ]
        return [f"{text.replace('a orange', 'an orange').capitalize()}." for text in texts]

    def questions(self) -> list[tuple[str, str]]:
        return [
            ("What colour is the shape on the left?", self.left.colour),
            ("What shape is on the right?", self.right.shape),
            (f"On which side is the {self.left if self.id % 2 else self.right}?", "left" if self.id % 2 else "right"),
            ("What is on the left?", str(self.left)),
            ("What is on the right?", str(self.right)),
        ]


def scenes() -> list[Scene]:
    """Each has its own pair of things, so a held-out scene shows a pair that training never does."""
    rng = random.Random(0)
    kinds = [(colour, shape) for colour in COLOURS for shape in SHAPES]
    pairs = rng.sample([pair for pair in combinations(kinds, 2) if pair[0][0] != pair[1][0]], sum(SCENES.values()))
    splits = [split for split, count in SCENES.items() for _ in range(count)]
    result = []
    for number, (pair, split) in enumerate(zip(pairs, splits, strict=True), start=1):
        things = []
        for half, (colour, shape) in enumerate(rng.sample(pair, 2)):
            size = rng.choice(list(RADII))
            radius = rng.randint(*RADII[size])
            x = half * WIDTH // 2 + rng.randint(radius + 8, WIDTH // 2 - radius - 8)
            y = rng.randint(radius + 20, HEIGHT - radius - 20)
            things.append(Thing(colour, shape, size, (x - radius, y - radius, x + radius, y + radius)))
        result.append(Scene(number, split, *things))
    return result


def write_sample(folder: Path) -> None:
    (folder / "images").mkdir(parents=True, exist_ok=True)
    everything = scenes()
    for scene in everything:
        scene.picture().save(folder / scene.file)
    for split in SCENES:
        chosen = [scene for scene in everything if scene.split == split]
        _write_json(folder / f"captions_{split}.json", _coco(chosen))
        _write_json(folder / f"llava_{split}.json", _llava(chosen))
    train = [scene for scene in everything if scene.split == "train"]
    _write_tables(folder, [{"image": scene.file, "caption": text} for scene in train for text in scene.captions()])
    _write_json(folder / "messages.json", _messages(train))
    _write_json(folder / "oasst.jsonl", _oasst())


def sample_folder() -> Path:
    """The sample in the cache, written on first use."""
    folder = cache_dir("sample") / digest(Path(__file__).read_text("utf-8"))
    with locked(folder):
        if not folder.exists():
            with atomic_folder(folder) as draft:
                write_sample(draft)
    return folder


def _write_json(path: Path, value: Any) -> None:
    lines = map(json.dumps, value) if path.suffix == ".jsonl" else [json.dumps(value, indent=1)]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _write_tables(folder: Path, rows: list[dict[str, str]]) -> None:
    import pyarrow.parquet

    _write_json(folder / "table.json", rows)
    _write_json(folder / "table.jsonl", rows)
    (folder / "table.pkl").write_bytes(pickle.dumps(rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "table.parquet")
    for name, delimiter in (("table.csv", ","), ("table.tsv", "\t")):
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter).writerows([rows[0].keys(), *(row.values() for row in rows)])


def _coco(scenes: list[Scene]) -> dict[str, list]:
    images = [{"id": scene.id, "file_name": scene.file, "width": WIDTH, "height": HEIGHT} for scene in scenes]
    captions = [
        {"id": 10 * scene.id + number, "image_id": scene.id, "caption": caption}
        for scene in scenes
        for number, caption in enumerate(scene.captions())
    ]
    return {"images": images, "annotations": captions}


def _llava(scenes: list[Scene]) -> list[dict]:
    records = []
    for scene in scenes:
        first, second, *others = scene.questions()
        for number, turns in enumerate([[first, second], *([turn] for turn in others)]):
            messages = [
                {"from": who, "value": text} for turn in turns for who, text in zip(("human", "gpt"), turn, strict=True)
            ]
            messages[0]["value"] = f"<image>\n{messages[0]['value']}"
            records.append({"id": f"{scene.id}-{number}", "image": scene.file, "conversations": messages})
    return records


def _messages(scenes: list[Scene]) -> list[dict]:
    return [
        {
            "messages": [
                {"role": "user", "content": "<image><image>What is on the left in each picture?"},
                {"role": "assistant", "content": f"{one.left}, then {other.left}"},
            ],
            "images": [one.file, other.file],
        }
        for one, other in zip(scenes[::2], scenes[1::2], strict=True)
    ]


def _oasst() -> list[dict]:
    """Text-only dialogues, each with a best and a second-best reply."""
    rows: list[dict] = []
    for colour in COLOURS:
        for shape in SHAPES:
            for asked, answer in (("colour", colour), ("shape", shape)):
                tree = f"{colour}-{shape}-{asked}"
                common = {"message_tree_id": tree, "lang": "en", "deleted": False}
                question = f"I drew a big {colour} {shape}. What {asked} is it?"
                rows.append(common | {"message_id": tree, "parent_id": None, "role": "prompter", "text": question})
                for rank, text in enumerate([answer, "I cannot see it."]):
                    reply = {"message_id": f"{tree}-{rank}", "parent_id": tree, "role": "assistant", "rank": rank}
                    rows.append(common | reply | {"text": text})
    return rows
