"""One raw source to Arrow shards of encoded examples, with every example that is left out counted."""

import json
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset
from tqdm import tqdm

from vlm_hf import sources
from vlm_hf.data.embeddings import check_embedding, locate
from vlm_hf.data.encoding import Encoder
from vlm_hf.data.images import ImageFault, ImageInfo, check_images, image_key
from vlm_hf.data.prepared import FEATURES
from vlm_hf.errors import UserError
from vlm_hf.record import Dropped, Record, Source, Thread, Turn

SHARD_EXAMPLES = 10_000  # bounds memory
FIRST_LOOK = 100  # the first shard is small, so that a wrong image_root shows at once
MAX_TOO_LONG = 0.1

Example = tuple[Record, Thread]


@dataclass
class Tally:
    """What became of one source's examples."""

    name: str
    log: TextIO
    kept: int = 0
    cut: int = 0  # kept without their last turns, which passed max_length
    trimmed: int = 0  # kept without their broken messages
    dropped: Counter[str] = field(default_factory=Counter)
    faults: int = 0
    first_faults: list[Dropped] = field(default_factory=list)

    @property
    def read(self) -> int:
        return self.kept + self.dropped.total()

    def drop(self, item: Dropped) -> None:
        self.dropped[item.reason] += 1
        self.faults += item.fault
        if item.fault and len(self.first_faults) < 3:
            self.first_faults.append(item)
        line = {"source": self.name, "id": item.id, "reason": item.reason, "detail": item.detail}
        print(json.dumps(line), file=self.log)

    def __add__(self, other: "Tally") -> "Tally":
        counts = {name: getattr(self, name) + getattr(other, name) for name in ("kept", "cut", "trimmed", "dropped")}
        return replace(self, **counts)

    def summary(self) -> dict[str, Any]:
        counts = {"read": self.read, "kept": self.kept, "dropped": dict(sorted(self.dropped.items()))}
        return counts | {"cut": self.cut, "trimmed": self.trimmed}

    def refuse_faults(self, source: Source, remedy: str) -> UserError:
        listed = "".join(f"\n  {item.id}: {item.detail or item.reason}" for item in self.first_faults)
        return UserError(f"{source.path}: {self.faults:,} of {self.read:,} examples are unusable:{listed}\n{remedy}")

    def judge(self, source: Source, max_unusable: float) -> None:
        if self.faults > max_unusable * self.read:
            where = "Check image_root, mend" if self.dropped["missing_image"] else "Mend"
            needed = np.ceil(1000 * self.faults / self.read) / 1000
            skip = f", or go on without them with --max_unusable {needed:g}" if self.kept else ""
            raise self.refuse_faults(source, f"{where} them{skip}.")
        if self.dropped["too_long"] > MAX_TOO_LONG * self.read:
            raise UserError(
                f"{source.path}: the first answer of {self.dropped['too_long']:,} of {self.read:,} examples does not "
                "fit within max_length. Raise max_length or lower max_tiles."
            )
        if not self.kept:
            raise UserError(f"{source.path}: no example is left of {self.read:,} {dict(self.dropped) or ''}. Check it.")


