"""Where things are kept, and how they are written so that an interrupted write harms nothing."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

PACKAGE = Path(__file__).parent
RUN_FILE = "vlm_hf.json"  # marks a model that we trained, and holds its prompt


def cache_dir(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "vlm_hf"
    folder = Path(os.environ.get("VLM_HF_CACHE", default)).expanduser().absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def shipped(name: str) -> Path:
    """`recipes` or `ds_configs`, which lie inside the package in a wheel and beside it in a checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def digest(*facts: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(facts, sort_keys=True, default=str).encode())


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_json(path: Path, value: Any) -> None:
    with atomic_file(path) as draft:
        draft.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """A draft that takes the place of `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait, for as long as it takes, until no other process on this file system is writing `folder`."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        replaced = folder.with_name(f".{folder.name}.replaced")
        if replaced.exists() and not folder.exists():  # a writer was killed between its two renames
            replaced.rename(folder)
        yield


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """A draft that takes the place of `folder` if the block ends without an error. Use it inside `locked`."""
    draft, replaced = (folder.with_name(f".{folder.name}.{state}") for state in ("draft", "replaced"))
    for leftover in (draft, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        if folder.exists():
            folder.rename(replaced)
        draft.rename(folder)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
