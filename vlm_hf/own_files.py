"""Which files of an output folder a command wrote, so that it never removes or replaces one of the user's."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import xxhash
from pydantic import BaseModel, ValidationError

from vlm_hf.errors import UserError
from vlm_hf.files import atomic_file, draft_for, entries_of, is_draft

OWN_FILES = ".vlm_hf_files.json"
STAMPED_BYTES = 2**16


class _Listing(BaseModel):
    written_by: Literal["vlm_hf"]
    # Each file's stamp. While one version takes the place of another, it has both.
    files: dict[str, list[str]] = {}
    claims: list[str] = []


@dataclass(frozen=True)
class OwnFiles:
    """The files that a command wrote in an output folder, which are the only ones that it may remove or replace.

    They are listed in a file in the folder, each before it appears, so a kill leaves none unlisted. A file that
    has been changed since is the user's. Names are relative to the folder, and a folder's name stands for all that
    lies in it. Only one process at a time may change a folder.
    """

    folder: Path
    list_name: str = OWN_FILES  # each command has its own, so that none takes another's files

    def exists(self) -> bool:
        """Tell whether the folder has a list."""
        return os.path.lexists(self.folder / self.list_name)

    def files(self, *names: str) -> list[str]:
        """List our files: all of them, or those under `names`."""
        listing = self._read()
        return [name for name in self._present(names) if self._is_ours(name, listing)]

    def foreign(self, *names: str) -> list[str]:
        """List the user's files: all of them, or those under `names`."""
        listing = self._read()
        return [name for name in self._present(names) if not self._is_ours(name, listing)]

    def require_free(self, *names: str) -> None:
        """Refuse if writing `names` could replace a file of the user's."""
        if not names:
            return
        parents = {str(parent) for name in names for parent in Path(name).parents[:-1]}
        not_folders = [name for name in sorted(parents) if _is_leaf(self.folder / name)]
        taken = not_folders + self.foreign(*names)
        if taken:
            raise self._in_the_way(taken[0])

    @contextmanager
    def adding(self, replace_all: bool = False, last: str | None = None) -> Iterator[Path]:
        """Yield an empty draft, whose files move into the folder if the block ends without an error.

        With `replace_all`, our other files go. `last` names the file that says that the rest is whole: it is absent
        while the rest changes.
        """
        self._read()  # a list that is not ours is refused before the work
        with draft_for(self.folder) as draft:
            yield draft
            stamps = {name: [_stamp(draft / name)] for name in _walk(draft, sorted(os.listdir(draft)))}
            if not self.folder.exists():
                OwnFiles(draft, self.list_name)._write(_Listing(written_by="vlm_hf", files=stamps))
                draft.rename(self.folder)
                return
            stale = set(self.files()) - stamps.keys() if replace_all else set()
            self._take(draft, stamps, last)
            if stale:
                self.remove(*stale)

    def claim(self, *names: str) -> None:
        """Announce that a library will write `names` in place. Until `settle`, all that lies there counts as ours."""
        self.require_free(*names)
        listing = self._read()
        listing.claims = sorted({*listing.claims, *names})
        self._write(listing)

    def settle(self, *names: str) -> None:
        """List the files that now lie under `names` as ours, and end the claims on those names."""
        if not names:
            return
        listing = self._read()
        listing.files = {name: stamps for name, stamps in listing.files.items() if not _is_under(name, names)}
        listing.files |= {name: [_stamp(self.folder / name)] for name in self._present(names)}
        listing.claims = [name for name in listing.claims if name not in names]
        self._write(listing)

    def remove(self, *names: str) -> None:
        """Remove our files, all or those under `names`, and the folders that this leaves empty."""
        ours = self.files(*names)
        for name in ours:
            (self.folder / name).unlink()
        self._forget(names, ours)

    def move_to(self, other: "OwnFiles", *names: str, last: str | None = None) -> None:
        """Move our files, all or those under `names`, to another folder on the same file system."""
        ours = self.files(*names)
        other._take(self.folder, {name: [_stamp(self.folder / name)] for name in ours}, last)
        self._forget(names, ours)

    def _take(self, origin: Path, stamps: dict[str, list[str]], last: str | None) -> None:
        self.require_free(*stamps)
        listing = self._read()
        both = {name: new + listing.files.get(name, []) for name, new in stamps.items()}
        self._write(listing.model_copy(update={"files": listing.files | both}))
        if last in stamps and len(stamps) > 1:
            (self.folder / last).unlink(missing_ok=True)
        for name in sorted(stamps, key=lambda name: name == last):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (origin / name).replace(self.folder / name)
        self._write(listing.model_copy(update={"files": listing.files | stamps}))

    def _forget(self, names: tuple[str, ...], gone: list[str]) -> None:
        listing = self._read()
        folders = {parent for name in gone for parent in Path(name).parents[:-1]}
        folders |= {Path(name) for name in listing.claims if not names or _is_under(name, names)}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it holds something else
                (self.folder / folder).rmdir()
        wanted = set(names)
        listing.files = {name: old for name, old in listing.files.items() if names and not _is_under(name, wanted)}
        listing.claims = [name for name in listing.claims if names and not _is_under(name, wanted)]
        self._write(listing)

    def _present(self, names: tuple[str, ...]) -> Iterator[str]:
        everything = [name for name in entries_of(self.folder) if name != self.list_name]
        return _walk(self.folder, names or everything)

    def _is_ours(self, name: str, listing: _Listing) -> bool:
        if _is_under(name, listing.claims):
            return True
        return name in listing.files and _stamp(self.folder / name) in listing.files[name]

    def _read(self) -> _Listing:
        if not self.exists():
            return _Listing(written_by="vlm_hf")
        try:
            return _Listing.model_validate(json.loads((self.folder / self.list_name).read_bytes()))
        except (ValueError, ValidationError, IsADirectoryError):
            raise self._in_the_way(self.list_name) from None

    def _write(self, listing: _Listing) -> None:
        if not listing.files and not listing.claims:
            (self.folder / self.list_name).unlink(missing_ok=True)
            return
        with atomic_file(self.folder / self.list_name) as draft:
            draft.write_text(json.dumps(listing.model_dump()))

    def _in_the_way(self, name: str) -> UserError:
        return UserError(
            f"{self.folder} holds {name}, which vlm-hf did not write, or which has been changed since. "
            "Move it away, or choose another output_dir."
        )


def _is_under(name: str, names: Collection[str]) -> bool:
    while name and name not in names:
        name = os.path.dirname(name)
    return bool(name)


def _is_leaf(path: Path) -> bool:
    return path.is_symlink() or (path.exists() and not path.is_dir())


def _walk(folder: Path, names: Collection[str]) -> Iterator[str]:
    """Yield the files and links under `names`. No link to a folder is entered."""
    for name in names:
        path = folder / name
        if _is_leaf(path):
            yield name
        elif path.is_dir() and not is_draft(path):
            for child in sorted(os.listdir(path)):
                yield from _walk(folder, [f"{name}/{child}"])


def _stamp(path: Path) -> str:
    """Tell one version of a file from another by its size and its beginning, which a copy keeps."""
    if path.is_symlink() or not path.is_file():
        return "not a file"
    with path.open("rb") as file:
        return f"{os.fstat(file.fileno()).st_size} {xxhash.xxh3_64_hexdigest(file.read(STAMPED_BYTES))}"
