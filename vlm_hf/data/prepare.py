"""Sources to a prepared folder, which is reused while nothing that it was made from has changed."""

import gc
import logging
import os
import re
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash

from vlm_hf import cache, sources
from vlm_hf.data.folder_writer import FolderWriter
from vlm_hf.data.image_list import IMAGE_LIST, images_unchanged
from vlm_hf.data.inputs import Input, Job
from vlm_hf.data.output_folder import FILE_LIST, require_replaceable
from vlm_hf.data.prepared import IMAGE_KEYS, MANIFEST, Prepared, open_prepared, read_manifest
from vlm_hf.data.signature import box_signature, signature, video_signature
from vlm_hf.data.system_prompts import default_systems
from vlm_hf.errors import UserError
from vlm_hf.files import PACKAGE, cache_dir, digest, entries_of, locked
from vlm_hf.own_files import OwnFiles

log = logging.getLogger(__name__)

MAX_CACHED = 8  # preparations that stay in the cache when no run uses them


def prepare_in_folder(job: Job, folder: Path) -> Prepared:
    """Prepare the data in a folder of the user's."""
    folder = Path(os.path.realpath(folder))
    fingerprint = _fingerprint(job)
    with locked(folder):
        prepared = _reusable(folder, job, fingerprint)
        if prepared:
            return prepared
        require_replaceable(folder, job.inputs)
        for item in job.inputs:
            cache.keep_entry_of(Path(item.image_root))  # as the built-in sample's images do, they may lie in the cache
        return _write(job, folder, fingerprint, standalone=True)


def prepare_in_cache(job: Job) -> Prepared:
    """Prepare the data in the cache, where it stays at least while the result is in use.

    Of several ranks on one file system, one does the work.
    """
    fingerprint = _fingerprint(job)
    folder = cache_dir("prepared").resolve() / fingerprint
    with locked(folder):
        in_use = cache.hold(folder)
        try:
            prepared = _reusable(folder, job, fingerprint)
            if not prepared:
                _claim_all(folder)
                prepared = _write(job, folder, fingerprint, standalone=False)
        except BaseException:
            in_use.close()
            raise
    weakref.finalize(prepared, in_use.close)
    _prune_cache()
    return prepared


def _write(job: Job, folder: Path, fingerprint: str, standalone: bool) -> Prepared:
    with _rare_collections(), OwnFiles(folder, FILE_LIST).adding(replace_all=True, last=MANIFEST) as draft:
        FolderWriter(job, draft, folder, standalone).write(fingerprint)
    return open_prepared(folder)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Hold back the garbage collector, which the small objects of a vocabulary or a shard would keep setting off."""
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _reusable(folder: Path, job: Job, fingerprint: str) -> Prepared | None:
    """Open the folder if it holds this job's result, whole and up to date."""
    try:
        if read_manifest(folder / MANIFEST, folder).fingerprint != fingerprint or not images_unchanged(folder):
            return None
        prepared = open_prepared(folder)
    except (OSError, UserError):
        return None
    unavailable = set(prepared.report["preparation"]["unavailable"]) - set(job.circumstances.unavailable)
    # What another rank has prepared since this one began is kept, so that all ranks have the same examples.
    if unavailable and (folder / MANIFEST).stat().st_mtime < job.started:
        log.info(f"Preparing the data again, since {len(unavailable):,} of its URLs were down the last time.")
        return None
    log.info(f"Reusing the prepared data in {folder}")
    return prepared


def _fingerprint(job: Job) -> str:
    """Hash all that the result depends on, apart from the image files."""
    processor = job.processor
    settings = job.config.model_dump(include=IMAGE_KEYS | {"prompt", "max_length", "max_examples", "max_unusable"})
    trained_on = None if job.trained_on is None else xxhash.xxh3_64_hexdigest(job.trained_on.tobytes())
    return digest(
        [_described(item) for item in job.inputs],
        [settings, job.context, job.run_template, trained_on, job.circumstances.model_dump()],
        [default_systems(job.config), bool(job.config.reward_funcs)],
        [processor.tokenizer.backend_tokenizer.to_str(), processor.chat_template, processor.image_processor.to_dict()],
        signature(processor) | video_signature(processor) | box_signature(processor),
        [path.read_text("utf-8") for path in _encoding_code()],
    )


def _described(item: Input) -> list[Any]:
    role = [asdict(item.source), item.share, item.official, item.fraction]
    if not item.prepared:
        return [*role, os.path.abspath(item.source.path), sources.version(item.source), item.image_root]
    folder = item.prepared.folder
    return [*role, item.prepared.manifest.model_dump(), folder, (folder / MANIFEST).stat().st_mtime_ns]


def _encoding_code() -> list[Path]:
    """List the files that decide what a raw source becomes."""
    folders = [PACKAGE / name for name in ("sources", "media", "data", "families")]
    return [PACKAGE / "tasks.py", *sorted(path for folder in folders for path in folder.rglob("*.py"))]


def _claim_all(entry: Path) -> None:
    """Count all that lies in an entry of the cache as ours, so that a damaged one can be written again."""
    (entry / FILE_LIST).unlink(missing_ok=True)
    OwnFiles(entry, FILE_LIST).settle(*entries_of(entry))


def _prune_cache() -> None:
    # The first release left no mark of use, and its runs hold no lock, so only a long idle time tells that it is safe.
    for listing in cache_dir("prepared").glob(f"*/{IMAGE_LIST}"):
        if re.fullmatch("[0-9a-f]{16}", listing.parent.name):
            try:
                last_use = listing.stat().st_atime
            except FileNotFoundError:  # another process is pruning too
                continue
            if time.time() - last_use > cache.MAX_IDLE_SECONDS:
                cache.note_last_use(listing.parent, last_use)
    cache.prune("prepared", MAX_CACHED)
