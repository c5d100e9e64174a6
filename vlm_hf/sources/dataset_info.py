"""Ovis's `dataset_info`: a JSON file that names other sources."""

import json
import os
from dataclasses import replace
from pathlib import Path

from vlm_hf.errors import UserError, suggestion
from vlm_hf.record import Source

MAX_BYTES = 2**20


def expand(source: Source) -> list[Source]:
    """The sources that a `dataset_info` file lists, or those of them in `names`. Any other source stands for itself."""
    listing = _listing(Path(source.path))
    if not listing:
        return [source]
    options = dict(source.options)
    names = options.pop("names", None) or list(listing)
    names = names.replace(",", " ").split() if isinstance(names, str) else names
    folder, found = os.path.dirname(source.path), []
    for name in names:
        if name not in listing:
            raise UserError(f"{source.path} has no '{name}'.{suggestion(name, listing)} It has {', '.join(listing)}.")
        entry = listing[name]
        captions = entry.get("data_format") == "caption"
        found.append(
            replace(
                source,
                name=name,
                path=os.path.join(folder, str(entry["meta_file"])),
                format="caption_table" if captions else "llava",
                image_root=os.path.join(source.image_root or folder, entry.get("image_dir") or ""),
                caption_template=entry.get("caption_template", source.caption_template) if captions else None,
                options=options,
            )
        )
    return found


def _listing(path: Path) -> dict[str, dict] | None:
    if path.suffix.lower() != ".json" or not path.is_file() or path.stat().st_size > MAX_BYTES:
        return None
    try:
        entries = json.loads(path.read_bytes())
    except (ValueError, RecursionError):  # the reader will say what is wrong with it
        return None
    fits = isinstance(entries, dict) and all(
        isinstance(entry, dict) and "meta_file" in entry for entry in entries.values()
    )
    return entries if fits else None
