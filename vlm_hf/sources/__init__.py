"""Raw formats to records. Knows no model and imports no torch.

A container (JSON, CSV, pickle, Arrow) yields rows, and a format's reader turns rows into records.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from vlm_hf.errors import UserError
from vlm_hf.record import Dropped, Record, Source
from vlm_hf.sources import hub
from vlm_hf.sources.dataset_info import expand
from vlm_hf.sources.files import file_entries
from vlm_hf.sources.formats import FORMATS, candidates, choose
from vlm_hf.sources.hub import is_hub_id
from vlm_hf.sources.images import URL, ImageNames
from vlm_hf.sources.rows import HEAD, as_row

__all__ = ["FORMATS", "expand", "image_root", "is_hub_id", "published_validation", "read", "version"]


def read(source: Source) -> Iterator[Record | Dropped]:
    """Every example of the source, once: as a thread of a Record or as a Dropped."""
    return _read(source, image_root(source))


def image_root(source: Source) -> str:
    """Where relative image names start. Empty for a Hub dataset, which has no such place unless one is given."""
    if source.image_root:
        given = source.image_root
        return given if URL.match(given) else os.path.abspath(os.path.expanduser(given))
    if is_hub_id(source.path):
        return ""
    path = Path(os.path.abspath(source.path))
    folder = path if os.path.isdir(path) else path.parent
    if coco_split := re.match(r"captions_((?:train|val|test)20\d\d)", path.name.lower()):
        for published in (folder.parent / coco_split[1], folder.parent / "images" / coco_split[1]):
            if os.path.isdir(published):
                return str(published)
    if os.path.isdir(folder / "images") and _names_lead_to(folder / "images", folder, source):
        return str(folder / "images")
    return str(folder)


def version(source: Source) -> str:
    """A cheap string that changes when the data does."""
    with _naming(source):
        if is_hub_id(source.path):
            return hub.commit(source)
        _require_path(source.path)
        path = Path(source.path)
        digest = hashlib.sha256()
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            name = file.relative_to(path)
            if file.is_file() and not any(part.startswith(".") for part in name.parts):
                stat = file.stat()
                digest.update(os.fsencode(f"{name} {stat.st_size} {stat.st_mtime_ns}\n"))
        return digest.hexdigest()[:32]


def published_validation(source: Source) -> Source | None:
    """The validation split that a Hub dataset or dataset folder comes with, unless the user chose a split."""
    local = os.path.isdir(source.path)
    if source.split or not (local or is_hub_id(source.path)):
        return None
    with _naming(source):
        try:
            splits = hub.split_names(source)
        except UserError:
            if local:  # not a folder that `datasets` opens; reading it will say why
                return None
            raise
    return replace(source, split="validation") if "validation" in splits else None


def _read(source: Source, root: str) -> Iterator[Record | Dropped]:
    with _naming(source):
        formats = [FORMATS[name] for name in candidates(source)]
        from_hub = is_hub_id(source.path)
        if from_hub or os.path.isdir(source.path):
            entries = hub.dataset_entries(source)
        else:
            _require_path(source.path)
            if source.split or source.subset or source.revision:
                raise UserError("`split`, `subset` and `revision` do not apply to a single file. Remove them.")
            entries = file_entries(source.path, lambda keys: any(each.fits(keys, source.options) for each in formats))
        rows = (as_row(position, *entry) for position, entry in enumerate(entries, 1))
        head = list(islice(rows, HEAD))
        chosen, options = choose(source, head)
        yield from chosen.read(chain(head, rows), ImageNames(root, confined=from_hub), options)


def _names_lead_to(candidate: Path, folder: Path, source: Source) -> bool:
    """Whether more of the first relative names are found in `candidate` than in the data's own `folder`."""
    images = (image for item in _read(source, str(candidate)) if isinstance(item, Record) for image in item.images)
    paths = (Path(image) for image in images if isinstance(image, str))
    names = list(islice((path.relative_to(candidate) for path in paths if path.is_relative_to(candidate)), 20))
    there, here = (sum(os.path.exists(root / name) for name in names) for root in (candidate, folder))
    return there > here


def _require_path(path: str) -> None:
    if not os.path.exists(path):
        raise UserError(f"there is no such file or folder (looked for {os.path.abspath(path)}). Check the path.")


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    """Puts the source's path before every message, so that no reader has to carry it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source.path}: {error}") from error.__cause__
