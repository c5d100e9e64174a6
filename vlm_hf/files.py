"""Where files are kept, and how they are written so that neither a kill nor a name in common loses one."""

import glob
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import portalocker
import xxhash

from vlm_hf.errors import UserError

log = logging.getLogger(__name__)

PACKAGE = Path(__file__).parent
RUN_FILE = "vlm_hf.json"  # marks a model that we trained, and holds its prompt
RUN_STATE = "_run.json"
TRAINER_STATE = "trainer_state.json"
# The results of a run or an evaluation. `predict --data` writes the lines too.
RESULTS = "all_results.json"
REPORT_PAGE = "report.html"
PREDICTION_LINES = "predictions.jsonl"
COCO_RESULTS = "predictions.json"
INNER_LOCK = ".vlm_hf.lock"
DRAFT_MARK = "unfinished_draft_of_vlm_hf"


def cache_dir(name: str) -> Path:
    """Return a folder of the cache, which is made if it is not there."""
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "vlm_hf"
    folder = Path(os.environ.get("VLM_HF_CACHE", default)).expanduser().absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def shipped(name: str) -> Path:
    """Find `recipes` or `ds_configs`, which lie inside the package in a wheel and beside it in a checkout."""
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
    """Yield a draft that takes the place of `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Keep other processes from writing `folder`. Without `wait`, raise BlockingIOError if one is at work there."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    path = folder.with_name(f".{folder.name}.lock")
    if folder.is_dir() and not os.access(folder.parent, os.W_OK):
        path = folder / INNER_LOCK
    with ExitStack() as held:
        try:
            held.enter_context(file_lock(path, wait=False))
        except BlockingIOError:
            if not wait:
                raise
            log.info(f"Waiting for another process, which is writing {folder}.")
            held.enter_context(file_lock(path))
        yield


@contextmanager
def file_lock(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold a lock on `path`. The `filelock` library would empty a file that a user keeps under that name."""
    while True:
        is_ours = not path.exists()
        with path.open("ab") as file:
            try:
                portalocker.lock(file, portalocker.LOCK_EX if wait else portalocker.LOCK_EX | portalocker.LOCK_NB)
            except portalocker.AlreadyLocked as error:
                raise BlockingIOError(str(path)) from error
            if not is_still_at(file.fileno(), path):  # its last holder removed it while we waited
                continue
            try:
                yield
            finally:
                if is_ours:
                    with suppress(PermissionError):  # Windows cannot remove a file that is open
                        path.unlink(missing_ok=True)
            return


def is_still_at(descriptor: int, path: Path) -> bool:
    """Tell whether `path` still names the file that is open as `descriptor`."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def require_empty(folder: Path) -> None:
    """Refuse a path that is neither new nor an empty folder."""
    if folder.exists() and (not folder.is_dir() or entries_of(folder)):
        raise UserError(f"{folder} is not empty. Choose a new folder.")


def require_results_folder(folder: Path) -> None:
    """Refuse a path to which `eval` or `predict` cannot write."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, not a folder. Choose another output_dir.")
    if (folder / RUN_FILE).exists():
        raise UserError(f"{folder} holds a model, whose own results would be replaced. Choose another output_dir.")


def entries_of(folder: Path) -> list[str]:
    """List what a folder holds, without our locks and drafts, and without what a new file system comes with."""
    names = set(os.listdir(folder)) - {INNER_LOCK, "lost+found"} if folder.is_dir() else set()
    return sorted(name for name in names if not is_draft(folder / name))


def make_weights_readable(folder: Path) -> None:
    """Give a new folder's weights the mode that the umask gives any file. safetensors keeps them to their owner."""
    for file in folder.glob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a draft that becomes `folder`, which must be new or empty, if the block ends without an error."""
    require_empty(folder)
    with draft_for(folder) as draft:
        yield draft
        require_empty(folder)
        if not folder.exists():
            draft.rename(folder)
            return
        for path in list(draft.iterdir()):  # it may be a mount point, which no rename can replace
            path.rename(folder / path.name)


@contextmanager
def draft_for(folder: Path) -> Iterator[Path]:
    """Yield a new, empty folder on the file system of `folder`, and remove the ones that killed writers left."""
    prefix = f".{folder.name}.draft-"
    for place in (folder.parent, folder):
        for leftover in place.glob(f"{glob.escape(prefix)}*"):
            remove_if_abandoned(leftover)
    place = folder if folder.is_dir() else folder.parent
    holder = place / f"{prefix}{uuid.uuid4().hex}"
    draft = holder / "files"
    draft.mkdir(parents=True)
    try:
        with (holder / "lock").open("wb") as lock:
            portalocker.lock(lock, portalocker.LOCK_EX)
            (holder / DRAFT_MARK).touch()  # only now, so that nobody takes it for an abandoned draft
            yield draft
    finally:
        _remove_draft(holder)


def is_draft(path: Path) -> bool:
    return ".draft-" in path.name and os.path.isfile(path / DRAFT_MARK)


def remove_if_abandoned(path: Path) -> None:
    """Remove `path` if it is a draft of ours whose writer is dead."""
    if is_draft(path):
        with suppress(BlockingIOError, FileNotFoundError, PermissionError), file_lock(path / "lock", wait=False):
            _remove_draft(path)


def _remove_draft(holder: Path) -> None:
    shutil.rmtree(holder / "files", ignore_errors=True)  # the mark goes last, in case we are killed
    shutil.rmtree(holder, ignore_errors=True)
