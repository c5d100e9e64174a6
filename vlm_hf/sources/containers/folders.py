"""Local folders of data files, of shards, or of images with captions or classes."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from vlm_hf.errors import UserError
from vlm_hf.record import Source
from vlm_hf.sources.containers.csv_files import IsHeader
from vlm_hf.sources.containers.data_files import JSON, suffix_of
from vlm_hf.sources.containers.documents import row_entries
from vlm_hf.sources.rows import IMAGE_FILE, VIDEO_FILE, Entry, Unusable, naming
from vlm_hf.sources.splits import SPLIT_NAMES, TRAIN, standard_split

TEXT_FILES = (*JSON, ".csv", ".tsv")
FOR_DATASETS = (".parquet", ".arrow", ".zip", ".zst", ".xz", ".bz2")
METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
ROBOFLOW = "_annotations.coco.json"
NO_DATA = re.compile(r"(^|/)(config|dataset_infos?|\d+_stats)\.json$")  # the last is img2dataset's log
NAMED_SHARD = re.compile(r"data/.+-\d{5}-of-\d{5}")  # as `datasets` names the files of a split of any name


@dataclass
class Layout:
    """The files of a folder by their splits, and how to read some of them."""

    splits: dict[str, list[str]]  # paths within the folder
    read: Callable[[Source, list[str], IsHeader], Iterator[Entry]]

    @property
    def has_splits(self) -> bool:
        return list(self.splits) != [TRAIN]


def layout_of(source: Source) -> Layout | None:
    """Tell how a local folder is read, or return None if `datasets` has to open it."""
    folder = Path(source.path)
    if not folder.is_dir() or source.subset or is_saved_dataset(source.path) or _has_configs(folder):
        return None
    files = _files_in(folder)
    images = [name for name in files if IMAGE_FILE.search(name)]
    images = images or [name for name in files if VIDEO_FILE.search(name)]  # beside photographs, they may be live ones
    stems = {_stem(name) for name in images}
    metadata = [name for name in files if PurePosixPath(name).name in METADATA]
    if metadata and images:
        return Layout(_by_split(metadata), _metadata_entries)
    data = [name for name in files if _is_data(name) and _stem(name) not in stems]
    if not data:
        return _image_layout(images, set(files))
    if images and source.format == "images":
        return Layout(_by_top_folder(images), _bare_entries)
    roboflow = [name for name in data if name.endswith(f"/{ROBOFLOW}")]
    if roboflow:
        raise UserError(
            f"each of its folders has a COCO file of its own. Give {folder / roboflow[0]} or another as data, "
            "and that of the validation split as eval_data. To predict on its images alone, set `format` to images."
        )
    splits = _by_split(data)
    suffixes = {suffix_of(name) for names in splits.values() for name in names}
    if suffixes.isdisjoint(TEXT_FILES) and ".tar" in suffixes:
        return Layout(_by_split([name for name in data if suffix_of(name) == ".tar"]), _file_entries)
    if not suffixes.isdisjoint(FOR_DATASETS) or any(NAMED_SHARD.match(name) for name in data):
        return None
    return Layout(_by_split([name for name in data if suffix_of(name) in TEXT_FILES]), _file_entries)


def is_saved_dataset(path: str) -> bool:
    """Tell whether `save_to_disk` wrote a folder."""
    folder = Path(path)
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def _has_configs(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and b"\nconfigs:" in card.read_bytes()


def _files_in(folder: Path) -> list[str]:
    """List the files below a folder in order, without hidden ones and without going round in a ring of links."""
    files = []
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        shown = [name for name in folders if not name.startswith((".", "__"))]
        folders[:] = [name for name in shown if os.path.realpath(os.path.join(parent, name)) not in visited]
        inside = Path(parent).relative_to(folder).as_posix()
        files += [f"{inside}/{name}".removeprefix("./") for name in names if not name.startswith(".")]
    return sorted(files)


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _is_data(name: str) -> bool:
    if IMAGE_FILE.search(name) or NO_DATA.search(name):
        return False
    return suffix_of(name) in (*TEXT_FILES, *FOR_DATASETS, ".tar")


def _by_split(files: list[str]) -> dict[str, list[str]]:
    """Sort files by the split that a word of their path names. If none names one, all are for training."""
    splits: dict[str, list[str]] = {}
    for name in files:
        words = [word for word in re.split(r"[-._ /\d]+", name) if word in SPLIT_NAMES]
        if words:
            splits.setdefault(standard_split(words[0]), []).append(name)
    return splits or {TRAIN: files}


def _file_entries(source: Source, files: list[str], is_header: IsHeader) -> Iterator[Entry]:
    for name in files:
        yield from named_entries(name, os.path.join(source.path, name), source, is_header)


def named_entries(name: str, path: str, source: Source, is_header: IsHeader) -> Iterator[Entry]:
    """Yield the rows of one of a dataset's files, with its name in their places."""
    with naming(name):
        for place, value in row_entries(path, source, is_header):
            yield f"{name}, {place}", value


