"""COCO captions and caption tables."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from pydantic import BaseModel

from vlm_hf.errors import UserError, suggestion
from vlm_hf.record import Dropped, Record, Thread, Turn
from vlm_hf.sources.images import ImageNames, coco_kin, written_name
from vlm_hf.sources.rows import HEAD, Row, Unusable, as_id, as_row, as_text, field_name

COLUMNS = {
    "image_column": ("image", "image_path", "image_url", "file_name", "filename"),
    "caption_column": ("caption", "captions", "text"),
}
WRITTEN_LIST = re.compile(r"""\[\s*(["'].*["'])?\s*\]""", re.DOTALL)


class CocoOptions(BaseModel):
    pass


class TableOptions(BaseModel):
    image_column: str | None = None
    caption_column: str | None = None


def _caption(thread_id: str, value: Any) -> Thread:
    caption = as_text(value, "the caption").strip()
    if not caption:
        raise Unusable("empty_caption", "the caption is empty or missing")
    return Thread(thread_id, [Turn("", caption, images_at=(0,))], task="caption")


def read_coco(rows: Iterator[Row], names: ImageNames, options: CocoOptions) -> Iterator[Record | Dropped]:
    document = next(rows).fields
    images, annotations = document.get("images"), document.get("annotations")
    if not isinstance(images, list) or not isinstance(annotations, list) or next(rows, None):
        raise UserError("a COCO file must be one object in which `images` and `annotations` are lists.")
    if not any(isinstance(annotation, dict) and "caption" in annotation for annotation in annotations):
        raise UserError("no annotation has a `caption`. Use COCO's captions_*.json, not its instances.")

    files = _coco_files(images)
    threads: dict[str, list[Thread]] = defaultdict(list)
    seen = set()
    for position, annotation in enumerate(annotations, 1):
        row, thread_id = as_row(position, f"annotation {position}", annotation), str(position)
        try:
            row.check()
            thread_id = as_id(row.fields.get("id"), thread_id)
            while thread_id in seen:
                thread_id += f"#{position}"
            seen.add(thread_id)
            image_id = as_id(row.fields.get("image_id"))
            if image_id not in files:
                raise Unusable("no_image", f"no entry of `images` has the id {image_id!r}")
            threads[image_id].append(_caption(thread_id, row.fields.get("caption")))
        except Unusable as problem:
            yield problem.dropped(thread_id, row.place)

    for image_id, cells in files.items():
        if not threads.get(image_id):
            continue
        try:
            if len(cells) > 1:
                raise Unusable("duplicate_id", "different files have this id; give each its own")
            yield Record(image_id, [names.resolve(cells[0])], threads[image_id], coco_kin(cells))
        except Unusable as problem:
            yield from (problem.dropped(thread.id, f"image {image_id}") for thread in threads[image_id])


def _coco_files(images: list[Any]) -> dict[str, list[str]]:
    """The names given for each image id. A broken entry is reported through the captions that need it."""
    files: dict[str, list[str]] = {}
    for image in images:
        with suppress(Unusable):
            if isinstance(image, dict) and (image_id := as_id(image.get("id"))):
                name = as_text(image.get("file_name") or image.get("coco_url"), "the image name")
                if name not in files.setdefault(image_id, []):
                    files[image_id].append(name)
    return files


def is_table(keys: Collection[str], options: Mapping[str, Any]) -> bool:
    return all(_candidates(keys, option, options.get(option)) for option in COLUMNS)


def _candidates(keys: Collection[str], option: str, given: Any) -> list[str]:
    return [name for name in ([field_name(str(given))] if given else COLUMNS[option]) if name in keys]


def _column(head: list[Row], option: str, given: str | None) -> str:
    keys = {key for row in head for key in row.fields}
    found = _candidates(keys, option, given)
    if not found:
        missing = f"there is no column {given!r}.{suggestion(given, keys)}" if given else "a column is not known."
        raise UserError(f"{missing} Set `{option}` to one of {sorted(keys)}.")
    # Next to embedded pictures, a file name or URL only says where they came from.
    embedded = [name for name in found if any(isinstance(row.fields.get(name), bytes | dict) for row in head)]
    if len(embedded or found) > 1:
        raise UserError(f"the columns {found} could each be meant. Set `{option}` to one of them.")
    return (embedded or found)[0]


def read_table(rows: Iterator[Row], names: ImageNames, options: TableOptions) -> Iterator[Record | Dropped]:
    head = list(islice(rows, HEAD))
    image_column = _column(head, "image_column", options.image_column)
    caption_column = _column(head, "caption_column", options.caption_column)
    for row in chain(head, rows):
        cell, thread_ids = row.fields.get(image_column), [str(row.position)]
        try:
            row.check()
            captions = _captions_in(row.fields.get(caption_column))
            if len(captions) > 1:
                thread_ids = [f"{row.position}#{number}" for number in range(1, len(captions) + 1)]
            record_id = as_id(row.fields.get("image_id"), written_name(cell) or str(row.position))
            record = Record(record_id, [names.resolve(cell)], [], coco_kin([cell]))
        except Unusable as problem:
            yield from (problem.dropped(thread_id, row.place) for thread_id in thread_ids)
            continue
        for thread_id, caption in zip(thread_ids, captions, strict=True):
            try:
                record.threads.append(_caption(thread_id, caption))
            except Unusable as problem:
                yield problem.dropped(thread_id, row.place)
        if record.threads:
            yield record


def _captions_in(cell: Any) -> list[Any]:
    if isinstance(cell, str) and WRITTEN_LIST.fullmatch(cell.strip()):
        cell = _written_list(cell.strip())
    return (list(cell) or [None]) if isinstance(cell, list | tuple) else [cell]


def _written_list(text: str) -> list[Any]:
    """A CSV cell holds a list as JSON or, from pandas, as Python prints it."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        # NumPy prints no commas, which Python would take for one long string.
        if repr(value := ast.literal_eval(text)) == text:
            return value
    raise Unusable("malformed", 'the caption looks like a list but does not parse; write it as ["one", "two"]')
