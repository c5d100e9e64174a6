"""Drawn scenes of three to five things that repeat colours and shapes, on a textured ground, and phrases for them."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

from PIL import Image, ImageDraw

from vlm_hf.sample.drawing import COLOURS, HEIGHT, SHAPES, WIDTH, Thing

SCENES = {"train": 240, "val": 20}
RADII = (24, 36)
# A small model learns boxes as text on a CPU only if they use few numbers. So these scenes have their things on a grid.
GRID_SCENES = {"train": 480, "val": 20}
GRID_STEPS = (40, 30)
GRID_SIDES = (50, 60, 70)
GAP = 4  # pixels between the boxes of two things, and around the image
LEAD = 40  # pixels by which "the leftmost" is to the left of the next
DIRECTIONS = {"leftmost": (-1, 0), "rightmost": (1, 0), "highest": (0, -1), "lowest": (0, 1)}

Corners = tuple[int, int, int, int]


@dataclass(frozen=True)
class ClutteredScene:
    id: int
    split: str
    things: dict[int, Thing]  # from left to right, each by an id that no other scene uses

    @property
    def file(self) -> str:
        return f"images/scene_{self.id}.png"

    @property
    def entry(self) -> dict[str, int | str]:
        """The scene as COCO lists an image."""
        return {"id": self.id, "file_name": self.file, "width": WIDTH, "height": HEIGHT}

    def image(self) -> Image.Image:
        rng = random.Random(self.id)
        blotches = _noise(rng, cell=40)
        grain = _noise(rng, cell=rng.randint(3, 8))
        grey = Image.new("RGB", (WIDTH, HEIGHT), (rng.randint(90, 200),) * 3)
        image = Image.blend(grey, Image.blend(blotches, grain, 0.5), 0.5)
        for thing in self.things.values():
            thing.draw(ImageDraw.Draw(image))
        return image

    def caption(self) -> str:
        """Return a caption that names the things from left to right."""
        *others, last = [f"a {thing}" for thing in self.things.values()]
        text = f"{', '.join(others)} and {last}."
        return text.replace("a orange", "an orange").capitalize()

    def phrases(self, thing: Thing) -> list[str]:
        """Return the phrases that fit this thing alone. Each needs both its colour and its shape, or a comparison."""
        others = [other for other in self.things.values() if other != thing]
        same_colour = [other for other in others if other.colour == thing.colour]
        same_shape = [other for other in others if other.shape == thing.shape]
        twins = [other for other in same_colour if other in same_shape]
        found = []
        if same_colour and same_shape and not twins:
            found.append(f"the {thing}")
        rivals_by_noun = {thing.shape: same_shape, f"{thing.colour} shape": same_colour}
        for noun, rivals in rivals_by_noun.items():
            for word, direction in DIRECTIONS.items():
                if rivals and all(_lead(thing, rival, direction) >= LEAD for rival in rivals):
                    found.append(f"the {word} {noun}")
        return found


def cluttered_scenes() -> list[ClutteredScene]:
    return _scenes(SCENES, _random_box)


def scenes_on_a_grid() -> list[ClutteredScene]:
    return _scenes(GRID_SCENES, _box_on_the_grid)


def _scenes(counts: dict[str, int], draw_box: Callable[[random.Random], Corners]) -> list[ClutteredScene]:
    splits = [split for split, count in counts.items() for _ in range(count)]
    scenes = []
    for number, split in enumerate(splits, start=1):
        rng = random.Random(f"things of {number}")
        things = sorted(_placed(rng, _kinds(rng), draw_box), key=lambda thing: thing.box)
        scenes.append(ClutteredScene(number, split, dict(enumerate(things, start=10 * number))))
    return scenes


def _kinds(rng: random.Random) -> list[tuple[str, str]]:
    """Return three to five pairs of a colour and a shape. The first shares each of its two with another."""
    colour, other_colour = rng.sample(list(COLOURS), 2)
    shape, other_shape = rng.sample(SHAPES, 2)
    kinds = [(colour, shape), (colour, other_shape), (other_colour, shape), (other_colour, other_shape)]
    kinds.append((rng.choice([colour, other_colour]), rng.choice(SHAPES)))
    return kinds[: rng.randint(3, 5)]


def _placed(
    rng: random.Random, kinds: list[tuple[str, str]], draw_box: Callable[[random.Random], Corners]
) -> list[Thing]:
    """Return a thing of each kind, at random places where none touches another."""
    while True:
        things = [Thing(colour, shape, "small", draw_box(rng)) for colour, shape in kinds]
        if all(_are_apart(one, other) for one, other in combinations(things, 2)):
            return things


def _random_box(rng: random.Random) -> Corners:
    side = 2 * rng.randint(*RADII)
    left = rng.randint(GAP, WIDTH - side - GAP)
    top = rng.randint(GAP, HEIGHT - side - GAP)
    return left, top, left + side, top + side


def _box_on_the_grid(rng: random.Random) -> Corners:
    side = rng.choice(GRID_SIDES)
    across, down = GRID_STEPS
    left = rng.randrange(GAP, WIDTH - side - GAP, across)
    top = rng.randrange(GAP, HEIGHT - side - GAP, down)
    return left, top, left + side, top + side


def _are_apart(one: Thing, other: Thing) -> bool:
    gaps = [first.box[axis] - second.box[axis + 2] for first, second in ((one, other), (other, one)) for axis in (0, 1)]
    return max(gaps) > GAP


def _lead(thing: Thing, rival: Thing, direction: tuple[int, int]) -> float:
    """Return how far the centre of `thing` lies beyond that of `rival` in a direction."""
    shifts = [own - theirs for own, theirs in zip(thing.box, rival.box, strict=True)]
    return sum(shift * step for shift, step in zip(shifts, direction * 2, strict=True)) / 2


def _noise(rng: random.Random, cell: int) -> Image.Image:
    """Return random colours that change smoothly over `cell` pixels."""
    columns = math.ceil(WIDTH / cell)
    rows = math.ceil(HEIGHT / cell)
    coarse = Image.frombytes("RGB", (columns, rows), rng.randbytes(3 * columns * rows))
    return coarse.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