def _metadata_entries(source: Source, files: list[str], is_header: IsHeader) -> Iterator[Entry]:
    for name in files:
        folder = name.rpartition("/")[0]
        for place, row in _file_entries(source, [name], is_header):
            yield place, _with_images(row, folder) if isinstance(row, dict) else row


def _with_images(row: dict[str, Any], folder: str) -> dict[str, Any]:
    """Name the image columns of a metadata file as `datasets` does, with paths that start at the dataset's folder."""
    renamed = {}
    for key, value in row.items():
        column = re.fullmatch(r"(?:(.+)_)?file_name(s?)", key)
        if column and value:
            key = column[1] or f"image{column[2]}"
            value = [_below(folder, name) for name in value] if isinstance(value, list) else _below(folder, value)
        elif key in renamed:
            continue
        renamed[key] = value
    top, slash, _ = str(renamed.get("image")).partition("/")
    if not folder and slash and top in SPLIT_NAMES:  # one file describes the images of all splits
        renamed.setdefault("split", top)
    return renamed


def _below(folder: str, name: Any) -> Any:
    return os.path.join(folder, name) if isinstance(name, str) and "://" not in name else name


def _image_layout(images: list[str], files: set[str]) -> Layout:
    """Lay out images that have a caption in a text file each, that lie in a folder for each class, or neither."""
    splits = _by_top_folder(images)
    if any(f"{_stem(name)}.txt" in files for name in images):
        return Layout(splits, _captioned_entries)
    depth = 1 if _lie_in_split_folders(images) else 0
    if not images:
        raise UserError(
            "this folder holds no data file, no images with a .txt of the same name, and no folder of images for each "
            "of several classes. Name the file that describes the images, or set `format` for label maps."
        )
    if len({_class_of(name, depth) for name in images} - {None}) < 2:
        return Layout(splits, _bare_entries)
    return Layout(splits, partial(_class_entries, depth))


def _lie_in_split_folders(images: list[str]) -> bool:
    return all(name.partition("/")[0].lower() in SPLIT_NAMES for name in images)


def _by_top_folder(images: list[str]) -> dict[str, list[str]]:
    """Sort images by the split that their top folder names. Unless each names one, all are for training."""
    if not _lie_in_split_folders(images):
        return {TRAIN: images}
    splits: dict[str, list[str]] = {}
    for name in images:
        splits.setdefault(standard_split(name.partition("/")[0]), []).append(name)
    return splits


def _bare_entries(source: Source, images: list[str], is_header: IsHeader) -> Iterator[Entry]:
    for name in images:
        yield repr(name), {"image": name}


def _class_of(name: str, depth: int) -> str | None:
    folders = name.split("/")[:-1]
    return folders[depth] if len(folders) > depth else None


def _class_entries(depth: int, source: Source, images: list[str], is_header: IsHeader) -> Iterator[Entry]:
    for name in images:
        yield repr(name), {"image": name, "label": _class_of(name, depth)}


def _captioned_entries(source: Source, images: list[str], is_header: IsHeader) -> Iterator[Entry]:
    for name in images:
        text_file = Path(source.path, f"{_stem(name)}.txt")
        try:
            yield repr(name), {"image": name, "txt": text_file.read_text("utf-8-sig")}
        except (OSError, UnicodeDecodeError) as error:
            yield repr(name), Unusable("empty_caption", f"it needs {text_file.name!r} as UTF-8 text ({error})")
