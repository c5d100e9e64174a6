"""Whether a folder that the user names may be filled with prepared data."""

import os
from pathlib import Path

from vlm_hf.data.image_list import IMAGE_LIST
from vlm_hf.data.inputs import Input
from vlm_hf.data.prepared import MANIFEST, read_manifest
from vlm_hf.data.usable import IMAGES
from vlm_hf.errors import UserError
from vlm_hf.files import entries_of, read_json
from vlm_hf.media.images import image_key
from vlm_hf.own_files import OwnFiles

FILE_LIST = ".vlm_hf_prepare.json"  # see `OwnFiles`
COPYING_SECONDS = 600  # by which a plain copy of a folder may spread the times of its files


def require_replaceable(folder: Path, inputs: list[Input]) -> None:
    """Refuse a folder unless it is new, empty, or holds prepared data that is no input of this preparation.

    A user's files in its subfolders are no obstacle, since they stay where they are.
    """
    if folder.is_file():
        raise UserError(f"{folder} is a file. Choose an empty folder as output_dir.")
    for item in inputs:
        is_same = item.prepared and item.prepared.folder.resolve() == folder
        has_its_images = item.image_root and Path(os.path.realpath(item.image_root)) == folder / IMAGES
        if is_same or has_its_images:
            raise UserError(f"{folder} is both an input and the output. Choose another output_dir.")
    own = OwnFiles(folder, FILE_LIST)
    if not own.exists():
        own.settle(*_unlisted_files(folder))
    entries = set(entries_of(folder)) - {FILE_LIST}
    if entries and not own.exists():
        raise UserError(f"{folder} holds other files than prepared data. Choose an empty output_dir.")
    own.require_free(*[name for name in entries if not (folder / name).is_dir() or not own.files(name)])


def _unlisted_files(folder: Path) -> list[str]:
    """Find our files in a prepared folder that lists only its top-level names, as the first release wrote them."""
    try:
        read_manifest(folder / MANIFEST, folder)
        top_level = set(read_json(folder / IMAGE_LIST)["contents"]) & set(entries_of(folder))
    except (OSError, ValueError, KeyError, TypeError, UserError):
        return []
    written = (folder / IMAGE_LIST).stat().st_mtime
    ours = [IMAGE_LIST]
    for name in top_level:
        path = folder / name
        if path.is_symlink():
            continue
        if path.is_file():
            if path.stat().st_mtime < written + COPYING_SECONDS:  # a later one has been edited
                ours.append(name)
        elif name == IMAGES:  # each is named by its hash
            ours += [f"{name}/{file.name}" for file in path.iterdir() if _is_embedded_image(file)]
        elif name in ("train", "validation"):
            ours += [f"{name}/{file}" for file in _split_files(path)]
        else:  # a second tokenizer, whose files are named as the first one's
            ours += [f"{name}/{file}" for file in top_level if (path / file).is_file()]
    return ours


def _is_embedded_image(file: Path) -> bool:
    return file.is_file() and image_key(file.read_bytes()) == file.name


def _split_files(folder: Path) -> list[str]:
    """List the files that `save_to_disk` wrote for a split."""
    try:
        shards = [file["filename"] for file in read_json(folder / "state.json")["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []
    written = ["state.json", "dataset_info.json", *shards]
    return [file.name for file in folder.iterdir() if file.name in written and file.is_file()]