@dataclass
class Intake:
    encoder: Encoder
    prompt: str
    draft: Path  # the prepared folder while it is written
    home: Path  # and where it will be
    num_proc: int
    embeddings: str | None  # the file that stands for the images
    checked: dict[str, ImageInfo | ImageFault] = field(default_factory=dict)
    longest: int = 0
    content: xxhash.xxh3_64 = field(default_factory=xxhash.xxh3_64)

    def shards(self, source: Source, tally: Tally, limit: int | None) -> Iterator[Dataset]:
        items, found = islice(self._items(source), limit), False
        with tqdm(desc=f"Preparing {source.name}", unit=" examples", leave=False, delay=1) as bar:
            while batch := list(islice(items, SHARD_EXAMPLES if tally.read else FIRST_LOOK)):
                usable = list(self._usable(batch, tally, bar))
                found = found or any(infos for _, infos in usable)
                if not found and tally.dropped["missing_image"] + tally.dropped["failed_download"] >= FIRST_LOOK // 2:
                    raise tally.refuse_faults(
                        source, "None of its first images is there. Set image_root to their place."
                    )
                if usable:
                    yield self._encode(usable, source, tally)

    def _items(self, source: Source) -> Iterator[Example | Dropped]:
        for item in sources.read(source):
            if isinstance(item, Dropped):
                yield item
            else:
                record = replace(item, images=[self._stored(image) for image in item.images])
                yield from ((record, thread) for thread in record.threads)

    def _stored(self, image: str | bytes) -> str:
        """Embedded images become files of the prepared folder, each once."""
        if self.embeddings:
            return locate(image if isinstance(image, str) else image_key(image), self.embeddings)
        if isinstance(image, str):
            return image
        path = self.draft / "images" / image_key(image)
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(image)
        return str(path)

    def _usable(self, batch: list[Example | Dropped], tally: Tally, bar: tqdm) -> Iterator[tuple[Example, list]]:
        """The examples whose images are sound, each with what is known of those."""
        images = (str(image) for item in batch if not isinstance(item, Dropped) for image in item[0].images)
        new = list(dict.fromkeys(image for image in images if image not in self.checked))
        results = zip(new, map(check_embedding, new) if self.embeddings else check_images(new), strict=True)
        for item in batch:
            bar.update()
            if isinstance(item, Dropped):
                tally.drop(item)
                continue
            while any(image not in self.checked for image in item[0].images):
                self.checked.update([next(results)])
            infos = [self.checked[str(image)] for image in item[0].images]
            if fault := next((info for info in infos if isinstance(info, ImageFault)), None):
                tally.drop(Dropped(item[1].id, fault.reason, fault.detail))
                continue
            try:
                self.encoder.family.image_texts(
                    [(info.width, info.height) for info in infos if isinstance(info, ImageInfo)]
                )
            except ValueError as error:
                tally.drop(Dropped(item[1].id, "unsupported_images", f"The model cannot take its images: {error}"))
            else:
                yield item, infos

    def _encode(self, usable: list[tuple[Example, list[ImageInfo]]], source: Source, tally: Tally) -> Dataset:
        threads = [self._worded(thread, source) for (_, thread), _ in usable]
        sizes = [[(info.width, info.height) for info in infos] for _, infos in usable]
        raw = pa.table({"job": [pickle.dumps(job) for job in zip(threads, sizes, strict=True)]})
        # Given fingerprints spare `datasets` hashing the table and the tokenizer.
        encoded = (
            Dataset(raw, fingerprint="raw")
            .with_format("arrow")
            .map(
                _encode_batch,
                fn_kwargs={"encoder": self.encoder},
                batched=True,
                remove_columns=["job"],
                num_proc=self.num_proc if self.num_proc > 1 and len(usable) > FIRST_LOOK else None,
                new_fingerprint="encoded",
            )[:]
        )
        rows: list[dict[str, Any]] = []
        outcomes = zip(encoded["turns"].to_pylist(), encoded["images"].to_pylist(), strict=True)
        for ((record, _), infos), thread, size, (turns, images) in zip(usable, threads, sizes, outcomes, strict=True):
            if not turns:
                tally.drop(Dropped(thread.id, "too_long", "No answer fits within max_length.", fault=False))
                continue
            tally.kept += 1
            tally.cut += turns < len(thread.turns)
            tally.trimmed += thread.trimmed
            rows.append(
                {"id": thread.id, "source": source.name, "record": record.id, "task": thread.task, "kin": record.kin}
                | {"images": list(self._final(record.images[:images])), "image_sizes": size[:images]}
                | {"image_keys": [info.key for info in infos[:images]]}
                | {"question": thread.turns[0].prompt, "answer": thread.turns[turns - 1].answer}
            )
        table = pa.Table.from_pylist(rows, FEATURES.arrow_schema)
        fitted = encoded.filter(encoded["turns"].to_numpy() > 0)
        for name in ("input_ids", "labels"):
            table = table.set_column(table.column_names.index(name), name, fitted[name])
        self.longest = max(self.longest, pc.max(pc.list_value_length(table["labels"])).as_py() or 0)
        self.content.update(pc.list_flatten(table["labels"]).to_numpy().tobytes())
        self.content.update(pc.list_flatten(table["input_ids"]).to_numpy().tobytes())
        self.content.update("".join(key for row in rows for key in row["image_keys"]).encode())
        return self._written(table)

    def _worded(self, thread: Thread, source: Source) -> Thread:
        first, *later = thread.turns
        # Pretraining sets such as LCS-558K write a caption as a dialogue of one turn.
        if source.caption_template and not later and len(first.images_at) == 1:
            before, _, after = source.caption_template.partition("<image>")
            return Thread(thread.id, [Turn(before + after, first.answer, (len(before),))], task="caption", bare=True)
        return replace(thread, turns=[replace(first, prompt=self.prompt)]) if thread.task == "caption" else thread

    def _final(self, images: Iterable[str | bytes]) -> Iterator[str]:
        draft = f"{self.draft}/"
        return (str(image).replace(draft, f"{self.home}/") for image in images)

    def _written(self, table: pa.Table) -> Dataset:
        folder = self.draft / "shards"
        folder.mkdir(exist_ok=True)
        path = str(folder / f"{len(list(folder.iterdir()))}.arrow")
        with pa.OSFile(path, "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        return Dataset.from_file(path)


def _encode_batch(batch: pa.Table, encoder: Encoder) -> pa.Table:
    threads, sizes = zip(*map(pickle.loads, batch["job"].to_pylist()), strict=True)
    results = encoder.encode(threads, sizes)
    tokens = FEATURES.arrow_schema.field("input_ids").type
    return pa.table(
        {
            "input_ids": pa.array([result and result.input_ids for result in results], tokens),
            "labels": pa.array([result and result.labels for result in results], tokens),
            "turns": [result.turns if result else 0 for result in results],
            "images": [result.images if result else 0 for result in results],
        }
    )
